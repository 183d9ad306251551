"""The one judge: draws the same prompts and seeds with several setups, and scores each against the user's own."""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch
from PIL import Image
from torch import Tensor
from torch.utils.data import default_collate

from ..files import Tensors
from ..tensor_cache import TensorCache
from .faults import changes_between_seeds, clip_measures, named_faults, picture_measures
from .metrics import ClipScore, Estimate, mean_of
from .pictures import comparison_picture, steps_label
from .score import LEAST_FOR_KID, Score

# DINOv2 and the measures of a picture see this many of a clip's frames.
FRAMES = 4
# The best of several plain samplers is chosen on one picture in so many.
SEARCH_SHARE = 32


class ImageBatch(NamedTuple):
    numbers: range
    """The pictures take the prompts in turn, so its step is the number of prompts."""
    pictures: Tensor
    """8-bit, as (rows, frames, height, width, 3)."""
    caption: str
    seconds: float
    """To sample one, without the text encoder and the VAE."""


@dataclass(frozen=True)
class SamplerSetup:
    """A model with its sampler and steps. In every setup, picture number i has the same prompt and noise."""

    name: str
    steps: int
    draw: Callable[..., Iterator[ImageBatch]]
    """Yields the first `count` pictures, in any order. It may leave out the numbers in `done`, if that is given."""
    settings: str = ""
    passes: int = 1
    """Through the model, for each step: two with CFG."""
    adds_noise: bool = False
    """Whether it adds fresh noise at each step, and so is not meant to draw the user's picture for a seed."""
    weights: str = ""
    """Identifies its adapter, under whatever name."""

    def __str__(self) -> str:
        return steps_label(self.name, self.steps)


@dataclass(frozen=True, eq=False)
class ScoredSetup:
    setup: SamplerSetup
    features: Tensors
    measures: Tensors
    score: Score
    seconds: float
    shown: list[Tensor]
    clip_score: Estimate | None

    def __str__(self) -> str:
        score = self.score
        figure = f"look {score.look:.0f}" if score.look else f"likeness {score.likeness:.0f}"
        return f"{figure}, with {', '.join(score.faults)}" if score.faults else figure


@dataclass(frozen=True)
class Comparison:
    rows: list[ScoredSetup]
    """All of them, the user's own settings first."""
    judged: list[ScoredSetup]
    rivals: list[ScoredSetup]
    untrained: list[ScoredSetup]
    same_steps: dict[ScoredSetup, ScoredSetup]
    """For each judged row, the best plain sampler at its number of steps."""
    same_time: dict[ScoredSetup, ScoredSetup]

    @property
    def own(self) -> ScoredSetup:
        return self.rows[0]

    def speed(self, row: ScoredSetup) -> float:
        return self.own.seconds / row.seconds

    def ranked(self) -> list[ScoredSetup]:
        return sorted(self.rows[1:], key=lambda row: row.score.rank)

    def leaders(self) -> list[ScoredSetup]:
        """The first row of the ranking, and all that are too close to it to call."""
        ranked = self.ranked()
        return [row for row in ranked if not ranked[0].score.beats(row.score)]

    def picture(self, captions: Sequence[str], has_scores: bool = True) -> Image.Image:
        """The user's own row, then the others from the best down."""
        rows = {}
        for row in [self.own, *self.ranked()] if has_scores else self.rows:
            lines = [str(row.setup), row.setup.settings]
            if has_scores and row is not self.own:
                lines += [str(row), f"{self.speed(row):.1f}x the speed"]
            rows["\n".join(filter(None, lines))] = row.shown[: len(captions)]
        return comparison_picture(rows, captions)

    def table(self) -> dict[str, dict[str, object]]:
        def figures(row: ScoredSetup) -> dict[str, object]:
            values: dict[str, object] = {"likeness": row.score.likeness, "look": row.score.look}
            values |= {"faults": row.score.faults, "speed": self.speed(row), "seconds": row.seconds}
            values |= {"kid": row.score.kid, "clip_score": row.clip_score}
            return {name: value for name, value in values.items() if value is not None}

        return {str(row.setup): figures(row) for row in (self.own, *self.ranked())}


class Judge:
    """For one comparison of `count` pictures, of which it keeps `shown`. It scores on the first of `networks`.

    Of the user's row and the adapters' it keeps `inspected` pictures, if that is more.
    """

    def __init__(
        self, count: int, shown: int, networks: Mapping[str, Callable[[Tensor], Tensor]],
        on_progress: Callable[[int, int], object], clip_score: ClipScore | None = None,
        store: TensorCache | None = None, inspected: int = 0,
    ) -> None:  # fmt: skip
        self.count, self.shown, self.networks, self.clip_score, self.store = count, shown, networks, clip_score, store
        self.inspected = max(shown, inspected)
        self.search_count = min(count, max(LEAST_FOR_KID, count // SEARCH_SHARE))
        self.on_progress, self._done, self._total = on_progress, 0, 0

    def compare(
        self, own: SamplerSetup, plain: Callable[[int], Sequence[SamplerSetup]], judged: Sequence[SamplerSetup],
        rivals: Sequence[SamplerSetup] = (), others: Sequence[SamplerSetup] = (), plain_steps: Sequence[int] = (),
        untrained: Sequence[SamplerSetup] = (),
    ) -> Comparison:  # fmt: skip
        """`plain` gives the samplers that need no adapter, at a number of steps. `judged` should beat them, the
        `untrained` student, and the accelerators in `rivals`. `others` and `plain_steps` only add rows."""
        # Equal time is counted in passes. By the clock, a busy machine would change the rival and with it the verdict.
        equal = {setup: math.ceil(setup.steps * setup.passes / own.passes) for setup in judged}
        counts = sorted({*plain_steps, *equal.values(), *(setup.steps for setup in judged)})
        setups, searches = [*judged, *rivals, *untrained, *others], sum(self._work(plain(steps)) for steps in counts)
        self._total = self.count * sum(setup.steps for setup in (own, *setups)) + searches
        yours = self.measure(own, shown=self.inspected)
        rows = {setup: self.measure(setup, yours, shown=self.inspected) for setup in (*judged, *rivals)}
        rows |= {setup: self.measure(setup, yours) for setup in (*untrained, *others)}
        plain_rows = {steps: self._best(plain(steps), yours) for steps in counts}
        return Comparison(
            [yours, *rows.values(), *plain_rows.values()],
            [rows[setup] for setup in judged],
            [rows[setup] for setup in rivals],
            [rows[setup] for setup in untrained],
            {rows[setup]: plain_rows[setup.steps] for setup in judged},
            {rows[setup]: plain_rows[equal[setup]] for setup in judged},
        )

    def _work(self, choices: Sequence[SamplerSetup]) -> int:
        """Pictures times steps."""
        is_searched = len(choices) > 1 and self.search_count < self.count
        searched = self.search_count * len(choices) if is_searched else self.count * (len(choices) - 1)
        return choices[0].steps * (searched + self.count)

    def _best(self, choices: Sequence[SamplerSetup], own: ScoredSetup) -> ScoredSetup:
        """The best is chosen on some of the pictures that score it. That can flatter a rival, and never an adapter."""
        count = self.search_count if len(choices) > 1 else self.count
        best = min((self.measure(setup, own, count) for setup in choices), key=lambda row: row.score.rank)
        return best if count == self.count else self.measure(best.setup, own)

    def measure(
        self, setup: SamplerSetup, own: ScoredSetup | None = None, count: int = 0, shown: int = 0
    ) -> ScoredSetup:
        """Against `own`, the row of the user's settings, which is itself measured with none."""
        count, shown, done = count or self.count, shown or self.shown, self._done
        found: dict[int, Tensors] = {}
        for batch in self._batches(setup, count, shown):
            for row, number in enumerate(batch["numbers"].tolist()):
                if number < count:
                    found[number] = {name: values[row] for name, values in batch.items() if row < len(values)}
            self._done = done + len(found) * setup.steps
            self.on_progress(self._done, self._total)
        pictures = [found[number].pop("picture") for number in range(min(count, shown))]
        values = default_collate([found[number] for number in range(count)])
        features = {name: values.pop(name) for name in self.networks}
        seconds, prompts, agreement = (values.pop(name, None) for name in ("seconds", "prompts", "clip_score"))
        del values["numbers"]
        scored = next(iter(self.networks))
        ours, theirs = features[scored], (own.features if own else features)[scored][:count]
        changes = {name: values[name] - (own.measures if own else values)[name][:count] for name in values}
        faults = named_faults(changes | changes_between_seeds(ours, theirs, int(prompts[0])))
        score = Score.of(ours, theirs, int(prompts[0]), faults)
        clip_score = None if agreement is None else mean_of(agreement)
        return ScoredSetup(setup, features, values, score, float(seconds.median()), pictures, clip_score)

    def _batches(self, setup: SamplerSetup, count: int, shown: int) -> Iterator[Tensors]:
        """Those that the store has, and then the rest."""
        if not self.store:
            yield from (self._measured(drawn, shown) for drawn in setup.draw(count))
            return
        row, done = f"{setup.weights or setup.name} {setup.steps} {setup.settings} {shown}", set()
        for batch in filter(None, (self.store.get(f"{row} {first}") for first in range(count))):
            done.update(batch["numbers"].tolist())
            yield batch
        for drawn in setup.draw(count, done):
            self.store[f"{row} {drawn.numbers[0]}"] = batch = self._measured(drawn, shown)
            yield batch

    def _measured(self, batch: ImageBatch, shown: int) -> Tensors:
        """Each tensor has a row for each picture, but for `picture`, which has only the first rows that are shown."""
        (rows, length), numbers = batch.pictures.shape[:2], torch.tensor(batch.numbers)
        frames = batch.pictures[:, torch.linspace(0, length - 1, min(FRAMES, length)).long()].flatten(0, 1)
        middle = batch.pictures[:, length // 2]
        of_frames = default_collate([picture_measures(frame) for frame in frames])
        of_frames |= {name: network(frames) for name, network in self.networks.items()}
        found = {name: values.unflatten(0, (rows, -1)).mean(1) for name, values in of_frames.items()}
        found |= default_collate([clip_measures(clip) for clip in batch.pictures])
        if self.clip_score:
            found["clip_score"] = torch.tensor(self.clip_score(middle, [batch.caption] * rows))
        return found | {
            "numbers": numbers,
            "prompts": torch.full((rows,), batch.numbers.step),
            "seconds": torch.full((rows,), batch.seconds),
            "picture": middle[numbers < shown],
        }
