"""Opens a run's data, and collates its encoded items into batches for the model."""

from functools import lru_cache
from pathlib import Path

import torch

from ...samplers.noise import to_device
from ...training.config import Config
from ...training.contract import Batch
from ...training.data.dataset import Dataset
from ...training.data.images import Size
from .base import Base
from .conditioning import make_row


def open_dataset(
    config: Config, base: Base, cache: Path, confine_to: Path | None = None, quiet: bool = False
) -> Dataset:
    """Checked, and not yet encoded."""
    dataset = Dataset(config, cache, base.encoder.version, config.sizes)
    try:
        dataset.check(confine_to, quiet=quiet)
    except BaseException:
        dataset.close()
        raise
    return dataset


class Collator:
    def __init__(self, config: Config, base: Base, dataset: Dataset) -> None:
        self.config, self.base, self.dataset = config, base, dataset
        self._text = lru_cache(maxsize=64)(dataset.text)

    def __call__(self, numbers: list[int]) -> Batch:
        model, family = self.base.model, self.base.family
        rows, latents, negative = [], [], self._text(self.config.negative_prompt)
        for caption, size, pictures in map(self.dataset.item, numbers):
            latent = pictures.get("latent")
            shape = tuple(latent.shape) if latent is not None else self._empty_shape(size)
            rows.append(make_row(model, family, self._text(caption), negative, pictures, shape))
            latents += [] if latent is None else [latent]
        data = to_device(model.process_latent_in(torch.cat(latents)), self.base.device) if latents else None
        return Batch(rows, (len(rows), *shape[1:]), data)

    def _empty_shape(self, size: Size) -> tuple[int, ...]:
        family, latent_format = self.base.family, self.base.model.latent_format
        frames = ((self.config.frames - 1) // family.time_scale + 1,) if latent_format.latent_dimensions == 3 else ()
        width, height = (side // family.latent_scale for side in size)
        return (1, latent_format.latent_channels, *frames, height, width)
