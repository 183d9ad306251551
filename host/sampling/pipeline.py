"""Generates images without the server, by the same path as the nodes."""

from collections.abc import Iterator, Sequence
from functools import cache
from pathlib import Path
from typing import Any

import torch
from einops import rearrange
from torch import Tensor

from ...adapter_file import read_adapter_info
from ...errors import FewStepError
from ..models.loading import ModelFiles
from ..models.model_schedule import shifted
from ..models.step_hook import takes_guidance
from .adapters import adapter_path, apply_adapter
from .samplers import plan_euler, plan_for_adapter, run_sampler

PIXELS_PER_BATCH = 700_000


class Pipeline:
    """A teacher, and its student if there is an adapter. The same seed gives both the same noise."""

    def __init__(
        self, files: ModelFiles, adapter: str | None, guidance: float | None = None, size: Sequence[int] | None = None
    ) -> None:
        self.family = files.peek_family(for_training=False)
        self.teacher, self.clip, self.vae = files.load_model(), files.load_clip(self.family), files.load_vae()
        self.width, self.height = size or (self.family.resolution, self.family.resolution)
        self.student, self.is_flash, info = None, False, None
        if adapter:
            path = Path(adapter) if Path(adapter).is_file() else adapter_path(adapter)
            info = read_adapter_info(path)
            self.is_flash = info is None or info.method == "flash"
            self.student = apply_adapter(self.teacher, path, 1.0, "flash" if self.is_flash else "shortcut")
        if info and info.shift is not None:
            self.teacher.add_object_patch("model_sampling", shifted(self.teacher.model.model_sampling, info.shift))
        if guidance is not None and not 1 <= guidance <= 30:
            raise FewStepError(f"guidance must be from 1 to 30, not {guidance:g}.")
        self.guidance = guidance or (info.default_guidance if info else self.family.usual_guidance)
        self.negative_prompt = info.negative_prompt if info else ""
        self.encode = cache(lambda text: self.clip.encode_from_tokens_scheduled(self.clip.tokenize(text)))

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
        negative, cfg = (None, 1.0) if built_in else (self.encode(self.negative_prompt), self.guidance)
        return run_sampler(self.teacher, plan_euler(self.teacher, steps), positive, latent, seed, negative, cfg)
