"""The default Shortcut targets: any two points of a teacher rollout give the exact target of a jump."""

from dataclasses import dataclass

import torch
from torch import Tensor

from ...samplers.noise import Stream
from ...samplers.placement import Placement
from ...samplers.schedule import FINEST_STEPS, embedded_jump, per_row, velocity_to_data
from ..contract import Denoiser, drop_captions, pick, put, rows_where, take
from ..teacher import RolloutPool, guided_velocity
from .distillation import DistillationSettings, Jumps

# One step is the hardest to learn. What is left over goes to any count with any denoise.
STEP_COUNT_SHARES = {1: 0.3, 2: 0.19, 3: 0.07, 4: 0.2, FINEST_STEPS: 0.04}
OTHER_SHARE = 1 - sum(STEP_COUNT_SHARES.values())
# Above 1, a count's later jumps are drawn more often than its first: they decide the fine detail.
LATE_JUMP_POWER = 1.4
LOWEST_DENOISE = 0.1
UNGUIDED_SHARE = NEGATIVE_SHARE = 0.5


class ShortcutSettings(DistillationSettings):
    """Has no key of its own."""


def draw_positions(placement: Placement, stream: Stream, count: int) -> tuple[Tensor, Tensor]:
    """Where each row's jump starts and stops: one step of a sampling that a user might ask for."""
    kind = stream.choice(torch.tensor([*STEP_COUNT_SHARES.values(), OTHER_SHARE]), count)
    other = kind == len(STEP_COUNT_SHARES)
    any_count = (FINEST_STEPS ** stream.uniform(count)).round()
    steps = torch.where(other, any_count, torch.tensor([*STEP_COUNT_SHARES, 1])[kind])
    partial = other & (steps <= 4)
    denoise = torch.where(partial, stream.uniform(count, LOWEST_DENOISE), 1.0)
    remaining = (stream.uniform(count) ** LATE_JUMP_POWER * steps).floor()
    return placement.position(remaining + 1, steps, denoise), placement.position(remaining, steps, denoise)


@dataclass(frozen=True)
class RolloutJumps:
    net: Denoiser
    pool: RolloutPool

    def __call__(self, step: int, phase: int, stream: Stream) -> Jumps:
        net, rollout = self.net, self.pool.rollout(step)
        count = len(rollout.guidance)
        level, next_level = map(net.schedule.level, draw_positions(net.placement, stream, count))
        size, x = embedded_jump(net.schedule, level, next_level), rollout.at(level)
        velocity = (x - rollout.at(next_level)) / per_row(level - next_level, x)

        # At the finest step size users may apply CFG themselves, which needs the unguided velocity of both prompts.
        unguided = (size == 0) & (stream.uniform(count) < UNGUIDED_SHARE) & (not net.takes_guidance)
        guidance = torch.where(unguided, 1.0, rollout.guidance)
        conditions = drop_captions(rollout.conditions, unguided & (stream.uniform(count) < NEGATIVE_SHARE))
        if len(rows := rows_where(size == 0)):
            plain = guided_velocity(net, take(x, rows), level[rows], pick(conditions, rows), guidance[rows])
            put(velocity, rows, plain)
        return Jumps(x, level, size, conditions, guidance, velocity_to_data(x, velocity, level), size == level)
