"""One optimiser update, and the state that lets the next one happen in another process."""

import logging
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import TypeVar

import torch
from torch import Tensor, nn

from ..errors import FewStepError
from ..samplers.corrections import Corrections
from .config import Config
from .contract import Losses, MemoryManager, Objective, Passes, TrainedNetwork
from .gauge import Gauge
from .loss_scale import LossScale
from .low_rank import UP, load_weights
from .microbatches import is_out_of_memory
from .objectives import corrections_of
from .optimizers import Ema, build_optimizers, load_optimizer_tensors, optimizer_tensors
from .pilot import FIRST_RATE, Course, Pilot, Reading
from .processes import add_up, agreed, any_process, summed
from .settings import PHASES, phase_of

log = logging.getLogger("fewstep")
MAX_GRADIENT_NORM = 1.0
# A non-finite update is skipped, unless there are this many within so many updates.
FATAL_SKIPS, SKIP_WINDOW = 3, 20
CORRECTIONS_RATE = 0.012
T = TypeVar("T")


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
        read_ahead: Callable[[], None],
        gauge: Gauge,
        may_stop: bool,
    ) -> None:
        self.read_ahead, self.loss_scale = read_ahead, LossScale(dtype == torch.float16)
        self.objective, self.ema, self.config, self.memory = objective, ema, config, memory
        self.trained = {"student": TrainedNetwork(student, [1] * PHASES), **objective.auxiliary_networks()}
        self.pilot, self.learnt = Pilot(config, gauge, may_stop), corrections_of(objective)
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
        self._skipped: list[int] = []
        self._kept: dict[str, Tensor] = {}
        """The last good weights, in system memory."""
        self._outputs: Tensor | None = None
        """Those of the gauge's last reading."""
        self._has_begun = False

    @property
    def is_finished(self) -> bool:
        return self.step >= self.pilot.last_step

    @property
    def remark(self) -> str | None:
        return self.pilot.remark(self.step)

    @property
    def corrections(self) -> Corrections:
        return self.learnt.export() if self.learnt else Corrections()

    @property
    def progress(self) -> float:
        return max(self.step / self.config.steps, self.least_progress)

    def update(self) -> dict[str, float]:
        """Returns the losses, or none if the update was skipped."""
        if not self._has_begun:
            self._begin()
        losses = self.descend()
        if self.pilot.is_due(self.step):
            distance = self._steer()
            return losses and losses | {"held_out": distance}
        return losses

    def descend(self, progress: float | None = None) -> dict[str, float]:
        """An update without its reading of the gauge. Given `progress`, as it will be at that share of the run."""
        progress = self.progress if progress is None else progress
        phase, first_scale = phase_of(progress), self.loss_scale.value
        active = {name: self.gradients[name] for name, network in self.trained.items() if network.phases[phase]}
        while True:
            losses = self._within_memory(lambda: self._backward(active, progress))
            norms = {f"{name}_gradient_norm": self._clip(gradient) for name, gradient in active.items()}
            self.read_ahead()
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
        if network != "corrections":
            return self.trained[network].lr_scale * self.pilot.rate_at(self.step)
        # They rest during the search, which would take their effect for the LoRA's.
        return 0 if self.pilot.is_searching(self.step) else CORRECTIONS_RATE * self.pilot.cooling(self.step)

    def _backward(self, gradients: dict[str, Tensor], progress: float) -> Losses:
        for gradient in gradients.values():
            gradient.zero_()
        return self.objective.backward(self.step, progress, Passes(self.memory.images, self.loss_scale.value))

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

    @torch.no_grad()
    def _read(self) -> tuple[Reading, Tensor]:
        with self.ema.applied():
            found, wanted = self._within_memory(lambda: self.pilot.gauge.read(self.corrections))
        before = self._outputs.to(found) if self._outputs is not None and self._outputs.shape == found.shape else found
        now, then, moved = (gap.abs().flatten(1).mean(1) for gap in (found - wanted, before - wanted, found - before))
        values = torch.stack([now.mean(), wanted.abs().mean(), (moved / then.clamp(min=1e-9)).median()])
        return agreed(Reading(*values.tolist())), found.cpu()

    def _begin(self) -> None:
        reading, outputs = self._read()
        if self.pilot.begins_with(reading, self.step):
            self._outputs = outputs
            self._keep()
        self._has_begun = True

    def _steer(self) -> float:
        reading, self._outputs = self._read()
        order = self.pilot.steer(reading, self.step)
        if order == "keep":
            self._keep()
        elif order != "go on":
            self._go_back()
        if order == "give up":
            course = self.pilot.course
            raise FewStepError(
                f"Training diverged: its distance from the teacher went from {course.first:.3g} to "
                f"{reading.distance:.3g}. The run is back at its last good weights, those of step {course.kept_step}. "
                f"Run again with an lr below {min(self.pilot.rate / 4, FIRST_RATE):g}"
                + (", or without lr." if self.pilot.gauge.movement else "."),
                key="lr",
            )
        return reading.distance

    def _own_weights(self) -> dict[str, Tensor]:
        return {
            name: weight for name, weight in self._weights().items() if name.startswith(("student/", "corrections/"))
        }

    def _keep(self) -> None:
        with self.ema.applied():
            self._kept = {name: weight.detach().to("cpu", copy=True) for name, weight in self._own_weights().items()}

    @torch.no_grad()
    def _go_back(self) -> None:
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
        _, self._outputs = self._read()

    @contextmanager
    def result(self) -> Iterator[None]:
        """Puts the last good weights in place, which are what an adapter holds."""
        with self.ema.applied():
            is_current = not self._kept or self.pilot.course.kept_step == self.step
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
                f"untouched. Run again with an lr below {self.pilot.rate:g}, or with precision: fp32."
            )
        self.step += 1
        log.warning("The loss was NaN or infinite at step %d, so that update was skipped.", self.step)

    def state_dict(self) -> dict[str, Tensor]:
        state = {"step": torch.tensor(self.step), **self._weights()}
        if self._outputs is not None:
            state |= {f"course/{name}": value for name, value in self.pilot.course.as_tensors().items()}
            state["outputs"] = self._outputs
        if self.pilot.course.kept_step != self.step:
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
        load_weights(weights, {name: state[name] for name in weights})
        if any(state[name].shape != weight.shape for name, weight in weights.items()):
            return  # At another rank, the optimisers and the course start anew.
        for name, optimizer in self.optimizers.items():
            load_optimizer_tensors(optimizer, _under(f"optimizer/{name}/", state))
        if course := _under("course/", state):
            self.pilot.course, self._outputs = Course.from_tensors(course), state["outputs"].clone()
            self._keep()
            self._kept |= {name: weight.clone() for name, weight in _under("kept/", state).items()}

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
