"""The two sampling rules, over a model that maps (x, level, next level) to its prediction of the data."""

from collections.abc import Callable
from itertools import pairwise

from torch import Tensor

from .corrections import corrected
from .schedule import add_noise

Predict = Callable[[Tensor, Tensor, Tensor], Tensor]


def sample_shortcut(
    predict: Predict, x: Tensor, levels: Tensor, corrections: Tensor | None = None, kept: Tensor | float = 0.0
) -> Tensor:
    """One jump per step, x - d g with g = (x - data) / s. For a model that ignores the jump, this is Euler."""
    data = None
    for step, (level, next_level) in enumerate(pairwise(levels)):
        before, data = data, predict(x, level, next_level)
        if corrections is not None:
            data = corrected(data, before, corrections[step], kept)
        x = data + float(next_level / level) * (x - data)
    return x


def sample_flash(
    predict: Predict, x: Tensor, levels: Tensor, fresh_noise: Callable[[Tensor], Tensor], noise_scale: float = 1.0
) -> Tensor:
    """Predict the data, then noise it afresh to the next level."""
    for level, next_level in pairwise(levels):
        x = predict(x, level, next_level)
        if next_level > 0:
            x = add_noise(x, noise_scale * fresh_noise(x), next_level.to(x.dtype))
    return x
