"""Generates images without the server, by the same path as the nodes."""

from collections.abc import Iterator, Sequence
from functools import lru_cache
from pathlib import Path
from typing import Any

import torch
from einops import rearrange
from torch import Tensor

from ...adapter_file import read_adapter_info
from ...errors import FewStepError
from ..models.loading import ModelFiles
from ..models.model_schedule import own_shift, shifted
from ..models.prompts import encode_prompt
from ..models.step_hook import takes_guidance
from ..models.teacher import Teacher
from ..models.workflow import Workflow
from .adapters import adapter_path, apply_adapter
from .samplers import plan_euler, plan_for_adapter, run_sampler

PIXELS_PER_BATCH = 700_000


class Pipeline:
    """A teacher, and its student if there is an adapter. The same seed gives both the same noise."""

    def __init__(
        self,
        files: ModelFiles | Workflow,
        adapter: str | None,
        guidance: float | None = None,
        size: Sequence[int] | None = None,
        shift: float | None = None,
    ) -> None:
        if guidance is not None and not 1 <= guidance <= 30:
            raise FewStepError(f"guidance must be from 1 to 30, not {guidance:g}.")
        if shift is not None and not 0 < shift <= 100:
            raise FewStepError(f"shift must be above 0 and at most 100, not {shift:g}.")
        self.workflow = files if isinstance(files, Workflow) else Workflow(Teacher.of(files))
        self.family, graph = self.workflow.family(for_training=False), self.workflow.teacher
        self.model, self.clip, self.vae = graph.load_model(), graph.load_clip(self.family), graph.load_vae()
        if shift is not None:
            own = self.model.model.model_sampling
            self.model.add_object_patch("model_sampling", shifted(own, own_shift(own, self.family, shift)))
        self.width, self.height = size or self.workflow.size or (self.family.resolution, self.family.resolution)
        self.chosen_guidance = guidance
        # The prompt in hand, and the negative.
        self.encode = lru_cache(2)(lambda text, negative=False: encode_prompt(self.clip, self.family, text, negative))
        self.use(adapter)

    def use(self, adapter: str | None) -> None:
        """Makes this adapter the student, and guides and shifts the teacher as when it was trained."""
        self.teacher, self.student, self.is_flash, info = self.model.clone(), None, False, None
        if adapter:
            path = Path(adapter) if Path(adapter).is_file() else adapter_path(adapter)
            info = read_adapter_info(path)
            self.is_flash = info is None or info.method == "flash"
            self.student = apply_adapter(self.model, path, 1.0, "flash" if self.is_flash else "shortcut")
        if info and info.shift is not None and "model_sampling" not in self.model.object_patches:
            own = self.model.get_model_object("model_sampling")
            self.teacher.add_object_patch("model_sampling", shifted(own, info.shift))
        self.info = info
        self.guidance = self.chosen_guidance or (info.default_guidance if info else self.family.usual_guidance)
        self.negative_prompt = info.negative_prompt if info else self.workflow.negative_prompt

    @torch.no_grad()
    def generate(self, student: bool, steps: int, prompts: Sequence[str], each: int, seed: int) -> Iterator[Tensor]:
        """Batches of 8-bit pictures, `each` for one prompt after another. Prompt number i has seed + i."""
        per_batch = max(1, PIXELS_PER_BATCH // (self.width * self.height))
        scale = self.family.latent_scale
        for number, prompt in enumerate(prompts):
            for indices in torch.arange(each).split(per_batch):
                empty = torch.zeros(len(indices), 4, self.height // scale, self.width // scale)
                latent = {"samples": empty, "batch_index": indices.tolist()}
                pictures = self.vae.decode(self._sample(student, steps, prompt, latent, seed + number)["samples"])
                frames = rearrange(pictures, "... h w c -> (...) h w c")
                yield (frames.float().cpu().clamp(0, 1) * 255).round().byte()

    def _sample(self, student: bool, steps: int, prompt: str, latent: dict[str, Any], seed: int) -> dict[str, Any]:
        positive = self.encode(prompt)
        built_in = takes_guidance(self.teacher.model)
        if built_in:
            positive = [[embedding, extras | {"guidance": self.guidance}] for embedding, extras in positive]
        if student:
            plan = plan_for_adapter(self.student, steps, guidance=None if self.is_flash else self.guidance)
            return run_sampler(self.student, plan, positive, latent, seed)
        negative, cfg = (None, 1.0) if built_in else (self.encode(self.negative_prompt, True), self.guidance)
        return run_sampler(self.teacher, plan_euler(self.teacher, steps), positive, latent, seed, negative, cfg)
