"""The default Shortcut objective: any two points of a teacher rollout give the exact target of a jump."""

from dataclasses import dataclass

import torch
from torch import Tensor

from ...samplers.noise import Stream, Streams
from ...samplers.schedule import FINEST_STEPS, embedded_jump, per_row, velocity_to_data
from ..contract import Denoiser, Losses, TrainedNetwork, drop_captions, pick, rows_where
from ..teacher import RolloutPool, RolloutSettings, guided_velocity
from .distance import jump_error, loss_gradient
from .realism import Realism, RealismSettings

STEP_COUNT_SHARES = {1: 0.3, 2: 0.19, 3: 0.07, 4: 0.14, 6: 0.12, FINEST_STEPS: 0.05}
FREE_JUMP_SHARE = 1 - sum(STEP_COUNT_SHARES.values())


class ShortcutSettings(RealismSettings, RolloutSettings):
    """Has no key of its own."""


def draw_jumps(stream: Stream, count: int) -> tuple[Tensor, Tensor]:
    """Start and stop positions: steps of the common step counts, and free jumps for all others and for denoise."""
    kind = stream.choice(torch.tensor([*STEP_COUNT_SHARES.values(), FREE_JUMP_SHARE]), count)
    free = kind == len(STEP_COUNT_SHARES)
    steps = torch.tensor([*STEP_COUNT_SHARES, 1])[kind]
    # A count's last jump decides the fine detail, so it is drawn more often than its first.
    remaining = (stream.uniform(count) ** 1.4 * steps).floor()
    free_width = FINEST_STEPS ** -(stream.uniform(count) ** 1.5)
    free_stop = stream.uniform(count, -0.25).clamp(min=0) * (1 - free_width)
    stop = torch.where(free, free_stop, remaining / steps)
    return torch.where(free, free_stop + free_width, (remaining + 1) / steps), stop


@dataclass(frozen=True)
class RolloutShortcut:
    net: Denoiser
    settings: ShortcutSettings
    pool: RolloutPool
    realism: Realism
    streams: Streams

    def auxiliary_networks(self) -> dict[str, TrainedNetwork]:
        return self.realism.auxiliary_networks()

    def backward(self, micro_step: int, progress: float) -> Losses:
        net, stream = self.net, self.streams("shortcut", micro_step)
        settings, rollout = self.settings, self.pool.rollout(micro_step)
        count = len(rollout.guidance)
        start, stop = draw_jumps(stream, count)
        level, next_level = net.schedule.level(start), net.schedule.level(stop)
        jump = embedded_jump(net.schedule, level, next_level)
        x = rollout.at(level)
        target = (x - rollout.at(next_level)) / per_row(level - next_level, x)

        # At the finest step size users may apply CFG themselves, which needs the unguided velocity of both prompts.
        unguided = (jump == 0) & (stream.uniform(count) < 0.5) & (not net.takes_guidance)
        guidance = torch.where(unguided, 1.0, rollout.guidance)
        conditions = drop_captions(rollout.conditions, unguided & (stream.uniform(count) < 0.5))
        if len(rows := rows_where(jump == 0)):
            target[rows] = guided_velocity(net, x[rows], level[rows], pick(conditions, rows), guidance[rows])

        velocity = net.velocity("student", x, level, conditions, guidance, jump)
        finishes = (stop == 0) & (jump > 0)
        error = jump_error(x, level, velocity.detach(), target, finishes, settings.saturation)
        # A last jump's error is measured on its sample, not its velocity, so all lengths have the same tolerance.
        error = torch.where(per_row(finishes, x), per_row(level, x) * error, error)
        gradient, losses = loss_gradient(error, settings.huber), {"distil": error.square().mean()}
        if len(rows := rows_where(finishes)):
            sample = velocity_to_data(x[rows], velocity.detach()[rows], level[rows])
            realism_gradient, more = self.realism.gradient(
                sample, pick(conditions, rows), guidance[rows], gradient[rows], micro_step, progress, jump[rows]
            )
            # The chain rule would scale this by the level, and so weaken it on the short last jumps of higher counts.
            gradient[rows] -= realism_gradient
            losses |= more
        velocity.backward(gradient)
        return losses
