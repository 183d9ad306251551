"""One optimiser update, and the state that lets the next one happen in another process."""

import logging
from collections.abc import Callable, Mapping

import torch
from accelerate import Accelerator
from torch import Tensor, nn

from ..errors import FewStepError
from .config import Config
from .contract import Losses, Objective, Passes, TrainedNetwork
from .loss_scale import LossScale
from .low_rank import load_weights
from .optimizers import Ema, build_optimizers, learning_rate, load_optimizer_tensors, optimizer_tensors
from .passes import is_out_of_memory
from .settings import PHASES, phase_of

log = logging.getLogger("fewstep")
MAX_GRADIENT_NORM = 1.0
# A non-finite update is skipped, unless there are this many within so many updates.
FATAL_SKIPS, SKIP_WINDOW = 3, 20


class Trainer:
    """Knows no method. Every random draw and batch follows from the step, so the step is all the state they need."""

    def __init__(
        self,
        objective: Objective,
        student: dict[str, nn.Parameter],
        ema: Ema,
        config: Config,
        accelerator: Accelerator,
        dtype: torch.dtype,
        read_ahead: Callable[[], None],
    ) -> None:
        self.read_ahead, self.loss_scale = read_ahead, LossScale(dtype == torch.float16)
        self.images_per_pass = config.batch_size
        self.step_down: Callable[[], bool] = lambda: False
        """Makes the passes leaner, and says whether it could."""
        self.objective, self.ema, self.config, self.accelerator = objective, ema, config, accelerator
        self.trained = {"student": TrainedNetwork(student, [1] * PHASES), **objective.auxiliary_networks()}
        self.networks = {name: network.weights for name, network in self.trained.items()}
        self.optimizers = {
            f"{name}.{index}": optimizer
            for name, parameters in self.networks.items()
            for index, optimizer in enumerate(build_optimizers(list(parameters.values()), config, dtype))
        }
        # One buffer per network: it is zeroed, shared and clipped in one call, and no weight lacks a gradient.
        self.gradients = {name: _gradient_buffer(list(weights.values())) for name, weights in self.networks.items()}
        self.step = 0
        self.least_progress = 0.0
        """Keeps a run that was given more steps from falling back to an earlier phase."""
        self.is_whole = True
        """False while only some of the weights have taken their step."""
        self._skipped: list[int] = []

    @property
    def progress(self) -> float:
        return max(self.step / self.config.steps, self.least_progress)

    def update(self) -> dict[str, float]:
        """Returns the losses, or none if the update was skipped."""
        config, phase, first_scale = self.config, phase_of(self.progress), self.loss_scale.value
        active = {name: self.gradients[name] for name, network in self.trained.items() if network.phases[phase]}
        while True:
            losses = self._backward(active)
            norms = {f"{name}_gradient_norm": self._clip(gradient) for name, gradient in active.items()}
            self.read_ahead()
            # The update's only wait for the device. It comes before the step, so bad values never reach the weights.
            values = torch.stack([*losses.values(), *norms.values()]).cpu()
            if not self.any_process(not values.isfinite().all()):
                break
            # Sound losses with unsound gradients are an overflow, which says nothing against the weights.
            if self.any_process(not values[: len(losses)].isfinite().all()) or not self.loss_scale.lower():
                self.loss_scale.value = first_scale
                self._skip()
                return {}
        self.is_whole = False
        for name, optimizer in self.optimizers.items():
            if (network := name.partition(".")[0]) in active:
                optimizer.param_groups[0]["lr"] = self.trained[network].lr_scale * learning_rate(config, self.step)
                optimizer.step()
        self.ema.update(self.step)
        self.step, self.is_whole = self.step + 1, True
        self.loss_scale.after_update(self.step)
        return dict(zip(losses | norms, values.tolist(), strict=True))

    def _backward(self, gradients: dict[str, Tensor]) -> Losses:
        """Begins again with leaner passes if memory runs out. No process waits for another in here."""
        while True:
            for gradient in gradients.values():
                gradient.zero_()
            try:
                passes = Passes(self.images_per_pass, self.loss_scale.value)
                return self.objective.backward(self.step, self.progress, passes)
            except (RuntimeError, MemoryError) as error:
                if not is_out_of_memory(error):
                    raise
                # Its traceback holds the failed pass's tensors.
                failure = error.with_traceback(None)
                failure.__context__ = failure.__cause__ = None
            if not self.step_down():
                raise failure

    def _clip(self, gradient: Tensor) -> Tensor:
        """Also averages it over the processes, and undoes the loss scale. Returns its norm before clipping."""
        if self.accelerator.num_processes > 1:
            gradient.copy_(self.accelerator.reduce(gradient, "mean"))
        norm = gradient.norm() / self.loss_scale.value
        gradient *= (MAX_GRADIENT_NORM / norm).clamp(max=1) / self.loss_scale.value
        return norm

    def any_process(self, flag: bool) -> bool:
        if self.accelerator.num_processes == 1:
            return flag
        return bool(self.accelerator.reduce(torch.tensor(float(flag), device=self.accelerator.device), "sum"))

    def _skip(self) -> None:
        self._skipped = [step for step in self._skipped if step > self.step - SKIP_WINDOW] + [self.step]
        if len(self._skipped) >= min(FATAL_SKIPS, self.config.steps):
            # The weights may be the cause, so they must not replace a save.
            self.is_whole = False
            raise FewStepError(
                f"The loss keeps turning NaN or infinite, from step {self._skipped[0] + 1}. The last good save is "
                f"untouched. Run again with an lr below {self.config.lr:g}, or with precision: fp32."
            )
        self.step += 1
        log.warning("The loss was NaN or infinite at step %d, so that update was skipped.", self.step)

    def state_dict(self) -> dict[str, Tensor]:
        state = {"step": torch.tensor(self.step), **self._weights()}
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
            return  # At another rank, the optimisers start anew.
        for name, optimizer in self.optimizers.items():
            prefix = f"optimizer/{name}/"
            own = {key.removeprefix(prefix): value for key, value in state.items() if key.startswith(prefix)}
            load_optimizer_tensors(optimizer, own)

    def _weights(self) -> dict[str, Tensor]:
        groups: dict[str, Mapping[str, Tensor]] = {**self.networks, "average": self.ema.values}
        return {f"{group}/{name}": weight for group, weights in groups.items() for name, weight in weights.items()}


def _gradient_buffer(parameters: list[nn.Parameter]) -> Tensor:
    buffer = parameters[0].new_zeros(sum(parameter.numel() for parameter in parameters))
    for parameter, part in zip(parameters, buffer.split([p.numel() for p in parameters]), strict=True):
        parameter.grad = part.view_as(parameter)
    return buffer
