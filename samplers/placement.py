"""Where a student's steps lie, and the level at which it is called. An adapter carries the one it was trained with."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Annotated

import torch
from pydantic import Field
from torch import Tensor

from .noise import to_device
from .schedule import FINEST_STEPS, Schedule, even_positions, per_row

# Up to this count a student must draw a whole picture in one call, and needs more help.
FEWEST_STEPS = 2
USUAL_COUNT = 4
# An epsilon model's error in the picture is sigma times its error in the noise, so it is called no higher than this.
MAX_CALL_SIGMA = 4.0
# A jump that stops early leaves noise that hides some error, so that limit grows by this multiple of the sigma left.
CALL_SIGMA_PER_SIGMA_LEFT = 1.5
# The top of SD1.5's and SDXL's schedule. A step that stops higher has decided almost nothing.
USUAL_TOP = 14.62


def main_count(counts: Sequence[int]) -> int:
    """Of the trained step counts, the one by which an adapter is watched, judged and first sampled."""
    return min(counts, key=lambda count: abs(count - USUAL_COUNT), default=USUAL_COUNT)


@dataclass(frozen=True)
class Placement:
    """The default is even steps on the model's own schedule, with every call at its true level."""

    top: float = 1.0
    """The position under which the steps after the first are spread."""
    max_sigma: Annotated[float | None, Field(alias="reach")] = None
    """The highest sigma at which the student is called for a jump to the end."""
    ceiling: float = 1.0
    """The highest position of the second step."""
    warp: float = 1.0
    """The power to which even positions are raised. Only adapters of format 3 have another than 1."""
    shared_ends: int = FINEST_STEPS
    """Higher counts take the first and last jump of this one. Untrained, they shift the colour and leave grain."""

    @classmethod
    def for_model(
        cls, schedule: Schedule, predicts_noise: bool, is_step_conditioned: bool = True, counts: Sequence[int] = ()
    ) -> "Placement":
        """`counts` are those that it is trained for. Left out, any."""

        def position_of(sigma: float) -> float:
            return min(1.0, float(schedule.position(schedule.to_level(torch.tensor(sigma)))))

        if schedule.is_flow:
            return cls()
        top, max_sigma = position_of(USUAL_TOP), MAX_CALL_SIGMA if predicts_noise else None
        if is_step_conditioned:
            return cls(top, max_sigma, shared_ends=max(USUAL_COUNT, max(counts, default=FINEST_STEPS)))
        if predicts_noise and min(counts, default=1) <= FEWEST_STEPS:
            # A Flash student is told only its level, and would take a later step near `max_sigma` for the first.
            return cls(top, max_sigma, ceiling=position_of(MAX_CALL_SIGMA / 2))
        return cls(top, USUAL_TOP) if predicts_noise and top < 1 else cls()

    def position(self, remaining: Tensor, steps: Tensor, denoise: Tensor) -> Tensor:
        """Where a sampling of `steps` steps stands with `remaining` to go. At the finest count they are even."""
        is_whole = (denoise >= 1) & (steps < FINEST_STEPS)
        warp = torch.where(is_whole, self.warp, 1)
        trained = torch.where(is_whole, steps.clamp(max=self.shared_ends), steps)
        between_ends = 1 + (remaining - 1) * (trained - 2) / (steps - 2)
        share = torch.where((trained < steps) & (remaining > 0), between_ends, remaining) / trained
        top = self.top + (1 - self.top) * ((trained - 1) / (FINEST_STEPS - 1)).clamp(max=1)
        top = torch.minimum(top, self.ceiling * steps / (steps - 1))
        return torch.where(remaining >= steps, denoise, torch.minimum(top, denoise) * share**warp)

    def positions(self, steps: int, denoise: float = 1.0) -> Tensor:
        remaining = (even_positions(steps) * steps).round()
        return self.position(remaining, remaining[0], remaining.new_tensor(denoise))

    def call_level(self, level: Tensor, jump: Tensor) -> Tensor:
        """Never above `level`, and equal to it for the plain velocity, whose jump is zero."""
        if self.max_sigma is None:
            return level
        left = level - jump
        sigma = self.max_sigma + CALL_SIGMA_PER_SIGMA_LEFT * left / (1 - left)
        return torch.minimum(level, sigma / (1 + sigma))


def as_if_at(x: Tensor, level: Tensor, call_level: Tensor) -> Tensor:
    """`x` scaled so that the network gets the same unit-variance input at `call_level` as it would at `level`."""
    return x * per_row(torch.hypot(call_level, 1 - call_level) / torch.hypot(level, 1 - level), x)


def lowered_call(schedule: Schedule, x: Tensor, level: Tensor, call_level: Tensor) -> tuple[Tensor, Tensor]:
    """The input and the sigma, both in ComfyUI's scale, with which a student at `level` is called at `call_level`."""
    scale = schedule.input_scale(call_level) / schedule.input_scale(level)
    return as_if_at(x, level, call_level) * per_row(scale, x), to_device(schedule.to_sigma(call_level), x.device)
