"""Which step of which sampling each row of the default recipes learns."""

from dataclasses import dataclass
from typing import Annotated, ClassVar, TypeVar

import torch
from pydantic import Field, field_validator
from torch import Tensor

from ...errors import FewStepError
from ...samplers.noise import Stream
from ...samplers.placement import main_count
from ...samplers.schedule import FINEST_STEPS
from ..contract import Denoiser, TeacherPath, span_of
from ..settings import PHASES, repeated
from .distillation import DistillationSettings

MOST_STEPS = 32
# Of the rows, those at counts that were not asked for. Without them, short steps overdo what long ones learnt.
OTHER_SHARE = 0.3
# How often each further count in `for_steps` is drawn, beside the main one's 1.
MINOR_COUNT_WEIGHT = 0.4
# Of the rows that are not at a trained count, the share with a random denoise.
PARTIAL_SHARE, LOWEST_DENOISE = 0.25, 0.1
S = TypeVar("S", bound="StepSettings")


class StepSettings(DistillationSettings):
    for_steps: Annotated[tuple[Annotated[int, Field(ge=1, le=MOST_STEPS)], ...], repeated(1)] = ()

    default_counts: ClassVar[tuple[int, ...]]
    first_share: ClassVar[float] = 0.0
    """Of the rows, those that are moved to their sampling's first step."""
    plain_share: ClassVar[float] = 0.0
    """Of the rows, those that learn the plain velocity."""

    @field_validator("for_steps")
    @classmethod
    def _in_order(cls, counts: tuple[int, ...]) -> tuple[int, ...]:
        return tuple(sorted(set(counts)))

    @property
    def counts(self) -> tuple[int, ...]:
        return self.for_steps

    def on(self: S, path: TeacherPath) -> S:
        own, counts = len(path.levels) - 1, self.for_steps or self.default_counts
        changes: dict[str, object] = {}
        if path.is_distilled:
            counts, changes["placement"] = self.for_steps or (max(1, own // 2),), "even"
            if own == 1:
                raise FewStepError("The teacher takes one step, so there is none to save. Raise the sampler's steps.")
            if counts[0] >= own:
                raise FewStepError(
                    f"for_steps: this teacher already takes only {own}, so {counts[0]} would save nothing. Ask for "
                    "fewer, or train on the model without its accelerator.",
                    key="for_steps",
                )
        # DMD needs the teacher's score at low noise, which neither of these has.
        if path.is_distilled or path.levels[-1] > 0:
            changes["dmd"] = (0.0,) * PHASES
        return self.model_copy(update=changes | {"for_steps": counts})


@dataclass(frozen=True)
class Steps:
    """For each row, one step of a sampling of `count` steps. The rest are positions."""

    count: Tensor
    before: Tensor
    """Where the step before it started. For a first step, its own start."""
    start: Tensor
    stop: Tensor


def draw_steps(net: Denoiser, settings: StepSettings, stream: Stream, rows: int) -> Steps:
    counts, main = torch.tensor(settings.counts).float(), main_count(settings.counts)
    shares = torch.where(counts == main, 1, MINOR_COUNT_WEIGHT)
    high, low = span_of(net)
    kind, share = stream.uniform(rows), stream.uniform(rows)
    most = len(net.path.levels) - 1 if net.path.is_distilled else MOST_STEPS
    count, fewest = counts[stream.choice(shares, rows)], settings.counts[0]
    count = torch.where(kind < OTHER_SHARE, fewest * (most / fewest) ** share, count)
    partial = kind < OTHER_SHARE * PARTIAL_SHARE
    denoise = torch.where(partial, LOWEST_DENOISE + (1 - LOWEST_DENOISE) * share, 1.0)
    count = torch.where(partial, main * denoise ** stream.uniform(rows), count)
    if not net.path.is_distilled:
        count = torch.where(kind >= 1 - settings.plain_share, FINEST_STEPS, count)
    count = count.round().clamp(min=1)
    left = (stream.uniform(rows) * count).floor()
    left = torch.where(stream.uniform(rows) < settings.first_share, count - 1, left)
    places = (low + net.placement.position(left + ahead, count, denoise * (high - low)) for ahead in (2, 1, 0))
    return Steps(count, *places)
