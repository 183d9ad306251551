"""What the objectives know of a model and its data."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple, Protocol, TypeVar

import torch
from torch import Tensor, nn

from ..samplers.noise import to_device
from ..samplers.placement import Placement
from ..samplers.schedule import Schedule, per_row

Role = Literal["teacher", "student", "critic"]
Losses = dict[str, Tensor]
GuidanceRange = tuple[float, float]
T = TypeVar("T")


class Condition(Protocol):
    """One image's prompt and task inputs."""

    @property
    def negative(self) -> "Condition":
        """The same task inputs with the negative prompt."""


@dataclass(frozen=True)
class TeacherPath:
    """What the user's own sampler does."""

    levels: Tensor
    """Its steps, descending. Image-to-image starts under the top, and one expert of two may stop above zero."""
    is_distilled: bool = False
    """The teacher is already a few-step model: its own steps are its path, and it is no score function."""
    adds_noise: bool = False
    """The teacher is distilled, and its sampler adds fresh noise at each step, as `lcm` does."""


class Trajectory(NamedTuple):
    """The path of the teacher's sampler, on the CPU. States and predictions are (levels, rows, ...)."""

    levels: Tensor
    states: Tensor
    predictions: Tensor
    """Of the data, by the guided teacher at each state."""


def interpolate(levels: Tensor, values: Tensor, level: Tensor) -> Tensor:
    """Linear between the `values` at descending `levels`, as an Euler step is. `level` is one, or one for each row."""
    level = level.expand(values.shape[1])
    above = ((levels > level[:, None]).sum(1) - 1).clamp(0, len(levels) - 2)
    share, rows = (levels[above] - level) / (levels[above] - levels[above + 1]), torch.arange(len(level))
    return values[above, rows].lerp(values[above + 1, rows], per_row(share.to(values.dtype), values[0]))


class Denoiser(Protocol):
    """One set of base weights in three roles. Levels, jumps and guidance are CPU tensors, one value per row."""

    schedule: Schedule
    placement: Placement
    device: torch.device
    path: TeacherPath
    takes_guidance: bool
    """Whether `velocity` guides the teacher itself, so that no negative pass is needed or possible."""

    def start(self, noise: Tensor, conditions: Sequence[Any]) -> Tensor:
        """Where the user's sampler starts, at the path's first level: pure noise, or the rows' latents with noise."""

    def kept_by_mask(self, conditions: Sequence[Any]) -> Tensor:
        """The part of each row's predictions that comes from its latent. It is zero without a mask."""

    def roll_out(
        self, noise: Tensor, conditions: Sequence[Any], guidance: float, steps: int, seed: int = 0
    ) -> Trajectory:
        """Runs the user's sampler on the teacher, in so many steps along its own sigmas."""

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
    conditions: Sequence[Any]
    """Each is a `Condition`, of the denoiser's own kind."""
    shape: tuple[int, ...]
    latents: Tensor | None
    """None when the data is prompts alone."""


# Gives the batch of a training step. A batch is all the images of one update, however many passes they take.
Batches = Callable[[int], Batch]
RealLatents = Callable[[int], tuple[Tensor, Sequence[Condition]]]


@dataclass(frozen=True)
class TrainedNetwork:
    """A network's weights, which are updated in each phase whose entry in `phases` is not zero."""

    weights: dict[str, nn.Parameter]
    phases: Sequence[float]
    lr_scale: float = 1.0


@dataclass(frozen=True)
class Passes:
    """How an update is computed, which decides its memory and not its result."""

    images: int | None = None
    """The most in one forward and backward pass. None is all."""
    loss_scale: float = 1.0
    """A factor on every gradient, and on no loss that is returned."""


ONE_PASS = Passes()


class MemoryManager(Protocol):
    @property
    def images(self) -> int:
        """In one pass with gradients."""

    def step_down(self) -> object | None:
        """Makes the passes leaner, and returns their new settings if it could."""


class Objective(Protocol):
    def auxiliary_networks(self) -> dict[str, TrainedNetwork]:
        """The networks that are trained beside the student, by name."""

    def backward(self, step: int, progress: float, passes: Passes = ONE_PASS) -> Losses:
        """Accumulates the gradients of one update. Only `step` and the weights decide the result."""


def span_of(net: Denoiser) -> tuple[float, float]:
    """The positions at which the teacher's path starts and stops."""
    high, low = net.schedule.position(net.path.levels[[0, -1]].double()).tolist()
    # A level in 32 bits is not quite the schedule's own.
    return (1.0 if high > 1 - 1e-3 else high), low


def trained_positions(net: Denoiser, steps: int) -> Tensor:
    high, low = span_of(net)
    return low + net.placement.positions(steps, high - low)


def pick(items: Sequence[T], rows: Tensor) -> list[T]:
    return [items[row] for row in rows.tolist()]


def take(values: Tensor, rows: Tensor) -> Tensor:
    """`values[rows]` would wait for the device to copy the indices."""
    return values[to_device(rows, values.device)]


def put(values: Tensor, rows: Tensor, new: Tensor) -> None:
    values[to_device(rows, values.device)] = new


def rows_where(mask: Tensor) -> Tensor:
    return mask.nonzero().flatten()


def drop_captions(conditions: Sequence[Condition], dropped: Tensor) -> list[Condition]:
    return [row.negative if drop else row for row, drop in zip(conditions, dropped.tolist(), strict=True)]
