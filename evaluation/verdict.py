"""What a comparison shows of one adapter, and what to do about it."""

from typing import NamedTuple

from .judge import Comparison, ScoredSetup
from .pictures import count_of_steps

# On CIFAR-10, a sampler whose pictures are plainly washed out gets 86 to just under 90.
GOOD_LOOK = 90
ENOUGH_PICTURES = 32
TRAIN_LONGER = "Train longer: raise its run's steps or hours, and it goes on from there."


class Verdict(NamedTuple):
    headline: str
    advice: str = ""
    is_good: bool = False
    """Whether the pictures are the user's own and as good, so that more training is not needed."""

    def __str__(self) -> str:
        return f"{self.headline} {self.advice}".strip()


def _speed(times: float) -> str:
    return f"{times:.0f} times faster" if times >= 5 else f"{times:.1f} times faster" if times >= 1.05 else "no faster"


def verdict(comparison: Comparison, row: ScoredSetup, count_key: str) -> Verdict:
    """Every "better" and "worse" is a gap of two standard errors. `count_key` sets the number of pictures."""
    score, plain, count = row.score, comparison.same_time[row], len(row.score.cosines)
    too_few = Verdict(
        "Too few pictures to judge.",
        f"Raise {count_key} to {ENOUGH_PICTURES if count < ENOUGH_PICTURES else 4 * count}.",
    )
    if score.look is None or plain.score.look is None:
        return too_few
    if not score.beats(plain.score):
        is_unsure = count < ENOUGH_PICTURES or score.distance < plain.score.distance / 2
        if is_unsure and not plain.score.beats(score):
            return too_few
        found = f"It does not beat {count_of_steps(plain.setup.steps)} of {plain.setup.settings}, at the same cost."
        advice = "Those are good, so you need no adapter." if plain.score.look >= GOOD_LOOK else TRAIN_LONGER
        return Verdict("No better than without it.", f"{found} {advice}")
    if better := [rival for rival in comparison.rivals if rival.score.beats(score)]:
        best = min(better, key=lambda rival: rival.score.distance).setup
        return Verdict(f"Worse than {best.name}.", "Use that file, or train longer.")
    steps, own = count_of_steps(row.setup.steps), comparison.own.setup.steps
    looks, is_ = ("looks", "is") if row.setup.steps == 1 else ("look", "are")
    speed = f"{is_} {_speed(comparison.speed(row))}"
    level = "".join(
        f"It is not clearly better than {rival.setup.name}. "
        for rival in comparison.rivals
        if not score.beats(rival.score)
    )
    if score.look >= GOOD_LOOK:
        return Verdict(f"Good. {steps} {looks} like your {own}, and {speed}.", level.strip(), is_good=True)
    if (slower := comparison.same_steps[row]).score.beats(score):
        found = f"With no adapter, {steps} of {slower.setup.settings} {looks} better"
        cost = f"in {slower.seconds / row.seconds:.1f} times the time"
        return Verdict("Little better than without it.", f"{found}, {cost}. {TRAIN_LONGER}")
    headline = f"Better than without it. {steps} {speed} than your {own}, but not yet as good."
    return Verdict(headline, level + TRAIN_LONGER)
