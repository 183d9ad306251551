"""Samples inside the trainer, where no ComfyUI sampler can run."""

from collections.abc import Sequence
from typing import Literal

import torch
from torch import Tensor

from ..adapter_file import Method
from ..samplers.corrections import Corrections
from ..samplers.noise import ImageNoise
from ..samplers.schedule import embedded_jump, velocity_to_data
from ..samplers.updates import sample_flash, sample_shortcut
from .contract import Condition, Denoiser, span_of, trained_positions
from .rollouts import guided_velocity


@torch.no_grad()
def generate(
    net: Denoiser,
    who: Method | Literal["teacher"],
    noise: Tensor,
    conditions: Sequence[Condition],
    steps: int,
    guidance: float | Tensor,
    seed: int = 0,
    corrections: Corrections | None = None,
) -> Tensor:
    scales = torch.ones(len(noise)) * guidance

    def predict(x: Tensor, level: Tensor, next_level: Tensor) -> Tensor:
        rows = level.expand(len(x))
        if who in ("teacher", "flow"):
            velocity = guided_velocity(net, x, rows, conditions, scales, "teacher" if who == "teacher" else "student")
        else:
            jump = rows if who == "flash" else embedded_jump(net.schedule, level, next_level).expand(len(x))
            velocity = net.velocity("student", x, rows, conditions, scales, jump)
        return velocity_to_data(x, velocity, level)

    even = torch.linspace(*span_of(net), steps + 1, dtype=torch.float64)
    positions = even if who == "teacher" else trained_positions(net, steps)
    levels, x = net.schedule.level(positions).float(), net.start(noise, conditions)
    if who == "flash":
        return sample_flash(predict, x, levels, ImageNoise(noise, seed), net.schedule.noise_scale)
    values = corrections.of_steps(net.schedule, levels) if corrections else None
    return sample_shortcut(predict, x, levels, values, net.kept_by_mask(conditions))
