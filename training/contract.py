"""What the objectives know of a model and its data."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Literal, Protocol, TypeVar

import torch
from torch import Tensor, nn

from ..samplers.placement import Placement
from ..samplers.schedule import Schedule

Role = Literal["teacher", "student", "critic"]
Losses = dict[str, Tensor]
GuidanceRange = tuple[float, float]
T = TypeVar("T")


class Condition(Protocol):
    """One image's prompt and task inputs."""

    @property
    def negative(self) -> "Condition":
        """The same task inputs with the negative prompt."""


class Denoiser(Protocol):
    """One set of base weights in three roles. Levels, jumps and guidance are CPU tensors, one value per row."""

    schedule: Schedule
    placement: Placement
    device: torch.device
    takes_guidance: bool

    def velocity(
        self,
        role: Role,
        x: Tensor,
        level: Tensor,
        conditions: Sequence[Any],
        guidance: Tensor | None = None,
        jump: Tensor | None = None,
    ) -> Tensor:
        """The mean of (noise - data) over the jump, in one model call."""

    def features(self, x: Tensor, level: Tensor, conditions: Sequence[Any]) -> list[Tensor]:
        """The frozen teacher's hidden states from shallow to deep, each (rows, channels, frames, height, width)."""

    def trainable(self, role: Role) -> dict[str, nn.Parameter]: ...


@dataclass(frozen=True)
class Batch:
    conditions: Sequence[Condition]
    shape: tuple[int, ...]
    latents: Tensor | None
    """None when the data is prompts alone."""


# A micro-step is one forward and backward pass, counted from the start of the run. An update takes `accumulation`.
Batches = Callable[[int], Batch]
RealLatents = Callable[[int], tuple[Tensor, Sequence[Condition]]]


@dataclass(frozen=True)
class TrainedNetwork:
    """A network's weights, which are updated in each phase whose entry in `phases` is not zero."""

    weights: dict[str, nn.Parameter]
    phases: Sequence[float]
    lr_scale: float = 1.0


class Objective(Protocol):
    def auxiliary_networks(self) -> dict[str, TrainedNetwork]:
        """The networks that are trained beside the student, by name."""

    def backward(self, micro_step: int, progress: float) -> Losses:
        """Accumulates the gradients of one batch. Only `micro_step` and the weights decide the result."""


def pick(items: Sequence[T], rows: Tensor) -> list[T]:
    return [items[row] for row in rows.tolist()]


def rows_where(mask: Tensor) -> Tensor:
    return mask.nonzero().flatten()


def drop_captions(conditions: Sequence[Condition], dropped: Tensor) -> list[Condition]:
    return [row.negative if drop else row for row, drop in zip(conditions, dropped.tolist(), strict=True)]
