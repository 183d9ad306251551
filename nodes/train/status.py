"""A run's state, from its folder, the queue and its trainer's events. web/panel.js draws it, always as plain text."""

from dataclasses import dataclass, field
from datetime import timedelta
from typing import Any

from ...events import Done, Event, Failed, Note, Progress
from ...run.storage.folder import RunState
from .queue import is_waiting
from .runs import NamedRun

MAX_NOTES = 30
MAX_CHARACTERS = 4000


@dataclass
class Attempt:
    """What the node's last execution adds to a run's folder."""

    is_active: bool = True
    is_check: bool = False
    progress: Progress = Progress("Starting the trainer")
    notes: list[Note] = field(default_factory=list)
    end: Done | Failed | None = None

    def follow(self, event: Event) -> None:
        if isinstance(event, Progress):
            self.progress = event
        elif isinstance(event, Note):
            self.notes.append(Note(event.text.strip()[:MAX_CHARACTERS], event.is_warning))
            # The first tell of the data and the plan, so the middle ones make room.
            if len(self.notes) > MAX_NOTES:
                del self.notes[MAX_NOTES // 2]
        else:
            self.end = event


attempts: dict[str, Attempt] = {}


def describe(run: NamedRun) -> dict[str, Any]:
    saved, attempt = run.state(), attempts.get(run.name, Attempt(is_active=False))
    state, headline = _state(run, saved, attempt)
    newest, previews = run.newest_adapter(), run.previews()
    picture = run.picture if saved.is_finished and run.picture.exists() else previews[-1] if previews else None
    return {
        "name": run.name,
        "state": state,
        "headline": headline[:MAX_CHARACTERS],
        "detail": attempt.progress.detail if state in ("training", "finished") else None,
        "culprit": attempt.end.node if isinstance(attempt.end, Failed) else None,
        "verdict": saved.verdict if state == "finished" else None,
        "has_report": run.report.exists(),
        "adapter": newest and newest.name,
        "picture": picture and [picture.relative_to(run.path).as_posix(), picture.stat().st_mtime],
        "warnings": [note.text for note in attempt.notes if note.is_warning],
        "notes": [note.text for note in attempt.notes if not note.is_warning],
    }


def _state(run: NamedRun, saved: RunState, attempt: Attempt) -> tuple[str, str]:
    place = f"Saved at step {saved.step} of {saved.settings['steps']}." if saved.step else "No step is saved yet."
    if attempt.is_active:
        return "checking" if attempt.is_check else "training", _progress_text(attempt.progress)
    if saved.is_running:
        return "elsewhere", f"Training in another process. {place}"
    if is_waiting(run.name):
        return "waiting", f"Other work goes first, and then training goes on. {place}"
    if isinstance(attempt.end, Failed):
        return "failed", f"{attempt.end.cure}\n{place}" if saved.step else attempt.end.cure
    if attempt.is_check and attempt.end:
        return "checked", "The check passed. Turn check_only off to train."
    if run.held:
        return run.held, f"{run.held.title()}. {place} Only Resume goes on."
    if saved.is_finished:
        return "finished", f"Finished after {saved.step} steps."
    if run.has_save:
        return "interrupted", f"Interrupted. {place} Resume or Run goes on."
    return "new", "Not started. Press Run to train."


def _progress_text(progress: Progress) -> str:
    count = f": {progress.done} of {progress.total}" if progress.total else f": {progress.done}" * bool(progress.done)
    left = f", {timedelta(seconds=round(progress.seconds_left))} left" if progress.seconds_left else ""
    return progress.phase + count + left
