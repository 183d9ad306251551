"""The time and the disk that a run takes, from doing a little of each kind of its work."""

import logging
import math
import tempfile
import time
from collections.abc import Callable
from dataclasses import dataclass
from datetime import timedelta
from functools import partial
from pathlib import Path
from statistics import fmean, stdev

import psutil
import torch
from tqdm import tqdm

from ..files import write_tensors
from ..host.network import card
from ..training.processes import any_process, shared_out
from ..training.rollouts import RolloutPool, RolloutSettings, guided_velocity
from ..training.settings import PHASES
from .finish import report_work
from .setup.builder import Run
from .setup.examples import COLUMNS
from .storage.saves import SavedRun
from .storage.snapshots import MOST_KEPT

log = logging.getLogger("fewstep")

# Updates differ in how many rows meet the critic. Each kind is timed until its mean is this sure, within these limits.
RELATIVE_ERROR, LEAST_UPDATES, MOST_UPDATES, MOST_SECONDS = 0.03, 6, 40, 120


def seconds_per_update(run: Run, most_seconds: float = MOST_SECONDS) -> float:
    """The mean over a trial's phases, plus an update's share of the rollouts. It trains the weights a little."""
    config, settings, device = run.plan.config, run.plan.config.objective, run.net.device
    kinds, seconds = [settings.work_in(phase) for phase in range(PHASES)], {}
    for kind in dict.fromkeys(kinds):
        update = partial(run.trainer.descend, kinds.index(kind) / PHASES)
        update()
        times: list[float] = []
        # All processes stop together, as each update waits for them all.
        while not any_process(_is_enough(times, config.steps) or sum(times) > most_seconds):
            times.append(card.seconds_of(update, device))
        seconds[kind] = fmean(times)
    mean = fmean(seconds[kind] for kind in kinds)
    if not (isinstance(settings, RolloutSettings) and settings.needs_rollouts(run.batches(0).latents is not None)):
        return mean
    pool = RolloutPool(run.memory.split_net, settings, shared_out(run.batches), config.seed, config.guidance, {})
    return mean + card.seconds_of(partial(pool.solve, 0), device) / settings.reuse_of(run.net.path)


def _is_enough(times: list[float], steps: int) -> bool:
    is_sure = len(times) >= LEAST_UPDATES and stdev(times) / math.sqrt(len(times)) < RELATIVE_ERROR * fmean(times)
    return is_sure or len(times) >= min(MOST_UPDATES, steps / PHASES)


@dataclass(frozen=True)
class Costs:
    once: dict[str, float]
    """The seconds that do not grow with the run's length."""
    each: dict[str, float]
    """Seconds for each update."""
    encoded_bytes: int
    saved_bytes: int

    @classmethod
    def of(cls, run: Run) -> "Costs":
        """`run` is a trial."""
        config, starting = run.plan.config, time.time() - psutil.Process().create_time()
        update, (teacher, student, decoding) = seconds_per_update(run), _picture_seconds(run)
        saving, saved_bytes = _cost_of_saves(run)
        preview = COLUMNS * sum(steps * student + decoding for steps in run.info.shown_steps)
        work = report_work(run.plan, run.info, len(run.net.path.levels) - 1)
        report = sum(map(math.prod, zip(work, (teacher, student, decoding), strict=True)))
        once = {"starting": starting, "encoding": run.encoding.seconds, "the report": report}
        each = {"updates": update, "saves": saving / config.save_every}
        each["previews"] = preview / (config.preview_every or math.inf)
        return cls(once, each, run.encoding.bytes, saved_bytes)

    def last_step(self, hours: float, saved: SavedRun) -> int:
        """`hours` is the whole run's time, in which it starts twice: once to be timed."""
        spent = saved.identity["hours"] * saved.step / saved.identity["steps"] if saved.identity.get("hours") else None
        left = (hours - (spent or 0)) * 3600 - sum(self.once.values()) - self.once["starting"]
        return max(1, round(left / sum(self.each.values())) + (0 if spent is None else saved.step))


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


def announce_costs(run: Run) -> None:
    costs, config, device = Costs.of(run), run.plan.config, run.net.device
    left = max(
        0, (costs.last_step(config.hours, run.plan.saved) if config.hours else config.steps) - run.plan.saved.step
    )
    parts = costs.once | {name: left * seconds for name, seconds in costs.each.items()}
    parts[f"{left} updates of {costs.each['updates']:.2f} s"] = parts.pop("updates")
    listed = ", ".join(f"{name} {timedelta(seconds=round(seconds))}" for name, seconds in parts.items())
    log.info("Estimated time: %s (%s)", timedelta(seconds=round(sum(parts.values()))), listed)
    sizes = (costs.encoded_bytes + costs.saved_bytes, costs.encoded_bytes, costs.saved_bytes)
    amounts = (tqdm.format_sizeof(size, "B") for size in sizes)
    log.info("Disk: %s (%s for the encoded data, %s for saves and adapters)", *amounts)
    log.info(
        "Memory: %.1f GB on the %s, with the VAE",
        card.peak_bytes(device) / 1e9,
        "CPU" if device.type == "cpu" else "GPU",
    )
