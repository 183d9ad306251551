"""A training run from a config to its adapter and report, and the dry run."""

import gc
import logging
from contextlib import nullcontext
from pathlib import Path

from ..host.capture.packs import packs_in
from ..training.config import ADJUSTABLE, Config
from ..training.processes import agreed
from .costs import Costs, announce_costs
from .finish import CONSOLE_ONLY, Ending, finish
from .loop import Loop, follow_updates
from .monitor import Monitor
from .previews import Previews
from .setup.builder import Run, open_run
from .setup.launch import join_processes
from .storage.folder import RunFolder
from .storage.moving import record_needs
from .storage.saves import Saves
from .storage.snapshots import Snapshots

log = logging.getLogger("fewstep")
# The keys that may change on resuming, and with them the time of an update.
COSTLY = set(ADJUSTABLE) - {"steps", "hours"}


def train(config: Config, confine_to: Path | None = None) -> Config | None:
    """Starts or resumes the run. Returns its complete config, or None if it was asked to stop, and saved."""
    folder, is_main = RunFolder(config.folder), join_processes()
    with folder.claimed() if is_main else nullcontext():
        with open_run(config, confine_to, _steps_in_hours(config, confine_to)) as run:
            if not is_main:
                return run.plan.config if follow_updates(run.trainer) else None
            if not _lead(run, folder):
                return None
            ending = Ending.of(run)
        # The report loads the model afresh, as the user will.
        del run
        gc.collect()
        finish(folder, ending)
        return ending.config


def dry_run(config: Config, confine_to: Path | None = None) -> None:
    with open_run(config, confine_to, is_trial=True) as run:
        announce_costs(run)
    log.info("Dry run: nothing was trained or saved.")


def _steps_in_hours(config: Config, confine_to: Path | None) -> int | None:
    """From then on the save holds both, so a resumed run stays the same run, unless an update's cost changes."""
    if not config.hours:
        return None
    before = RunFolder(config.folder).state().settings
    costly = config.model_dump(mode="json", include=COSTLY & config.model_fields_set)
    if before.get("hours") and all(before.get(key) == value for key, value in costly.items()):
        return None
    log.info("Timing a few updates, to see how many fit in %g hours.", config.hours)
    with open_run(config, confine_to, is_trial=True) as run:
        steps = agreed(Costs.of(run).last_step(config.hours, run.plan.saved))
    del run
    gc.collect()
    return steps


def _lead(run: Run, folder: RunFolder) -> bool:
    """The main process's part. Returns whether the run reached its end."""
    plan, trainer, config = run.plan, run.trainer, run.plan.config
    snapshots = Snapshots(folder, config, run.write_adapter)
    snapshots.keep_adapter(plan.saved)
    packs = packs_in(plan.teacher.graph)
    record_needs(folder, config.model_dump(mode="json", include=set(plan.user_set_keys)), plan.teacher.files, packs)
    saves = Saves(config, plan.saved, plan.user_set_keys, plan.identity | run.data.digests)
    loop = Loop(trainer, saves, snapshots, run.history)
    if trainer.is_finished:
        log.info("This run is finished, at step %d. Raise steps to train further.", trainer.step)
    elif trainer.step:
        log.info("Resuming at step %d.", trainer.step)
    with Monitor(folder, config, trainer.step, Previews(run).draw) as monitor:
        goes_on = loop.run(monitor.after_update)
    if trainer.remark:
        log.warning(trainer.remark)
    if saves.is_finished:
        snapshots.publish(trainer.step)
        if config.from_scratch and not folder.model.exists():
            with folder.writing(folder.model) as scratch:
                run.write_model(scratch)
    if not goes_on:
        log.info("Stopped and saved at step %d. Run again to go on.", trainer.step, extra=CONSOLE_ONLY)
        if newest := folder.newest_adapter():
            log.info("The adapter so far: %s", newest, extra=CONSOLE_ONLY)
    return goes_on
