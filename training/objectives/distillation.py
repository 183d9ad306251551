"""What Shortcut and Flash share: the student learns given jumps of the teacher's, under up to four losses."""

from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from typing import Annotated, Literal, Protocol

import torch
from torch import Tensor

from ...samplers.noise import Stream, Streams
from ...samplers.schedule import velocity_to_data
from ..contract import Condition, Denoiser, Losses, TrainedNetwork, pick, rows_where
from ..settings import PerPhase, Word, phase_of
from ..teacher import RolloutSettings
from .losses import DistanceSettings, WeightedSum, distance, perceptual_loss
from .realism import Realism, RealismSettings, Samples
from .saturation import one_sided_target, visible


class DistillationSettings(DistanceSettings, RealismSettings, RolloutSettings):
    perceptual: PerPhase = (3.0, 3.0, 3.0, 3.0)
    balance: bool = True
    placement: Annotated[Literal["fitted", "even"], Word] = "fitted"

    @property
    def fits_placement(self) -> bool:
        return self.placement == "fitted"

    def work_in(self, phase: int) -> Hashable:
        return bool(self.perceptual[phase]), bool(self.adversarial[phase]), bool(self.dmd[phase])


@dataclass(frozen=True)
class Jumps:
    """A jump per row, from `x` at `level` down by `size`. A size of zero asks for the plain velocity."""

    x: Tensor
    level: Tensor
    size: Tensor
    conditions: Sequence[Condition]
    guidance: Tensor
    target: Tensor
    """The data that the teacher's jump points at. For a jump to the end, that is its sample."""
    matched: Tensor
    """The rows whose samples DMD judges."""

    @property
    def finishes(self) -> Tensor:
        return self.size == self.level


class DrawJumps(Protocol):
    def __call__(self, micro_step: int, phase: int, stream: Stream) -> Jumps: ...


def jump_weights(net: Denoiser, jumps: Jumps) -> Tensor:
    """An epsilon model's gradient grows with its sigma. This keeps rows above its reach from drowning the rest."""
    if net.placement.reach is None:
        return torch.ones_like(jumps.level)
    return (net.placement.reach / net.schedule.to_sigma(net.placement.call_level(jumps.level, jumps.size))).clamp(max=1)


@dataclass(frozen=True)
class Distillation:
    net: Denoiser
    settings: DistillationSettings
    draw_jumps: DrawJumps
    realism: Realism
    streams: Streams

    def auxiliary_networks(self) -> dict[str, TrainedNetwork]:
        return self.realism.auxiliary_networks()

    def backward(self, micro_step: int, progress: float) -> Losses:
        """L = distil + perceptual + adversarial + dmd, weighted by phase: Flash Diffusion's sum with one more term."""
        net, settings, phase = self.net, self.settings, phase_of(progress)
        stream = self.streams("distillation", micro_step)
        jumps = self.draw_jumps(micro_step, phase, stream)
        velocity = net.velocity("student", jumps.x, jumps.level, jumps.conditions, jumps.guidance, jumps.size)
        total = WeightedSum(velocity_to_data(jumps.x, velocity, jumps.level), settings.balance)
        prediction, other_losses = total.prediction, {}

        target = one_sided_target(prediction, jumps.target, jumps.level, jumps.finishes, settings.saturation)
        weights = jump_weights(net, jumps).to(net.device, non_blocking=True)
        total.add("distil", (weights * distance(prediction, target, settings.huber)).mean())
        if weight := settings.perceptual[phase]:
            total.add("perceptual", perceptual_loss(net, prediction, target, jumps.conditions, stream), weight)
        if (weight := settings.adversarial[phase]) and jumps.finishes.any():
            samples = self._samples(prediction, jumps, jumps.finishes)
            loss, other_losses["discriminator"] = self.realism.adversarial_losses(samples, micro_step, stream)
            total.add("adversarial", loss, weight)
        if (weight := settings.dmd[phase]) and jumps.matched.any():
            samples = self._samples(prediction, jumps, jumps.matched)
            loss, critic_loss = self.realism.distribution_matching_losses(samples, stream)
            total.add("dmd", loss, weight)
            other_losses |= {} if critic_loss is None else {"critic": critic_loss}

        for loss in other_losses.values():
            loss.backward()
        total.backward()
        return total.losses | {name: loss.detach() for name, loss in other_losses.items()}

    def _samples(self, prediction: Tensor, jumps: Jumps, chosen: Tensor) -> Samples:
        rows = rows_where(chosen)
        latents = visible(prediction[rows], self.settings.saturation)
        return Samples(latents, pick(jumps.conditions, rows), jumps.guidance[rows], jumps.size[rows])
