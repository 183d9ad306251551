"""Previews and the closing report: teacher and student on fixed seeds."""

from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path
from statistics import fmean
from typing import Literal

import torch
from PIL import Image
from torch import Tensor
from tqdm import tqdm

from ...adapter_file import Method
from ...errors import FewStepError
from ...evaluation.metrics import ClipScore, Dino, frechet_distance, judged_size
from ...evaluation.pictures import comparison_picture, steps_label
from ...evaluation.report import write_report
from ...files import PICTURE_NAME, REPORT_NAME, replacing
from ...samplers.noise import Stream
from ...training.config import Config
from ...training.data.dataset import Dataset
from ...training.data.order import Order
from ...training.generate import generate
from ...training.saves import History
from .assembly import Training

TEACHER_STEPS = 32
STUDENT_STEPS = (1, 2, 4)
COLUMNS = 4

Sampler = tuple[Method | Literal["teacher"], int]


def shown_batches(config: Config, dataset: Dataset) -> list[list[int]]:
    return _batches(config, dataset, COLUMNS, 1)


def scored_batches(config: Config, dataset: Dataset) -> list[list[int]]:
    size = min(config.report_samples, config.batch_size)
    return _batches(config, dataset, -(-config.report_samples // size), size) if size else []


def _batches(config: Config, dataset: Dataset, count: int, size: int) -> list[list[int]]:
    order = Order(list(dataset.buckets().values()), size, config.seed + 1)
    return [order.items(number) for number in range(count)]


class Validation:
    def __init__(self, training: Training) -> None:
        self.training, self.config = training, training.plan.config
        self.clip_score = ClipScore(self.config.clip_model) if self.config.clip_model else None
        method = self.config.method
        self.best: Sampler = (method if self.config.from_scratch else "teacher", TEACHER_STEPS)
        few_steps: list[Sampler] = [] if self.config.from_scratch else [("teacher", 4)]
        self.samplers: list[Sampler] = [self.best, *few_steps, *((method, steps) for steps in STUDENT_STEPS)]
        self._teacher_rows: dict[Sampler, list[Tensor]] = {}
        self.columns = shown_batches(self.config, training.dataset)

    def preview(self) -> Image.Image:
        rows = {}
        for sampler in self.samplers:
            row = self._teacher_rows.get(sampler) or [
                part[0] for part in self._generate(sampler, self.columns, "shown")
            ]
            if sampler[0] == "teacher":
                self._teacher_rows[sampler] = row
            rows[_label(sampler)] = row
        return comparison_picture(rows, self._captions(self.columns))

    def write_first_preview(self) -> None:
        """Before any training, so that the user sees at once whether this is their model."""
        path = self.config.folder / "previews" / f"{0:07}.png"
        path.parent.mkdir(exist_ok=True)
        with replacing(path) as scratch:
            self.preview().save(scratch, "PNG")

    def write_report(self, history: History) -> Path:
        picture = self.preview()
        with replacing(self.config.folder / PICTURE_NAME) as scratch:
            picture.save(scratch, "PNG")
        try:
            scores, note = self._scores()
        except FewStepError as error:
            scores, note = {}, f"Not measured. {error}"
        path = self.config.folder / REPORT_NAME
        write_report(path, self.config.flat(), history, picture, self._captions(self.columns), scores, note)
        return path

    def _scores(self) -> tuple[dict[str, dict[str, float]], str]:
        if self.config.report_samples < 2:
            return {}, "Not measured: report_samples is below 2."
        batches = scored_batches(self.config, self.training.dataset)
        dino = Dino(judged_size(self.config.resolution), self.training.base.device)
        reference = dino.of_all(self._generate(self.best, batches, "reference"))
        scores: dict[str, dict[str, float]] = defaultdict(dict)
        for sampler in tqdm(self.samplers, "Scoring"):
            features, agreement = [], []
            for numbers, pictures in zip(batches, self._generate(sampler, batches, "scored"), strict=True):
                features.append(dino(pictures))
                agreement += self.clip_score(pictures, self._captions([numbers])) if self.clip_score else []
            scores[_label(sampler)]["FD-DINOv2"] = frechet_distance(torch.cat(features), reference)
            if agreement:
                scores[_label(sampler)]["CLIP score"] = fmean(agreement)
        return scores, (
            f"FD-DINOv2 of {len(reference)} samples of training prompts, against as many of the first row's on other "
            "seeds. Lower is better. Few samples inflate every figure, so read each against the first row."
        )

    def _captions(self, batches: list[list[int]]) -> list[str]:
        return [self.training.dataset.item(number)[0] for numbers in batches for number in numbers]

    def _generate(self, sampler: Sampler, batches: list[list[int]], seeds: str) -> Iterator[Tensor]:
        training, (who, steps) = self.training, sampler
        for index, numbers in enumerate(batches):
            batch = training.collate(numbers)
            noise = Stream(seeds, index).normal(batch.shape, training.base.device)
            with training.trainer.ema.applied():
                latents = generate(training.net, who, noise, batch.conditions, steps, training.plan.usual_guidance)
            yield training.base.decode(latents)


def _label(sampler: Sampler) -> str:
    return steps_label("Teacher" if sampler[0] == "teacher" else "Student", sampler[1])
