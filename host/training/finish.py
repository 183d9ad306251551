"""The end of a run: its adapter, the choice among its snapshots, its scores and its report."""

import json
import logging
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from ...adapter_file import read_weights
from ...errors import FewStepError
from ...evaluation.metrics import ClipScore, Dino, Estimate, judged_size
from ...evaluation.report import write_report
from ...evaluation.verdict import LEAST_SAMPLES, Score, mean_of, verdict
from ...files import ADAPTER_NAME, PICTURE_NAME, REPORT_NAME, SCORES_NAME, copy_file, replacing
from ...training.generate import Solver, untrained_solvers
from ...training.low_rank import load_weights
from ...training.saves import History
from ...training.snapshots import Snapshots
from .validation import STUDENT_STEPS, TEACHER_STEPS, Sampler, Validation

log = logging.getLogger("fewstep")
JUDGED_STEPS = STUDENT_STEPS[-1]
SOLVER_STEPS = (JUDGED_STEPS, 6, 9, 14)


@dataclass
class Outcome:
    verdict: str
    rows: dict[str, dict[str, Estimate | float]] = field(default_factory=dict)
    notes: list[str] = field(default_factory=list)
    solver: Solver | None = None
    is_complete: bool = True
    """False if running again might measure more."""


class Judge:
    """Scores samplers against the teacher's pictures, on the same prompts and seeds."""

    def __init__(self, validation: Validation) -> None:
        self.validation, config = validation, validation.config
        self.dino = Dino(judged_size(config.resolution), validation.training.base.device)
        self.clip_score = ClipScore(config.clip_model) if config.clip_model else None
        self.rows: dict[str, dict[str, Estimate | float]] = {}
        self.reference: Tensor | None = None
        self.teacher = self.score(validation.best, str(validation.best))

    def score(self, sampler: Sampler, label: str) -> Score:
        prompts, parts, agreement, seconds = self.validation.prompts, [], [], 0.0
        drawn = self.validation.draw(sampler, prompts.scored, "scored")
        for numbers, (pictures, taken) in zip(prompts.scored, drawn, strict=True):
            parts.append(self.dino(pictures))
            agreement += self.clip_score(pictures, prompts.captions([numbers])) if self.clip_score else []
            seconds += taken
        features = torch.cat(parts)
        self.reference = features if self.reference is None else self.reference
        score = Score.of(features, self.reference, seconds / len(features))
        clip = {"CLIP score": mean_of(torch.tensor(agreement))} if agreement else {}
        self.rows[label] = {"KID": score.kid, "Likeness": score.likeness, **clip, "Seconds": score.seconds}
        return score


@contextmanager
def _wearing(validation: Validation, adapter: Path) -> Iterator[None]:
    """Gives the student that is sampled the weights of one of this run's adapters."""
    trainer, values = validation.training.trainer, read_weights(adapter)
    weights = trainer.ema.values or trainer.networks["student"]
    own = {name: weight.detach().to("cpu", copy=True) for name, weight in weights.items()}
    # Where the adapter's rank was lower, its spare rows come from the weights in place, and have no effect.
    load_weights(weights, values)
    try:
        yield
    finally:
        load_weights(trainer.ema.values or trainer.networks["student"], own)


def _choose_snapshot(judge: Judge, snapshots: Snapshots) -> Path | None:
    """The best of those that beat the last step beyond the error, if any does."""
    last_step, scores = judge.validation.config.steps, {}
    for path in snapshots.paths():
        if path < snapshots.path(last_step):
            with suppress(FewStepError), _wearing(judge.validation, path):
                scores[path] = judge.score(Sampler(JUDGED_STEPS), f"Snapshot {path.stem}, {JUDGED_STEPS} steps")
    if not scores:
        return None
    last = judge.score(Sampler(JUDGED_STEPS), f"Snapshot {snapshots.path(last_step).stem}, {JUDGED_STEPS} steps")
    # Several are tried, so one may pass by luck. It must also be no less like the teacher.
    better = [path for path, score in scores.items() if score.beats(last) and score.likeness >= last.likeness]
    return min(better, key=lambda path: scores[path].kid, default=None)


def _measure(validation: Validation, snapshots: Snapshots) -> Outcome:
    config, judge = validation.config, Judge(validation)
    samples = f"{len(judge.teacher.cosines)} samples of {validation.prompts.origin}, on seeds that training never used."
    if config.from_scratch:
        for steps in STUDENT_STEPS:
            judge.score(Sampler(steps), str(Sampler(steps)))
        return Outcome(
            f"With no teacher, the scores are against this model's {TEACHER_STEPS} steps.", judge.rows, [samples]
        )

    def untrained(steps: int, solver: Solver) -> Score:
        return judge.score(Sampler(steps, solver), f"{Sampler(steps, solver)}: {solver}")

    tried = {solver: untrained(JUDGED_STEPS, solver) for solver in untrained_solvers(validation.training.net)}
    solver = min(tried, key=lambda each: tried[each].kid)
    solvers = {steps: tried[solver] if steps == JUDGED_STEPS else untrained(steps, solver) for steps in SOLVER_STEPS}
    adapter = config.folder / ADAPTER_NAME
    if best := _choose_snapshot(judge, snapshots):
        copy_file(best, adapter)
        choice = f"The adapter is the snapshot {best.stem}, which beat the last step beyond the error."
    else:
        validation.training.write_adapter(adapter)
        choice = f"The adapter is the last step, {config.steps}. No snapshot beat it beyond the error."
    log.info("%s", choice)
    with _wearing(validation, adapter):
        student = {steps: judge.score(Sampler(steps), str(Sampler(steps))) for steps in STUDENT_STEPS}
    sentence = verdict(JUDGED_STEPS, student[JUDGED_STEPS], solvers, judge.teacher, TEACHER_STEPS)
    return Outcome(sentence, judge.rows, [choice, samples], solver)


def _outcome(validation: Validation, snapshots: Snapshots) -> Outcome:
    if validation.config.report_samples < LEAST_SAMPLES:
        return Outcome(f"Not measured: report_samples is below {LEAST_SAMPLES}.")
    log.info("Scoring the adapter.")
    try:
        return _measure(validation, snapshots)
    except Exception as error:
        log.warning("The adapter is saved, but scoring it failed. Run again to score it. %s", error)
        return Outcome(f"Not measured. {error}", is_complete=False)


def _write_report(validation: Validation, history: History, outcome: Outcome) -> None:
    config, prompts = validation.config, validation.prompts
    if config.from_scratch:
        picture = validation.preview()
    else:
        with _wearing(validation, config.folder / ADAPTER_NAME):
            picture = validation.preview(outcome.solver)
    with replacing(config.folder / PICTURE_NAME) as scratch:
        picture.save(scratch, "PNG")
    write_report(
        config.folder / REPORT_NAME,
        picture,
        history,
        config=config.flat(),
        captions=prompts.captions(prompts.shown),
        verdict=outcome.verdict,
        scores=outcome.rows,
        notes=outcome.notes,
        warnings=validation.training.dataset.findings.warnings(),
    )


def _last_record(folder: Path) -> dict[str, Any]:
    try:
        return json.loads((folder / SCORES_NAME).read_bytes())
    except (OSError, ValueError):
        return {}


def finish(validation: Validation, snapshots: Snapshots, history: History, has_trained: bool) -> None:
    """Does whatever is not done yet. Once the adapter is written, nothing can fail the run."""
    config, folder = validation.config, validation.config.folder
    asked = {key: getattr(config, key) for key in ("steps", "report_samples", "clip_model", "validation")}
    record = {} if has_trained or not (folder / ADAPTER_NAME).exists() else _last_record(folder)
    if record.get("steps") != config.steps:
        validation.training.export(folder)
    log.info("Adapter: %s", folder / ADAPTER_NAME)
    if not (record.get("complete") and asked.items() <= record.items() and (folder / REPORT_NAME).exists()):
        outcome = _outcome(validation, snapshots)
        record = asked | {"complete": outcome.is_complete, "verdict": outcome.verdict, "scores": outcome.rows}
        try:
            _write_report(validation, history, outcome)
            with replacing(folder / SCORES_NAME) as scratch:
                scratch.write_text(json.dumps(record, indent=2))
        except Exception as error:
            log.warning("The adapter is saved, but its report failed. Run again to write it. %s", error)
            return
    if record["scores"]:
        log.info("Verdict: %s", record["verdict"])
    log.info("Report: %s", folder / REPORT_NAME)
