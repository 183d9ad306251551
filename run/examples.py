"""The run's data as the teacher's graph encodes it, and as batches for the model."""

from dataclasses import dataclass
from functools import lru_cache

import torch
from torch import Tensor

from ..host.capture.storing import restored, stored
from ..host.network.denoiser import ComfyDenoiser
from ..samplers.noise import to_device
from ..training.config import Config
from ..training.contract import Batch
from ..training.data.dataset import Dataset, Tensors
from ..training.data.order import Order
from ..training.data.samples import Size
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
    def choose(cls, config: Config, dataset: Dataset, trained: Dataset) -> "Prompts":
        """`dataset` holds `validation`, or else is the one that is `trained` on."""
        buckets = list(dataset.buckets().values())
        size = max(1, min(config.report_samples, config.images_per_update))
        count = -(-config.report_samples // size)
        shown, others = (Order(buckets, rows, config.seed + 1) for rows in (1, size))
        scored = [others.items(number) for number in range(count)]
        order = Order(list(trained.buckets().values()), config.images_per_update, config.seed)
        if dataset is trained and order.per_epoch - count >= config.steps:
            scored = [order.items(order.per_epoch - 1 - number)[:size] for number in range(count)]
        # Repeats and shared captions make twins of items, so what was seen is told by the words.
        seen = {trained.caption(number) for number in order.items_read(config.steps)}
        is_new = not any(dataset.caption(number) in seen for numbers in scored for number in numbers)
        origin = "prompts that training never saw" if is_new else "prompts that were trained on"
        return cls(dataset, [shown.items(number) for number in range(COLUMNS)], scored, origin)

    def captions(self, batches: list[list[int]]) -> list[str]:
        return [self.dataset.caption(number) for numbers in batches for number in numbers]
