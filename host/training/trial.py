"""Checks everything that a run would, and times a little of each kind of its work. Writes nothing that stays."""

import logging
import math
import tempfile
import time
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager
from dataclasses import dataclass, replace
from datetime import timedelta
from pathlib import Path

import psutil
from accelerate import Accelerator
from tqdm import tqdm

from ...training.data.cache import CACHE_NAME
from ...training.data.dataset import Cost
from ...training.saves import Saves
from . import card
from .assembly import assemble
from .base import load_base
from .batches import open_dataset
from .costs import Pictures, cost_of_saves, seconds_per_update
from .failures import explaining_failures
from .opening import check_teacher, data_identity, describe, identity_of, items_read, judged_prompts
from .plan import Plan
from .rehearsal import fit_to_card
from .validation import Validation

log = logging.getLogger("fewstep")


@dataclass(frozen=True)
class Trial:
    validation: Validation
    """Of a training that has only a few of its items encoded, and a scratch folder."""
    encoding: Cost
    area_share: float
    """An average item's area, over that of the items which are timed."""


@contextmanager
def _trial(plan: Plan, accelerator: Accelerator, confine_to: Path | None, announce: bool = False) -> Iterator[Trial]:
    config, processes = plan.config, accelerator.num_processes
    with ExitStack() as stack:
        scratch = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        stack.enter_context(explaining_failures(config, plan))
        base = load_base(plan, accelerator.device)
        dataset = stack.enter_context(closing(open_dataset(config, base, scratch / CACHE_NAME, confine_to)))
        Saves(config, plan.saved, plan.typed).require_same(identity_of(base) | data_identity(dataset))
        if announce:
            describe(plan, base, dataset, accelerator)
        for caption in dataset.captions():
            base.encoder.check_text(caption)
        base.encoder.require_vae()
        prompts = stack.enter_context(judged_prompts(config, base, dataset, processes))
        items, buckets = items_read(config, dataset, processes), dataset.buckets()
        encoding, heaviest = dataset.encoding_cost(base.encoder, items), dataset.heaviest(items)
        size, bucket = next((size, bucket) for size, bucket in buckets.items() if heaviest in bucket)
        timed = bucket[:: max(1, len(bucket) // config.images_per_update)][: config.images_per_update]
        dataset.encode(base.encoder, [heaviest, *timed])
        prompts.dataset.encode(base.encoder, [*prompts.shown[0], *(prompts.scored[0] if prompts.scored else [])])
        scratch_plan = replace(plan, config=config.model_copy(update={"output": str(scratch)}))
        training = assemble(scratch_plan, base, dataset, accelerator, [timed])
        fit_to_card(training, heaviest)
        check_teacher(training)
        area = sum(math.prod(each) * len(members) for each, members in buckets.items()) / len(dataset)
        yield Trial(Validation(training, prompts), encoding, area / math.prod(size))


def steps_in(hours: float, seconds: float) -> int:
    return max(1, round(hours * 3600 / seconds))


def time_update(plan: Plan, accelerator: Accelerator, confine_to: Path | None) -> float:
    with _trial(plan, accelerator, confine_to) as trial:
        return trial.area_share * seconds_per_update(trial.validation.training)


def announce_costs(plan: Plan, accelerator: Accelerator, confine_to: Path | None) -> None:
    config, device = plan.config, accelerator.device
    with _trial(plan, accelerator, confine_to, announce=True) as trial:
        starting, training = time.time() - psutil.Process().create_time(), trial.validation.training
        update = trial.area_share * seconds_per_update(training)
        steps = steps_in(config.hours, update) if config.hours else config.steps
        pictures, saves = Pictures(trial.validation), cost_of_saves(training, plan.saved.step, steps)
        previews, report = pictures.previews(plan.saved.step, steps), pictures.report(steps)
        memory = card.peak_bytes(device)
    left = max(0, steps - plan.saved.step)
    parts = {
        "starting": starting,
        "encoding": trial.encoding.seconds,
        f"{left} updates of {update:.2f} s": left * update,
        "saves": saves.seconds,
        "previews": previews.seconds,
        "the report": report.seconds,
    }
    listed = ", ".join(f"{name} {_duration(seconds)}" for name, seconds in parts.items())
    log.info("Estimated time: %s (%s)", _duration(sum(parts.values())), listed)
    encoded, files = trial.encoding.bytes, saves.bytes + previews.bytes + report.bytes
    amounts = (tqdm.format_sizeof(size, "B") for size in (encoded + files, encoded, files))
    log.info("Disk: %s (%s for the encoded data, %s for saves, adapters and pictures)", *amounts)
    log.info("Memory: %.1f GB on the %s, with the VAE", memory / 1e9, "CPU" if device.type == "cpu" else "GPU")


def _duration(seconds: float) -> timedelta:
    return timedelta(seconds=round(seconds))
