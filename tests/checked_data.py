"""A checked data set with no model behind it."""

from fewstep.training.config_file import build_config
from fewstep.training.data.dataset import Dataset


def checked(data, *, confine_to=None, sizes=(), cache_at=":memory:", version="v1", **settings):
    values = {"method": "flash", "model": "m", "data": str(data), "output": "o", "resolution": 64} | settings
    dataset = Dataset(build_config(values), cache_at, version, sizes)
    dataset.check(confine_to, quiet=True)
    return dataset


def captions(data, **options):
    """Sorted, and without the negative prompt."""
    return sorted(list(checked(data, **options).captions())[1:])
