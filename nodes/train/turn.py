"""One execution of the train node: it trains until the run ends, the user holds it, or other work is queued."""

import os
import tempfile
import time
from contextlib import suppress
from pathlib import Path
from typing import Any

import comfy.model_management as models
import comfy.utils

from ...cli.parent import POLL_SECONDS
from ...errors import FewStepError
from ...events import Done, Event, Failed, Note, Progress
from ...host.bootstrap import describe_server
from ...host.models.loading import free_servers_card
from ...host.sampling.export import export_adapter
from . import queue as train_queue
from .child import run_child
from .data import data_files, input_folder
from .job import Job
from .runs import NamedRun, Record, runs_folder, stamp_of
from .status import Attempt, attempts

# Pictures come in bursts, and each start of the trainer unloads the user's model and loads its own.
QUIET_SECONDS = 10


class Turn:
    def __init__(self, job: Job, run: NamedRun, is_from_browser: bool) -> None:
        self.job, self.run, self.is_from_browser = job, run, is_from_browser
        self.attempt = Attempt(job.node_id, is_active=True, is_check=bool(job.get("check_only")))
        self.bar = comfy.utils.ProgressBar(1)
        self.needs_stamp, self.is_accepted = stamp_of([str(run.needs)]), False

    def take(self) -> str | None:
        """Returns the adapter's name in loras/, if the run is finished."""
        with tempfile.TemporaryDirectory() as folder:
            self.scratch = Path(folder).resolve()
            try:
                if not self.attempt.is_check:
                    return self._go_on()
                self._check()
                return None
            except models.InterruptProcessingException:
                if not self.attempt.is_check:
                    with suppress(FewStepError):  # On a full disk it shows as interrupted.
                        self.run.set_hold("paused")
                # The first check of the flag clears it, and a second train node must stop too.
                models.interrupt_current_processing()
                raise
            except FewStepError as error:
                cure = self._shortened(f"{error} {self.job.place_of(error.key)}" if error.key else str(error))
                attempts[self.run.name], self.attempt.end = self.attempt, Failed(error.key, cure, error.node)
                raise FewStepError(cure) from None
            finally:
                self.attempt.is_active = False

    def _check(self) -> None:
        attempts[self.run.name] = self.attempt
        self._run_child(self.job.settings(self.scratch, self.run.path), ["--dry-run"], self.scratch / "check.log")
        self.attempt.notes.reverse()  # The last notes give the time and the memory, which the user asked for.

    def _go_on(self) -> str | None:
        """Starts the trainer only if this job asks for something that is neither done nor already waiting."""
        if not (self.is_from_browser or train_queue.has_given_way()):
            self.run.set_hold(None)  # A script has no Resume to press.
        record, last = self.run.recorded(), attempts.get(self.run.name, Attempt())
        if record and self.run.has_save:
            # The run's own graph can stop working, as when a model is renamed. The user's graph then gets a try.
            has_broken = isinstance(last.end, Failed) and last.end.key not in ("output", "steps", "hours")
            self.job = self.job.going_on_from(record.job, keeps_graph=self.is_from_browser and not has_broken)
        if self.run.held or (record and self.job.values == record.job.values and train_queue.is_waiting(self.run.name)):
            return None
        if record and record.job == self.job and record.is_fresh:
            last.end = None
            return record.adapter
        train_queue.withdraw(self.run.name)
        attempts[self.run.name] = self.attempt
        return self._train()

    def _train(self) -> str | None:
        settings, data = self.job.settings(self.scratch, self.run.path), data_files(self.job.data)
        if not self.run.has_save:
            self.run.set_record(Record(job=self.job))
        if train_queue.has_given_way():
            self.attempt.progress = Progress(f"Going on within {QUIET_SECONDS} seconds, unless more work comes")
            deadline = time.monotonic() + QUIET_SECONDS
            while time.monotonic() < deadline and not self._must_stop():
                time.sleep(POLL_SECONDS)
        if self._must_stop() or not (done := self._run_child(settings, [], self.run.log)):
            if not self.run.held:
                train_queue.give_way(self.run.name, self.job.node_id)
            return None
        self.run.set_hold(None)
        adapter = self.run.install()
        self.attempt.progress = Progress("Finished", detail=f"Saved as loras/{adapter.name}")
        made = [adapter, self.run.adapter, self.run.report, *self._export(adapter, self.job.get("export"))]
        if self.run.state().is_scored:
            files = [*data, *done.files, *map(str, made)]
            self.run.set_record(Record(job=self.job, adapter=adapter.name, files=files, stamp=stamp_of(files)))
        return adapter.name

    def _must_stop(self) -> bool:
        models.throw_exception_if_processing_interrupted()
        return not self.attempt.is_check and (self.run.held is not None or train_queue.must_give_way())

    def _note_acceptance(self) -> bool:
        """The trainer writes the run's list of needs once it has accepted a job. Only then is that job the run's."""
        if not self.is_accepted and stamp_of([str(self.run.needs)]) != self.needs_stamp:
            self.is_accepted = True
            with suppress(FewStepError):  # A full disk must not end the run.
                self.run.set_record(Record(job=self.job))
        return self.is_accepted

    def _run_child(self, settings: dict[str, Any], options: list[str], log: Path) -> Done | None:
        self.attempt.progress = Progress("Starting the trainer")
        free_servers_card()
        job = {"settings": settings, "inputs": str(input_folder()), "server": describe_server()}
        done = run_child(job, options, self.scratch, log, self._follow, self._must_stop, self._note_acceptance)
        models.throw_exception_if_processing_interrupted()
        self.attempt.end = done
        return done

    def _follow(self, event: Event) -> None:
        self._note_acceptance()
        if isinstance(event, Progress):
            self.attempt.progress = event
            if event.total:
                self.bar.update_absolute(event.done, event.total)
        elif isinstance(event, Note):
            note = Note(self._shortened(event.text.strip()), event.is_warning)
            if note not in self.attempt.notes:  # Every round says some things again.
                self.attempt.notes.append(note)

    def _export(self, adapter: Path, style: Any) -> list[Path]:
        """Named after the installed adapter, so a later one replaces no earlier export."""
        if not style:
            return []
        path = self.run.path / f"{adapter.stem}_{style}.safetensors"
        try:
            if not path.exists():
                export_adapter(self.run.adapter, style, path)
            self._follow(Note(f"Exported as {path}"))
        except (FewStepError, OSError) as error:
            self._follow(Note(f"The adapter is saved, but its export failed. {error}", True))
        return [path]

    def _shortened(self, text: str) -> str:
        for folder, name in ((self.scratch, ""), (input_folder(), "input/"), (runs_folder().parent, "output/")):
            text = text.replace(f"{folder}{os.sep}", name)
        return text
