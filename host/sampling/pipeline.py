"""Generates images without the server, by the same path as the nodes."""

import time
from collections.abc import Iterator, Sequence
from functools import lru_cache
from pathlib import Path
from typing import Any

import torch
from einops import rearrange
from torch import Tensor

from ...adapter_file import read_adapter_info, read_weights
from ...errors import FewStepError
from ..models.families import Family
from ..models.loading import ModelFiles
from ..models.lora_keys import lora_patches
from ..models.model_schedule import own_shift, shifted
from ..models.prompts import encode_prompt
from ..models.step_hook import takes_guidance
from ..models.teacher import Teacher
from ..models.workflow import Workflow
from .adapters import adapter_path, apply_adapter
from .samplers import plan_euler, plan_for_adapter, run_sampler
from .solvers import Solver, own_solver

PIXELS_PER_BATCH = 700_000


class LoadedPipeline:
    """A teacher, and its student if there is an adapter. The same seed gives both the same noise."""

    def __init__(
        self, model: Any, clip: Any, vae: Any, family: Family, size: Sequence[int], guidance: float | None = None,
        negative_prompt: str = "",
    ) -> None:  # fmt: skip
        if guidance is not None and not 1 <= guidance <= 30:
            raise FewStepError(f"guidance must be from 1 to 30, not {guidance:g}.")
        self.model, self.clip, self.vae, self.family = model, clip, vae, family
        self.width, self.height = size
        self.chosen_guidance, self.own_negative_prompt = guidance, negative_prompt
        self.seconds = 0.0
        """What sampling one image of the last `generate` took, without the text encoder and the VAE."""
        # The prompt in hand, and the negative.
        self.encode = lru_cache(2)(lambda text, negative=False: encode_prompt(clip, family, text, negative))
        self.use(None)

    def use(self, adapter: str | None) -> None:
        """Makes this adapter the student, and guides and shifts the teacher as when it was trained."""
        self.teacher, self.student, self.is_flash, info = self.model.clone(), None, False, None
        self.student_solver: Solver | None = None
        if adapter:
            path = Path(adapter) if Path(adapter).is_file() else adapter_path(adapter)
            info = read_adapter_info(path)
            self.is_flash = info is None or info.method == "flash"
            self.student_solver = None if info else own_solver(path.name)
            if self.student_solver:
                # As Load LoRA would. The Flash Loader holds a model to Flash's own sampler.
                self.student = self.model.clone()
                self.student.add_patches(lora_patches(self.model, read_weights(path), path))
            else:
                self.student = apply_adapter(self.model, path, 1.0, "flash" if self.is_flash else "shortcut")
        if info and info.shift is not None and "model_sampling" not in self.model.object_patches:
            own = self.model.get_model_object("model_sampling")
            self.teacher.add_object_patch("model_sampling", shifted(own, info.shift))
        self.info = info
        self.guidance = self.chosen_guidance or (info.default_guidance if info else self.family.usual_guidance)
        self.negative_prompt = info.negative_prompt if info else self.own_negative_prompt

    @torch.no_grad()
    def generate(
        self, student: bool, steps: int, prompts: Sequence[str], each: int, seed: int, solver: Solver | None = None
    ) -> Iterator[Tensor]:
        """Batches of 8-bit pictures, `each` for one prompt after another. Prompt number i has seed + i.

        The teacher takes Euler steps unless it is given a `solver`.
        """
        per_batch = max(1, PIXELS_PER_BATCH // (self.width * self.height))
        scale, (model, plan) = self.family.latent_scale, self._plan(student, steps, solver)
        built_in, seconds, drawn = takes_guidance(self.teacher.model), 0.0, 0
        negative, cfg = (None, 1.0) if student or built_in else (self.encode(self.negative_prompt, True), self.guidance)
        for number, prompt in enumerate(prompts):
            positive = self.encode(prompt)
            if built_in:
                positive = [[embedding, extras | {"guidance": self.guidance}] for embedding, extras in positive]
            for indices in torch.arange(each).split(per_batch):
                empty = torch.zeros(len(indices), 4, self.height // scale, self.width // scale)
                latent, started = {"samples": empty, "batch_index": indices.tolist()}, time.perf_counter()
                samples = run_sampler(model, plan, positive, latent, seed + number, negative, cfg)["samples"].cpu()
                seconds, drawn = seconds + time.perf_counter() - started, drawn + len(indices)
                self.seconds = seconds / drawn
                frames = rearrange(self.vae.decode(samples), "... h w c -> (...) h w c")
                yield (frames.float().cpu().clamp(0, 1) * 255).round().byte()

    def _plan(self, student: bool, steps: int, solver: Solver | None) -> tuple[Any, tuple[Any, Tensor]]:
        if not student:
            return solver.plan(self.teacher, steps) if solver else (self.teacher, plan_euler(self.teacher, steps))
        if self.student_solver:
            return self.student_solver.plan(self.student, steps)
        return self.student, plan_for_adapter(self.student, steps, guidance=None if self.is_flash else self.guidance)


class Pipeline(LoadedPipeline):
    """Loads its teacher from files."""

    def __init__(
        self,
        files: ModelFiles | Workflow,
        adapter: str | None,
        guidance: float | None = None,
        size: Sequence[int] | None = None,
        shift: float | None = None,
    ) -> None:
        if shift is not None and not 0 < shift <= 100:
            raise FewStepError(f"shift must be above 0 and at most 100, not {shift:g}.")
        self.workflow = workflow = files if isinstance(files, Workflow) else Workflow(Teacher.of(files))
        family, graph = workflow.family(for_training=False), workflow.teacher
        model = graph.load_model()
        if shift is not None:
            own = model.model.model_sampling
            model.add_object_patch("model_sampling", shifted(own, own_shift(own, family, shift)))
        size = size or workflow.size or (family.resolution, family.resolution)
        super().__init__(
            model, graph.load_clip(family), graph.load_vae(), family, size, guidance, workflow.negative_prompt
        )
        self.use(adapter)
