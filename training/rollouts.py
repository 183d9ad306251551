"""The guided teacher, the paths that its sampler takes, and a pool that replays each path in many updates."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property
from itertools import islice, pairwise
from typing import Protocol

import torch
from pydantic import Field
from torch import Tensor

from ..samplers.noise import Stream, to_device
from ..samplers.schedule import add_noise, per_row, velocity_to_data
from .contract import (
    Batches,
    Condition,
    Denoiser,
    GuidanceRange,
    RealLatents,
    Role,
    TeacherPath,
    interpolate,
    pick,
    put,
    rows_where,
    take,
)
from .rounds import next_doubling
from .settings import ObjectiveSettings, Targets

POOL_BYTES = 4 * 2**30
# Of the teacher's steps. Slower rollouts are replayed more often, so that they take the same share of a run's time.
REUSE_PER_STEP, LEAST_REUSE = 0.4, 8
# A rollout has one guidance, and an update on one alone pulls the whole slider towards it.
MIXED_ROLLOUTS, LOOK_BACK = 4, 32
SAME_LEVEL = 1e-3
# Its multiples spread evenly over a range, however many are taken.
GOLDEN_RATIO = (5**0.5 - 1) / 2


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
    """A batch of the teacher's paths. They stay on the CPU, and what is read from them goes to `device`."""

    levels: Tensor
    states: Tensor
    """As (levels, rows, ...)."""
    predictions: Tensor
    """Of the data: at each level if the sampler adds noise, or else only at the last."""
    conditions: Sequence[Condition]
    guidance: Tensor
    device: torch.device

    @classmethod
    def joined(cls, parts: Sequence["Rollout"]) -> "Rollout":
        states = torch.cat([part.states for part in parts], 1)
        predictions = torch.cat([part.predictions for part in parts], 1)
        conditions = [row for part in parts for row in part.conditions]
        guidance = torch.cat([part.guidance for part in parts])
        return cls(parts[0].levels, states, predictions, conditions, guidance, parts[0].device)

    @property
    def adds_noise(self) -> bool:
        return len(self.predictions) > 1

    @property
    def end(self) -> Tensor:
        """The picture. Where the path stops above zero, the one that the teacher predicts there."""
        return to_device(self.predictions[-1], self.device)

    def end_for(self, next_level: Tensor) -> Tensor:
        """Flash's target. With a stochastic sampler, the last prediction before noise is added for `next_level`."""
        return to_device(self._last_call_above(next_level)[1], self.device) if self.adds_noise else self.end

    def at(self, level: Tensor) -> Tensor:
        """Each row's state at its own level."""
        state = interpolate(self.levels, self.states, level)
        if self.adds_noise:
            # Mixing two noises would lower their variance, so the next state's noise is scaled to this level.
            level = level.expand(len(state))
            call, data = self._last_call_above(level)
            following, below = self.states[call + 1, torch.arange(len(state))], self.levels[call + 1]
            noise = data + (following - data) / per_row(below.clamp(min=SAME_LEVEL), data)
            is_between = (below > 0) & (self.levels[call] - level > SAME_LEVEL)
            state = torch.where(per_row(is_between, data), add_noise(data, noise, level), state)
        return to_device(state, self.device)

    def _last_call_above(self, level: Tensor) -> tuple[Tensor, Tensor]:
        call = ((self.levels > level[:, None] + SAME_LEVEL).sum(1) - 1).clamp(0, len(self.levels) - 2)
        return call, self.predictions[call, torch.arange(len(call))]


class RolloutSettings(ObjectiveSettings):
    teacher_steps: int | None = Field(None, ge=2, le=128)
    rollout_reuse: int | None = Field(None, ge=1, le=1024)
    targets: Targets = "rollouts"

    def steps_of(self, path: TeacherPath) -> int:
        """A distilled teacher works only on its own steps."""
        return len(path.levels) - 1 if path.is_distilled or not self.teacher_steps else self.teacher_steps

    def reuse_of(self, path: TeacherPath) -> int:
        return self.rollout_reuse or max(LEAST_REUSE, round(REUSE_PER_STEP * self.steps_of(path)))

    def needs_rollouts(self, has_images: bool) -> bool:
        return self.targets == "rollouts" or not has_images


class RolloutStore(Protocol):
    """A cache: a rollout depends only on its name, and one that is missing is solved again. A dict will do."""

    def get(self, name: str, /) -> dict[str, Tensor] | None: ...

    def __setitem__(self, name: str, tensors: dict[str, Tensor], /) -> None: ...


@dataclass(frozen=True)
class RolloutPool:
    net: Denoiser
    settings: RolloutSettings
    batches: Batches
    seed: int
    guidance: GuidanceRange
    store: RolloutStore
    steps: int = 1
    """The run's length, for which no more rollouts are solved than it can replay."""
    purpose: str = "training"
    _shapes: dict[int, tuple[int, ...]] = field(default_factory=dict)

    def for_step(self, step: int) -> Rollout:
        """An equal share of the rows from each of the latest rollouts that have this step's shape."""
        live, shape = self._live(step), self._shape_of(self.number_at(step))
        latest = map(self.number_at, range(step, max(-1, step - LOOK_BACK), -1))
        alike = (number for number in latest if number in live and self._shape_of(number) == shape)
        numbers = list(islice(alike, min(MIXED_ROLLOUTS, shape[0])))
        cuts = [shape[0] * part // len(numbers) for part in range(len(numbers) + 1)]
        shares = zip(numbers, pairwise(cuts), strict=True)
        return Rollout.joined([self.get(number, slice(start, stop)) for number, (start, stop) in shares])

    def number_at(self, step: int) -> int:
        """Each round replays its rollouts in shuffled epochs."""
        live = self._live(step)
        epoch, place = divmod(step, len(live))
        return live[Stream("replay", self.seed, live.stop, epoch).permutation(len(live))[place]]

    def noise(self, number: int) -> Tensor:
        return Stream(self.purpose, "noise", self.seed, number).normal(self.batches(number).shape, self.net.device)

    def get(self, number: int, rows: slice = slice(None)) -> Rollout:
        name, conditions = f"{self.purpose}_{number}", self.batches(number).conditions[rows]
        if (kept := self.store.get(name)) is None:
            self.store[name] = kept = self.solve(number)
        states, predictions = kept["differences"][:, rows].float().cumsum(0), kept["predictions"][:, rows].float()
        guidance = torch.full((len(conditions),), self._guidance_of(number))
        return Rollout(kept["levels"], states, predictions, conditions, guidance, self.net.device)

    def solve(self, number: int) -> dict[str, Tensor]:
        """In half precision. The differences between states lose far less to it than the states would."""
        net, conditions, guidance = self.net, self.batches(number).conditions, self._guidance_of(number)
        seed = Stream(self.purpose, "sampler", self.seed, number).below(2**31)
        steps = self.settings.steps_of(net.path)
        levels, states, predictions = net.roll_out(self.noise(number), conditions, guidance, steps, seed)
        if levels[-1] > 0:
            x, ones = to_device(states[-1], net.device), torch.ones(len(conditions))
            velocity = guided_velocity(net, x, ones * levels[-1], conditions, ones * guidance)
            predictions[-1] = velocity_to_data(x, velocity, levels[-1:])
        differences = states.diff(dim=0, prepend=torch.zeros_like(states[:1]))
        predictions = predictions if net.path.adds_noise else predictions[-1:]
        return {"levels": levels, "differences": differences.half(), "predictions": predictions.half()}

    def _live(self, step: int) -> range:
        """All rollouts up to the end of the step's round, or the newest that fit in POOL_BYTES."""
        capacity, reuse = self._capacity, self.settings.reuse_of(self.net.path)
        end = min(self.steps, next_doubling(step), (step // (capacity * reuse) + 1) * capacity * reuse)
        return range(math.ceil(end / reuse))[-capacity:]

    def _shape_of(self, number: int) -> tuple[int, ...]:
        if number not in self._shapes:
            self._shapes[number] = self.batches(number).shape
        return self._shapes[number]

    @cached_property
    def _capacity(self) -> int:
        values = (self.settings.steps_of(self.net.path) + 2) * math.prod(self.batches(0).shape)
        return max(1, POOL_BYTES // (2 * values))

    def _guidance_of(self, number: int) -> float:
        low, high = self.guidance
        return low + (high - low) * ((0.5 + GOLDEN_RATIO * number) % 1)


def real_latents(batches: Batches, pool: RolloutPool | None) -> RealLatents:
    """A step's latents and their conditions. With prompts alone, the teacher's samples stand in."""

    has_images = batches(0).latents is not None

    def real(step: int) -> tuple[Tensor, Sequence[Condition]]:
        if has_images and (batch := batches(step)).latents is not None:
            return batch.latents, batch.conditions
        assert pool is not None, "Without a teacher, the data must have images."
        rollout = pool.for_step(step)
        return rollout.end, rollout.conditions

    return real
