"""A training run from a config to its adapter and report, and the dry run."""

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
from typing import Any

import psutil
import torch
from accelerate import Accelerator, InitProcessGroupKwargs
from comfy.cli_args import args as comfy_args
from tqdm import tqdm

from ...errors import FewStepError
from ...files import REPORT_NAME
from ...samplers.noise import Streams
from ...training.config import Config
from ...training.data.cache import CACHE_NAME, cache_file
from ...training.data.dataset import Dataset
from ...training.data.order import Order
from ...training.loop import run_updates
from ...training.monitor import Listener, Monitor
from ...training.saves import Saves, claim_folder
from ...training.settings import PHASES
from ...training.teacher import RolloutPool, RolloutSettings
from ..models.model_schedule import prediction_type, shift_label
from .assembly import Training, assemble
from .base import Base, load_base
from .batches import open_dataset
from .plan import Plan, plan_run
from .teacher_check import require_denoises
from .validation import Validation, scored_batches, shown_batches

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
        raise FewStepError("Out of memory. Try, in this order:\n  " + "\n  ".join(memory_remedies(config))) from error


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
    for note in dataset.findings.notes:
        log.warning("%s", note)
    for label, names in (("Skipped", dataset.findings.skipped), ("No caption", dataset.findings.uncaptioned)):
        if names:
            more = f", and {len(names) - 50} more" if len(names) > 50 else ""
            log.warning("%s (%d): %s%s", label, len(names), ", ".join(names[:50]), more)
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


def items_read(config: Config, dataset: Dataset, processes: int) -> set[int]:
    order = Order(list(dataset.buckets().values()), config.batch_size, config.seed, processes=processes)
    judged = shown_batches(config, dataset) + scored_batches(config, dataset)
    return order.items_read(config.steps * config.accumulation).union(*judged)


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


def train(config: Config, listener: Listener | None = None, confine_to: Path | None = None) -> bool:
    """Starts or resumes the run. Returns False if it was asked to stop, and saved."""
    accelerator = make_accelerator()
    with ExitStack() as stack:
        if accelerator.is_main_process:
            stack.enter_context(claim_folder(config.folder))
        with explaining_failures(config):
            plan = plan_run(config)
        config = plan.config
        stack.enter_context(explaining_failures(config))
        base = load_base(plan, accelerator.device)
        saves = Saves(config)
        saves.require_same(identity_of(base) | {"processes": accelerator.num_processes})
        with accelerator.main_process_first():
            dataset = open_dataset(config, base, cache_file(config), confine_to, quiet=not accelerator.is_main_process)
            stack.callback(dataset.close)
            saves.require_same({"data": dataset.digest()})
            if accelerator.is_main_process:
                describe(plan, base, dataset, accelerator)
                base.encoder.require_vae()
                dataset.encode(base.encoder, items_read(config, dataset, accelerator.num_processes))
        training = assemble(plan, base, dataset, accelerator)
        trainer = training.trainer
        history = saves.resume(trainer)
        if not trainer.step:
            check_teacher(training)
        if not accelerator.is_main_process:
            return run_updates(trainer, saves, history, lambda _: None)

        if trainer.step:
            log.info("Resuming at step %d.", trainer.step)
        validation, was_finished = Validation(training), trainer.step == config.steps
        if config.preview_every and not trainer.step:
            show_teacher(validation, listener)
        monitor = stack.enter_context(Monitor(config, trainer.step, validation.preview, listener))
        if not run_updates(trainer, saves, history, monitor.after_update):
            log.info("Stopped and saved at step %d. Run the same command to resume.", trainer.step)
            return False
        monitor.close()
        log.info("Adapter: %s", training.export(config.folder))
        if not (was_finished and (config.folder / REPORT_NAME).exists()):
            validation.write_report(history)
        log.info("Report: %s", config.folder / REPORT_NAME)
        return True


def dry_run(config: Config, confine_to: Path | None = None) -> None:
    """Checks everything, then times a few real updates. Writes nothing that stays."""
    with explaining_failures(config):
        accelerator, plan = make_accelerator(), plan_run(config)
    config = plan.config
    with tempfile.TemporaryDirectory() as scratch, explaining_failures(config):
        base = load_base(plan, accelerator.device)
        with closing(open_dataset(config, base, Path(scratch) / CACHE_NAME, confine_to)) as dataset:
            Saves(config).require_same(identity_of(base) | {"data": dataset.digest()})
            describe(plan, base, dataset, accelerator)
            for caption in dataset.captions():
                base.encoder.check_text(caption)
            base.encoder.require_vae()
            disk = dataset.disk_needed(base.encoder, items_read(config, dataset, accelerator.num_processes))
            largest = max(dataset.buckets().items(), key=lambda bucket: math.prod(bucket[0]))[1][: config.batch_size]
            dataset.encode(base.encoder, largest)
            training = assemble(plan, base, dataset, accelerator, [largest])
            check_teacher(training)
            seconds = _seconds_per_update(training)
    log.info("Disk: %s for the encoded data", tqdm.format_sizeof(disk, "B"))
    log.info("Estimated time: %s (%.2f s an update)", timedelta(seconds=round(seconds * config.steps)), seconds)
    log.info(
        "Memory: %.1f GB on the %s", _bytes_held(base.device) / 1e9, "GPU" if base.device.type == "cuda" else "CPU"
    )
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
