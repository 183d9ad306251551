"""The Shortcut paper's objective (Frans et al., arXiv 2410.12557): one jump equals two of half the size."""

from collections.abc import Sequence

import torch
from torch import Tensor

from ...samplers.noise import Stream
from ...samplers.schedule import FINEST_STEPS, add_noise, embedded_jump, per_row, pure_noise
from ..contract import Condition, Denoiser, Learner, Losses, Role, drop_captions, pick, rows_where
from ..optimizers import Average
from ..teacher import Examples, guided_velocity
from .distance import jump_error, loss_gradient
from .flow import LOWEST_POSITION

HALVINGS = FINEST_STEPS.bit_length() - 1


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
    halfway = x - per_row(top - middle, x) * first
    second = net.velocity("student", halfway, middle, conditions, guidance, embedded_jump(net.schedule, middle, bottom))
    return torch.lerp(second, first, per_row((top - middle) / (top - bottom), x))


class SelfConsistency:
    """Plain rows learn the unguided velocity. The finest jump learns CFG of it, and each other jump its halves."""

    def __init__(self, examples: Examples, average: Average) -> None:
        self.examples, self.average = examples, average

    def helpers(self) -> dict[str, Learner]:
        return {}

    def backward(self, draw: int, progress: float) -> Losses:
        net, config = self.examples.net, self.examples.config
        stream = self.examples.stream("consistency", draw)
        data, conditions = self.examples.real(draw)
        count = len(data)
        plain = stream.uniform(count) >= config.consistency_share
        start, width = draw_dyadic_jumps(stream, count)
        start, width = torch.where(plain, stream.uniform(count, LOWEST_POSITION), start), width * ~plain
        guidance = self.examples.guidance(stream, count)
        # A teacher is guided from the first update, so only the rows that CFG at sampling needs stay unguided.
        unguided = plain & (stream.uniform(count) < (1 if config.from_scratch else 0.25)) & (not net.takes_guidance)
        guidance[unguided] = 1
        dropout = config.caption_dropout if config.from_scratch else 0.5
        conditions = drop_captions(conditions, unguided & (stream.uniform(count) < dropout))

        level, noise = net.schedule.level(start), stream.normal_like(data)
        x = torch.where(per_row(start == 1, data), pure_noise(noise, level), add_noise(data, noise, level))
        jump = embedded_jump(net.schedule, level, net.schedule.level(start - width))
        target = noise - data
        with self.average.applied():
            if len(rows := rows_where((jump == 0) & ~(plain & config.from_scratch))):
                role: Role = "student" if config.from_scratch else "teacher"
                target[rows] = guided_velocity(net, x[rows], level[rows], pick(conditions, rows), guidance[rows], role)
            if len(rows := rows_where(jump > 0)):
                target[rows] = two_jumps(net, x[rows], start[rows], width[rows], pick(conditions, rows), guidance[rows])
        velocity = net.velocity("student", x, level, conditions, guidance, jump)
        error = jump_error(x, level, velocity.detach(), target, (start == width) & (jump > 0), config.saturation)
        # The velocity is the mean of the data's noisy targets, and only the MSE learns a mean.
        noisy = per_row(plain & config.from_scratch, x)
        velocity.backward(torch.where(noisy, loss_gradient(error, 0), loss_gradient(error, config.huber)))
        return {"distil": error.square().mean()}
