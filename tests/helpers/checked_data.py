"""A checked data set with no model behind it."""

import tempfile
from collections import Counter
from pathlib import Path

import torch
from fewstep.training.config_file import build_config
from fewstep.training.data.dataset import Dataset


class Encoder:
    def __init__(self, version="v1", before_each=lambda: None):
        self.version, self.calls, self.before_each = version, Counter(), before_each

    def encode_example(self, caption, size, pictures):
        self.before_each()
        self.calls["prompts"] += 1
        return {"embedding": torch.full((25_000,), float(len(caption)))}

    def encode_image(self, image):
        self.before_each()
        self.calls["images"] += 1
        return {"latent": image.mean()}


def checked(data, *, confine_to=None, cache_at=None, encoder=None, **settings):
    values = {"method": "flash", "model": "m", "data": str(data), "output": "o", "resolution": 64} | settings
    scratch = tempfile.TemporaryDirectory()
    dataset = Dataset(build_config(values), cache_at or Path(scratch.name), encoder or Encoder())
    dataset.scratch = scratch  # Removed with the data set.
    dataset.check(confine_to, quiet=True)
    return dataset


def captions_in(dataset):
    """Each once, sorted."""
    return sorted({dataset.caption(number) for number in range(1, len(dataset) + 1)})


def captions(data, **options):
    return captions_in(checked(data, **options))
