"""Steers a run by its validation distance: the learning rate, which weights to keep, and when to stop."""

import logging
import math
from dataclasses import asdict, dataclass, fields
from typing import Literal

import torch
from torch import Tensor

from .config import Config
from .rounds import FIRST_ROUND, round_end
from .validation import Validation

log = logging.getLogger("fewstep")
# The search starts at the default rate and only goes down. The papers' recipes take AdamW's usual rate.
DEFAULT_RATE, LOWEST_RATE, PAPER_RATE = 3e-3, 3e-5, 1e-4
# The search trains from the same start on the same data at each rate, and tries rates this factor apart.
TRIAL_UPDATES, RATE_FACTOR = 12, 3
WARM_UP, COOLING_SHARE = 8, 0.6
VALIDATE_EVERY = 40
# A smaller relative change of the distance counts as none.
LEAST_GAIN = 0.05
DIVERGENCE_FACTOR = 1.5

Decision = Literal["keep", "continue", "roll back", "give up"]


@dataclass
class ControllerState:
    """All that a resumed run needs to make the same decisions as an unbroken one."""

    rate: float = DEFAULT_RATE
    is_searching: bool = False
    best_trial_rate: float = DEFAULT_RATE
    best_trial_distance: float = math.inf
    schedule_start: int = 0
    """The step from which the rate warms up and cools down again."""
    last_round_end: int = 0
    validated_step: int = 0
    kept_step: int = 0
    target_size: float = 0.0
    """The mean size of the validation targets. It changes when a resumed run has other sizes or another sampler."""
    baseline: float = math.inf
    """The distance before training."""
    least: float = math.inf
    kept: float = math.inf
    rollbacks: int = 0
    has_converged: bool = False


class Controller:
    """Decides, and touches no weight. `steps`, `hours` and `lr` rule where the user set them."""

    def __init__(self, config: Config, validation: Validation, may_stop: bool) -> None:
        self.config, self.validation, self.may_stop = config, validation, may_stop
        self.has_rounds = bool(config.objective.counts)
        self.chooses_rate = config.lr is None and self.has_rounds
        self.state = ControllerState(is_searching=self.chooses_rate and config.steps >= FIRST_ROUND)
        self.round_distances = torch.empty(0)
        """Those of the last round's result, for each validation picture."""

    @property
    def rate(self) -> float:
        return self.config.lr or (self.state.rate if self.chooses_rate else PAPER_RATE)

    @property
    def round_end(self) -> int:
        return round_end(self.state.schedule_start, self.config.steps) if self.has_rounds else self.config.steps

    @property
    def is_finished(self) -> bool:
        state = self.state
        return state.last_round_end >= self.config.steps or (self.may_stop and state.has_converged)

    def data_step(self, step: int) -> int:
        return step % TRIAL_UPDATES if self.state.is_searching else step

    def schedule(self, step: int) -> float:
        """The share of the peak rate: it warms up, holds, and falls to zero at the end of the round or the trial."""
        done = step - self.state.schedule_start
        length = TRIAL_UPDATES if self.state.is_searching else self.round_end - self.state.schedule_start
        cooling = min(1, (1 - done / length) / COOLING_SHARE) if self.config.lr_decay else 1
        return min(cooling, (done + 1) / min(WARM_UP, length / 4))

    def rate_at(self, step: int) -> float:
        # Muon's updates have a fixed size, so their noise adds up as the root of their number.
        decay = min(1, FIRST_ROUND / self.round_end) ** 0.5 if self.chooses_rate else 1
        return self.rate * decay * self.schedule(step)

    def is_due(self, step: int) -> bool:
        if step >= self.round_end > self.state.last_round_end:
            return True
        every = TRIAL_UPDATES if self.state.is_searching or step < VALIDATE_EVERY else VALIDATE_EVERY
        return step % every == 0 and step > self.state.validated_step

    def set_baseline(self, distances: Tensor, target_size: float) -> None:
        state = self.state
        state.target_size, state.least, self.round_distances = target_size, math.inf, distances
        state.baseline = state.kept = float(distances.mean())

    def decide(self, distances: Tensor, step: int) -> Decision:
        state, distance = self.state, float(distances.mean().nan_to_num(math.inf, math.inf))
        state.validated_step = step
        if state.is_searching:
            self._next_trial(distance, step)
            return "roll back"
        is_round_end, good_enough = step >= self.round_end, self.validation.tolerance * state.least
        has_diverged = distance > DIVERGENCE_FACTOR * min(state.baseline, good_enough)
        is_kept = distance <= good_enough and not has_diverged
        if is_round_end:
            self._end_round(distances if is_kept else self.round_distances, step)
        if is_kept:
            state.kept, state.kept_step, state.least = distance, step, min(distance, state.least)
            return "keep"
        if not self.chooses_rate and not is_round_end:
            # A rate that the user set may swing, and is given up only when it has plainly failed.
            return "give up" if distance > 2 * DIVERGENCE_FACTOR * state.baseline else "continue"
        if not (has_diverged or is_round_end):
            return "continue"
        state.rate, state.rollbacks = max(LOWEST_RATE, state.rate / 2), state.rollbacks + 1
        log.info("The pictures got worse, so training goes back to the weights of step %d.", state.kept_step)
        return "roll back"

    def _next_trial(self, distance: float, step: int) -> None:
        """Lowers the rate for as long as that helps, or as no rate has improved on the untrained student."""
        state = self.state
        is_better = distance < (1 - LEAST_GAIN) * state.best_trial_distance
        if is_better:
            state.best_trial_rate, state.best_trial_distance = state.rate, distance
        state.rate /= RATE_FACTOR
        if state.rate < LOWEST_RATE or not (is_better or state.best_trial_distance > state.baseline):
            state.rate, state.is_searching = state.best_trial_rate, False
            log.info("A learning rate of %.2g did best on the held-out pictures.", state.rate)
        state.schedule_start = step

    def _end_round(self, distances: Tensor, step: int) -> None:
        gains = (self.round_distances - distances) / self.round_distances.mean()
        # Where the distance is only a weak measure, one that stands still does not show that nothing was gained.
        has_stalled = gains.mean() + gains.std() / len(gains) ** 0.5 < LEAST_GAIN
        self.state.has_converged = self.validation.measures_goal and bool(has_stalled)
        self.state.last_round_end = self.state.schedule_start = step
        self.round_distances = distances

    def remark(self) -> str | None:
        """What a user should know of how training went."""
        state, said = self.state, []
        cure = " Lower lr, or remove it." if self.config.lr else ""
        if state.kept_step < state.last_round_end:
            kept = f"that of step {state.kept_step}" if state.kept_step else "no better than its start"
            said.append(f"The run ended worse than it had been, so the adapter is {kept}.{cure}")
        elif state.kept > state.baseline:
            said.append(f"Training moved the pictures further from the teacher's than they were at its start.{cure}")
        elif state.kept > (1 + LEAST_GAIN) * state.least:
            said.append(f"The pictures are {state.kept / state.least - 1:.0%} further from the teacher's than at best.")
        if self.is_finished and state.last_round_end < self.config.steps:
            said.append("The last round gained nothing, so more training will not help.")
        if state.rollbacks and self.chooses_rate:
            said.append(f"Its learning rate was lowered to {self.rate:.2g}.")
        return " ".join(said) or None

    def state_dict(self) -> dict[str, Tensor]:
        values = {name: torch.tensor(value, dtype=torch.float64) for name, value in asdict(self.state).items()}
        return values | {"round_distances": self.round_distances}

    def load_state_dict(self, values: dict[str, Tensor]) -> None:
        parts = {each.name: type(each.default)(values[each.name]) for each in fields(ControllerState)}  # type: ignore[misc]
        self.state, self.round_distances = ControllerState(**parts), values["round_distances"].clone()
        self.state.is_searching &= self.chooses_rate and self.config.steps >= FIRST_ROUND
