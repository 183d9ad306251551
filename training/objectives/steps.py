"""Which step of which sampling each row of the default recipes learns."""

from dataclasses import dataclass
from typing import Annotated, ClassVar, TypeVar

import torch
from pydantic import Field, field_validator
from torch import Tensor

from ...errors import FewStepError
from ...samplers.noise import Stream
from ...samplers.placement import USUAL_COUNT, Placement, main_count
from ...samplers.schedule import FINEST_STEPS
from ..contract import Denoiser, TeacherPath, span_of
from ..settings import PHASES, repeated
from .distillation import DistillationSettings

DEFAULT_COUNTS, MOST_STEPS = (USUAL_COUNT, 8), 32
# Of the rows that are not at a trained count, the share with a random denoise.
PARTIAL_SHARE, LOWEST_DENOISE = 0.25, 0.1
S = TypeVar("S", bound="StepSettings")


class StepSettings(DistillationSettings):
    for_steps: Annotated[tuple[Annotated[int, Field(ge=1, le=MOST_STEPS)], ...], repeated(1)] = ()

    other_share: ClassVar[float]
    """Of rows at higher counts. Without them, what is learnt for long steps is overdone in short ones."""
    late_power: ClassVar[float]
    """Above 1, a count's later steps are drawn more often than its first: they decide the fine detail."""
    first_share: ClassVar[float] = 0.0
    plain_share: ClassVar[float] = 0.0

    @field_validator("for_steps")
    @classmethod
    def _in_order(cls, counts: tuple[int, ...]) -> tuple[int, ...]:
        return tuple(sorted(set(counts)))

    @property
    def counts(self) -> tuple[int, ...]:
        return self.for_steps

    def count_shares(self, placement: Placement) -> dict[int, float]:
        """The counts whose own jumps are learnt, and how often each is drawn."""
        return {count: min(1, USUAL_COUNT / count) for count in self.counts}

    def on(self: S, path: TeacherPath) -> S:
        own, counts = len(path.levels) - 1, self.for_steps or DEFAULT_COUNTS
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
    counts, shares = torch.tensor([*settings.count_shares(net.placement).items()]).float().T
    high, low = span_of(net)
    kind, share = stream.uniform(rows), stream.uniform(rows)
    most = len(net.path.levels) - 1 if net.path.is_distilled else MOST_STEPS
    count, fewest = counts[stream.choice(shares, rows)], settings.counts[0]
    count = torch.where(kind < settings.other_share, fewest * (most / fewest) ** share, count)
    partial = kind < settings.other_share * PARTIAL_SHARE
    denoise = torch.where(partial, LOWEST_DENOISE + (1 - LOWEST_DENOISE) * share, 1.0)
    count = torch.where(partial, main_count(settings.counts) * denoise ** stream.uniform(rows), count)
    if not net.path.is_distilled:
        count = torch.where(kind >= 1 - settings.plain_share, FINEST_STEPS, count)
    count = count.round().clamp(min=1)
    left = (stream.uniform(rows) ** settings.late_power * count).floor()
    left = torch.where(stream.uniform(rows) < settings.first_share, count - 1, left)
    places = (low + net.placement.position(left + ahead, count, denoise * (high - low)) for ahead in (2, 1, 0))
    return Steps(count, *places)
