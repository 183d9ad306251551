"""The guided teacher, its ODE solutions, and a pool that shares each solution between updates."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from pydantic import Field
from torch import Tensor

from ..samplers.noise import Streams, to_device
from ..samplers.schedule import per_row, pure_noise
from .contract import Batches, Condition, Denoiser, GuidanceRange, RealLatents, Role, pick, put, rows_where, take
from .settings import ObjectiveSettings, Targets

# By order, the weights of the newest slope and of those before it.
ADAMS_BASHFORTH: dict[int, tuple[float, ...]] = {1: (1.0,), 2: (3 / 2, -1 / 2), 3: (23 / 12, -16 / 12, 5 / 12)}
# A rollout's last step over its others, which are even. The finest detail forms there, and a long one blurs it.
LAST_STEP = 0.4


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

    @property
    def end(self) -> Tensor:
        return self.states[-1]

    def at(self, level: Tensor) -> Tensor:
        """Each row's state at its own level, by cubic Hermite interpolation between the solver's points."""
        before = ((self.levels[None] > level[:, None]).sum(1) - 1).clamp(0, len(self.levels) - 2)
        width = self.levels[before] - self.levels[before + 1]
        t, step = per_row((self.levels[before] - level) / width, self.end), per_row(width, self.end)
        before, rows = (to_device(indices, self.end.device) for indices in (before, torch.arange(len(level))))
        start, stop = self.states[before, rows], self.states[before + 1, rows]
        leaving = -step * self.velocities[before, rows] - (stop - start)
        arriving = -step * self.velocities[before + 1, rows] - (stop - start)
        return start + t * (stop - start) + t * (1 - t) * ((1 - t) * leaving - t * arriving)


def roll_out(net: Denoiser, noise: Tensor, steps: int, conditions: Sequence[Condition], guidance: Tensor) -> Rollout:
    """Adams-Bashforth in the model's own sigma, as ComfyUI's ipndm: one teacher call a step, like Euler."""
    schedule = net.schedule
    remaining = (torch.arange(steps, -1, -1).double() - 1 + LAST_STEP).clamp(min=0)
    levels = schedule.level(remaining / remaining[0])
    widths, scales = (-schedule.to_sigma(levels).diff()).tolist(), schedule.input_scale(levels).tolist()
    levels = levels.float()
    # Guidance bends the path sharply, and a higher order then overshoots.
    highest_order = 3 if (guidance == 1).all() else 2
    states, velocities = (noise.new_empty(steps + 1, *noise.shape) for _ in range(2))
    states[0] = pure_noise(noise, levels[:1])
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
    velocities[-1] = velocities[-2]
    return Rollout(levels, states, velocities, conditions, guidance)


class RolloutSettings(ObjectiveSettings):
    teacher_steps: int = Field(12, ge=2, le=128)
    rollout_reuse: int = Field(4, ge=1, le=1024)
    rollout_window: int = Field(16, ge=1, le=1024)
    targets: Targets = "rollouts"

    @property
    def live_rollouts(self) -> int:
        return min(self.rollout_window, self.rollout_reuse)

    def needs_rollouts(self, has_images: bool) -> bool:
        return self.targets == "rollouts" or not has_images


class RolloutPool:
    """A rollout depends on its number alone, so the pool is only a cache and a saved run need not hold it."""

    def __init__(
        self, net: Denoiser, settings: RolloutSettings, batches: Batches, streams: Streams, guidance: GuidanceRange
    ) -> None:
        self.net, self.settings, self.batches, self.streams, self.guidance = net, settings, batches, streams, guidance
        self._window = settings.live_rollouts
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
        return roll_out(self.net, noise, self.settings.teacher_steps, batch.conditions, guidance)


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
