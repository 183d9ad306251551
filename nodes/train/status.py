"""A run's state, from its folder, the queue and its trainer's events. web/panel.js draws it, always as plain text."""

import json
from contextlib import suppress
from dataclasses import dataclass, field
from datetime import timedelta
from typing import Any

from ...events import Done, Failed, Note, Progress
from ...graph import is_link
from ...run.storage.folder import RunState
from .queue import is_waiting, queued_inputs
from .runs import NamedRun


@dataclass
class Attempt:
    """What the node's last execution adds to a run's folder."""

    node_id: str | None = None
    is_active: bool = False
    is_check: bool = False
    progress: Progress = Progress("Starting the trainer")
    notes: list[Note] = field(default_factory=list)
    end: Done | Failed | None = None


attempts: dict[str, Attempt] = {}


def describe(run: NamedRun) -> dict[str, Any]:
    saved, attempt = run.state(), attempts.get(run.name, Attempt())
    state, headline = _state(run, saved, attempt)
    newest, previews = run.newest_adapter(), run.previews()
    picture = run.picture if state == "finished" and run.picture.exists() else next(reversed(previews), None)
    failure, rounds = attempt.end if isinstance(attempt.end, Failed) else None, None
    with suppress(OSError, ValueError):
        rounds = json.loads(run.rounds.read_bytes(), parse_constant=lambda _: None)  # A browser refuses NaN.
    return {
        "name": run.name,
        "state": state,
        "headline": headline,
        "detail": attempt.progress.detail if state in ("training", "finished") else None,
        "error": failure and {"text": failure.cure, "asker": attempt.node_id, "culprit": failure.node},
        "verdict": saved.verdict,
        "verdict_step": run.record().get("steps"),
        "rounds": rounds,
        "has_report": run.report.exists(),
        "adapter": newest and newest.name,
        "result": run.adapter.stat().st_mtime if run.adapter.exists() else None,
        "picture": picture and [picture.relative_to(run.path).as_posix(), picture.stat().st_mtime],
        "warnings": [note.text for note in attempt.notes if note.is_warning],
        "notes": [note.text for note in attempt.notes if not note.is_warning],
    }


def _state(run: NamedRun, saved: RunState, attempt: Attempt) -> tuple[str, str]:
    place = f"Saved at step {saved.step} of {saved.settings.get('steps')}." if saved.step else "No step is saved yet."
    if attempt.is_active:
        return "checking" if attempt.is_check else "training", _progress_text(attempt.progress)
    if saved.is_running:
        return "elsewhere", f"Training in another process. {place}"
    if run.held:
        return run.held, f"{run.held.title()}. {place} Only Resume goes on."
    if is_waiting(run.name) or _is_queued(run):
        return "waiting", f"Waiting: other work goes first. {place}"
    # A run that was cut off during its last report still has that to do.
    if saved.is_finished and (saved.verdict or (isinstance(attempt.end, Done) and not attempt.is_check)):
        return "finished", f"Finished after {saved.step} steps."
    if isinstance(attempt.end, Failed) and not (attempt.is_check and run.has_save):
        return "failed", f"{attempt.end.cure}\n{place}" if saved.step else attempt.end.cure
    if run.has_save:
        return "interrupted", f"Interrupted. {place} Resume or Run goes on."
    if attempt.is_check and attempt.end:
        return "checked", "The check passed. Press Run to train, with check_only off."
    return "new", "Not started. Press Run to train."


def _is_queued(run: NamedRun) -> bool:
    """Whether a job in the queue will train it. One that asks nothing new of a finished run will not."""
    queued, record = queued_inputs(run.name), run.recorded()
    if not (record and record.adapter):
        return bool(queued)
    typed = [(name, value) for inputs in queued for name, value in inputs.items() if value and not is_link(value)]
    return any(record.job.values.get(name) != value for name, value in typed)


def _progress_text(progress: Progress) -> str:
    text = progress.phase
    if progress.total:
        text += f": {progress.done} of {progress.total}"
    elif progress.done:
        text += f": {progress.done}"
    if progress.seconds_left:
        text += f", {timedelta(seconds=round(progress.seconds_left))} left"
    return text
