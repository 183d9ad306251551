"""Splits an update's images into the passes that memory allows. Within rounding, no split changes a result."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from .contract import Denoiser, Passes, Role

# What each device's allocator, or a library that allocates for itself, says.
NO_MEMORY = ("out of memory", "can't allocate memory", "not enough memory", "alloc_failed")


def is_out_of_memory(error: BaseException) -> bool:
    if isinstance(error, torch.OutOfMemoryError | MemoryError):
        return True
    return isinstance(error, RuntimeError) and any(words in str(error).lower() for words in NO_MEMORY)


def parts_of(count: int, most: int | None) -> list[slice]:
    return [slice(first, first + (most or count)) for first in range(0, count, most or count)]


def backward_mean(row_losses: Callable[[slice], Tensor], count: int, passes: Passes) -> Tensor:
    """Accumulates the gradient of the mean loss of `count` rows, and returns that mean."""
    shares = []
    for rows in parts_of(count, passes.images):
        share = row_losses(rows).sum() / count
        (share * passes.loss_scale).backward()
        shares.append(share.detach())
    return torch.stack(shares).sum()


@dataclass
class SplitDenoiser:
    """Gives the model at most `most_rows` at a time where no gradient is kept, so a caller may ask for any number."""

    whole: Denoiser
    most_rows: int | None = None

    def __post_init__(self) -> None:
        self.schedule, self.placement = self.whole.schedule, self.whole.placement
        self.device, self.takes_guidance = self.whole.device, self.whole.takes_guidance

    def velocity(
        self,
        role: Role,
        x: Tensor,
        level: Tensor,
        conditions: Sequence[Any],
        guidance: Tensor | None = None,
        jump: Tensor | None = None,
    ) -> Tensor:
        def run(rows: slice) -> Tensor:
            scales, jumps = (None if values is None else values[rows] for values in (guidance, jump))
            return self.whole.velocity(role, x[rows], level[rows], conditions[rows], scales, jumps)

        if torch.is_grad_enabled() or len(x) <= (self.most_rows or len(x)):
            return self.whole.velocity(role, x, level, conditions, guidance, jump)
        return torch.cat([run(rows) for rows in parts_of(len(x), self.most_rows)])

    def features(self, x: Tensor, level: Tensor, conditions: Sequence[Any]) -> list[Tensor]:
        return self.whole.features(x, level, conditions)

    def trainable(self, role: Role) -> dict[str, nn.Parameter]:
        return self.whole.trainable(role)
