"""The losses that compare a prediction with its target, and the weighted sum that the student descends."""

from collections.abc import Sequence

import torch
from einops import reduce
from pydantic import Field
from torch import Tensor
from torch.nn.functional import normalize

from ...samplers.noise import RowStreams
from ...samplers.schedule import add_noise, per_row
from ..contract import Condition, Denoiser, Losses
from ..settings import ObjectiveSettings

# The teacher never saw clean latents. This much noise is within its training, and hides almost nothing.
PERCEPTUAL_LEVEL = 0.2
# Of the median channel's deviation, so that a channel that never varies is not blown up.
LEAST_DEVIATION = 0.1


class DistanceSettings(ObjectiveSettings):
    huber: float = Field(0.05, ge=0, le=10)
    saturation: float = Field(0.0, ge=0, le=100)


def row_means(values: Tensor) -> Tensor:
    return reduce(values, "rows ... -> rows", "mean")


def channel_means(latents: Tensor) -> Tensor:
    """Each row's overall colour and brightness, shaped to broadcast over it."""
    return latents.mean(tuple(range(2, latents.ndim)), keepdim=True)


def distance(prediction: Tensor, target: Tensor, huber: float) -> Tensor:
    """Each row's mean squared error, or with `huber` its pseudo-Huber loss, which turns linear beyond that size."""
    squares = (prediction - target).square()
    return row_means((squares + huber**2).sqrt() - huber if huber else squares)


def even_weights(prediction: Tensor, target: Tensor, huber: float) -> Tensor:
    """Give each row's `distance` a gradient of about one length. Short steps have small errors, but they add up."""
    errors = (prediction - target).detach()
    slopes = errors / (errors.square() + huber**2).sqrt() if huber else 2 * errors
    return 0.5 / (row_means(slopes.square()).sqrt() + 0.01)


def feature_distance(found: Tensor, wanted: Tensor) -> Tensor:
    """Each channel is first standardised over the wanted picture: a few are thousands in a DiT (arXiv 2505.18584)."""
    found, wanted = found.flatten(2), wanted.flatten(2)
    if wanted.shape[2] > 1:
        deviation, mean = torch.std_mean(wanted, 2, keepdim=True)
        deviation = (deviation + LEAST_DEVIATION * deviation.sort(1).values[:, wanted.shape[1] // 2, None]).clamp(
            min=1e-12
        )
        found, wanted = (found - mean) / deviation, (wanted - mean) / deviation
    return (normalize(found) - normalize(wanted)).square().sum(1).mean()


def perceptual_loss(
    net: Denoiser, prediction: Tensor, target: Tensor, conditions: Sequence[Condition], streams: RowStreams
) -> Tensor:
    """LPIPS (Zhang et al., arXiv 1801.03924, eq. 1) with equal weights, on the frozen teacher's own hidden states."""
    level = torch.full((len(target),), PERCEPTUAL_LEVEL).clamp(float(net.path.levels[-1]), float(net.path.levels[0]))
    noise = net.schedule.noise_scale * streams.normal_like(target)
    with torch.no_grad():
        wanted = net.features(add_noise(target, noise, level), level, conditions)
    found = net.features(add_noise(prediction, noise, level), level, conditions)
    return torch.stack([feature_distance(*pair) for pair in zip(found, wanted, strict=True)]).mean()


class WeightedSum:
    """The student's loss: the distillation loss, plus weighted terms, all functions of `prediction`.

    Each term is differentiated as it is added, so that only one pass of the teacher is held in memory at a time.
    """

    def __init__(self, output: Tensor, balance: bool, loss_scale: float = 1.0) -> None:
        self.prediction = output.detach().requires_grad_()
        self.losses: Losses = {}
        self._output, self._balance, self._loss_scale = output, balance, loss_scale
        self._gradients: list[Tensor] = []

    def add(self, name: str, loss: Tensor, weight: float = 1.0) -> None:
        """The distillation loss comes first.

        A term's raw size depends on the model and the latent. So with `balance`, each image's weight is what makes
        the term's gradient `weight` times as long as the distillation's (Esser et al., arXiv 2012.09841, eq. 7).
        """
        (gradient,) = torch.autograd.grad(loss * self._loss_scale, self.prediction)
        if self._balance and self._gradients:
            own, first = (part.flatten(1).norm(dim=1) for part in (gradient, self._gradients[0]))
            gradient = gradient / per_row(own.clamp(min=1e-20), gradient) * per_row(first, gradient)
        self._gradients.append(weight * gradient)
        self.losses[name] = loss.detach()

    def backward(self) -> None:
        self._output.backward(torch.stack(self._gradients).sum(0))
