"""Splits an update's images into the passes that memory allows. Within rounding, no split changes a result."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from .contract import Denoiser, Passes, Role, Trajectory, pick, put, take
from .processes import Elsewhere, own_rows

# What each device's allocator, or a library that allocates for itself, says.
NO_MEMORY = ("out of memory", "can't allocate memory", "not enough memory", "alloc_failed")


def is_out_of_memory(error: BaseException) -> bool:
    if isinstance(error, torch.OutOfMemoryError | MemoryError):
        return True
    return isinstance(error, RuntimeError) and any(words in str(error).lower() for words in NO_MEMORY)


def parts_of(count: int, most: int | None) -> list[slice]:
    return [slice(first, first + (most or count)) for first in range(0, count, most or count or 1)]


def own_parts(count: int, most: int | None) -> list[slice]:
    """This process's passes over an update of `count` rows."""
    rows = own_rows(count)
    return [slice(rows[part].start, rows[part].stop) for part in parts_of(len(rows), most)]


def backward_mean(row_losses: Callable[[slice], Tensor], count: int, passes: Passes) -> Tensor:
    """Accumulates the gradient of the mean loss of `count` rows, and returns this process's share of it."""
    shares = []
    for rows in own_parts(count, passes.images):
        share = row_losses(rows).sum() / count
        (share * passes.loss_scale).backward()
        shares.append(share.detach())
    return torch.stack(shares).sum()


def _own_rows(conditions: Sequence[Any]) -> list[int]:
    return [index for index, row in enumerate(conditions) if not isinstance(row, Elsewhere)]


def _unmarked(conditions: Sequence[Any]) -> list[Any]:
    return [row.row if isinstance(row, Elsewhere) else row for row in conditions]


@dataclass
class SplitDenoiser:
    """Gives the model at most `most_rows` at a time where no gradient is kept, so a caller may ask for any number.

    The velocity of another process's row is left at zero.
    """

    whole: Denoiser
    most_rows: int | None = None
    most_images: int | None = None
    """In one sampling. With CFG each is two rows."""

    def __post_init__(self) -> None:
        self.schedule, self.placement = self.whole.schedule, self.whole.placement
        self.device, self.takes_guidance = self.whole.device, self.whole.takes_guidance
        self.path = self.whole.path

    def start(self, noise: Tensor, conditions: Sequence[Any]) -> Tensor:
        return self.whole.start(noise, _unmarked(conditions))

    def kept_by_mask(self, conditions: Sequence[Any]) -> Tensor:
        return self.whole.kept_by_mask(_unmarked(conditions))

    def roll_out(
        self, noise: Tensor, conditions: Sequence[Any], guidance: float, steps: int, seed: int = 0
    ) -> Trajectory:
        own, whole = _own_rows(conditions), None
        for part in parts_of(len(own), self.most_images):
            rows = torch.tensor(own[part])
            levels, *paths = self.whole.roll_out(take(noise, rows), pick(conditions, rows), guidance, steps, seed)
            whole = whole or Trajectory(levels, *(torch.zeros(len(levels), *noise.shape) for _ in paths))
            whole.states[:, rows], whole.predictions[:, rows] = paths
        assert whole
        return whole

    def velocity(
        self,
        role: Role,
        x: Tensor,
        level: Tensor,
        conditions: Sequence[Any],
        guidance: Tensor | None = None,
        jump: Tensor | None = None,
    ) -> Tensor:
        own = _own_rows(conditions)
        if len(own) == len(x) and (torch.is_grad_enabled() or len(x) <= (self.most_rows or len(x))):
            return self.whole.velocity(role, x, level, conditions, guidance, jump)
        assert not torch.is_grad_enabled(), "A pass with gradients holds another process's row."
        velocity = torch.zeros_like(x)
        for part in parts_of(len(own), self.most_rows):
            rows = torch.tensor(own[part])
            scales, jumps = (None if values is None else values[rows] for values in (guidance, jump))
            found = self.whole.velocity(role, take(x, rows), level[rows], pick(conditions, rows), scales, jumps)
            put(velocity, rows, found)
        return velocity

    def features(self, x: Tensor, level: Tensor, conditions: Sequence[Any]) -> list[Tensor]:
        return self.whole.features(x, level, _unmarked(conditions))

    def trainable(self, role: Role) -> dict[str, nn.Parameter]:
        return self.whole.trainable(role)
