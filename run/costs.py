"""The time and the disk that a run takes, from doing a little of each kind of its work."""

import logging
import math
import tempfile
import time
from bisect import bisect_right
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from datetime import timedelta
from functools import partial
from pathlib import Path
from statistics import fmean
from typing import NamedTuple

import psutil
import torch
from tqdm import tqdm

from ..files import write_tensors
from ..host.network import card
from ..training.config import Config
from ..training.controller import VALIDATE_EVERY
from ..training.processes import any_process, shared_out
from ..training.rollouts import RolloutPool, RolloutSettings, guided_velocity
from ..training.rounds import round_end
from ..training.settings import PHASES
from ..training.validation import VALIDATION_PICTURES
from .finish import Work, report_work
from .setup.builder import Run, open_run
from .setup.examples import COLUMNS
from .storage.saves import SavedRun
from .storage.snapshots import MOST_KEPT

log = logging.getLogger("fewstep")

# Updates differ in how many rows meet the critic, so each kind is timed this often, if the time allows.
TIMED_UPDATES, MOST_SECONDS = 24, 60
MOST_STEPS = 10_000_000


def seconds_per_update(run: Run, most_seconds: float = MOST_SECONDS) -> float:
    """The mean over a trial's phases, plus an update's share of the rollouts. It trains the weights a little."""
    config, settings, device = run.plan.config, run.plan.config.objective, run.net.device
    kinds, seconds = [settings.work_in(phase) for phase in range(PHASES)], {}
    for kind in dict.fromkeys(kinds):
        update = partial(run.trainer.descend, kinds.index(kind) / PHASES)
        update()
        times: list[float] = []
        # All processes stop together, as each update waits for them all.
        while not any_process(len(times) >= min(TIMED_UPDATES, config.steps / PHASES) or sum(times) > most_seconds):
            times.append(card.seconds_of(update, device))
        seconds[kind] = fmean(times)
    mean = fmean(seconds[kind] for kind in kinds)
    if not (isinstance(settings, RolloutSettings) and settings.needs_rollouts(run.batches(0).latents is not None)):
        return mean
    pool = RolloutPool(run.memory.split_net, settings, shared_out(run.batches), config.seed, config.guidance, {})
    return mean + card.seconds_of(partial(pool.solve, 0), device) / settings.reuse_of(run.net.path)


class Seconds(NamedTuple):
    once: float = 0
    per_round: float = 0
    per_update: float = 0


@dataclass(frozen=True)
class Costs:
    config: Config
    saved: SavedRun
    seconds: dict[str, Seconds]
    encoded_bytes: int
    saved_bytes: int
    device: torch.device

    @classmethod
    def measure(cls, config: Config, confine_to: Path | None) -> "Costs":
        started = time.time()
        with open_run(config, confine_to, is_trial=True) as run:
            config, info, opening = run.plan.config, run.info, time.time() - started
            update, prices, (saving, saved_bytes) = seconds_per_update(run), _picture_seconds(run), _cost_of_saves(run)

        def priced(work: Work) -> float:
            return sum(amount * price for amount, price in zip(work, prices, strict=True))

        own_steps = len(run.net.path.levels) - 1
        held_out = priced(Work(VALIDATION_PICTURES * own_steps, 0))
        validation = priced(Work(0, VALIDATION_PICTURES * info.usual_steps))
        preview = COLUMNS * priced(Work(0, sum(info.shown_steps), len(info.shown_steps)))
        seconds = {
            # Each round loads the model again.
            "starting": Seconds(started - psutil.Process().create_time(), per_round=opening),
            "encoding": Seconds(run.encoding.seconds),
            "updates": Seconds(per_update=update),
            "validation": Seconds(held_out, validation, validation / VALIDATE_EVERY),
            "saves": Seconds(0, saving, saving / config.save_every),
            "previews": Seconds(per_update=preview / (config.preview_every or math.inf)),
            "reports": Seconds(*map(priced, report_work(run.plan, info, own_steps))),
        }
        return cls(config, run.plan.saved, seconds, run.encoding.bytes, saved_bytes, run.net.device)

    def round_ends(self, steps: int) -> list[int]:
        ends = [self.saved.step]
        while ends[-1] < steps:
            ends.append(round_end(ends[-1], steps) if self.config.objective.counts else steps)
        return ends[1:]

    def until(self, step: int) -> dict[str, float]:
        """The seconds of each kind of work, from the last save to the report of `step`."""
        rounds, updates = len(self.round_ends(step)), max(0, step - self.saved.step)
        return {
            name: once + rounds * a_round + updates * update for name, (once, a_round, update) in self.seconds.items()
        }

    def last_step(self) -> int:
        """`hours` is the whole run's time, in which it starts twice: once to be timed."""
        config, before = self.config, self.saved.identity
        if not config.hours:
            return config.steps
        spent = before["hours"] * self.saved.step / before["steps"] if before.get("hours") else 0
        # Half an update more rounds to the nearest step.
        left = (config.hours - spent) * 3600 - sum(self.seconds["starting"]) + self.seconds["updates"].per_update / 2
        first = self.saved.step + 1
        fitting = bisect_right(range(first, MOST_STEPS), left, key=lambda step: sum(self.until(step).values()))
        return max(1, fitting + (self.saved.step if spent else 0))


def _cost_of_saves(run: Run) -> tuple[float, int]:
    """The seconds of one, and the bytes of all that stay."""
    with tempfile.TemporaryDirectory() as scratch:
        adapter, save = Path(scratch, "adapter"), Path(scratch, "save")
        seconds = card.seconds_of(lambda: run.write_adapter(adapter), run.net.device)
        seconds += card.seconds_of(lambda: write_tensors(save, run.trainer.state_dict(), {}), run.net.device)
        return seconds, 2 * save.stat().st_size + (MOST_KEPT + 2) * adapter.stat().st_size


@torch.no_grad()
def _picture_seconds(run: Run) -> list[float]:
    """For one picture: a step of the teacher, a step of the student, and decoding. The first of each warms up."""
    batch, net = run.batches(0), run.memory.split_net
    x, rows = torch.zeros(batch.shape, device=net.device), len(batch.conditions)
    level, guidance = net.path.levels[:1].expand(rows), torch.full((rows,), float(run.plan.usual_guidance))
    work: list[Callable[[], object]] = [
        lambda: guided_velocity(net, x, level, batch.conditions, guidance, run.net.roles.base),
        lambda: net.velocity("student", x, level, batch.conditions, guidance),
        lambda: run.net.decode(x, batch.conditions[0]),
    ]
    return [min(card.seconds_of(each, net.device) for _ in range(2)) / rows for each in work]


def _clock(seconds: Iterable[float]) -> str:
    return str(timedelta(seconds=round(sum(seconds))))


def announce_costs(costs: Costs) -> None:
    steps, device = costs.last_step(), costs.device
    first = min(costs.round_ends(steps), default=steps)
    parts = costs.until(steps)
    listed = ", ".join(f"{name} {_clock([seconds])}" for name, seconds in parts.items())
    lines = [
        f"Estimated time: {_clock(costs.until(first).values())} to the adapter and verdict of step {first}.",
        f"  {_clock(parts.values())} at most, to step {steps}:",
        f"  {listed}. An update takes {costs.seconds['updates'].per_update:.2f} s.",
    ]
    log.info("%s", "\n".join(lines))
    sizes = (costs.encoded_bytes + costs.saved_bytes, costs.encoded_bytes, costs.saved_bytes)
    amounts = (tqdm.format_sizeof(size, "B") for size in sizes)
    log.info("Disk: %s (%s for the encoded data, %s for saves and adapters)", *amounts)
    place = "CPU" if device.type == "cpu" else "GPU"
    log.info("Memory: %.1f GB on the %s, with the VAE", card.peak_bytes(device) / 1e9, place)
