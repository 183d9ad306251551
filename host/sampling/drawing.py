"""Draws Examples on ComfyUI's own samplers: as the user would, with a plain sampler, or with an adapter."""

import time
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import lru_cache, partial
from itertools import cycle, islice
from pathlib import Path
from typing import Any

import comfy.nested_tensor
import comfy.samplers
import torch
from torch import Tensor

from ...adapter_file import read_adapter_info, read_weights
from ...evaluation.judge import ImageBatch, SamplerSetup
from ...samplers.noise import Stream
from ..models.example import Example, decoded, is_stochastic
from ..models.loading import quick_digest
from ..models.lora_keys import lora_patches
from .adapters import apply_adapter, loaded_adapter
from .own_samplers import plan_for_adapter
from .solvers import EULER, Solver, denoise_of, own_solver, plain_solvers

# A batch holds as many latent cells as one picture of 1024x1024 has.
CELLS_PER_BATCH = 128 * 128
WARMING_STEPS = 4
Prepare = Callable[[Example], Example]


@dataclass(frozen=True)
class ImageGenerator:
    """Draws pictures for the prompts in turn. Those of prompt i are what one KSampler batch gives at seed + i."""

    captions: Sequence[str]
    example: Callable[[int], Example]
    """Gives the Example of the prompt with this number."""
    vae: Any
    seed: int

    def first_captions(self, count: int) -> list[str]:
        return list(islice(cycle(self.captions), count))

    def own(self, name: str = "Your settings") -> SamplerSetup:
        first = self.example(0)
        setup = self._setup(name, len(first.sigmas) - 1, lambda example: example)
        return replace(setup, adds_noise=is_stochastic(first.sampler, first))

    def solver(self, solver: Solver, steps: int, name: str = "No adapter") -> SamplerSetup:
        return self._setup(name, steps, lambda example: solver.applied(example, steps), str(solver))

    def plain(self, steps: int, name: str = "No adapter") -> list[SamplerSetup]:
        return [self.solver(solver, steps, name) for solver in plain_solvers(self.example(0), steps)]

    def adapter(self, path: Path, counts: Sequence[int], name: str, strength: float = 1.0) -> list[SamplerSetup]:
        """A setup for each number of steps. A file that does not fit is refused here, before anything is drawn."""
        info = read_adapter_info(path)

        @lru_cache(1)
        def patched(teacher: Any) -> Any:
            if info and info.method != "flow":
                return apply_adapter(teacher, path, strength, info.method)
            student = teacher.clone()
            student.add_patches(lora_patches(teacher, read_weights(path), path), strength)
            return student

        def prepare(steps: int, example: Example) -> Example:
            student = patched(example.guider.model_patcher)
            if info and info.method == "flow":
                return EULER.applied(example.on(student), steps)
            unguided = example.on(student).unguided(student)
            if not info:
                return own_solver(path.name).applied(unguided, steps)
            guidance = example.guidance if info.method == "shortcut" else None
            denoise = denoise_of(example) if info.span[0] == 1 else 1.0
            sampler, sigmas = plan_for_adapter(student, steps, denoise, guidance)
            return replace(unguided, sampler=sampler, sigmas=sigmas)

        settings = "" if info else f"{own_solver(path.name)}, cfg 1"
        adds_noise = info.method == "flash" if info else own_solver(path.name).sampler == "lcm"
        weights = f"{quick_digest(path)} at {strength}" if strength else f"untrained {info and info.placement}"
        setups = (self._setup(name, steps, partial(prepare, steps), settings) for steps in counts)
        return [replace(setup, adds_noise=adds_noise, weights=weights) for setup in setups]

    def untrained(self, path: Path, steps: int) -> list[SamplerSetup]:
        """The model as this adapter's sampler runs it, with nothing learnt. A model trained from scratch has none."""
        info = read_adapter_info(path)
        return [] if info and not info.fingerprint else self.adapter(path, [steps], "Untrained", strength=0.0)

    def _setup(self, name: str, steps: int, prepare: Prepare, settings: str = "") -> SamplerSetup:
        example = prepare(self.example(0))
        passes = 1 if example.has_one_scale and example.guider.cfg == 1 else len(example.guider.original_conds)
        return SamplerSetup(name, steps, partial(self._draw, prepare), settings, passes)

    def _draw(self, prepare: Prepare, count: int, done: Collection[int] = ()) -> Iterator[ImageBatch]:
        is_warm = False
        for number, caption in enumerate(self.captions[:count]):
            numbers = range(number, count, len(self.captions))
            if all(each in done for each in numbers):
                continue
            own = self.example(number)
            example, generator = prepare(own), torch.Generator().manual_seed(self.seed + number)
            if not is_warm:
                # A model's first call also loads and patches it, which is no part of its time.
                replace(example, sigmas=example.sigmas[: WARMING_STEPS + 1]).sample(own.noise(0), 0)
                is_warm = True
            size = 1 if own.latent.is_nested else max(1, CELLS_PER_BATCH // own.latent[0, 0].numel())
            for first in range(0, len(numbers), size):
                batch = numbers[first : first + size]
                latent, noise = _start(own, len(batch), generator)
                if all(each in done for each in batch):
                    continue
                seed, patcher = self.seed + number, example.guider.model_patcher
                if not loaded_adapter(patcher) and (first or patcher.load_device.type == "cpu"):
                    # A stock sampler would add the same noise to each batch, and on a CPU the starting noise again.
                    seed = Stream("fresh noise", seed, first).below(2**31)
                started = time.perf_counter()
                latent = replace(example, latent=latent).sample(noise, seed).to("cpu")
                seconds = (time.perf_counter() - started) / len(batch)
                if example.sigmas[-1] > 0:
                    # A later pass would finish this latent, so the teacher's prediction from it is shown.
                    last = torch.cat([example.sigmas[-1:], example.sigmas.new_zeros(1)])
                    closing = replace(own, sampler=comfy.samplers.sampler_object("euler"), sigmas=last, latent=latent)
                    latent = closing.sample(noise * 0, seed).to("cpu")
                yield ImageBatch(batch, decoded(self.vae, latent), caption, seconds)


def _start(example: Example, rows: int, generator: torch.Generator) -> tuple[Any, Any]:
    """The latents and their noise, which is drawn a picture at a time, as for a `batch_index`."""

    def noise_for(latent: Tensor) -> Tensor:
        noise = torch.cat([torch.randn(latent.shape, generator=generator) for _ in range(rows)])
        return (noise * example.adds_noise).to(latent.dtype)

    if example.latent.is_nested:
        return example.latent, comfy.nested_tensor.NestedTensor(list(map(noise_for, example.latent.unbind())))
    return torch.cat([example.latent] * rows), noise_for(example.latent)
