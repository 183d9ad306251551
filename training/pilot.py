"""Steers a run by its held-out distance: its rate, when to go back, when to stop, and which weights are its result."""

import logging
import math
from dataclasses import asdict, dataclass, fields
from typing import Literal

import torch
from torch import Tensor

from .config import Config
from .gauge import TIGHT, Gauge

log = logging.getLogger("fewstep")
FIRST_RATE, PLAIN_RATE = 3e-4, 1e-4
# The search reads the gauge every few updates, and trusts each reading less than the one before it.
SEARCH_EVERY, SEARCH_TRUST, CHECK_EVERY = 4, (1, 1, 1, 1 / 2, 1 / 2, 1 / 3), 20
SEARCH_UPDATES = SEARCH_EVERY * len(SEARCH_TRUST)
LEAST_CHANGE, MOST_CHANGE, OVERSHOOT = 0.2, 3.0, 2.5
# A teacher that the student cannot move must not drive the rate up without end.
HIGHEST_RATE = 1e-2
# Muon's updates have a fixed size, so their noise adds up as the root of their number.
LONG_RUN, WARM_UP, COOLING_SHARE = 1000, 20, 0.6
# At its full rate a healthy run's distance swings by up to this factor, beyond the gauge's slack.
SWING, RUIN = 1.25, 3.0
# The distance stands still at the full rate and falls as that cools, so a stall must reach well into the cooling.
STALL_SHARE, LAST_SHARE = 0.6, 0.1
# One reading can be lucky, so the least distance is that of a running mean.
SMOOTHING = 0.3

Order = Literal["keep", "go on", "go back", "give up"]


@dataclass
class Course:
    """All that a resumed run needs to steer as an unbroken one would."""

    rate: float = FIRST_RATE
    target_size: float = 0.0
    """Tells whether the held-out images are still the same."""
    first: float = 0.0
    mean: float = 0.0
    least: float = 0.0
    least_step: int = 0
    kept: float = 0.0
    kept_step: int = 0
    slips: int = 0
    returns: int = 0
    end: int = 0
    """Of a run that stops early."""

    def as_tensors(self) -> dict[str, Tensor]:
        return {name: torch.tensor(value, dtype=torch.float64) for name, value in asdict(self).items()}

    @classmethod
    def from_tensors(cls, values: dict[str, Tensor]) -> "Course":
        return cls(**{each.name: type(each.default)(values[each.name]) for each in fields(cls)})  # type: ignore[misc]


@dataclass(frozen=True)
class Reading:
    distance: float
    target_size: float
    movement: float
    """How much the outputs changed since the last reading, as a share of their distance then."""


class Pilot:
    """Decides, and touches no weight. `steps`, `hours` and `lr` rule where the user set them."""

    def __init__(self, config: Config, gauge: Gauge, may_stop: bool) -> None:
        self.config, self.gauge, self.course = config, gauge, Course()
        self.finds_rate = config.lr is None and gauge.movement is not None
        # With a weak measure, a distance that stands still does not show that nothing is gained.
        self.may_stop = may_stop and gauge.slack <= TIGHT

    @property
    def rate(self) -> float:
        return self.config.lr or (self.course.rate if self.finds_rate else PLAIN_RATE)

    @property
    def last_step(self) -> int:
        return (self.may_stop and self.course.end) or self.config.steps

    def is_searching(self, step: int) -> bool:
        return self.finds_rate and step < SEARCH_UPDATES

    def cooling(self, step: int) -> float:
        if not self.config.lr_decay:
            return 1.0
        steps, end = self.config.steps, self.last_step
        early = (end - step) / (LAST_SHARE * steps) if end < steps else 1
        return min(1, (1 - step / steps) / COOLING_SHARE) * min(1, early)

    def rate_at(self, step: int) -> float:
        """The search starts low, so it is its own warm-up."""
        if self.finds_rate:
            factor = 1 if self.is_searching(step) else min(1, LONG_RUN / self.config.steps) ** 0.5
            return self.rate * factor * self.cooling(step)
        return self.rate * min((step + 1) / min(WARM_UP, self.config.steps / 10), self.cooling(step))

    def is_due(self, step: int) -> bool:
        return step == self.last_step or step % (SEARCH_EVERY if step <= SEARCH_UPDATES else CHECK_EVERY) == 0

    def begins_with(self, reading: Reading, step: int) -> bool:
        """Whether this is a new start, as it also is when a resumed run has other sizes."""
        if math.isclose(reading.target_size, self.course.target_size, rel_tol=0.01):
            return False
        distance = reading.distance
        self.course = Course(self.course.rate, reading.target_size, distance, distance, distance, step, distance, step)
        return True

    def steer(self, reading: Reading, step: int) -> Order:
        course, gauge = self.course, self.gauge
        distance = reading.distance if math.isfinite(reading.distance) else math.inf
        if self.is_searching(step - 1) and step % SEARCH_EVERY == 0 and self._overshot(reading, step):
            return "go back"
        course.mean += SMOOTHING * (min(distance, SWING * gauge.slack * course.least) - course.mean)
        if course.mean < course.least:
            course.least, course.least_step = course.mean, step
        elif self.may_stop and not course.end and step - course.least_step > STALL_SHARE * self.config.steps:
            course.end = min(self.config.steps, step + math.ceil(LAST_SHARE * self.config.steps))
        is_good = distance <= min(gauge.margin * course.first, gauge.slack * course.least)
        limit = SWING * gauge.slack * course.least if self.finds_rate else RUIN * course.first
        course.slips = course.slips + 1 if distance > limit else 0
        if is_good:
            course.kept, course.kept_step = distance, step
            return "keep"
        if step == self.last_step or (course.slips < 2 and distance < math.inf):
            return "go on"
        course.slips, course.returns = 0, course.returns + 1
        if not self.finds_rate:
            return "give up"
        course.rate /= 2
        log.info("Quality slipped, so training goes back to step %d's weights at half the rate.", course.kept_step)
        return "go back"

    def _overshot(self, reading: Reading, step: int) -> bool:
        """Moves the rate towards that at which the outputs change as much as they should."""
        assert self.gauge.movement is not None
        change = self.gauge.movement / max(reading.movement, 1e-9) if math.isfinite(reading.movement) else 0.0
        trust = 1 if change < 1 / OVERSHOOT else SEARCH_TRUST[step // SEARCH_EVERY - 1]
        self.course.rate = min(HIGHEST_RATE, self.course.rate * min(max(change**trust, LEAST_CHANGE), MOST_CHANGE))
        return change < 1 / OVERSHOOT

    def remark(self, step: int) -> str | None:
        """What a user should know of the run's course."""
        course, said = self.course, []
        if step == self.last_step < self.config.steps:
            said.append(f"It stopped at step {step}, since more training no longer paid.")
        if course.returns and self.finds_rate:
            said.append(f"Quality slipped, so its rate was lowered to {self.rate:.2g}.")
        if course.first and course.kept_step < step == self.last_step:
            kept = f"that of step {course.kept_step}" if course.kept < course.first else "no better than its start"
            cure = " Lower lr, or remove it." if self.config.lr else ""
            said.append(f"The run ended worse than it had been, so the adapter is {kept}.{cure}")
        return " ".join(said) or None
