"""The time and the disk that each part of a run takes, from doing a little of it."""

import io
import logging
import math
import time
from collections.abc import Callable
from statistics import fmean, stdev

from ...errors import FewStepError
from ...evaluation.metrics import Dino, judged_size
from ...evaluation.pictures import comparison_picture
from ...evaluation.verdict import LEAST_SAMPLES
from ...files import MODEL_NAME
from ...samplers.noise import Streams
from ...training.data.dataset import Cost
from ...training.generate import untrained_solvers
from ...training.objectives import build_objective
from ...training.saves import SavedRun, Saves
from ...training.settings import PHASES
from ...training.snapshots import kept_steps
from ...training.teacher import RolloutPool, RolloutSettings
from . import card
from .assembly import Training
from .finish import JUDGED_STEPS, SOLVER_STEPS
from .validation import STUDENT_STEPS, Sampler, Validation

log = logging.getLogger("fewstep")
# Updates differ in how many rows meet the critic. Each kind is timed until its mean is this sure, within these limits.
RELATIVE_ERROR, LEAST_UPDATES, MOST_UPDATES, MOST_SECONDS = 0.03, 6, 40, 120
TIMED_STEPS = 2
NEVER = 10**9


def _seconds(training: Training, work: Callable[[], object]) -> float:
    card.wait_for(training.base.device)
    started = time.perf_counter()
    work()
    card.wait_for(training.base.device)
    return time.perf_counter() - started


def seconds_per_update(training: Training) -> float:
    """The mean over the phases, plus an update's share of the teacher's rollouts. It trains the weights a little."""
    config, trainer, settings = training.plan.config, training.trainer, training.plan.config.objective
    net, batches, streams = training.split_net, training.batches, Streams(config.seed)
    # One rollout serves every update that is timed, and `least_progress` alone sets the phase.
    frugal = settings.model_copy(update={"rollout_reuse": NEVER} if isinstance(settings, RolloutSettings) else {})
    objective = build_objective(net, frugal, batches, streams, config.guidance, trainer.ema.applied)
    trainer.objective, trainer.config = objective, config.model_copy(update={"steps": NEVER})
    kinds, seconds = [settings.work_in(phase) for phase in range(PHASES)], {}
    for kind in dict.fromkeys(kinds):
        trainer.least_progress = kinds.index(kind) / PHASES
        trainer.update()
        times: list[float] = []
        # All processes stop together, as each update waits for them all.
        while not trainer.any_process(_is_enough(times, config.steps)):
            times.append(_seconds(training, trainer.update))
        seconds[kind] = fmean(times)
    update = fmean(seconds[kind] for kind in kinds)
    if not (isinstance(settings, RolloutSettings) and settings.needs_rollouts(batches(0).latents is not None)):
        return update
    pool = RolloutPool(net, settings, batches, streams, config.guidance)
    return update + _seconds(training, lambda: pool.solve(0)) / settings.rollout_reuse


def _is_enough(times: list[float], steps: int) -> bool:
    is_sure = len(times) >= LEAST_UPDATES and stdev(times) / math.sqrt(len(times)) < RELATIVE_ERROR * fmean(times)
    return is_sure or len(times) >= min(MOST_UPDATES, steps / PHASES) or sum(times) > MOST_SECONDS


def cost_of_saves(training: Training, first_step: int, steps: int) -> Cost:
    """Writes a save and an adapter into the training's folder."""
    config, trainer = training.plan.config, training.trainer
    saves, snapshot = Saves(config, SavedRun(), frozenset()), config.folder / "snapshot.safetensors"

    def save() -> None:
        training.write_adapter(snapshot)
        saves.write(trainer, {})

    save()
    trainer.step += 1  # So that this save also copies the one before it.
    seconds = _seconds(training, save)
    count = math.ceil(steps / config.save_every) - first_step // config.save_every
    result = sum(path.stat().st_size for path in (training.export(config.folder), *config.folder.glob(MODEL_NAME)))
    snapshots = len(kept_steps(steps, steps, config.save_every)) * snapshot.stat().st_size
    return Cost(min(2, count) * saves.path.stat().st_size + snapshots + result, count * seconds)


class Pictures:
    """The previews and the report."""

    def __init__(self, validation: Validation) -> None:
        self.validation, self.config, self.prompts = validation, validation.config, validation.prompts
        teacher, student, decoding = self._unit_seconds(self.prompts.shown[0])
        columns, untrained = len(self.prompts.shown), 0 if self.config.from_scratch else 1
        self.student_rows = columns * (student * sum(STUDENT_STEPS) + decoding * len(STUDENT_STEPS))
        self.best_row = columns * (teacher * validation.best.steps + decoding)
        self.untrained_row = untrained * columns * (teacher * STUDENT_STEPS[-1] + decoding)
        png = io.BytesIO()
        comparison_picture({"Student": [self.pictures[0]]}, [""]).save(png, "PNG")
        self.picture_bytes = png.tell() * columns * (len(STUDENT_STEPS) + 1 + untrained)

    def previews(self, first_step: int, steps: int) -> Cost:
        if not (every := self.config.preview_every):
            return Cost(0, 0)
        count = steps // every - first_step // every + (first_step == 0)
        # The teacher's rows are drawn once, but a model from scratch is its own teacher. TensorBoard keeps a copy.
        teacher = self.best_row * (count if self.config.from_scratch else 1) + self.untrained_row
        return Cost(2 * count * self.picture_bytes, count * self.student_rows + teacher)

    def report(self, steps: int) -> Cost:
        is_drawn = self.config.preview_every and not self.config.from_scratch
        picture = self.student_rows + self.untrained_row + (0 if is_drawn else self.best_row)
        # As a file, and in base 64 inside the page.
        size = self.picture_bytes * 7 // 3
        return Cost(size, picture + (self._scoring(steps) if self.config.report_samples >= LEAST_SAMPLES else 0))

    def _scoring(self, steps: int) -> float:
        training, config = self.validation.training, self.config
        teacher, student, decoding = self._unit_seconds(self.prompts.scored[0])
        teacher_runs, student_runs = [self.validation.best.steps], list(STUDENT_STEPS)
        if not config.from_scratch:
            teacher_runs += [JUDGED_STEPS] * (len(untrained_solvers(training.net)) - 1) + list(SOLVER_STEPS)
            if (snapshots := len(kept_steps(steps, steps, config.save_every))) > 1:
                student_runs += [JUDGED_STEPS] * snapshots
        loading, judging = self._judge_seconds()
        runs = len(teacher_runs) + len(student_runs)
        batch = teacher * sum(teacher_runs) + student * sum(student_runs) + (decoding + judging) * runs
        return loading + len(self.prompts.scored) * batch

    def _judge_seconds(self) -> tuple[float, float]:
        """To load DINOv2, and for one batch."""
        training, started = self.validation.training, time.perf_counter()
        try:
            dino = Dino(judged_size(self.config.resolution), training.base.device)
        except FewStepError as error:
            log.warning("The report's scores will fail. %s", error)
            return 0, 0
        loading = time.perf_counter() - started
        return loading, min(_seconds(training, lambda: dino(self.pictures)) for _ in range(2))

    def _unit_seconds(self, numbers: list[int]) -> tuple[float, float, float]:
        """For one batch: a step of the teacher, a step of the student, and decoding. The first drawing warms up."""
        steps = []
        for solver in (None, self.validation.best.solver, None):
            started = time.perf_counter()
            self.pictures, sampling = next(self.validation.draw(Sampler(TIMED_STEPS, solver), [numbers], "timed"))
            steps.append(sampling / TIMED_STEPS)
        return steps[1], steps[2], time.perf_counter() - started - sampling
