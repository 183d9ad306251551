"""A training run from a config to its adapter and report, and the dry run."""

import gc
import logging
from contextlib import nullcontext
from pathlib import Path

from comfy.model_management import get_torch_device

from ..events import Done, report
from ..host.capture.packs import packs_in
from ..training.config import MEMORY_KEYS, Config
from ..training.processes import agreed, join_processes, process_rank
from .costs import Costs, announce_costs
from .finish import CONSOLE_ONLY, Ending, finish
from .loop import Loop, follow_round, stop_requests
from .monitor import Monitor
from .previews import Previews
from .setup.builder import Run, open_run
from .storage.folder import RunFolder
from .storage.moving import record_needs
from .storage.saves import Saves
from .storage.snapshots import Snapshots

log = logging.getLogger("fewstep")
NOT_JUDGED = "Not judged: the report failed."


def train(config: Config, confine_to: Path | None = None) -> Config | None:
    """Starts or resumes the run. Returns its complete config, or None if it was asked to stop, and saved."""
    join_processes(get_torch_device())
    folder, is_main = RunFolder(config.folder), process_rank() == 0
    with folder.claimed() if is_main else nullcontext():
        steps, is_first = _steps_in_hours(config, confine_to), True
        while True:
            with open_run(config, confine_to, steps, is_announced=is_first) as run:
                complete, trainer = run.plan.config, run.trainer
                # A run that was stopped between a round and its verdict gets that verdict first.
                is_unjudged = is_first and trainer.is_between_rounds and folder.record().get("steps") != trainer.step
                trains = agreed(not (is_unjudged or _has_ended(run, folder)))
                if not (_lead(run, folder, trains) if is_main else not trains or follow_round(trainer)):
                    return None
                ending, may_stop = Ending.of(run), run.plan.may_stop
            # The report loads the model afresh, as the user will.
            del run, trainer
            gc.collect()
            if is_main:
                finish(folder, ending)
            if agreed(ending.is_finished or (may_stop and folder.is_judged_good(ending.step))):
                report(Done(str(folder.adapter), folder.state().verdict or NOT_JUDGED, ending.files))
                return complete
            steps, is_first = None, False


def _has_ended(run: Run, folder: RunFolder) -> bool:
    return run.trainer.is_finished or (run.plan.may_stop and folder.is_judged_good(run.trainer.step))


def dry_run(config: Config, confine_to: Path | None = None) -> None:
    join_processes(get_torch_device())
    announce_costs(Costs.measure(config, confine_to))
    log.info("Dry run: nothing was trained or saved.")


def _steps_in_hours(config: Config, confine_to: Path | None) -> int | None:
    """How many updates fit in `hours`. None if the save already says so, and an update still costs what it did."""
    if not config.hours:
        return None
    before = RunFolder(config.folder).state().settings
    costly = config.model_dump(mode="json", include=set(MEMORY_KEYS) & config.model_fields_set)
    if before.get("hours") and all(before.get(key) == value for key, value in costly.items()):
        return None
    log.info("Timing a few updates, to see how many fit in %g hours.", config.hours)
    steps = agreed(Costs.measure(config, confine_to).last_step())
    gc.collect()
    return steps


def _lead(run: Run, folder: RunFolder, trains: bool) -> bool:
    """The main process's part of a round. Returns False if it was asked to stop."""
    plan, trainer, config = run.plan, run.trainer, run.plan.config
    snapshots = Snapshots(folder, config, run.write_adapter)
    snapshots.keep_adapter(plan.saved)
    packs = packs_in(plan.teacher.graph)
    record_needs(folder, config.model_dump(mode="json", include=set(plan.user_set_keys)), plan.teacher.files, packs)
    saves = Saves(folder, plan.saved, {"identity": run.identity, "typed": sorted(plan.user_set_keys)})
    goes_on = True
    if trains:
        if trainer.step:
            log.info("Resuming at step %d, in the round that ends at %d.", trainer.step, trainer.controller.round_end)
        with Monitor(folder, trainer, Previews(run).draw) as monitor, stop_requests() as requested:
            run.net.before_call = requested.interrupt_if_overdue
            goes_on = Loop(trainer, saves, snapshots).run_round(requested, monitor.after_update)
    elif _has_ended(run, folder):
        log.info("This run is finished, at step %d. Raise steps to train further.", trainer.step)
    if trainer.remark:
        log.warning(trainer.remark)
    if trainer.is_between_rounds:
        snapshots.publish(trainer.step)
        if config.from_scratch and not folder.model.exists():
            with folder.writing(folder.model) as scratch:
                run.write_model(scratch)
    if not goes_on:
        log.info("Stopped and saved at step %d. Run again to go on.", trainer.step, extra=CONSOLE_ONLY)
        if newest := folder.newest_adapter():
            log.info("The adapter so far: %s", newest, extra=CONSOLE_ONLY)
    return goes_on
