"""Samples inside the trainer, where no ComfyUI sampler can run."""

from collections.abc import Sequence
from copy import copy
from dataclasses import dataclass
from typing import Any, Literal

import torch
from torch import Tensor

from ..adapter_file import Method
from ..samplers.noise import ImageNoise
from ..samplers.schedule import embedded_jump, even_positions, pure_noise, velocity_to_data
from ..samplers.updates import sample_flash, sample_shortcut
from .contract import Condition, Denoiser
from .teacher import guided_velocity, roll_out

# An epsilon model's first steps from its own top sigma decide almost nothing, so a short solver does better from here.
FIRST_SIGMA = 8.0


@dataclass(frozen=True)
class _CutSchedule:
    """A schedule whose positions are spread under `top`."""

    whole: Any
    top: float

    def level(self, position: Tensor) -> Tensor:
        return self.whole.level(position * self.top)

    def __getattr__(self, name: str) -> Any:
        return getattr(self.whole, name)


@dataclass(frozen=True)
class Solver:
    """A way to sample the teacher, at one guided call a step."""

    multistep: bool = True
    first_sigma: float | None = None

    def __str__(self) -> str:
        return ("ipndm" if self.multistep else "euler") + (
            f" from sigma {self.first_sigma:g}" if self.first_sigma else ""
        )

    def solve(
        self, net: Denoiser, noise: Tensor, conditions: Sequence[Condition], steps: int, guidance: float
    ) -> Tensor:
        if self.first_sigma:
            cut: Any = copy(net)
            top = net.schedule.position(net.schedule.to_level(torch.tensor(self.first_sigma)))
            cut.schedule = _CutSchedule(net.schedule, min(1.0, float(top)))
            net = cut
        if not self.multistep:
            return generate(net, "teacher", noise, conditions, steps, guidance)
        return roll_out(net, noise, steps, conditions, torch.full((len(noise),), float(guidance))).end


def untrained_solvers(net: Denoiser) -> list[Solver]:
    starts = [None] if net.schedule.is_flow else [None, FIRST_SIGMA]
    return [Solver(multistep, start) for start in starts for multistep in (False, True)]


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
