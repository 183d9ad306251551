"""The guided teacher, its ODE solutions, and a pool that shares each solution between updates."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from pydantic import Field
from torch import Tensor

from ..samplers.noise import Streams
from ..samplers.schedule import per_row, pure_noise
from .contract import Batches, Condition, Denoiser, GuidanceRange, RealLatents, Role, pick, rows_where
from .settings import ObjectiveSettings, Targets

POOL_ROLLOUTS = 16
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
    guided = rows_where(guidance != 1)
    negatives = [row.negative for row in pick(conditions, guided)]
    both = net.velocity(role, torch.cat([x, x[guided]]), torch.cat([level, level[guided]]), [*conditions, *negatives])
    velocity, negative = both[: len(x)], both[len(x) :]
    velocity[guided] = negative + per_row(guidance[guided], x) * (velocity[guided] - negative)
    return velocity


def solve_euler(
    net: Denoiser, x: Tensor, levels: Tensor, first: Tensor, conditions: Sequence[Condition], guidance: Tensor
) -> Tensor:
    """The end of the guided ODE for rows that each join the descending `levels` at their index in `first`."""
    x = x.clone()
    for index in range(int(first.min()), len(levels) - 1):
        rows = rows_where(first <= index)
        level = levels[index].expand(len(rows))
        velocity = guided_velocity(net, x[rows], level, pick(conditions, rows), guidance[rows])
        x[rows] -= float(levels[index] - levels[index + 1]) * velocity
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
        rows = torch.arange(len(level))
        width = self.levels[before] - self.levels[before + 1]
        t, step = per_row((self.levels[before] - level) / width, self.end), per_row(width, self.end)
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
    states = [pure_noise(noise, levels[:1])]
    velocities: list[Tensor] = []
    slopes: list[Tensor] = []
    for index, width in enumerate(widths):
        x = states[-1]
        velocities.append(guided_velocity(net, x, levels[index].expand(len(x)), conditions, guidance))
        slopes.insert(0, velocities[-1] if schedule.is_flow else x + velocities[-1] / scales[index])
        weights = ADAMS_BASHFORTH[min(index + 1, highest_order)]
        if index == steps - 1:
            # Those weights are for steps of like size. These are the second order's for any two.
            lean = width / (2 * widths[index - 1])
            weights = (1 + lean, -lean)
        slope = sum(weight * slope for weight, slope in zip(weights, slopes, strict=False))
        states.append((x * scales[index] - width * slope) / scales[index + 1])
    return Rollout(levels, torch.stack(states), torch.stack([*velocities, velocities[-1]]), conditions, guidance)


class RolloutSettings(ObjectiveSettings):
    teacher_steps: int = Field(12, ge=2, le=128)
    rollout_reuse: int = Field(4, ge=1, le=1024)
    targets: Targets = "rollouts"

    def needs_rollouts(self, has_images: bool) -> bool:
        return self.targets == "rollouts" or not has_images


class RolloutPool:
    """A rollout depends on its number alone, so the pool is only a cache and a saved run need not hold it."""

    def __init__(
        self, net: Denoiser, settings: RolloutSettings, batches: Batches, streams: Streams, guidance: GuidanceRange
    ) -> None:
        self.net, self.settings, self.batches, self.streams, self.guidance = net, settings, batches, streams, guidance
        self._window = min(POOL_ROLLOUTS, settings.rollout_reuse)
        self._live: dict[int, Rollout] = {}

    def rollout(self, micro_step: int) -> Rollout:
        newest = micro_step // self.settings.rollout_reuse
        number = newest - micro_step % min(self._window, newest + 1)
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
    """A micro-step's latents and their conditions. With prompts alone, the teacher's samples stand in."""

    def real(micro_step: int) -> tuple[Tensor, Sequence[Condition]]:
        batch = batches(micro_step)
        if batch.latents is not None:
            return batch.latents, batch.conditions
        assert pool is not None, "Without a teacher, the data must have images."
        rollout = pool.rollout(micro_step)
        return rollout.end, rollout.conditions

    return real
