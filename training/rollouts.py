"""The guided teacher, its ODE solutions, and a pool that shares each solution between updates."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import torch
from pydantic import Field
from torch import Tensor

from ..samplers.noise import Stream, Streams, to_device
from ..samplers.schedule import add_noise, euler_step, per_row, velocity_to_data
from .contract import (
    Batches,
    Condition,
    Denoiser,
    GuidanceRange,
    RealLatents,
    Role,
    pick,
    put,
    rows_where,
    span_of,
    take,
)
from .settings import ObjectiveSettings, Targets

# By order, the weights of the newest slope and of those before it.
ADAMS_BASHFORTH: dict[int, tuple[float, ...]] = {1: (1.0,), 2: (3 / 2, -1 / 2), 3: (23 / 12, -16 / 12, 5 / 12)}
# The most rollouts that take turns, and the most values that they may hold on the device.
WINDOW, POOL_VALUES = 8, 2**27
SAME_LEVEL = 1e-3


@torch.no_grad()
def guided_velocity(
    net: Denoiser, x: Tensor, level: Tensor, conditions: Sequence[Condition], guidance: Tensor, role: Role = "teacher"
) -> Tensor:
    """CFG in one batched call. Rows at guidance 1 and models that take guidance need no negative pass."""
    if net.takes_guidance:
        return net.velocity(role, x, level, conditions, guidance)
    if not len(guided := rows_where(guidance != 1)):
        return net.velocity(role, x, level, conditions)
    negatives = [row.negative for row in pick(conditions, guided)]
    states, levels = torch.cat([x, take(x, guided)]), torch.cat([level, level[guided]])
    velocity, negative = net.velocity(role, states, levels, [*conditions, *negatives]).split([len(x), len(guided)])
    put(velocity, guided, torch.lerp(negative, take(velocity, guided), per_row(guidance[guided], x)))
    return velocity


def solve_euler(
    net: Denoiser, x: Tensor, levels: Tensor, first: Tensor, conditions: Sequence[Condition], guidance: Tensor
) -> Tensor:
    """The end of the guided ODE for rows that each join the descending `levels` at their index in `first`."""
    x = x.clone()
    for index in range(int(first.min()), len(levels) - 1):
        rows = rows_where(first <= index)
        level, joined = levels[index].expand(len(rows)), take(x, rows)
        velocity = guided_velocity(net, joined, level, pick(conditions, rows), guidance[rows])
        put(x, rows, joined - float(levels[index] - levels[index + 1]) * velocity)
    return x


@dataclass(frozen=True)
class Rollout:
    """A batch of teacher paths from noise to data. States and velocities are (points, rows, ...)."""

    levels: Tensor
    states: Tensor
    velocities: Tensor
    conditions: Sequence[Condition]
    guidance: Tensor
    is_smooth: bool = True
    """A distilled teacher's path is its own straight steps."""
    adds_noise: bool = False

    @property
    def end(self) -> Tensor:
        """The picture. Where the path stops above zero, the one that the teacher foresees there."""
        return velocity_to_data(self.states[-1], self.velocities[-1], self.levels[-1:])

    def end_for(self, next_level: Tensor) -> Tensor:
        """What a Flash step should predict. Past fresh noise the end is chance, so then it is the last call before."""
        if not self.adds_noise:
            return self.end
        call = (self.levels[None] > next_level[:, None] + SAME_LEVEL).sum(1).clamp(min=1) - 1
        index = tuple(to_device(indices, self.states.device) for indices in (call, torch.arange(len(call))))
        return velocity_to_data(self.states[index], self.velocities[index], self.levels[call])

    def at(self, level: Tensor) -> Tensor:
        """Each row's state at its own level, by cubic Hermite interpolation between the solver's points."""
        above = before = ((self.levels[None] > level[:, None]).sum(1) - 1).clamp(0, len(self.levels) - 2)
        width = self.levels[before] - self.levels[before + 1]
        t, step = per_row((self.levels[before] - level) / width, self.states[0]), per_row(width, self.states[0])
        before, rows = (to_device(indices, self.states.device) for indices in (before, torch.arange(len(level))))
        start, stop = self.states[before, rows], self.states[before + 1, rows]
        if self.adds_noise:
            # The noise that the next point holds, at this level.
            data = velocity_to_data(start, self.velocities[before, rows], self.levels[above])
            noise = data + (stop - data) / per_row(self.levels[above + 1].clamp(min=SAME_LEVEL), data)
            has_noise = per_row((self.levels[above + 1] > 0) & (self.levels[above] - level > SAME_LEVEL), data)
            return torch.where(has_noise, add_noise(data, noise, level), start.lerp(stop, t))
        if not self.is_smooth:
            return start.lerp(stop, t)
        leaving = -step * self.velocities[before, rows] - (stop - start)
        arriving = -step * self.velocities[before + 1, rows] - (stop - start)
        return start + t * (stop - start) + t * (1 - t) * ((1 - t) * leaving - t * arriving)


def _own_steps(net: Denoiser, x: Tensor, conditions: Sequence[Condition], guidance: Tensor, stream: Stream) -> Rollout:
    levels, states, velocities = net.path.levels.float(), [x], []
    for level, below in zip(levels[:-1, None], levels[1:, None], strict=True):
        velocities.append(velocity := guided_velocity(net, x, level.expand(len(x)), conditions, guidance))
        if net.path.adds_noise:
            x = add_noise(velocity_to_data(x, velocity, level), stream.normal_like(x), below)
        else:
            x = euler_step(x, velocity, level - below)
        states.append(x)
    velocities.append(guided_velocity(net, x, below.expand(len(x)), conditions, guidance) if below else velocity)
    paths = torch.stack(states), torch.stack(velocities)
    return Rollout(levels, *paths, conditions, guidance, is_smooth=False, adds_noise=net.path.adds_noise)


def roll_out(
    net: Denoiser, noise: Tensor, steps: int, conditions: Sequence[Condition], guidance: Tensor,
    stream: Stream | None = None,
) -> Rollout:  # fmt: skip
    """Adams-Bashforth in the model's own sigma, as ComfyUI's ipndm: one teacher call a step, like Euler.

    The steps are short at both ends. Overall colour is decided in the first, and the finest detail in the last.
    """
    if net.path.is_distilled:
        return _own_steps(net, net.start(noise, conditions), conditions, guidance, stream or Stream("rollout"))
    schedule, (high, low) = net.schedule, span_of(net)
    levels = schedule.level(low + (high - low) * (1 + (torch.arange(steps + 1).double() * math.pi / steps).cos()) / 2)
    widths, scales = (-schedule.to_sigma(levels).diff()).tolist(), schedule.input_scale(levels).tolist()
    levels = levels.float()
    # Guidance bends the path sharply, and a higher order then overshoots.
    highest_order = 3 if (guidance == 1).all() else 2
    states, velocities = (noise.new_empty(steps + 1, *noise.shape) for _ in range(2))
    states[0] = net.start(noise, conditions)
    slopes: list[Tensor] = []
    for index, width in enumerate(widths):
        x = states[index]
        velocities[index] = velocity = guided_velocity(net, x, levels[index].expand(len(x)), conditions, guidance)
        slopes = [velocity if schedule.is_flow else x + velocity / scales[index], *slopes][:highest_order]
        weights = ADAMS_BASHFORTH[min(index + 1, highest_order)]
        if index == steps - 1:
            # Those weights are for steps of like size. These are the second order's for any two.
            lean = width / (2 * widths[index - 1])
            weights = (1 + lean, -lean)
        slope = sum(weight * slope for weight, slope in zip(weights, slopes, strict=False))
        states[index + 1] = (x * scales[index] - width * slope) / scales[index + 1]
    last = levels[-1].expand(len(noise))
    velocities[-1] = guided_velocity(net, states[-1], last, conditions, guidance) if low else velocities[-2]
    return Rollout(levels, states, velocities, conditions, guidance)


class RolloutSettings(ObjectiveSettings):
    teacher_steps: int = Field(16, ge=2, le=128)
    rollout_reuse: int = Field(8, ge=1, le=1024)
    targets: Targets = "rollouts"

    def live_rollouts(self, shape: Sequence[int]) -> int:
        """For batches of this shape."""
        return max(1, min(WINDOW, self.rollout_reuse, POOL_VALUES // self.rollout_values(shape)))

    def rollout_values(self, shape: Sequence[int]) -> int:
        return 2 * (self.teacher_steps + 1) * math.prod(shape)

    def needs_rollouts(self, has_images: bool) -> bool:
        return self.targets == "rollouts" or not has_images


class RolloutPool:
    """A rollout depends on its number alone, so the pool is only a cache and a saved run need not hold it."""

    def __init__(
        self, net: Denoiser, settings: RolloutSettings, batches: Batches, streams: Streams, guidance: GuidanceRange
    ) -> None:
        self.net, self.settings, self.batches, self.streams, self.guidance = net, settings, batches, streams, guidance
        self._window = settings.live_rollouts(batches(0).shape)
        self._live: dict[int, Rollout] = {}

    def rollout(self, step: int) -> Rollout:
        newest = step // self.settings.rollout_reuse
        number = newest - step % min(self._window, newest + 1)
        self._live = {known: rollout for known, rollout in self._live.items() if known > newest - self._window}
        if number not in self._live:
            self._live[number] = self.solve(number)
        return self._live[number]

    def solve(self, number: int) -> Rollout:
        batch, stream = self.batches(number), self.streams("rollout", number)
        noise = stream.normal(batch.shape, self.net.device)
        guidance = stream.uniform(len(noise), *self.guidance)
        return roll_out(self.net, noise, self.settings.teacher_steps, batch.conditions, guidance, stream)


def real_latents(batches: Batches, pool: RolloutPool | None) -> RealLatents:
    """A step's latents and their conditions. With prompts alone, the teacher's samples stand in."""

    has_images = batches(0).latents is not None

    def real(step: int) -> tuple[Tensor, Sequence[Condition]]:
        if has_images and (batch := batches(step)).latents is not None:
            return batch.latents, batch.conditions
        assert pool is not None, "Without a teacher, the data must have images."
        rollout = pool.rollout(step)
        return rollout.end, rollout.conditions

    return real
