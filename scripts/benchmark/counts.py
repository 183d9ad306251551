"""What a default run on each full-size model costs on each size of card, counted on the meta device."""

import gc
import math
import tempfile
from collections.abc import Callable, Iterable, Iterator
from contextlib import closing
from functools import partial
from itertools import chain, groupby
from operator import attrgetter
from pathlib import Path
from typing import NamedTuple

import torch
from fewstep.host.training.assembly import Training
from fewstep.host.training.fitting import Fit, choose
from fewstep.host.training.rehearsal import Rehearsal
from fewstep.training.teacher import RolloutSettings
from torch import nn

from .common import Options, table
from .counter import CARD, Count, Counter
from .full_size import MODELS, RandomFiles
from .meta_card import meta_card
from .update_parts import GIB, ITEM, Parts, student_pass, teacher_step, training_on

LAUNCH_SECONDS = 12e-6


class Card(NamedTuple):
    """Its rates, per second, are assumptions: about 85% of those on the maker's data sheet, and 60% for the H100."""

    name: str
    gigabytes: int
    flops: float
    traffic: float
    fetched: float

    def seconds(self, total: Callable[[str], float]) -> float:
        """Python, the kernels and the transfers run side by side, so the slowest decides."""
        kernels = total("flops") / self.flops + total("traffic") / self.traffic
        return max(kernels, total("launches") * LAUNCH_SECONDS, total("fetched") / self.fetched)


# From large to small, since what does not fit one card is not tried again on the next.
CARDS = (
    Card("H100", 80, flops=600e12, traffic=2.6e12, fetched=50e9),
    Card("RTX 4090", 24, flops=140e12, traffic=0.85e12, fetched=25e9),
    Card("RTX 4070", 12, flops=50e12, traffic=0.43e12, fetched=25e9),
    Card("RTX 4060", 8, flops=25e12, traffic=0.23e12, fetched=13e9),
)
# Each model's card, the peak to stay under in GiB, and the peak of version 0.1.
PEAK_TARGETS = {"SDXL": (8, 6.5, "8.6 GiB"), "Flux": (12, 10, "17.8 GiB"), "Qwen-Image": (24, 20, "did not fit")}


class CountedRehearsal(Rehearsal):
    """The trainer's own, with the counter in place of the allocator's statistics and the clock."""

    def __init__(self, training: Training, counter: Counter) -> None:
        super().__init__(training, ITEM)
        self.counter = counter
        self._counts: dict[tuple[Fit, str], Count] = {}

    def count(self, work: Callable[[], object]) -> Count:
        with self.counter.counting() as count:
            work()
        return count

    def _apply(self, fit: Fit) -> None:
        net = self.training.net
        if fit.offload != net.offload:
            # The trainer takes a meta weight for one that cannot move, so they all start from system memory again.
            for layer, name in chain.from_iterable(net.offloader.slots.values()):
                setattr(layer, name, nn.Parameter(getattr(layer, name).cpu(), requires_grad=False))
        gc.collect()
        self.training.pace.apply(fit)

    def _peak(self, fit: Fit, work: Callable[[Fit], None]) -> float:
        try:
            self._apply(fit)
            self._counts[fit, work.__name__] = count = self.count(partial(work, fit))
        except torch.OutOfMemoryError:
            return math.inf
        return count.peak + self._bytes_to_come()

    def fit_to(self, card: Card) -> float:
        """Puts the trainer's choice into force, and returns its peak."""

        def clock(fit: Fit) -> float:
            return card.seconds(partial(getattr, self._counts[fit, "update"])) / fit.images

        pace, self.counter.capacity = self.training.pace, card.gigabytes * GIB
        fit = choose(card.gigabytes * GIB, self.peak_bytes, pace.limits, self.training.net.block_bytes, clock=clock)
        peak, self.counter.capacity = self.peak_bytes(fit), math.inf
        self._apply(fit)
        return peak if peak <= card.gigabytes * GIB else math.inf


def _hours(training: Training, parts: Parts[Count], card: Card) -> float:
    def total(name: str) -> float:
        return parts.per_update(training, attrgetter(name), grows_with_batch=name in ("flops", "traffic"))

    return card.seconds(total) * training.plan.config.steps / 3600


def _kernel_rows(rehearsal: CountedRehearsal, parts: Parts[Count]) -> Iterator[list[str]]:
    training, fit, settings = rehearsal.training, rehearsal.training.pace.fit, rehearsal.config.objective
    assert isinstance(settings, RolloutSettings)
    plain = rehearsal.count(partial(student_pass(training), "perceptual", "dmd"))
    bare = rehearsal.count(teacher_step(training, fit.images, is_guided=False))
    rollouts = parts.teacher_step.launches * settings.teacher_steps / settings.rollout_reuse
    for label, before, launches in (
        ("a plain student pass", 26_000, plain.launches / fit.images),
        ("with every default loss", 61_000, parts.pass_with_dmd.launches / fit.images),
        ("its share of rollouts", 8_700, rollouts / fit.teacher_images),
    ):
        yield [f"Launches per SDXL image on 80 GB: {label}", f"{before:,}", f"{before // 4:,}", f"{launches:,.0f}"]
    label = "SDXL's FLOPs over a bare forward pass on 80 GB"
    yield [f"{label}: a plain student pass", "3.3", "2.4", f"{plain.flops / bare.flops:.2f}"]
    yield [f"{label}: with the perceptual loss", "", "", f"{parts.pass_without_dmd.flops / bare.flops:.2f}"]


def _count_model(name: str, fp8: bool, cards: Iterable[Card], targets: list[list[str]], runs: list[list[str]]) -> None:
    with tempfile.TemporaryDirectory() as scratch, meta_card() as counter:
        files = RandomFiles(name, has_values=False)
        training = training_on(CARD, files, Path(scratch), precision="bf16", fp8_base=fp8, compile=False)
        with closing(training.dataset):
            rehearsal, known = CountedRehearsal(training, counter), {}
            for card in cards:
                peak, fit = rehearsal.fit_to(card), training.pace.fit
                if fit not in known:
                    known[fit] = Parts.of(training, rehearsal.count)
                parts = known[fit]
                shown = f"{peak / GIB:.1f} GiB" if math.isfinite(peak) else "does not fit"
                hours = f"{_hours(training, parts, card):.1f}" if math.isfinite(peak) else ""
                runs.append([name, f"{card.gigabytes} GB, {card.name}", "fp8, " * fp8 + str(fit), shown, hours])
                print(*runs[-1], sep=" | ", flush=True)
                gigabytes, target, before = PEAK_TARGETS.get(name, (0, 0, ""))
                if card.gigabytes == gigabytes:
                    targets.append([f"{name}'s peak for a card of {gigabytes} GB", before, f"{target} GiB", shown])
                if (name, card.gigabytes) == ("SDXL", 80):
                    targets += _kernel_rows(rehearsal, parts)


def counts(options: Options) -> str:
    targets: list[list[str]] = []
    runs: list[list[str]] = []
    for name in ["SDXL"] if options.quick else MODELS:
        cards = {card: MODELS[name].stored_in_fp8(card.gigabytes * GIB) for card in CARDS[-1 if options.quick else 0 :]}
        for fp8, alike in groupby(cards, cards.__getitem__):
            _count_model(name, fp8, alike, targets, runs)
    peaks_first = sorted(targets, key=lambda row: "peak" not in row[0])
    return "\n\n".join(
        [
            table(["At the defaults", "Version 0.1, counted", "Target", "Now, counted"], peaks_first),
            table(["Model", "Card", "The trainer's choice", "Peak, counted", "Hours, from counts"], runs),
        ]
    )


SECTIONS = {"counts": counts}
