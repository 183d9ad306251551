"""Draws a built-in model's pictures through ComfyUI, and measures them against the teacher's converged ones."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cache
from pathlib import Path

import comfy.model_management
import torch
from fewstep.evaluation.metrics import Estimate, kernel_distance
from fewstep.files import digest_files
from fewstep.host.models import demo
from fewstep.host.models.loading import ModelFiles
from fewstep.host.sampling.pipeline import Pipeline
from fewstep.host.sampling.samplers import plan_for_adapter, run_sampler
from fewstep.host.sampling.solvers import Solver
from fewstep.training.torch_internals import has_native_bf16
from torch import Tensor

from .common import GUIDANCE, Options, dino

# What is reported, what it is measured against, and what choices are made on never share a seed.
SEEDS = {"test": 1_000_000, "reference": 2_000_000, "search": 3_000_000}
BATCH = 25
SHOWN = 10

Draw = Callable[[str, dict[str, Tensor], int], Tensor]
"""From a prompt, an empty latent and a seed to finished latents."""


# The high orders that suit the unguided teacher leave speckle on the guided one.
CONVERGED = {"cifar10": (Solver("ipndm", "beta"), 24), "demo": (Solver("euler", "simple"), 64)}


@dataclass(frozen=True)
class Samples:
    features: Tensor
    channel_means: Tensor
    deviations: Tensor
    shown: Tensor

    @property
    def contrast(self) -> float:
        """The pixels' standard deviation within a picture."""
        return float(self.deviations.mean())

    @property
    def colour(self) -> Tensor:
        return self.channel_means.mean(0)


@cache
def pipeline_of(model: str, adapter: Path | None = None) -> Pipeline:
    return Pipeline(ModelFiles.find(model), str(adapter) if adapter else None)


@dataclass(frozen=True)
class Judge:
    model: str
    options: Options

    def teacher(self, solver: Solver, steps: int, seeds: str = "test") -> Samples:
        pipeline = pipeline_of(self.model)
        (model, plan), cfg = solver.plan(pipeline.teacher, steps), GUIDANCE if self.model == "demo" else 1.0

        def draw(prompt: str, latent: dict[str, Tensor], seed: int) -> Tensor:
            return run_sampler(model, plan, pipeline.encode(prompt), latent, seed, pipeline.encode(""), cfg)["samples"]

        return self._samples((tuple(solver), steps), draw, seeds)

    def student(self, adapter: Path, steps: int, seeds: str = "test") -> Samples:
        def draw(prompt: str, latent: dict[str, Tensor], seed: int) -> Tensor:
            pipeline = pipeline_of(self.model, adapter)
            plan = plan_for_adapter(pipeline.student, steps)
            return run_sampler(pipeline.student, plan, pipeline.encode(prompt), latent, seed)["samples"]

        return self._samples((digest_files(adapter), steps), draw, seeds)

    def converged(self, seeds: str) -> Samples:
        return self.teacher(*CONVERGED[self.model], seeds)

    def kid(self, samples: Samples) -> Estimate:
        return kernel_distance(samples.features, self.converged("reference").features)

    def _samples(self, name: object, draw: Draw, seeds: str) -> Samples:
        count = self.options.search_samples if seeds == "search" else self.options.samples

        @torch.no_grad()
        def make() -> dict[str, Tensor]:
            pipeline, device = pipeline_of(self.model), comfy.model_management.get_torch_device()
            prompts = demo.CLASSES if self.model == "demo" else ("",)
            side, batches = pipeline.width // pipeline.family.latent_scale, []
            channels = pipeline.teacher.get_model_object("latent_format").latent_channels
            with torch.autocast(device.type, torch.bfloat16, enabled=has_native_bf16(device)):
                for number, rows in enumerate(torch.arange(count).split(min(BATCH, count // len(prompts) or 1))):
                    empty = {"samples": torch.zeros(len(rows), channels, side, side)}
                    latents = draw(prompts[number % len(prompts)], empty, SEEDS[seeds] + number)
                    batches.append((pipeline.vae.decode(latents).cpu() * 255).round().byte())
            print(self.model, name, seeds, flush=True)
            return {
                "features": dino(pipeline.width).of_all(batches),
                "channel_means": torch.cat([batch.float().mean((1, 2)) for batch in batches]),
                "deviations": torch.cat([batch.float().std((1, 2)).mean(1) for batch in batches]),
                "shown": batches[0][:SHOWN].clone(),
            }

        return Samples(**self.options.kept((self.model, name, seeds, count), make))
