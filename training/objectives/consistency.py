"""The Shortcut paper's objective (Frans et al., arXiv 2410.12557): one jump equals two of half the size."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass

import torch
from pydantic import Field, field_validator
from torch import Tensor

from ...samplers.noise import Stream, Streams, to_device
from ...samplers.schedule import (
    FINEST_STEPS,
    add_noise,
    data_to_velocity,
    embedded_jump,
    euler_step,
    path_velocity,
    per_row,
    velocity_to_data,
)
from ..contract import (
    ONE_PASS,
    Condition,
    Denoiser,
    GuidanceRange,
    Losses,
    Passes,
    RealLatents,
    Role,
    TrainedNetwork,
    drop_captions,
    pick,
    put,
    rows_where,
    span_of,
    take,
)
from ..microbatches import backward_mean
from ..rollouts import RolloutSettings, guided_velocity
from ..settings import Targets
from .flow import LOWEST_POSITION, FlowSettings
from .losses import DistanceSettings, distance
from .saturation import one_sided_target

HALVINGS = FINEST_STEPS.bit_length() - 1
# Of a distilled model's plain rows, and of those in turn.
UNGUIDED_SHARE, NEGATIVE_SHARE = 0.25, 0.5


class ConsistencySettings(DistanceSettings, RolloutSettings):
    """Distils a teacher, whose rollouts stand in for images when the data is prompts alone."""

    consistency_share: float = Field(0.25, gt=0, lt=1)


class ScratchSettings(DistanceSettings, FlowSettings):
    """Has no teacher: the plain rows are flow matching."""

    targets: Targets = "paper"
    consistency_share: float = Field(0.6, gt=0, lt=1)

    @field_validator("targets")
    @classmethod
    def _require_paper(cls, targets: str) -> str:
        if targets != "paper":
            raise ValueError("targets: from scratch there is no teacher to roll out. Use targets: paper")
        return targets


def draw_dyadic_jumps(stream: Stream, count: int) -> tuple[Tensor, Tensor]:
    """Start positions and widths of 1, 1/2, ..., 1/128, drawn per row so that any batch size sees them all."""
    steps = 2.0 ** stream.choice(torch.ones(HALVINGS + 1), count)
    return 1 - (stream.uniform(count) * steps).floor() / steps, 1 / steps


@torch.no_grad()
def two_jumps(
    net: Denoiser, x: Tensor, start: Tensor, width: Tensor, conditions: Sequence[Condition], guidance: Tensor
) -> Tensor:
    """The student's mean velocity over the two halves of a jump, with the guidance held fixed."""
    top, middle, bottom = (net.schedule.level(start - part * width) for part in (0, 0.5, 1))
    first = net.velocity("student", x, top, conditions, guidance, embedded_jump(net.schedule, top, middle))
    halfway = euler_step(x, first, top - middle)
    second = net.velocity("student", halfway, middle, conditions, guidance, embedded_jump(net.schedule, middle, bottom))
    return torch.lerp(second, first, per_row((top - middle) / (top - bottom), x))


@dataclass(frozen=True)
class SelfConsistency:
    """Plain rows learn the unguided velocity. The finest jump learns CFG of it, and each other jump its halves."""

    net: Denoiser
    settings: ConsistencySettings | ScratchSettings
    real: RealLatents
    streams: Streams
    guidance: GuidanceRange
    ema_weights: Callable[[], AbstractContextManager[None]]

    def auxiliary_networks(self) -> dict[str, TrainedNetwork]:
        return {}

    def backward(self, step: int, progress: float, passes: Passes = ONE_PASS) -> Losses:
        net, settings = self.net, self.settings
        from_scratch = isinstance(settings, ScratchSettings)
        stream = self.streams("consistency", step)
        data, conditions = self.real(step)
        count = len(data)
        plain = stream.uniform(count) >= settings.consistency_share
        start, width = draw_dyadic_jumps(stream, count)
        start, width = torch.where(plain, stream.uniform(count, LOWEST_POSITION), start), width * ~plain
        guidance = stream.uniform(count, *self.guidance)
        # A teacher is guided from the first update, so only the rows that CFG at sampling needs stay unguided.
        unguided = plain & (stream.uniform(count) < (1 if from_scratch else UNGUIDED_SHARE)) & (not net.takes_guidance)
        guidance[unguided] = 1
        dropout = settings.caption_dropout if isinstance(settings, ScratchSettings) else NEGATIVE_SHARE
        conditions = drop_captions(conditions, unguided & (stream.uniform(count) < dropout))

        at_top, (high, _) = start == 1, span_of(net)
        start, width = high * start, high * width
        level, noise = net.schedule.level(start), stream.normal_like(data)
        top, noise = net.start(noise, conditions), net.schedule.noise_scale * noise
        x = torch.where(per_row(at_top, data), top, add_noise(data, noise, level))
        jump = embedded_jump(net.schedule, level, net.schedule.level(start - width))
        target = path_velocity(data, noise)
        with self.ema_weights():
            if len(rows := rows_where((jump == 0) & ~(plain & from_scratch))):
                role: Role = "student" if from_scratch else "teacher"
                found = guided_velocity(net, take(x, rows), level[rows], pick(conditions, rows), guidance[rows], role)
                put(target, rows, found)
            if len(rows := rows_where(jump > 0)):
                found = two_jumps(net, take(x, rows), start[rows], width[rows], pick(conditions, rows), guidance[rows])
                put(target, rows, found)
        finishes, noisy = (start == width) & (jump > 0), to_device(plain & from_scratch, net.device)

        def row_losses(rows: slice) -> Tensor:
            state, at, wanted = x[rows], level[rows], target[rows]
            velocity = net.velocity("student", state, at, conditions[rows], guidance[rows], jump[rows])
            if settings.saturation:
                sample, end = velocity_to_data(state, velocity, at), velocity_to_data(state, wanted, at)
                end = one_sided_target(sample, end, at, finishes[rows], settings.saturation)
                wanted = data_to_velocity(state, end, at)
            # Eq. 5. The velocity is the mean of the data's noisy targets, and only the MSE learns a mean.
            return torch.where(noisy[rows], distance(velocity, wanted, 0), distance(velocity, wanted, settings.huber))

        return {"distil": backward_mean(row_losses, count, passes)}
