"""One optimiser update, and the state that lets the next one happen in another process."""

import logging
import math
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import TypeVar

import torch
from torch import Tensor, nn

from ..errors import FewStepError
from ..samplers.corrections import Corrections
from .config import Config
from .contract import Losses, MemoryManager, Objective, Passes, TrainedNetwork
from .controller import DEFAULT_RATE, Controller
from .loss_scale import LossScale
from .low_rank import UP, load_weights
from .microbatches import is_out_of_memory
from .objectives import corrections_of
from .optimizers import Ema, build_optimizers, load_optimizer_tensors, optimizer_tensors
from .processes import add_up, agreed, any_process, summed
from .rounds import FIRST_ROUND
from .settings import PHASES, phase_of
from .validation import Validation

log = logging.getLogger("fewstep")
MAX_GRADIENT_NORM = 1.0
# A non-finite update is skipped, unless there are this many within so many updates.
FATAL_SKIPS, SKIP_WINDOW = 3, 20
CORRECTIONS_RATE = 0.012
T = TypeVar("T")
History = dict[str, list[tuple[int, float]]]


class Trainer:
    """Knows no method. Every random draw and batch follows from the step, so the step is all the state they need."""

    def __init__(
        self,
        objective: Objective,
        student: dict[str, nn.Parameter],
        ema: Ema,
        config: Config,
        memory: MemoryManager,
        dtype: torch.dtype,
        validation: Validation,
        may_stop: bool,
    ) -> None:
        self.loss_scale = LossScale(dtype == torch.float16)
        self.objective, self.ema, self.config, self.memory = objective, ema, config, memory
        self.trained = {"student": TrainedNetwork(student, [1] * PHASES), **objective.auxiliary_networks()}
        self.controller, self.learnt = Controller(config, validation, may_stop), corrections_of(objective)
        if self.learnt:
            self.trained["corrections"] = TrainedNetwork({"values": self.learnt.weights}, [1] * PHASES)
        self.networks = {name: network.weights for name, network in self.trained.items()}
        self.optimizers = {
            f"{name}.{index}": optimizer
            for name, parameters in self.networks.items()
            for index, optimizer in enumerate(build_optimizers(parameters, config, dtype))
        }
        # One buffer per network: it is zeroed, shared and clipped in one call, and no weight lacks a gradient.
        self.gradients = {name: _gradient_buffer(list(weights.values())) for name, weights in self.networks.items()}
        self.step = 0
        self.least_progress = 0.0
        """Keeps a run that was given more steps from falling back to an earlier phase."""
        self.is_whole = True
        """False while only some of the weights have taken their step."""
        self.history: History = {}
        """The value of each loss at each step."""
        self._skipped: list[int] = []
        self._kept: dict[str, Tensor] = {}
        """The last good weights, in system memory."""

    @property
    def is_finished(self) -> bool:
        return self.controller.is_finished

    @property
    def is_between_rounds(self) -> bool:
        return 0 < self.step == self.controller.state.last_round_end

    @property
    def remark(self) -> str | None:
        return self.controller.remark()

    @property
    def corrections(self) -> Corrections:
        return self.learnt.export() if self.learnt else Corrections()

    @property
    def progress(self) -> float:
        """A run that may end after any round goes through its phases in the first."""
        length = FIRST_ROUND if self.controller.may_stop and self.controller.has_rounds else self.config.steps
        return min(1, max(self.step / length, self.least_progress))

    def update(self) -> dict[str, float]:
        """Returns the losses, which a skipped update lacks, and `held_out` with its error if it was validated."""
        self._kept = self._kept or self._copy_of_student()
        # A run that was stopped while it validated has that to do first.
        losses = {} if self.controller.is_due(self.step) else self._recorded(self.descend())
        return losses | self._recorded(self._validate()) if self.controller.is_due(self.step) else losses

    def _recorded(self, losses: dict[str, float]) -> dict[str, float]:
        for name in losses.keys() - {"held_out_error"}:
            self.history.setdefault(name, []).append((self.step, losses[name]))
        return losses

    def descend(self, progress: float | None = None) -> dict[str, float]:
        """An update without validation. Given `progress`, as it will be at that share of the run."""
        progress = self.progress if progress is None else progress
        phase, first_scale = phase_of(progress), self.loss_scale.value
        active = {name: self.gradients[name] for name, network in self.trained.items() if network.phases[phase]}
        while True:
            losses = self._within_memory(lambda: self._backward(active, progress))
            norms = {f"{name}_gradient_norm": self._clip(gradient) for name, gradient in active.items()}
            # The update's only wait for the device. It comes before the step, so bad values never reach the weights.
            values = torch.stack([*losses.values(), *norms.values()]).cpu()
            if not any_process(not values.isfinite().all()):
                break
            # Sound losses with unsound gradients are an overflow, which says nothing against the weights.
            if any_process(not values[: len(losses)].isfinite().all()) or not self.loss_scale.lower():
                self.loss_scale.value = first_scale
                self._skip()
                return {}
        self.is_whole = False
        for name, optimizer in self.optimizers.items():
            if (network := name.partition(".")[0]) in active:
                optimizer.param_groups[0]["lr"] = self._rate_of(network)
                optimizer.step()
        self.ema.update(self.step)
        self.step, self.is_whole = self.step + 1, True
        self.loss_scale.after_update(self.step)
        found = dict(zip(losses | norms, values.tolist(), strict=True))
        return summed({name: found[name] for name in losses}) | {name: found[name] for name in norms}

    def _rate_of(self, network: str) -> float:
        if network == "corrections":
            return CORRECTIONS_RATE * self.controller.schedule(self.step)
        return self.trained[network].lr_scale * self.controller.rate_at(self.step)

    def _backward(self, gradients: dict[str, Tensor], progress: float) -> Losses:
        for gradient in gradients.values():
            gradient.zero_()
        passes = Passes(self.memory.images, self.loss_scale.value)
        return self.objective.backward(self.controller.data_step(self.step), progress, passes)

    def _within_memory(self, work: Callable[[], T]) -> T:
        """Begins again with leaner passes if memory runs out. No process waits for another in here."""
        while True:
            try:
                return work()
            except (RuntimeError, MemoryError) as error:
                if not is_out_of_memory(error):
                    raise
                # Its traceback holds the failed pass's tensors.
                failure = error.with_traceback(None)
                failure.__context__ = failure.__cause__ = None
            if not (leaner := self.memory.step_down()):
                raise failure
            log.warning("Memory ran out in step %d, which is made again with %s.", self.step + 1, leaner)

    def _distances(self) -> tuple[Tensor, float]:
        return agreed(self._within_memory(lambda: self.controller.validation.run(self.corrections)))

    def _validate(self) -> dict[str, float]:
        controller, state = self.controller, self.controller.state
        with self.ema.applied():
            distances, target_size = self._distances()
        if not math.isclose(target_size, state.target_size, rel_tol=0.01):
            with self.result():
                controller.set_baseline(*self._distances())
        is_trial, distance = state.is_searching, float(distances.mean())
        decision = controller.decide(distances, self.step)
        if decision == "keep":
            self._kept = self._copy_of_student()
        elif decision != "continue":
            self._roll_back()
        if decision == "give up":
            raise FewStepError(
                f"Training diverged: its distance from the teacher went from {state.baseline:.3g} to {distance:.3g}. "
                f"The run is back at its last good weights, those of step {state.kept_step}. "
                f"Run again with an lr below {min(controller.rate / 4, DEFAULT_RATE):g}"
                + (", or without lr." if controller.has_rounds else "."),
                key="lr",
            )
        if is_trial or not math.isfinite(distance):
            return {}
        return {"held_out": distance, "held_out_error": float(distances.std()) / len(distances) ** 0.5}

    def _own_weights(self) -> dict[str, Tensor]:
        return {
            name: weight for name, weight in self._weights().items() if name.startswith(("student/", "corrections/"))
        }

    def _copy_of_student(self) -> dict[str, Tensor]:
        with self.ema.applied():
            return {name: weight.detach().to("cpu", copy=True) for name, weight in self._own_weights().items()}

    @torch.no_grad()
    def _roll_back(self) -> None:
        self.is_whole = False
        load_weights(self._own_weights(), self._kept)
        with self.ema.applied():
            load_weights(self._own_weights(), self._kept)
        # The critic learnt the ruined student. With these at zero it is the teacher again.
        for name, weight in self.networks.get("critic", {}).items():
            if name.endswith((UP, ".out.weight")):
                weight.zero_()
        for optimizer in self.optimizers.values():
            optimizer.state.clear()
        self.is_whole = True

    @contextmanager
    def result(self) -> Iterator[None]:
        """Puts the last good weights in place, which are what an adapter holds."""
        with self.ema.applied():
            is_current = not self._kept or self.controller.state.kept_step == self.step
            weights = {} if is_current else self._own_weights()
            now = {name: weight.detach().to("cpu", copy=True) for name, weight in weights.items()}
            try:
                load_weights(weights, self._kept)
                yield
            finally:
                load_weights(weights, now)

    def _clip(self, gradient: Tensor) -> Tensor:
        """Also sums it over the processes, and undoes the loss scale. Returns its norm before clipping."""
        add_up(gradient)
        norm = gradient.norm() / self.loss_scale.value
        gradient *= (MAX_GRADIENT_NORM / norm).clamp(max=1) / self.loss_scale.value
        return norm

    def _skip(self) -> None:
        self._skipped = [step for step in self._skipped if step > self.step - SKIP_WINDOW] + [self.step]
        if len(self._skipped) >= min(FATAL_SKIPS, self.config.steps):
            # The weights may be the cause, so they must not replace a save.
            self.is_whole = False
            raise FewStepError(
                f"The loss keeps turning NaN or infinite, from step {self._skipped[0] + 1}. The last good save is "
                f"untouched. Run again with an lr below {self.controller.rate:g}, or with precision: fp32."
            )
        self.step += 1
        log.warning("The loss was NaN or infinite at step %d, so that update was skipped.", self.step)

    def state_dict(self) -> dict[str, Tensor]:
        state = {"step": torch.tensor(self.step), **self._weights()}
        state |= {f"controller/{name}": value for name, value in self.controller.state_dict().items()}
        if self.controller.state.kept_step != self.step:
            state |= {f"kept/{name}": weight for name, weight in self._kept.items()}
        if self.loss_scale.is_needed:
            state["loss_scale"] = torch.tensor(self.loss_scale.value)
        for name, optimizer in self.optimizers.items():
            state |= {f"optimizer/{name}/{key}": value for key, value in optimizer_tensors(optimizer).items()}
        return state

    @torch.no_grad()
    def load_state_dict(self, state: dict[str, Tensor]) -> None:
        self.step = int(state["step"])
        if self.loss_scale.is_needed and "loss_scale" in state:
            self.loss_scale.value = float(state["loss_scale"])
        weights = self._weights()
        current = {name: state[name] for name in weights}
        load_weights(weights, current)
        with self.ema.applied():
            load_weights(self._own_weights(), _under("kept/", state))
        self._kept = self._copy_of_student()
        load_weights(weights, current)
        self.controller.load_state_dict(_under("controller/", state))
        # At another rank, the optimisers start anew.
        if all(state[name].shape == weight.shape for name, weight in weights.items()):
            for name, optimizer in self.optimizers.items():
                load_optimizer_tensors(optimizer, _under(f"optimizer/{name}/", state))

    def _weights(self) -> dict[str, Tensor]:
        groups: dict[str, Mapping[str, Tensor]] = {**self.networks, "average": self.ema.values}
        return {f"{group}/{name}": weight for group, weights in groups.items() for name, weight in weights.items()}


def _under(prefix: str, state: dict[str, Tensor]) -> dict[str, Tensor]:
    return {key.removeprefix(prefix): value for key, value in state.items() if key.startswith(prefix)}


def _gradient_buffer(parameters: list[nn.Parameter]) -> Tensor:
    buffer = parameters[0].new_zeros(sum(parameter.numel() for parameter in parameters))
    for parameter, part in zip(parameters, buffer.split([p.numel() for p in parameters]), strict=True):
        parameter.grad = part.view_as(parameter)
    return buffer
