"""The run's data as the teacher's graph encodes it, and as batches for the model."""

from contextlib import ExitStack, closing
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path

import torch
from torch import Tensor

from ...host.capture.storing import restored, stored
from ...host.network.denoiser import ComfyDenoiser
from ...samplers.noise import to_device
from ...training.config import Config
from ...training.contract import Batch
from ...training.data.dataset import Cost, Dataset, Tensors
from ...training.data.order import Order
from ...training.data.samples import Size
from ..storage.saves import require_same
from .plan import Plan

COLUMNS = 4
# Enough for a model of few prompts to prepare each once. A large model's rows are large, and seldom recur.
ROWS_KEPT = 16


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
    def choose(cls, config: Config, dataset: Dataset, trained: Dataset, order: Order) -> "Prompts":
        """`dataset` holds `validation`, or else is the one that is `trained` on, in `order`."""
        buckets = list(dataset.buckets().values())
        size = max(1, min(config.report_samples, config.images_per_update))
        count = -(-config.report_samples // size)
        shown, others = (Order(buckets, rows, config.seed + 1) for rows in (1, size))
        scored = [others.items(number) for number in range(count)]
        if dataset is trained and order.per_epoch - count >= config.steps:
            scored = [order.items(order.per_epoch - 1 - number)[:size] for number in range(count)]
        # Repeats and shared captions make twins of items, so what was seen is told by the words.
        seen = {trained.caption(number) for number in order.items_read(config.steps)}
        is_new = not any(dataset.caption(number) in seen for numbers in scored for number in numbers)
        origin = "prompts that training never saw" if is_new else "prompts that were trained on"
        return cls(dataset, [shown.items(number) for number in range(COLUMNS)], scored, origin)

    def captions(self, batches: list[list[int]]) -> list[str]:
        return [self.dataset.caption(number) for numbers in batches for number in numbers]


@dataclass(frozen=True)
class Data:
    dataset: Dataset
    digests: dict[str, str]
    order: Order
    items: set[int]
    """Those that the run is long enough to read."""
    heaviest: int
    prompts: Prompts

    def encode(self, is_trial: bool) -> Cost:
        """A trial encodes only the few items that it trains on, and returns what all would take."""
        cost = self.dataset.encoding_cost(self.items) if is_trial else Cost(0, 0)
        self.dataset.encode({self.heaviest, *self.order.items(0)} if is_trial else self.items)
        self.prompts.dataset.encode(set().union(*self.prompts.shown))
        return cost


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
    order = Order(list(dataset.buckets().values()), config.images_per_update, config.seed)
    items = order.items_read(config.steps)
    return Data(dataset, digests, order, items, dataset.heaviest(items), Prompts.choose(config, shown, dataset, order))
