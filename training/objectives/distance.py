"""How far a student's prediction is from the teacher's."""

import torch
from pydantic import Field
from torch import Tensor

from ...samplers.schedule import per_row, velocity_to_data
from ..settings import ObjectiveSettings

SATURATED_SHARE = 0.99
MARGIN = 0.15


class DistanceSettings(ObjectiveSettings):
    huber: float = Field(0.05, ge=0, le=10)
    saturation: float = Field(0.0, ge=0, le=100)


def sample_error(sample: Tensor, target: Tensor, level: Tensor, saturation: float) -> Tensor:
    """`sample - target`, except where the VAE clips the target to pure black or white.

    There any overshoot decodes to the same picture and the least shortfall shows as speckle, so the error is
    one-sided, with a margin for the noise that a jump from `level` leaves behind.
    """
    if not saturation:
        return sample - target
    side = target.sign()
    shortfall = saturation * (1 + MARGIN * level.sqrt()) - side * sample
    return torch.where(target.abs() >= SATURATED_SHARE * saturation, -side * shortfall.clamp(min=0), sample - target)


def jump_error(
    x: Tensor, level: Tensor, velocity: Tensor, target: Tensor, finishes: Tensor, saturation: float
) -> Tensor:
    """The error of a jump's velocity. One that `finishes` lands on a sample, which is judged as a picture."""
    s = per_row(level, x)
    sample, target_sample = velocity_to_data(x, velocity, level), velocity_to_data(x, target, level)
    as_picture = -sample_error(sample, target_sample, s, saturation) / s
    return torch.where(per_row(finishes, x), as_picture, velocity - target)


def loss_gradient(error: Tensor, huber: float) -> Tensor:
    """Of the mean squared error, or with `huber` of the pseudo-Huber loss, which turns linear beyond that size."""
    return (error / (error.square() + huber**2).sqrt() if huber else 2 * error) / error.numel()
