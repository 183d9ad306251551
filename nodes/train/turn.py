"""One execution of the train node: it trains until the run ends, the user holds it, or other work is queued."""

import os
import tempfile
import time
from pathlib import Path
from typing import Any

import comfy.model_management as models
import comfy.utils
from PIL import Image

from ...cli.parent import POLL_SECONDS
from ...errors import FewStepError
from ...events import Done, Event, Failed, Note, Progress
from ...host.bootstrap import describe_server
from ...host.sampling.export import export_adapter
from . import cache as train_cache
from . import queue as train_queue
from .child import Crash, run_child
from .data import input_folder
from .job import NONE, Job, place_of, source_files
from .runs import NamedRun, runs_folder
from .status import Attempt, attempts

# Pictures come in bursts, and each start of the trainer unloads the user's model and loads its own.
QUIET_SECONDS = 10
PREVIEW_SIDE = 1024


class Turn:
    def __init__(self, job: Job, run: NamedRun, has_panel: bool) -> None:
        self.job, self.run, self.has_panel = job, run, has_panel
        self.attempt = Attempt(is_check=job.check_only, notes=[Note(text, True) for text in job.unused_inputs()])
        self.bar, self.shown = comfy.utils.ProgressBar(1), self.run.previews()

    def take(self) -> str | None:
        """Returns the adapter's name in loras/, if the run is finished."""
        attempts[self.run.name], is_new = self.attempt, not self.run.path.exists()
        with tempfile.TemporaryDirectory() as folder:
            self.scratch = Path(folder).resolve()
            try:
                if not self.job.check_only:
                    return self._train()
                self._check()
                return None
            except models.InterruptProcessingException:
                if not self.job.check_only:
                    self.run.set_hold("paused")
                # The first check of the flag clears it, and a second train node must stop too.
                models.interrupt_current_processing()
                raise
            except FewStepError as error:
                # After a crash, the log is all that there is to go by.
                if is_new and not isinstance(error, Crash):
                    self.run.remove_if_bare()
                cure = self._shortened(f"{error} {place_of(error.key)}" if error.key else str(error))
                self.attempt.end = Failed(error.key, cure, error.node)
                raise FewStepError(cure) from None
            finally:
                self.attempt.is_active = False

    def _check(self) -> None:
        self._run_child(self.job.settings(self.scratch), ["--dry-run"], self.scratch / "check.log")
        self.attempt.notes.reverse()  # It ends with the time and the memory, which it is run for.
        self.attempt.end = Done("", "")

    def _train(self) -> str | None:
        settings = self.job.settings(self.scratch)
        sources = train_cache.stamps(source_files(settings, self.scratch))
        self.run.path.mkdir(parents=True, exist_ok=True)
        if train_queue.has_given_way():
            self.attempt.progress = Progress(f"Going on within {QUIET_SECONDS} seconds, unless more work comes")
            deadline = time.monotonic() + QUIET_SECONDS
            while time.monotonic() < deadline and not self._must_stop():
                time.sleep(POLL_SECONDS)
        if self._must_stop() or not self._run_child(settings, [], self.run.log):
            if not self.run.held:
                train_queue.give_way(self.run.name, self.job.node_id)
            return None
        self.run.set_hold(None)
        adapter = self.run.install()
        self.attempt.progress = Progress("Finished", detail=f"Saved as loras/{adapter.name}")
        watched = [adapter, self.run.adapter, self.run.report, *self._export(adapter, self.job.export)]
        if isinstance(self.attempt.end, Done):
            train_cache.remember(self.run.name, sources | train_cache.stamps([*watched, *self.attempt.end.files]))
        return adapter.name

    def _must_stop(self) -> bool:
        models.throw_exception_if_processing_interrupted()
        return not self.job.check_only and (self.run.held is not None or train_queue.must_give_way())

    def _run_child(self, settings: dict[str, Any], options: list[str], log: Path) -> bool:
        self.attempt.progress = Progress("Starting the trainer")
        if "data" not in settings:
            self.attempt.follow(Note("Using the pack's built-in prompts."))
        models.unload_all_models()
        models.soft_empty_cache()
        job = {"settings": settings, "inputs": str(input_folder()), "server": describe_server()}
        has_ended = run_child(job, options, self.scratch, log, self._follow, self._must_stop)
        models.throw_exception_if_processing_interrupted()
        return has_ended

    def _follow(self, event: Event) -> None:
        self.attempt.follow(Note(self._shortened(event.text), event.is_warning) if isinstance(event, Note) else event)
        if isinstance(event, Progress) and event.total:
            preview = None
            # The panel shows the previews itself. Other clients get them as ComfyUI's own.
            if not self.has_panel and (previews := self.run.previews()) != self.shown:
                self.shown, preview = previews, ("JPEG", Image.open(previews[-1]).convert("RGB"), PREVIEW_SIDE)
            self.bar.update_absolute(event.done, event.total, preview)

    def _export(self, adapter: Path, style: Any) -> list[Path]:
        """Named after the installed adapter, so a later one replaces no earlier export."""
        if style == NONE:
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
