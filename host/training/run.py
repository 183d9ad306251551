"""A training run from a config to its adapter and report, and the dry run."""

import logging
import math
import sqlite3
import tempfile
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from datetime import timedelta
from pathlib import Path
from statistics import fmean

import psutil
import torch
from accelerate import Accelerator, InitProcessGroupKwargs
from comfy.cli_args import args as comfy_args

from ...errors import FewStepError
from ...files import REPORT_NAME
from ...samplers.noise import Streams
from ...training.config import Config
from ...training.data.dataset import Dataset
from ...training.loop import run_updates
from ...training.monitor import Listener, Monitor
from ...training.saves import Saves, claim_folder
from ...training.settings import PHASES
from ...training.teacher import RolloutPool, RolloutSettings
from .assembly import Training, assemble
from .base import Base, load_base
from .batches import open_dataset
from .plan import plan_run
from .validation import Validation

log = logging.getLogger("fewstep")
CACHE_NAME = "cache.sqlite"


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
        f"a resolution below {config.resolution}": True,
    }
    return [remedy for remedy, applies in remedies.items() if applies]


def describe(config: Config, base: Base, dataset: Dataset, accelerator: Accelerator) -> None:
    for label, names in (("Skipped", dataset.findings.skipped), ("No caption", dataset.findings.uncaptioned)):
        if names:
            more = f", and {len(names) - 50} more" if len(names) > 50 else ""
            log.warning("%s (%d): %s%s", label, len(names), ", ".join(names[:50]), more)
    sizes = ", ".join(f"{len(items)} at {width}x{height}" for (width, height), items in dataset.buckets().items())
    log.info("Plan: %s on %s, task %s, guidance %g-%g", config.method, base.family.name, config.task, *config.guidance)
    log.info("  data: %s (%s)", "images" if dataset.has_images else "prompts alone", sizes)
    log.info(
        "  %d steps of %d x %d on %d %s process(es) in %s",
        *(config.steps, config.batch_size, config.accumulation, accelerator.num_processes),
        *(base.device.type, base.dtype),
    )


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
        saves.require_same(base.digests | {"processes": accelerator.num_processes})
        cache = Path(config.cache).expanduser() if config.cache else config.folder
        with accelerator.main_process_first():
            cache.mkdir(parents=True, exist_ok=True)
            dataset = open_dataset(config, base, cache / CACHE_NAME, confine_to, quiet=not accelerator.is_main_process)
            saves.require_same({"data": dataset.digest()})
            if accelerator.is_main_process:
                describe(config, base, dataset, accelerator)
                base.encoder.require_vae()
                dataset.encode(base.encoder)
        training = assemble(plan, base, dataset, accelerator)
        trainer = training.trainer
        history = saves.resume(trainer)
        if not accelerator.is_main_process:
            return run_updates(trainer, saves, history, lambda _: None)

        if trainer.step:
            log.info("Resuming at step %d.", trainer.step)
        validation, was_finished = Validation(training), trainer.step == config.steps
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


def dry_run(config: Config) -> None:
    """Checks everything, then times a few real updates. Writes nothing that stays."""
    with explaining_failures(config):
        accelerator, plan = make_accelerator(), plan_run(config)
    config = plan.config
    with tempfile.TemporaryDirectory() as scratch, explaining_failures(config):
        base = load_base(plan, accelerator.device)
        dataset = open_dataset(config, base, Path(scratch) / CACHE_NAME)
        Saves(config).require_same(base.digests | {"data": dataset.digest()})
        describe(config, base, dataset, accelerator)
        for caption in dataset.captions():
            base.encoder.check_text(caption)
        base.encoder.require_vae()
        largest = max(dataset.buckets().items(), key=lambda bucket: bucket[0][0] * bucket[0][1])[1]
        dataset.encode(base.encoder, list(largest[: config.batch_size]))
        seconds = _seconds_per_update(assemble(plan, base, dataset, accelerator, [largest[: config.batch_size]]))
        dataset.db.close()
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
    if not (isinstance(settings, RolloutSettings) and settings.needs_rollouts(training.dataset.has_images)):
        return update
    pool = RolloutPool(training.net, settings, training.batches, Streams(config.seed), config.guidance)
    started = time.perf_counter()
    pool.solve(0).end.cpu()
    return update + (time.perf_counter() - started) * config.accumulation / settings.rollout_reuse


def _bytes_held(device: torch.device) -> int:
    return torch.cuda.max_memory_reserved() if device.type == "cuda" else psutil.Process().memory_info().rss
