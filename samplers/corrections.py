"""Two learnt numbers for each trained jump of a Shortcut student, which cost no model call."""

from dataclasses import dataclass

import torch
from torch import Tensor

from .schedule import Schedule, per_row

# In positions. Stock schedulers round theirs.
SAME_JUMP = 0.015


@dataclass(frozen=True)
class Corrections:
    """The default corrects nothing."""

    jumps: tuple[tuple[float, float], ...] = ()
    """The positions at which each starts and stops."""
    values: tuple[tuple[float, float], ...] = ((0.0, 0.0),)
    """Each one's gain and history, and last those of any other jump."""

    def entry(self, start: Tensor, stop: Tensor) -> Tensor:
        """Each jump's place in `values`."""
        gaps = (torch.stack([start, stop], 1)[:, None] - torch.tensor(self.jumps).view(-1, 2)).abs().amax(2)
        return torch.cat([gaps, torch.full((len(start), 1), SAME_JUMP)], 1).argmin(1)

    def of_steps(self, schedule: Schedule, path: Tensor) -> Tensor:
        """A gain and a history for each step of a sampling. The plain velocity, whose size is zero, has none."""
        positions, sizes = schedule.position(path), schedule.jumps(path)
        return torch.tensor(self.values)[self.entry(positions[:-1], positions[1:])] * (sizes > 0)[:, None]


def corrected(data: Tensor, before: Tensor | None, values: Tensor, kept: Tensor | float = 0.0) -> Tensor:
    """The gain restores the contrast that a call at a lowered sigma lacks, so that the LoRA need not learn it.

    The history leans away from the data that the step `before` pointed at, as a second-order solver does.
    `kept` is the part of `data` that a mask took from the latent, which gets no gain.
    """
    gain, history = (per_row(column, data) for column in values.unbind(-1))
    data = (1 + gain) * data - gain * kept
    return data if before is None else data + history * (data - before)
