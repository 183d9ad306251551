"""The one judge: draws the same prompts and seeds in several ways, and scores each against the user's own settings."""

import math
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from statistics import median
from typing import NamedTuple

import torch
from PIL import Image
from torch import Tensor

from .metrics import ClipScore, Estimate
from .pictures import comparison_picture, steps_label
from .score import LEAST_FOR_KID, Score, mean_of

FRAMES = 4
# The best of several ways is chosen on one picture in so many.
SEARCH_SHARE = 32


class ImageBatch(NamedTuple):
    numbers: range
    pictures: Tensor
    """8-bit, as (rows, frames, height, width, 3)."""
    caption: str
    seconds: float
    """To sample one, without the text encoder and the VAE."""


@dataclass(frozen=True)
class SamplerSetup:
    """A way to draw. In every way, picture number i has the same prompt and noise."""

    name: str
    steps: int
    draw: Callable[[int], Iterator[ImageBatch]]
    """Yields the first so many pictures, in any order."""
    settings: str = ""
    passes: int = 1
    """Through the model, for each step: two with CFG."""

    def __str__(self) -> str:
        return steps_label(self.name, self.steps)


@dataclass(frozen=True, eq=False)
class ScoredSetup:
    setup: SamplerSetup
    features: dict[str, Tensor]
    score: Score
    seconds: float
    shown: list[Tensor]
    clip_score: Estimate | None


@dataclass(frozen=True)
class Comparison:
    rows: list[ScoredSetup]
    """All of them, the user's own settings first."""
    judged: list[ScoredSetup]
    rivals: list[ScoredSetup]
    same_steps: dict[ScoredSetup, ScoredSetup]
    """For each judged row, the best plain sampler at its number of steps."""
    same_time: dict[ScoredSetup, ScoredSetup]

    @property
    def own(self) -> ScoredSetup:
        return self.rows[0]

    def speed(self, row: ScoredSetup) -> float:
        return self.own.seconds / row.seconds

    def ranked(self) -> list[ScoredSetup]:
        return sorted(self.rows[1:], key=lambda row: row.score.distance)

    def summary(self, row: ScoredSetup) -> str:
        if row is self.own:
            return f"{row.seconds:.2f} s a picture"
        look = row.score.look
        score = f"likeness {row.score.likeness.value:.0f}" if look is None else f"look {look:.0f}"
        return f"{score}, {self.speed(row):.1f}x the speed"

    def picture(self, captions: Sequence[str], has_scores: bool = True) -> Image.Image:
        """The user's own row, then the others from the best down."""
        rows = {}
        for place, row in enumerate([self.own, *self.ranked()] if has_scores else self.rows):
            title = f"{place}. {row.setup}" if place and has_scores else str(row.setup)
            lines = (title, row.setup.settings, self.summary(row) if has_scores else "")
            rows["\n".join(filter(None, lines))] = row.shown[: len(captions)]
        return comparison_picture(rows, captions)

    def table(self) -> dict[str, dict[str, Estimate | float]]:
        def figures(row: ScoredSetup) -> dict[str, Estimate | float]:
            values = {"look": row.score.look, "likeness": row.score.likeness, "speed": self.speed(row)}
            values |= {"seconds": row.seconds, "kid": row.score.kid, "clip_score": row.clip_score}
            return {name: value for name, value in values.items() if value is not None}

        return {str(row.setup): figures(row) for row in (self.own, *self.ranked())}


class Judge:
    """For one comparison of `count` pictures, of which it keeps `shown`. It scores on the first of `networks`."""

    def __init__(
        self, count: int, shown: int, networks: Mapping[str, Callable[[Tensor], Tensor]],
        on_progress: Callable[[int, int], object], clip_score: ClipScore | None = None,
    ) -> None:  # fmt: skip
        self.count, self.shown, self.networks, self.clip_score = count, shown, networks, clip_score
        self.search_count = min(count, max(LEAST_FOR_KID, count // SEARCH_SHARE))
        self.on_progress, self._done, self._total = on_progress, 0, 0

    def compare(
        self, own: SamplerSetup, plain: Callable[[int], Sequence[SamplerSetup]], judged: Sequence[SamplerSetup],
        rivals: Sequence[SamplerSetup] = (), others: Sequence[SamplerSetup] = (), plain_steps: Sequence[int] = (),
    ) -> Comparison:  # fmt: skip
        """`plain` gives the samplers that need no adapter, at a number of steps. `rivals` are the accelerators that
        `judged` should beat. `others` and `plain_steps` only add rows."""
        # Equal time is counted in passes. By the clock, a busy machine would change the rival and with it the verdict.
        equal = {setup: math.ceil(setup.steps * setup.passes / own.passes) for setup in judged}
        counts = sorted({*plain_steps, *equal.values(), *(setup.steps for setup in judged)})
        setups, searches = [*judged, *rivals, *others], sum(self._work(plain(steps)) for steps in counts)
        self._total = self.count * sum(setup.steps for setup in (own, *setups)) + searches
        yours = self.measure(own)
        rows = {setup: self.measure(setup, yours) for setup in setups}
        plain_rows = {steps: self._best(plain(steps), yours) for steps in counts}
        same_steps = {rows[setup]: plain_rows[setup.steps] for setup in judged}
        same_time = {rows[setup]: plain_rows[equal[setup]] for setup in judged}
        every_row = [yours, *rows.values(), *plain_rows.values()]
        return Comparison(every_row, list(same_steps), [rows[setup] for setup in rivals], same_steps, same_time)

    def _work(self, choices: Sequence[SamplerSetup]) -> int:
        """Pictures times steps."""
        return choices[0].steps * (self.search_count * len(choices) + self.count * (self.search_count < self.count))

    def _best(self, choices: Sequence[SamplerSetup], own: ScoredSetup) -> ScoredSetup:
        """The best is chosen on some of the pictures that score it. That can flatter a rival, and never an adapter."""
        count = self.search_count if len(choices) > 1 else self.count
        best = min((self.measure(setup, own, count) for setup in choices), key=lambda row: row.score.distance)
        return best if count == self.count else self.measure(best.setup, own)

    def measure(self, setup: SamplerSetup, own: ScoredSetup | None = None, count: int | None = None) -> ScoredSetup:
        """Against `own`, the row of the user's settings, which is itself measured with none."""
        shown: dict[int, Tensor] = {}
        numbers: list[int] = []
        parts, seconds, agreement = defaultdict(list), [], []
        for batch in setup.draw(count or self.count):
            length = batch.pictures.shape[1]
            frames = batch.pictures[:, torch.linspace(0, length - 1, min(FRAMES, length)).long()]
            middle = batch.pictures[:, length // 2]
            for name, network in self.networks.items():
                parts[name].append(network(frames.flatten(0, 1)).unflatten(0, frames.shape[:2]).mean(1))
            if self.clip_score:
                agreement += self.clip_score(middle, [batch.caption] * len(middle))
            shown |= {number: middle[row].clone() for row, number in enumerate(batch.numbers) if number < self.shown}
            numbers += batch.numbers
            seconds.append(batch.seconds)
            self._done += len(middle) * setup.steps
            self.on_progress(self._done, self._total)
        features = {name: torch.cat(found)[torch.tensor(numbers).argsort()] for name, found in parts.items()}
        scored = next(iter(self.networks))
        return ScoredSetup(
            setup,
            features,
            Score.of(features[scored], (own.features if own else features)[scored][:count]),
            median(seconds),
            [shown[number] for number in sorted(shown)],
            mean_of(torch.tensor(agreement)) if agreement else None,
        )
