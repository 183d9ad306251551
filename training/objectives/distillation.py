"""What Shortcut and Flash share: the student learns given jumps of the teacher's, under up to five losses."""

from collections import defaultdict
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, field, replace
from typing import Annotated, ClassVar, Literal, Protocol

import torch
from torch import Tensor

from ...samplers.noise import RowStreams, Stream, Streams, to_device
from ...samplers.schedule import velocity_to_data
from ..contract import ONE_PASS, Condition, Denoiser, Losses, Passes, TrainedNetwork, pick, rows_where, take
from ..microbatches import own_parts
from ..rollouts import RolloutSettings
from ..settings import PerPhase, Word, phase_of
from .losses import DistanceSettings, WeightedSum, channel_means, distance, even_weights, perceptual_loss
from .realism import Realism, RealismSettings, Samples
from .saturation import one_sided_target, visible


class DistillationSettings(DistanceSettings, RealismSettings, RolloutSettings):
    perceptual: PerPhase = (3.0, 3.0, 3.0, 3.0)
    balance: bool = True
    placement: Annotated[Literal["fitted", "even"], Word] = "fitted"

    evens_rows: ClassVar[bool] = False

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
    correct: Callable[[Tensor, slice], Tensor] = field(default=lambda data, _rows: data)
    """What the sampler makes of the student's prediction for some rows."""

    @property
    def finishes(self) -> Tensor:
        return self.size == self.level

    def __getitem__(self, rows: slice) -> "Jumps":
        return replace(self, **{name: value[rows] for name, value in vars(self).items() if name != "correct"})


class DrawJumps(Protocol):
    def __call__(self, step: int, phase: int, stream: Stream) -> Jumps: ...


def jump_weights(net: Denoiser, jumps: Jumps) -> Tensor:
    """An epsilon model's gradient grows with its sigma. This keeps rows above `max_sigma` from drowning the rest."""
    if net.placement.max_sigma is None:
        return torch.ones_like(jumps.level)
    return (net.placement.max_sigma / net.schedule.to_sigma(net.placement.call_level(jumps.level, jumps.size))).clamp(
        max=1
    )


@dataclass(frozen=True)
class Distillation:
    net: Denoiser
    settings: DistillationSettings
    draw_jumps: DrawJumps
    realism: Realism
    streams: Streams

    def auxiliary_networks(self) -> dict[str, TrainedNetwork]:
        return self.realism.auxiliary_networks()

    def backward(self, step: int, progress: float, passes: Passes = ONE_PASS) -> Losses:
        phase = phase_of(progress)
        stream = self.streams("distillation", step)
        jumps, shares = self.draw_jumps(step, phase, stream), defaultdict(list)
        for rows in own_parts(len(jumps.level), passes.images):
            for name, share in self._backward_pass(jumps, rows, step, phase, stream, passes.loss_scale).items():
                shares[name].append(share)
        return {name: torch.stack(parts).sum() for name, parts in shares.items()}

    def _backward_pass(
        self, update: Jumps, rows: slice, step: int, phase: int, stream: Stream, loss_scale: float
    ) -> Losses:
        """L = distil + colour + perceptual + adversarial + dmd, weighted: Flash Diffusion's sum with two more terms.

        Each loss is a mean over the update's rows that it applies to. This returns the share of `rows` in it.
        """
        net, settings = self.net, self.settings
        jumps, places = update[rows], torch.arange(len(update.level))[rows]
        velocity = net.velocity("student", jumps.x, jumps.level, jumps.conditions, jumps.guidance, jumps.size)
        data = update.correct(velocity_to_data(jumps.x, velocity, jumps.level), rows)
        total = WeightedSum(data, settings.balance, loss_scale)
        prediction, other_losses = total.prediction, {}

        def samples_among(chosen: Tensor) -> tuple[Samples, float]:
            own = rows_where(chosen[rows])
            latents = visible(take(prediction, own), settings.saturation)
            samples = Samples(latents, pick(jumps.conditions, own), jumps.guidance[own], jumps.size[own], places[own])
            return samples, len(own) / int(chosen.sum())

        target = one_sided_target(prediction, jumps.target, jumps.level, jumps.finishes, settings.saturation)
        weights, share = to_device(jump_weights(net, jumps), net.device), len(places) / len(update.level)
        if settings.evens_rows and settings.balance:
            weights = weights * even_weights(prediction, target, settings.huber)
        total.add("distil", share * (weights * distance(prediction, target, settings.huber)).mean())
        if weight := settings.colour:
            total.add("colour", share * channel_means(prediction - target).square().mean(), weight)
        if weight := settings.perceptual[phase]:
            streams = RowStreams(stream, "perceptual", places)
            total.add("perceptual", share * perceptual_loss(net, prediction, target, jumps.conditions, streams), weight)
        if (weight := settings.adversarial[phase]) and jumps.finishes.any():
            samples, share = samples_among(update.finishes)
            loss, discriminator_loss = self.realism.adversarial_losses(samples, step, stream)
            total.add("adversarial", share * loss, weight)
            other_losses["discriminator"] = share * discriminator_loss
        if (weight := settings.dmd[phase]) and jumps.matched.any():
            samples, share = samples_among(update.matched)
            loss, critic_loss = self.realism.distribution_matching_losses(samples, stream)
            total.add("dmd", share * loss, weight)
            other_losses |= {} if critic_loss is None else {"critic": share * critic_loss}

        for loss in other_losses.values():
            (loss * loss_scale).backward()
        total.backward()
        return total.losses | {name: loss.detach() for name, loss in other_losses.items()}


def all_finishing(draw_jumps: DrawJumps) -> DrawJumps:
    """The costliest draw, in which every row meets the discriminator and the critic."""

    def draw(step: int, phase: int, stream: Stream) -> Jumps:
        jumps = draw_jumps(step, phase, stream)
        return replace(jumps, size=jumps.level, matched=torch.ones_like(jumps.matched))

    return draw
