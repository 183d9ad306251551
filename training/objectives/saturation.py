"""A latent that is the picture itself, as the demo's is: its VAE clips at black and white.

Any overshoot there decodes to the same picture, while the least shortfall shows as speckle. A learnt VAE has no such
bound. Its `bound` is zero, and both functions then change nothing.
"""

import torch
from torch import Tensor

from ...samplers.schedule import per_row

SATURATED_SHARE = 0.99
MARGIN = 0.15


def visible(sample: Tensor, bound: float) -> Tensor:
    return sample.clamp(-bound, bound) if bound else sample


def one_sided_target(sample: Tensor, target: Tensor, level: Tensor, finishes: Tensor, bound: float) -> Tensor:
    """Where a finished `target` is clipped, asks only to pass it, by a margin for the noise of a jump from `level`."""
    if not bound:
        return target
    side, least = target.sign(), bound * (1 + MARGIN * per_row(level, target).sqrt())
    clipped = per_row(finishes, target) & (target.abs() >= SATURATED_SHARE * bound)
    return torch.where(clipped, side * torch.maximum(side * sample.detach(), least), target)
