"""What a default run on each full-size model costs on each size of card, counted on the meta device."""

import gc
import json
import math
import tempfile
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from itertools import chain, groupby
from pathlib import Path
from typing import Any, NamedTuple
from unittest.mock import Mock, patch

import comfy.model_management
import torch
from fewstep.host.models import full_size, storage
from fewstep.host.models.full_size import SDXL, Shape
from fewstep.host.network.survey import Survey
from fewstep.run.memory.probe import MemoryProbe
from fewstep.run.memory.settings import MemorySettings, choose
from fewstep.run.setup import builder as opening
from fewstep.training.config_file import build_config
from fewstep.training.contract import Passes
from fewstep.training.objectives import heaviest_objective
from fewstep.training.optimizers import Muon
from fewstep.training.rollouts import guided_velocity
from fewstep.training.settings import PHASES
from torch import nn

from .common import Options, table
from .counter import CARD, Count, Counter
from .meta_card import meta_card

GIB, LAUNCH_SECONDS = 2**30, 12e-6
# The end of the third round.
COUNTED_UPDATES = 640
SD15 = {key: value for key, value in SDXL.items() if key != "num_classes"} | {
    "channel_mult": [1, 2, 4, 4], "num_res_blocks": [2] * 4, "transformer_depth": [1] * 6 + [0] * 2,
    "transformer_depth_output": [1] * 9 + [0] * 3, "transformer_depth_middle": 1,
}  # fmt: skip
MORE_MODELS = {
    "sd15": Shape("SD15", SD15, (77, 768), 768, 0.86e9, 7, 512),
    "qwen": Shape("QwenImage", {"num_layers": 60}, (64, 3584), 1, 20.4e9, 4),
}
EMBEDDERS = {"flux": "time_in", "qwen": "time_text_embed"}
NAMES = {"sd15": "SD1.5", "sdxl": "SDXL", "flux": "Flux", "qwen": "Qwen-Image"}


class Card(NamedTuple):
    """Its rates, per second, are assumptions: about 85% of those on the maker's data sheet, and 60% for the H100."""

    name: str
    gigabytes: int
    flops: float
    traffic: float
    fetched: float

    def seconds(self, count: Count) -> float:
        """Python, the kernels and the transfers run side by side, so the slowest decides."""
        kernels = count.flops / self.flops + count.traffic / self.traffic
        return max(kernels, count.launches * LAUNCH_SECONDS, count.fetched / self.fetched)


# From large to small, since what does not fit one card is not tried again on the next.
CARDS = (
    Card("H100", 80, flops=600e12, traffic=2.6e12, fetched=50e9),
    Card("RTX 4090", 24, flops=140e12, traffic=0.85e12, fetched=25e9),
    Card("RTX 4070", 12, flops=50e12, traffic=0.43e12, fetched=25e9),
    Card("RTX 4060", 8, flops=25e12, traffic=0.23e12, fetched=13e9),
)


def _times(count: Count, factor: float) -> Count:
    return Count(**{name: round(value * factor) for name, value in vars(count).items()})


class Parts(NamedTuple):
    """Each for all the images of one update."""

    teacher_step: Count
    rollouts: Count
    passes: Count
    optimiser: Count

    def seconds(self, card: Card) -> float:
        return sum(map(card.seconds, (self.rollouts, self.passes, self.optimiser)))


class CountedRehearsal(MemoryProbe):
    """The trainer's own, with the counter in place of the allocator's statistics and the clock."""

    def __init__(self, run: opening.Run, counter: Counter) -> None:
        super().__init__(run.memory, run.trainer, run.probe.copies)
        self.run, self.counter = run, counter
        self._counts: dict[tuple[MemorySettings, str], Count] = {}

    def count(self, work: Callable[[], object]) -> Count:
        with self.counter.counting() as count:
            work()
        return count

    def _apply(self, fit: MemorySettings) -> None:
        net = self.run.net
        if fit.offload != net.offloader.share:
            # The trainer takes a meta weight for one that cannot move, so they all start from system memory again.
            for layer, name in chain.from_iterable(net.offloader.slots.values()):
                setattr(layer, name, nn.Parameter(getattr(layer, name).cpu(), requires_grad=False))
        gc.collect()
        self.run.memory.apply(fit)

    def _peak(self, fit: MemorySettings, work: Callable[[MemorySettings], None]) -> float:
        try:
            self._apply(fit)
            self._counts[fit, work.__name__] = count = self.count(partial(work, fit))
        except torch.OutOfMemoryError:
            return math.inf
        return count.peak + self._bytes_to_come()

    def fit_to(self, card: Card) -> float:
        """Puts the trainer's choice into force, and returns its peak."""

        def clock(fit: MemorySettings) -> float:
            return card.seconds(self._counts[fit, "update"]) / fit.images

        memory, self.counter.capacity = self.run.memory, card.gigabytes * GIB
        fit = choose(
            card.gigabytes * GIB, self.peak_bytes, memory.limits, self.run.net.offloader.block_bytes, clock=clock
        )
        peak, self.counter.capacity = self.peak_bytes(fit), math.inf
        self._apply(fit)
        return peak if peak <= card.gigabytes * GIB else math.inf

    def parts(self) -> Parts:
        """At the settings that are in force."""
        run, fit, images = self.run, self.run.memory.fit, self.config.images_per_update
        settings: Any = self.config.objective
        kinds = {settings.work_in(phase) for phase in range(PHASES)}
        assert len(kinds) == 1 and not any(settings.dmd), "One pass stands for all only where all are alike."
        batch = self.copies(fit.images)
        objective = heaviest_objective(run.memory.split_net, settings, 0, batch, self.config.guidance)
        objective.backward(0, 0.0, Passes(fit.images))  # Makes the rollout, which the next finds in the pool.
        one_pass = self.count(lambda: objective.backward(0, 0.0, Passes(fit.images)))
        ones, rows = torch.ones(fit.teacher_images), self.copies(fit.teacher_images).conditions
        x = torch.zeros(len(rows), *batch.shape[1:], device=CARD)
        step = _times(
            self.count(
                lambda: guided_velocity(run.memory.split_net, x, ones / 2, rows, ones * run.plan.usual_guidance)
            ),
            images / fit.teacher_images,
        )
        # AdamW has only a few biases here, and its fused kernel refuses the meta device.
        muons = [optimizer for optimizer in run.trainer.optimizers.values() if isinstance(optimizer, Muon)]
        optimiser = self.count(lambda: [muon.step() for muon in muons])
        for muon in muons:
            muon.state.clear()
        rollouts = _times(step, settings.steps_of(run.net.path) / settings.reuse_of(run.net.path))
        return Parts(step, rollouts, _times(one_pass, images / fit.images), optimiser)


@contextmanager
def counted_run(name: str, **settings: Any) -> Iterator[CountedRehearsal]:
    """The weights are never written, so they take no system memory."""
    free, survey = comfy.model_management.get_free_memory, Survey.of
    with ExitStack() as stack:
        scratch = stack.enter_context(tempfile.TemporaryDirectory())
        stack.enter_context(patch.dict(full_size.MODELS, MORE_MODELS))
        for owner, key, value in (
            (full_size, "randomise", lambda _: None),
            (opening, "adapter_info", Mock()),  # It would take a fingerprint of raw memory.
            (MemoryProbe, "fit_to_card", Mock()),
            (opening, "get_torch_device", lambda: CARD),
            # It is found by comparing values, and the meta device has none.
            (Survey, "of", lambda network, forward, _: survey(network, forward, EMBEDDERS.get(name, "time_embed"))),
            (comfy.model_management, "get_free_memory", lambda _=None, **more: free(torch.device("cpu"), **more)),
        ):
            stack.enter_context(patch.object(owner, key, value))
        (graph := Path(scratch, "graph.json")).write_text(json.dumps(full_size.full_size_graph(name)))
        values = {"method": "shortcut", "workflow": str(graph), "output": scratch, "precision": "bf16"}
        config, counter = build_config(values | {"check_teacher": False} | settings), stack.enter_context(meta_card())
        yield CountedRehearsal(stack.enter_context(opening.open_run(config, is_trial=True)), counter)


def _rows(name: str, cards: tuple[Card, ...]) -> Iterator[list[str]]:
    parameters = (full_size.MODELS | MORE_MODELS)[name].parameters

    def stored_in_fp8(card: Card) -> bool:
        is_large = parameters >= storage.LEAST_PARAMETERS_FOR_FP8
        return is_large and 2 * parameters > storage.SHARE_FOR_WEIGHTS * card.gigabytes * GIB

    for fp8, alike in groupby(cards, stored_in_fp8):
        with counted_run(name, fp8_base=fp8) as probe:
            for card in alike:
                peak = probe.fit_to(card)
                row = [NAMES[name], f"{card.gigabytes} GB, {card.name}", "fp8, " * fp8 + str(probe.run.memory.fit)]
                if math.isfinite(peak):
                    seconds = probe.parts().seconds(card)
                    row += [f"{peak / GIB:.1f} GiB", f"{seconds:.1f}", f"{seconds * COUNTED_UPDATES / 3600:.2f}"]
                else:
                    row += ["does not fit", "", ""]
                print(*row, sep=" | ", flush=True)
                yield row


def counts(options: Options) -> str:
    names, cards = (["sdxl"], CARDS[-1:]) if options.quick else (list(NAMES), CARDS)
    header = ["Model", "Card", "The trainer's choice", "Peak, counted", "Seconds an update, counted", "Hours, counted"]
    return table(header, [row for name in names for row in _rows(name, cards)])


SECTIONS = {"counts": counts}
