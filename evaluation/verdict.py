"""What a comparison shows of one adapter: is it the same picture, is it as good, and how much faster is it?"""

from collections.abc import Sequence
from typing import NamedTuple

from .judge import Comparison, ScoredSetup
from .pictures import count_of_steps
from .score import Score

# On CIFAR-10, a sampler whose pictures are plainly washed out gets a look of 86 to just under 90.
GOOD_LOOK = 90
SAME_LIKENESS = 70
# A score passes if it reaches its line, and two standard errors below it is no further than this from the line.
MARGIN = 12
# Training has changed nothing if it moved the pictures by less than this share of their way to the user's.
UNCHANGED_SHARE = 0.05
LEAST_PICTURES, USUAL_PICTURES, LEAST_CLIPS = 16, 32, 8
YES, NO, UNSURE = "yes", "no", "too close to call"


class Verdict(NamedTuple):
    headline: str
    lines: tuple[str, ...] = ()
    """The three answers, and then any advice."""
    is_good: bool = False
    """Whether the pictures are as good as the user's own and, unless a sampler adds fresh noise, the same ones."""

    def __str__(self) -> str:
        return "\n".join((self.headline, *self.lines))


def _answer(low: float, value: float, high: float, line: float) -> str:
    if value >= line and low >= line - MARGIN:
        return YES
    return NO if high < line else UNSURE


def _is_same(score: Score) -> str:
    value, error = score.likeness
    return _answer(value - 2 * error, value, value + 2 * error, SAME_LIKENESS)


def _is_as_good(score: Score) -> str:
    return _answer(score.look_at(-2), score.look_at(0), score.look_at(2), GOOD_LOOK)


def _speed(comparison: Comparison, row: ScoredSetup) -> str:
    times = comparison.speed(row)
    gain = f"{times:.1f} times faster" if times >= 1.05 else "no faster"
    return f"Speed: {gain}, in {count_of_steps(row.setup.steps)} for your {comparison.own.setup.steps}."


def _is_unchanged(row: ScoredSetup, start: ScoredSetup, own: ScoredSetup) -> bool:
    now, before, wanted = (next(iter(each.features.values())) for each in (row, start, own))
    return bool((now - before).square().sum() <= UNCHANGED_SHARE * (wanted - before).square().sum())


def _described(row: ScoredSetup) -> str:
    setup = row.setup
    return f"{setup} of {setup.settings}" if setup.settings else str(setup)


def verdict(comparison: Comparison, row: ScoredSetup, count_key: str, outlook: Sequence[str] = ()) -> Verdict:
    """`count_key` sets the number of pictures. `outlook` says what more training would bring, if it is needed."""
    score, count = row.score, len(row.score.likenesses)
    if count < (LEAST_CLIPS if "motion" in row.measures else LEAST_PICTURES):
        return Verdict("Too few pictures to judge.", (f"Raise {count_key} to {USUAL_PICTURES}.",))
    same, good = _is_same(score), _is_as_good(score)
    likeness = f"{same} (likeness {score.likeness:.0f})"
    # Fresh noise on either side changes the picture, so then only the look is asked for.
    has_fresh_noise = comparison.own.setup.adds_noise
    if same != YES and (has_fresh_noise or row.setup.adds_noise):
        whose = "your" if has_fresh_noise else "its"
        same, likeness = YES, f"not meant to be. Seeds draw other pictures, since {whose} sampler adds fresh noise"
    answers = (f"Same picture: {likeness}.", f"As good: {good} ({row}).", _speed(comparison, row))
    more_pictures = f"Raise {count_key} to {4 * count} to be sure."

    def said(headline: str, *advice: str) -> Verdict:
        return Verdict(headline, (*answers, *filter(None, advice)), is_good=same == good == YES)

    free = min((comparison.same_time[row], *comparison.untrained), key=lambda each: each.score.rank)
    rival = min(comparison.rivals, key=lambda each: each.score.rank, default=None)
    against_rival = ""
    if rival and _is_unchanged(row, rival, comparison.own):
        against_rival = f"Training has changed nothing since {rival.setup.name}."
    elif rival and not score.beats(rival.score):
        against_rival = f"It is not clearly better than {rival.setup.name}."
    is_free_good = _is_as_good(free.score) == YES and (has_fresh_noise or _is_same(free.score) == YES)
    if is_free_good and not score.beats(free.score):
        return said("You need no adapter.", f"This is good already, at the same cost: {_described(free)}.")
    if same == good == YES:
        return said("Good.", against_rival)
    if any(_is_unchanged(row, start, comparison.own) for start in comparison.untrained):
        return said("Training changed nothing.", "It draws what the untrained model does.", *outlook)
    if not score.beats(free.score):
        found = f"It does not beat this, at the same cost: {_described(free)} ({free})."
        if not free.score.beats(score) and score.look_at(2) > free.score.look_at(0) + MARGIN:
            return said("Too close to call.", found, more_pictures)
        return said("No better than without it.", found, *outlook)
    if rival and rival.score.beats(score):
        return said(f"Worse than {rival.setup.name}.", "Use that file.", *outlook)
    if (slower := comparison.same_steps[row]).score.beats(score):
        found = f"This looks better, in {slower.seconds / row.seconds:.1f} times the time: {_described(slower)}."
        return said("Little better than without it.", found, *outlook)
    if same == NO:
        return said("Better than without it, but the pictures are not yours.", against_rival, *outlook)
    if good == NO:
        return said("Better than without it, but not as good as yours.", against_rival, *outlook)
    return said("Better than without it, and may be good.", against_rival, more_pictures, *outlook)
