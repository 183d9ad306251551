"""The run's data as the teacher's graph encodes it, and as batches for the model."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path

import torch
from torch import Tensor

from ...adapter_file import digest
from ...files import Tensors
from ...host.capture.storing import restored, stored
from ...host.network.denoiser import ComfyDenoiser
from ...samplers.noise import to_device
from ...training.contract import Batch, TeacherPath
from ...training.data.dataset import Cost, Dataset
from ...training.data.order import Order
from ...training.data.samples import Size
from ...training.rollouts import RolloutSettings
from ...training.rounds import round_end
from ...training.validation import validation_batches
from .plan import Plan

COLUMNS, MOST_JUDGED = 4, 64
# At most one prompt in so many is kept from training. A model with only a few prompts, such as classes, needs all.
MOST_HELD_OUT, HELD_OUT_EVERY, FEWEST_PROMPTS = 48, 6, 24
# Prepared examples that stay in memory. That is all of a short prompt list, and a long one's seldom recur.
ROWS_KEPT = 16
Buckets = Sequence[Sequence[int]]


@dataclass(frozen=True)
class GraphEncoder:
    plan: Plan

    @property
    def version(self) -> str:
        return f"{self.plan.teacher.digest(of_examples=True)} {self.plan.dtype}"

    def encode_example(self, caption: str, size: Size, pictures: Tensors) -> Tensors:
        return stored(self.plan.teacher.example(caption, size, pictures), self.plan.teacher.own, self.plan.dtype)

    @torch.no_grad()
    def encode_image(self, image: Tensor) -> Tensors:
        return {"latent": self.plan.teacher.vae.encode(image[None]).float()}


class Collator:
    def __init__(self, plan: Plan, net: ComfyDenoiser, dataset: Dataset) -> None:
        self.net, self.dataset = net, dataset
        self._row = lru_cache(ROWS_KEPT)(lambda key: net.row(restored(dataset.read(key), plan.teacher.own)))

    def __call__(self, numbers: list[int]) -> Batch:
        keys = [self.dataset.keys(number) for number in numbers]
        rows, data = [self._row(example) for example, _ in keys], None
        if latents := [self.dataset.read(image)["latent"] for _, image in keys if image]:
            data = to_device(self.net.model.process_latent_in(torch.cat(latents)), self.net.device)
        shape = (len(rows), *rows[0].latent.shape[1:])
        # A graph may scale its picture, and the teacher's own samples then stand in.
        return Batch(rows, shape, data if data is not None and data.shape == shape else None)


@dataclass(frozen=True)
class Prompts:
    """The items that a run is judged on. Its previews show the first few."""

    dataset: Dataset
    judged: list[int]
    are_held_out: bool

    @property
    def shown(self) -> list[int]:
        return (self.judged * COLUMNS)[:COLUMNS]


@dataclass(frozen=True)
class Data:
    dataset: Dataset
    order: Order
    validation: list[list[int]]
    """The batches that steer the run."""
    items: set[int]
    """Those that the coming round reads."""
    heaviest: int
    prompts: Prompts

    def encode(self, is_trial: bool) -> Cost:
        """A trial encodes only the few items that it trains on, and returns what all would take."""
        cost = self.dataset.encoding_cost(self.items) if is_trial else Cost(0, 0)
        self.dataset.encode({self.heaviest, *self.order.items(0)} if is_trial else self.items)
        self.prompts.dataset.encode(self.prompts.shown)
        return cost


def _captions(dataset: Dataset) -> set[str]:
    return {item.caption for item in dataset.items}


def _held_out_captions(plan: Plan, dataset: Dataset) -> list[str]:
    """In an order that follows from their words alone. A run that learns from the data itself holds none out."""
    captions = _captions(dataset)
    if len(captions) < FEWEST_PROMPTS or not isinstance(plan.config.objective, RolloutSettings):
        return []
    count = min(MOST_HELD_OUT, len(captions) // HELD_OUT_EVERY)
    return sorted(captions - {plan.config.own_prompt}, key=digest)[:count]


def _buckets_of(dataset: Dataset, captions: Collection[str]) -> Buckets:
    """The numbers of the items that have one of these captions, by size."""
    buckets = ([n for n in numbers if dataset.caption(n) in captions] for numbers in dataset.buckets().values())
    return list(filter(None, buckets))


def _batches_read(plan: Plan, dataset: Dataset) -> int:
    """By the end of the coming round. A rollout's batch serves several updates."""
    config, settings = plan.config, plan.config.objective
    end = round_end(plan.saved.step, config.steps) if settings.counts else config.steps
    if isinstance(settings, RolloutSettings) and not (dataset.has_images and dataset.learns_images):
        return -(-end // settings.reuse_of(TeacherPath(plan.teacher.levels, plan.teacher.is_distilled)))
    return end


def read_dataset(plan: Plan, data: str | None, cache: Path, confine_to: Path | None, quiet: bool) -> Dataset:
    config = plan.config.model_copy(update={"data": data})
    dataset = Dataset(config, cache, GraphEncoder(plan), plan.teacher.has_own_picture)
    dataset.check(confine_to, quiet)
    return dataset


def split_data(plan: Plan, dataset: Dataset, shown: Dataset | None) -> Data:
    """Parts the prompts into those that train, that steer the run, and that judge it. `shown` is the user's choice."""
    config, held = plan.config, _held_out_captions(plan, dataset)
    # The verdict is not given on the prompts that chose the rate and the weights.
    steering, judging = set(held[: len(held) // 3]), _captions(shown) if shown else set(held[len(held) // 3 :])
    trained = _captions(dataset) - steering - judging or _captions(dataset) - steering
    order = Order(_buckets_of(dataset, trained), config.images_per_update, config.seed)
    steered = Order(_buckets_of(dataset, steering or trained), config.images_per_update, config.seed + 2)
    validation = [steered.items(number) for number in range(validation_batches(config))]
    items = order.items_read(_batches_read(plan, dataset)).union(*validation)
    judged = Order(_buckets_of(shown or dataset, judging or trained), 1, config.seed + 1)
    numbers = [judged.items(draw)[0] for draw in range(min(MOST_JUDGED, judged.per_epoch))]
    prompts = Prompts(shown or dataset, numbers, are_held_out=trained.isdisjoint(judging or trained))
    return Data(dataset, order, validation, items, dataset.heaviest(items), prompts)
