"""A training run from a config to its adapter and report, and the dry run."""

import gc
import logging
import math
import sqlite3
import tempfile
import time
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager
from datetime import timedelta
from pathlib import Path
from statistics import fmean
from typing import Any, NamedTuple

import psutil
import torch
from accelerate import Accelerator, InitProcessGroupKwargs
from comfy.cli_args import args as comfy_args
from tqdm import tqdm

from ...errors import FewStepError
from ...files import SCORES_NAME
from ...samplers.noise import Streams
from ...training.config import Config
from ...training.data.cache import CACHE_NAME, cache_file
from ...training.data.dataset import Dataset
from ...training.data.order import Order
from ...training.loop import Loop, follow_updates
from ...training.monitor import Listener, Monitor
from ...training.saves import Saves, claim_folder
from ...training.settings import PHASES
from ...training.snapshots import Snapshots
from ...training.teacher import RolloutPool, RolloutSettings
from ..models.model_schedule import prediction_type, shift_label
from .assembly import Training, assemble
from .base import Base, load_base
from .batches import open_dataset
from .finish import finish
from .plan import Plan, plan_run
from .teacher_check import require_denoises
from .validation import Prompts, Validation

log = logging.getLogger("fewstep")


def make_accelerator() -> Accelerator:
    # The other processes wait while the first one encodes the data, which can take hours.
    return Accelerator(cpu=comfy_args.cpu, kwargs_handlers=[InitProcessGroupKwargs(timeout=timedelta(days=1))])


@contextmanager
def explaining_failures(config: Config) -> Iterator[None]:
    try:
        yield
    except sqlite3.Error as error:
        raise FewStepError(
            f"The cache in {config.cache or config.output} failed: {error}. If the disk is full, free some space; "
            f"otherwise delete {CACHE_NAME}. Then run again."
        ) from error
    except (RuntimeError, MemoryError) as error:
        if not isinstance(error, torch.OutOfMemoryError | MemoryError) and "can't allocate memory" not in str(error):
            raise
        remedies = "\n  ".join(memory_remedies(config))
        raise FewStepError(
            f"Out of memory. The run resumes with any of these. Try, in this order:\n  {remedies}"
        ) from error


def memory_remedies(config: Config) -> list[str]:
    remedies = {
        "gradient_checkpointing: true": not config.gradient_checkpointing,
        f"batch_size: 1 with accumulation: {config.batch_size * config.accumulation}": config.batch_size > 1,
        "fp8_base: true": not config.fp8_base and not config.from_scratch,
        "precision: bf16": config.precision == "fp32",
        f"rank: {config.rank // 2}": config.rank > 8,
        f"fewer frames than {config.frames}": config.frames > 1,
        "smaller sizes" if config.sizes else f"a resolution below {config.resolution}": True,
    }
    return [remedy for remedy, applies in remedies.items() if applies]


def describe(plan: Plan, base: Base, dataset: Dataset, accelerator: Accelerator) -> None:
    config, sampling = plan.config, base.model.model_sampling
    for warning in dataset.findings.warnings():
        log.warning("%s", warning)
    sizes = ", ".join(f"{len(items)} at {width}x{height}" for (width, height), items in dataset.buckets().items())
    log.info("Plan: %s on %s, task %s, guidance %g-%g", config.method, base.family.name, config.task, *config.guidance)
    loras = ", ".join(f"{name} at {strength:g}" for name, strength in plan.files.loras.items())
    teacher = [f"prediction type {prediction_type(sampling)}", shift_label(sampling), f"LoRAs: {loras or 'none'}"]
    teacher += [
        *plan.files.stock_nodes(),
        *[f"negative prompt {config.negative_prompt!r}"] * bool(config.negative_prompt),
    ]
    log.info("  teacher: %s", "; ".join(teacher))
    log.info("  data: %s (%s)", "images" if dataset.has_images else "prompts alone", sizes)
    log.info(
        "  %d steps of %d x %d on %d %s process(es) in %s",
        *(config.steps, config.batch_size, config.accumulation, accelerator.num_processes),
        *(base.device.type, base.dtype),
    )


def identity_of(base: Base) -> dict[str, Any]:
    """What a resumed run must share with its save. The shift is in the schedule's units, as every release saved it."""
    return base.digests | {"shift": base.shift}


def data_identity(dataset: Dataset) -> dict[str, str]:
    return {"data": dataset.digest(), "contents": dataset.contents_digest()}


def items_read(config: Config, dataset: Dataset, processes: int) -> set[int]:
    order = Order(list(dataset.buckets().values()), config.batch_size, config.seed, processes=processes)
    return order.items_read(config.steps * config.accumulation) | Prompts.choose(config, dataset, processes).items


@contextmanager
def judged_prompts(config: Config, base: Base, dataset: Dataset, processes: int) -> Iterator[Prompts]:
    """Those of `validation`, encoded, or else some of the data's."""
    if config.validation is None:
        yield Prompts.choose(config, dataset, processes)
        return
    with closing(open_dataset(config.model_copy(update={"data": config.validation}), base, dataset.cache.path)) as own:
        prompts = Prompts.choose(config, own, processes, is_held_out=True)
        own.encode(base.encoder, prompts.items)
        yield prompts


def check_teacher(training: Training) -> None:
    config = training.plan.config
    if config.check_teacher and not config.from_scratch:
        require_denoises(training.net, training.batches(0), prediction_type(training.base.model.model_sampling))


def show_teacher(validation: Validation, listener: Listener | None) -> None:
    try:
        validation.write_first_preview()
    except (torch.OutOfMemoryError, FewStepError, OSError) as error:
        log.warning("The first preview failed, and training goes on. %s", error)
    else:
        if listener:
            listener({"step": 0, "steps": validation.config.steps, "preview": True, "text": "Before training"})


def train(config: Config, listener: Listener | None = None, confine_to: Path | None = None) -> Config | None:
    """Starts or resumes the run. Returns its complete config, or None if it was asked to stop, and saved."""
    accelerator = make_accelerator()
    with ExitStack() as stack:
        if accelerator.is_main_process:
            stack.enter_context(claim_folder(config.folder))
        plan = _timed_plan(config, accelerator, confine_to)
        config, processes = plan.config, accelerator.num_processes
        stack.enter_context(explaining_failures(config))
        base = load_base(plan, accelerator.device)
        saves = Saves(config, plan.saved, plan.typed)
        saves.require_same(identity_of(base) | {"processes": processes})
        with accelerator.main_process_first():
            dataset = open_dataset(config, base, cache_file(config), confine_to, quiet=not accelerator.is_main_process)
            stack.callback(dataset.close)
            saves.require_same(data_identity(dataset))
            if accelerator.is_main_process:
                describe(plan, base, dataset, accelerator)
                base.encoder.require_vae()
                dataset.encode(base.encoder, items_read(config, dataset, processes))
                prompts = stack.enter_context(judged_prompts(config, base, dataset, processes))
        training = assemble(plan, base, dataset, accelerator)
        history = saves.resume(training.trainer)
        if not training.trainer.step:
            check_teacher(training)
        training.trainer.rehearse()
        if not accelerator.is_main_process:
            return config if follow_updates(training.trainer) else None
        loop = Loop(training.trainer, saves, Snapshots(config, training.write_adapter), history)
        return config if _lead(loop, Validation(training, prompts), listener) else None


def _lead(loop: Loop, validation: Validation, listener: Listener | None) -> bool:
    """The main process's part."""
    trainer, config = loop.trainer, loop.trainer.config
    if trainer.step:
        log.info("Resuming at step %d.", trainer.step)
    elif config.preview_every:
        show_teacher(validation, listener)
    if has_work := trainer.step < config.steps:
        loop.snapshots.keep_result()
        (config.folder / SCORES_NAME).unlink(missing_ok=True)
    with Monitor(config, trainer.step, validation.preview, listener) as monitor:
        if not loop.run(monitor.after_update):
            log.info("Stopped and saved at step %d. Run the same command to resume.", trainer.step)
            if (snapshot := loop.snapshots.path(trainer.step)).exists():
                log.info("The adapter so far: %s", snapshot)
            return False
    finish(validation, loop.snapshots, loop.history, has_work)
    return True


def _timed_plan(config: Config, accelerator: Accelerator, confine_to: Path | None) -> Plan:
    """Turns `hours` into steps once. From then on the save holds both, so a resumed run stays the same run."""
    with explaining_failures(config):
        plan = plan_run(config)
    if not config.hours or plan.saved.identity.get("hours"):
        return plan
    log.info("Timing a few updates, to see how many fit in %g hours.", config.hours)
    seconds = torch.tensor(_trial(plan, accelerator, confine_to).seconds, device=accelerator.device)
    gc.collect()
    return plan_run(config, steps=_steps_in(config.hours, float(accelerator.reduce(seconds, "mean"))))


def _steps_in(hours: float, seconds: float) -> int:
    return max(1, round(hours * 3600 / seconds))


class Trial(NamedTuple):
    seconds: float
    """For one update."""
    disk: int
    memory: int


def _trial(plan: Plan, accelerator: Accelerator, confine_to: Path | None, announce: bool = False) -> Trial:
    """Checks everything, then times a few real updates. Writes nothing that stays."""
    config, processes = plan.config, accelerator.num_processes
    with tempfile.TemporaryDirectory() as scratch, explaining_failures(config):
        base = load_base(plan, accelerator.device)
        with closing(open_dataset(config, base, Path(scratch) / CACHE_NAME, confine_to)) as dataset:
            Saves(config, plan.saved, plan.typed).require_same(identity_of(base) | data_identity(dataset))
            if announce:
                describe(plan, base, dataset, accelerator)
            for caption in dataset.captions():
                base.encoder.check_text(caption)
            base.encoder.require_vae()
            with judged_prompts(config, base, dataset, processes):
                disk = dataset.disk_needed(base.encoder, items_read(config, dataset, processes))
            largest = max(dataset.buckets().items(), key=lambda bucket: math.prod(bucket[0]))[1][: config.batch_size]
            dataset.encode(base.encoder, largest)
            training = assemble(plan, base, dataset, accelerator, [largest])
            check_teacher(training)
            return Trial(_seconds_per_update(training), disk, _bytes_held(base.device))


def dry_run(config: Config, confine_to: Path | None = None) -> None:
    with explaining_failures(config):
        accelerator, plan = make_accelerator(), plan_run(config)
    seconds, disk, memory = _trial(plan, accelerator, confine_to, announce=True)
    steps = _steps_in(config.hours, seconds) if config.hours else plan.config.steps
    log.info("Disk: %s for the encoded data", tqdm.format_sizeof(disk, "B"))
    log.info("Estimated time: %s (%d updates of %.2f s)", timedelta(seconds=round(seconds * steps)), steps, seconds)
    log.info("Memory: %.1f GB on the %s", memory / 1e9, "GPU" if accelerator.device.type == "cuda" else "CPU")
    log.info("Dry run: nothing was trained or saved.")


def _seconds_per_update(training: Training) -> float:
    """The mean over the phases, each kind timed once, plus an update's share of the teacher's rollouts."""
    config, trainer, settings = training.plan.config, training.trainer, training.plan.config.objective
    if training.base.device.type == "cuda":
        torch.cuda.reset_peak_memory_stats()
    kinds = [settings.work_in(phase) for phase in range(PHASES)]
    seconds = {}
    for kind in set(kinds):
        # The same step twice: the first time warms up and makes its rollouts.
        for _ in range(2):
            trainer.step = min(math.ceil(kinds.index(kind) * config.steps / PHASES), config.steps - 1)
            started = time.perf_counter()
            trainer.update()
            seconds[kind] = time.perf_counter() - started
    update = fmean(seconds[kind] for kind in kinds)
    if not (isinstance(settings, RolloutSettings) and settings.needs_rollouts(training.batches(0).latents is not None)):
        return update
    pool = RolloutPool(training.net, settings, training.batches, Streams(config.seed), config.guidance)
    started = time.perf_counter()
    pool.solve(0).end.cpu()
    return update + (time.perf_counter() - started) * config.accumulation / settings.rollout_reuse


def _bytes_held(device: torch.device) -> int:
    return torch.cuda.max_memory_reserved() if device.type == "cuda" else psutil.Process().memory_info().rss
