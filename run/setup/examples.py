"""The run's data as the teacher's graph encodes it, and as batches for the model."""

from collections.abc import Callable, Sequence
from contextlib import ExitStack, closing
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path

import torch
from torch import Tensor

from ...adapter_file import digest
from ...host.capture.storing import restored, stored
from ...host.network.denoiser import ComfyDenoiser
from ...samplers.noise import to_device
from ...training.config import Config
from ...training.contract import Batch, TeacherPath
from ...training.data.dataset import Cost, Dataset, Tensors
from ...training.data.order import Order
from ...training.data.samples import Size
from ...training.rollouts import RolloutSettings
from ...training.rounds import round_end
from ...training.validation import validation_batches
from ..storage.saves import require_same
from .plan import Plan

COLUMNS = 4
# At most one prompt in so many is kept from training. A model with only a few prompts, such as classes, needs all.
MOST_HELD_OUT, HELD_OUT_EVERY, FEWEST_PROMPTS = 48, 6, 24
# Enough for a model of few prompts to prepare each once. A large model's rows are large, and seldom recur.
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
    """The batches of item numbers that a run is shown and scored on."""

    dataset: Dataset
    shown: list[list[int]]
    scored: list[list[int]]
    origin: str

    @classmethod
    def choose(cls, config: Config, dataset: Dataset, buckets: Buckets, is_new: bool) -> "Prompts":
        size = max(1, min(config.report_samples, config.images_per_update))
        shown, scored = (Order(buckets, rows, config.seed + 1) for rows in (1, size))
        origin = "prompts that training never saw" if is_new else "prompts that were trained on"
        batches = [scored.items(number) for number in range(-(-config.report_samples // size))]
        return cls(dataset, [shown.items(number) for number in range(COLUMNS)], batches, origin)

    def captions(self, batches: list[list[int]]) -> list[str]:
        return [self.dataset.caption(number) for numbers in batches for number in numbers]


@dataclass(frozen=True)
class Data:
    dataset: Dataset
    digests: dict[str, str]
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
        self.prompts.dataset.encode(set().union(*self.prompts.shown))
        return cost


def _held_out_captions(plan: Plan, dataset: Dataset) -> list[str]:
    """In an order that follows from their words alone. A run that learns from the data itself holds none out."""
    captions = {dataset.caption(number) for numbers in dataset.buckets().values() for number in numbers}
    if len(captions) < FEWEST_PROMPTS or not isinstance(plan.config.objective, RolloutSettings):
        return []
    count = min(MOST_HELD_OUT, len(captions) // HELD_OUT_EVERY)
    return sorted(captions - {plan.config.own_prompt}, key=digest)[:count]


def _buckets_where(dataset: Dataset, is_wanted: Callable[[str], bool]) -> Buckets:
    buckets = ([n for n in numbers if is_wanted(dataset.caption(n))] for numbers in dataset.buckets().values())
    return list(filter(None, buckets))


def _batches_read(plan: Plan, dataset: Dataset) -> int:
    """By the end of the coming round. A rollout's batch serves several updates."""
    config, settings = plan.config, plan.config.objective
    end = round_end(plan.saved.step, config.steps) if settings.counts else config.steps
    if isinstance(settings, RolloutSettings) and not (dataset.has_images and dataset.learns_images):
        return -(-end // settings.reuse_of(TeacherPath(plan.teacher.levels, plan.teacher.is_distilled)))
    return end


def check_data(plan: Plan, cache: Path, confine_to: Path | None, stack: ExitStack, quiet: bool) -> Data:
    """Refuses a saved run of other data. Encodes nothing. `stack` closes what it opens."""
    config, encoder = plan.config, GraphEncoder(plan)

    def checked(data: str | None) -> Dataset:
        dataset = Dataset(config.model_copy(update={"data": data}), cache, encoder, plan.teacher.has_own_picture)
        stack.enter_context(closing(dataset)).check(confine_to, quiet)
        return dataset

    dataset = shown = checked(config.data)
    digests = {"data": dataset.digest(), "contents": dataset.contents_digest()}
    require_same(plan.saved, config, plan.user_set_keys, plan.identity | digests)
    if config.validation is not None:
        shown = checked(config.validation)
        dataset.hold_out(shown)
    # The verdict is not given on the prompts that chose the rate and the weights.
    held = _held_out_captions(plan, dataset)
    steering, judging = held[: len(held) // 3], held[len(held) // 3 :]
    trained = _buckets_where(dataset, lambda caption: caption not in held)
    order = Order(trained, config.images_per_update, config.seed)
    steered = Order(
        _buckets_where(dataset, steering.__contains__) or trained, config.images_per_update, config.seed + 2
    )
    validation = [steered.items(number) for number in range(validation_batches(config))]
    items = order.items_read(_batches_read(plan, dataset)).union(*validation)
    if shown is dataset:
        prompts = Prompts.choose(config, dataset, _buckets_where(dataset, judging.__contains__) or trained, bool(held))
    else:
        seen = {dataset.caption(number) for numbers in trained for number in numbers}
        prompts = Prompts.choose(
            config, shown, list(shown.buckets().values()), not _buckets_where(shown, seen.__contains__)
        )
    return Data(dataset, digests, order, validation, items, dataset.heaviest(items), prompts)
