"""Draws teacher and student on fixed prompts and on seeds that training never uses."""

import time
from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

import torch
from PIL import Image
from torch import Tensor

from ...evaluation.pictures import comparison_picture, steps_label
from ...files import replacing
from ...samplers.noise import Stream
from ...training.config import Config
from ...training.data.dataset import Dataset
from ...training.data.order import Order
from ...training.generate import Solver, generate
from .assembly import Training
from .batches import Collator

TEACHER_STEPS = 32
STUDENT_STEPS = (1, 2, 4)
COLUMNS = 4


class Sampler(NamedTuple):
    steps: int
    solver: Solver | None = None
    """The teacher's. None is the student."""

    def __str__(self) -> str:
        return steps_label("Teacher" if self.solver else "Student", self.steps)


@dataclass(frozen=True)
class Prompts:
    """The batches of item numbers that a run is shown and scored on."""

    dataset: Dataset
    shown: list[list[int]]
    scored: list[list[int]]
    origin: str

    @classmethod
    def choose(cls, config: Config, dataset: Dataset, processes: int, is_held_out: bool = False) -> "Prompts":
        buckets = list(dataset.buckets().values())
        size = max(1, min(config.report_samples, config.images_per_update))
        count = -(-config.report_samples // size)
        shown, others = (Order(buckets, rows, config.seed + 1) for rows in (1, size))
        scored = [others.items(number) for number in range(count)]
        origin = "the validation prompts" if is_held_out else "prompts that were trained on"
        trained = Order(buckets, config.images_per_update, config.seed)
        if not is_held_out and trained.per_epoch - count >= config.steps * processes:
            scored = [trained.items(trained.per_epoch - 1 - number)[:size] for number in range(count)]
            origin = "items of the data that training never reached"
        return cls(dataset, [shown.items(number) for number in range(COLUMNS)], scored, origin)

    @property
    def items(self) -> set[int]:
        return set().union(*self.shown, *self.scored)

    def captions(self, batches: list[list[int]]) -> list[str]:
        return [self.dataset.item(number)[0] for numbers in batches for number in numbers]


class Validation:
    def __init__(self, training: Training, prompts: Prompts) -> None:
        self.training, self.config, self.prompts = training, training.plan.config, prompts
        self.collate = Collator(self.config, training.base, prompts.dataset)
        self.best = Sampler(TEACHER_STEPS, None if self.config.from_scratch else Solver())
        self._teacher_rows: dict[Sampler, list[Tensor]] = {}

    def preview(self, solver: Solver | None = None) -> Image.Image:
        rows, most = {}, STUDENT_STEPS[-1]
        untrained = [] if self.config.from_scratch else [Sampler(most, solver or Solver(multistep=False))]
        for sampler in (self.best, *untrained, *map(Sampler, STUDENT_STEPS)):
            drawn = self.draw(sampler, self.prompts.shown, "shown")
            row = self._teacher_rows.get(sampler) or [pictures[0] for pictures, _ in drawn]
            if sampler.solver:
                self._teacher_rows[sampler] = row
            rows[str(sampler)] = row
        return comparison_picture(rows, self.prompts.captions(self.prompts.shown))

    def write_first_preview(self) -> None:
        """Before any training, so that the user sees at once whether this is their model."""
        with replacing(self.config.folder / "previews" / f"{0:07}.png") as scratch:
            self.preview().save(scratch, "PNG")

    def draw(self, sampler: Sampler, batches: list[list[int]], seeds: str) -> Iterator[tuple[Tensor, float]]:
        """Each batch's pictures, and the seconds that sampling them took, without the VAE."""
        training, net, guidance = self.training, self.training.split_net, self.training.plan.usual_guidance
        for index, numbers in enumerate(batches):
            batch = self.collate(numbers)
            noise = Stream(seeds, index).normal(batch.shape, training.base.device)
            started = time.perf_counter()
            with torch.no_grad(), training.trainer.ema.applied():
                if sampler.solver:
                    latents = sampler.solver.solve(net, noise, batch.conditions, sampler.steps, guidance)
                else:
                    method = self.config.method
                    latents = generate(net, method, noise, batch.conditions, sampler.steps, guidance, index)
            latents.cpu()  # Waits for the device.
            seconds = time.perf_counter() - started
            yield training.base.decode(latents), seconds
