"""Samples inside the trainer, where no ComfyUI sampler can run."""

from collections.abc import Sequence
from typing import Literal

import torch
from torch import Tensor

from ..adapter_file import Method
from ..samplers.noise import ImageNoise
from ..samplers.schedule import embedded_jump, even_positions, pure_noise, velocity_to_data
from ..samplers.updates import sample_flash, sample_shortcut
from .contract import Condition, Denoiser
from .teacher import guided_velocity


@torch.no_grad()
def generate(
    net: Denoiser,
    who: Method | Literal["teacher"],
    noise: Tensor,
    conditions: Sequence[Condition],
    steps: int,
    guidance: float,
    seed: int = 0,
) -> Tensor:
    scales = torch.full((len(noise),), float(guidance))

    def predict(x: Tensor, level: Tensor, next_level: Tensor) -> Tensor:
        rows = level.expand(len(x))
        if who in ("teacher", "flow"):
            velocity = guided_velocity(net, x, rows, conditions, scales, "teacher" if who == "teacher" else "student")
        else:
            jump = rows if who == "flash" else embedded_jump(net.schedule, level, next_level).expand(len(x))
            velocity = net.velocity("student", x, rows, conditions, scales, jump)
        return velocity_to_data(x, velocity, level)

    positions = even_positions(steps) if who == "teacher" else net.placement.positions(steps)
    levels = net.schedule.level(positions).float()
    x = pure_noise(noise, levels[:1])
    return (
        sample_flash(predict, x, levels, ImageNoise(noise, seed))
        if who == "flash"
        else sample_shortcut(predict, x, levels)
    )
