"""A training run from a config to its adapter and report, and the dry run."""

import gc
import logging
from contextlib import ExitStack
from datetime import timedelta
from pathlib import Path

import torch
from accelerate import Accelerator, InitProcessGroupKwargs
from comfy.cli_args import args as comfy_args

from ...errors import FewStepError
from ...files import SCORES_NAME
from ...training.config import Config
from ...training.data.cache import cache_file
from ...training.loop import Loop, follow_updates
from ...training.monitor import Listener, Monitor
from ...training.saves import Saves, claim_folder
from ...training.snapshots import Snapshots
from .assembly import assemble
from .base import load_base
from .batches import open_dataset
from .failures import explaining_failures
from .finish import finish
from .opening import check_teacher, data_identity, describe, identity_of, items_read, judged_prompts
from .plan import Plan, plan_run
from .rehearsal import fit_to_card
from .trial import announce_costs, steps_in, time_update
from .validation import Validation

log = logging.getLogger("fewstep")


def make_accelerator() -> Accelerator:
    # The other processes wait while the first one encodes the data, which can take hours.
    return Accelerator(cpu=comfy_args.cpu, kwargs_handlers=[InitProcessGroupKwargs(timeout=timedelta(days=1))])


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
        stack.enter_context(explaining_failures(config, plan))
        base = load_base(plan, accelerator.device)
        saves = Saves(config, plan.saved, plan.typed)
        saves.require_same(identity_of(base) | {"processes": processes})
        with accelerator.main_process_first():
            dataset = open_dataset(config, base, cache_file(config), confine_to, quiet=not accelerator.is_main_process)
            stack.callback(dataset.close)
            saves.require_same(data_identity(dataset))
            items = items_read(config, dataset, processes)
            if accelerator.is_main_process:
                describe(plan, base, dataset, accelerator)
                base.encoder.require_vae()
                dataset.encode(base.encoder, items)
                prompts = stack.enter_context(judged_prompts(config, base, dataset, processes))
        training = assemble(plan, base, dataset, accelerator)
        history = saves.resume(training.trainer)
        fit_to_card(training, dataset.heaviest(items), decodes=accelerator.is_main_process)
        if not training.trainer.step:
            check_teacher(training)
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
    seconds = torch.tensor(time_update(plan, accelerator, confine_to), device=accelerator.device)
    gc.collect()
    return plan_run(config, steps=steps_in(config.hours, float(accelerator.reduce(seconds, "mean"))))


def dry_run(config: Config, confine_to: Path | None = None) -> None:
    with explaining_failures(config):
        accelerator, plan = make_accelerator(), plan_run(config)
    announce_costs(plan, accelerator, confine_to)
    log.info("Dry run: nothing was trained or saved.")
