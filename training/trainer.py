"""One optimiser update, and the state that lets the next one happen in another process."""

import logging
from collections.abc import Mapping

import torch
from accelerate import Accelerator
from torch import Tensor, nn

from ..errors import FewStepError
from .config import Config
from .contract import Objective, TrainedNetwork
from .low_rank import load_weights
from .optimizers import Ema, build_optimizers, learning_rate, load_optimizer_tensors, optimizer_tensors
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
    ) -> None:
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

    def rehearse(self) -> None:
        """One pass of each later kind of phase, which changes nothing, so that a lack of memory shows at once."""
        work_in, now = self.config.objective.work_in, phase_of(self.progress)
        for kind, phase in {work_in(phase): phase for phase in range(now, PHASES)}.items():
            if kind != work_in(now):
                self.objective.backward(self.step * self.config.accumulation, phase / PHASES)

    def update(self) -> dict[str, float]:
        """Returns the losses, or none if the update was skipped."""
        config, progress = self.config, self.progress
        losses: dict[str, list[Tensor]] = {}
        active = {
            name: self.gradients[name] for name, network in self.trained.items() if network.phases[phase_of(progress)]
        }
        for gradient in active.values():
            gradient.zero_()
        for micro_step in range(self.step * config.accumulation, (self.step + 1) * config.accumulation):
            for name, loss in self.objective.backward(micro_step, progress).items():
                losses.setdefault(name, []).append(loss)
        for name, gradient in active.items():
            if self.accelerator.num_processes > 1:
                gradient.copy_(self.accelerator.reduce(gradient, "mean"))
            norm = gradient.norm() / config.accumulation
            gradient *= (MAX_GRADIENT_NORM / norm).clamp(max=1) / config.accumulation
            losses[f"{name}_gradient_norm"] = [norm]
        # The update's only wait for the device. It comes before the step, so bad values never reach the weights.
        values = torch.stack([torch.stack(parts).mean() for parts in losses.values()]).cpu()
        if self.any_process(not values.isfinite().all()):
            self._skip()
            return {}
        self.is_whole = False
        for name, optimizer in self.optimizers.items():
            if (network := name.partition(".")[0]) in active:
                optimizer.param_groups[0]["lr"] = self.trained[network].lr_scale * learning_rate(config, self.step)
                optimizer.step()
        self.ema.update(self.step)
        self.step, self.is_whole = self.step + 1, True
        return dict(zip(losses, values.tolist(), strict=True))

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
        for name, optimizer in self.optimizers.items():
            state |= {f"optimizer/{name}/{key}": value for key, value in optimizer_tensors(optimizer).items()}
        return state

    @torch.no_grad()
    def load_state_dict(self, state: dict[str, Tensor]) -> None:
        self.step = int(state["step"])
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
