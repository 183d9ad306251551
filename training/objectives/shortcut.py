"""The default Shortcut objective: any two points of a teacher rollout give the exact target of a jump."""

import torch
from torch import Tensor

from ...samplers.noise import Stream
from ...samplers.schedule import FINEST_STEPS, embedded_jump, per_row
from ..contract import Learner, Losses, drop_captions, pick, rows_where
from ..teacher import Examples, guided_velocity
from .distance import jump_error, loss_gradient
from .realism import Realism

STEP_COUNT_SHARES = {1: 0.3, 2: 0.19, 3: 0.07, 4: 0.14, 6: 0.12, FINEST_STEPS: 0.05}
FREE_JUMP_SHARE = 1 - sum(STEP_COUNT_SHARES.values())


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


class RolloutShortcut:
    def __init__(self, examples: Examples) -> None:
        self.examples = examples
        self.realism = Realism(examples)

    def helpers(self) -> dict[str, Learner]:
        return self.realism.helpers()

    def backward(self, draw: int, progress: float) -> Losses:
        net, stream = self.examples.net, self.examples.stream("shortcut", draw)
        config, rollout = self.examples.config, self.examples.rollout(draw)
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
        error = jump_error(x, level, velocity.detach(), target, finishes, config.saturation)
        # A finishing jump is judged by its sample's error, so a short one is no more tightly bound than a long one.
        error = torch.where(per_row(finishes, x), per_row(level, x) * error, error)
        gradient, losses = loss_gradient(error, config.huber), {"distil": error.square().mean()}
        if len(rows := rows_where(finishes)):
            s = per_row(level, x)[rows]
            sample = x[rows] - s * velocity.detach()[rows]
            pull, more = self.realism.gradient(
                sample, pick(conditions, rows), guidance[rows], gradient[rows], draw, progress, jump[rows]
            )
            # Not the chain rule's s * pull, which would leave the short last jumps of higher counts almost unjudged.
            gradient[rows] -= pull
            losses |= more
        velocity.backward(gradient)
        return losses
