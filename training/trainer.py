"""One optimiser update, and the state that lets the next one happen in another process."""

from collections.abc import Mapping

import torch
from accelerate import Accelerator
from torch import Tensor, nn

from ..errors import FewStepError
from .config import PHASES, Config, phase_of
from .contract import Learner, Objective
from .optimizers import Average, build_optimizers, learning_rate

MAX_GRADIENT_NORM = 1.0


class Trainer:
    """Knows no method. Every random draw and batch follows from the step, so the step is all the state they need."""

    def __init__(
        self,
        objective: Objective,
        student: dict[str, nn.Parameter],
        average: Average,
        config: Config,
        accelerator: Accelerator,
        dtype: torch.dtype,
    ) -> None:
        self.objective, self.average, self.config, self.accelerator = objective, average, config, accelerator
        self.learners = {"student": Learner(student, [1] * PHASES), **objective.helpers()}
        self.networks = {name: learner.weights for name, learner in self.learners.items()}
        self.optimizers = {
            f"{name}.{index}": optimizer
            for name, parameters in self.networks.items()
            for index, optimizer in enumerate(build_optimizers(list(parameters.values()), config, dtype))
        }
        # One buffer per network: it is zeroed, shared and clipped in one call, and no weight lacks a gradient.
        self.gradients = {name: _gradient_buffer(list(weights.values())) for name, weights in self.networks.items()}
        self.step = 0

    def update(self) -> dict[str, float]:
        config, progress = self.config, self.step / self.config.steps
        losses: dict[str, list[Tensor]] = {}
        learning = {
            name: self.gradients[name] for name, learner in self.learners.items() if learner.phases[phase_of(progress)]
        }
        for gradient in learning.values():
            gradient.zero_()
        for draw in range(self.step * config.accumulation, (self.step + 1) * config.accumulation):
            for name, loss in self.objective.backward(draw, progress).items():
                losses.setdefault(name, []).append(loss)
        for name, gradient in learning.items():
            if self.accelerator.num_processes > 1:
                gradient.copy_(self.accelerator.reduce(gradient, "mean"))
            norm = gradient.norm() / config.accumulation
            gradient *= (MAX_GRADIENT_NORM / norm).clamp(max=1) / config.accumulation
            losses[f"{name}_gradient_norm"] = [norm]
        # The update's only wait for the device. It comes before the step, so bad values never reach the weights.
        values = torch.stack([torch.stack(parts).mean() for parts in losses.values()]).cpu()
        if not values.isfinite().all():
            raise FewStepError(
                f"The loss became NaN or infinite at step {self.step + 1}. The last good save is untouched. "
                "Train in a new output folder with a lower lr, or with precision: fp32."
            )
        for name, optimizer in self.optimizers.items():
            if name.partition(".")[0] in learning:
                optimizer.param_groups[0]["lr"] = learning_rate(config, self.step)
                optimizer.step()
        self.average.update(self.step)
        self.step += 1
        return dict(zip(losses, values.tolist(), strict=True))

    def state(self) -> dict[str, Tensor]:
        state = {"step": torch.tensor(self.step), **self._weights()}
        for name, optimizer in self.optimizers.items():
            for index, parameter in enumerate(optimizer.param_groups[0]["params"]):
                for key, value in optimizer.state[parameter].items():
                    # Copied because the 8-bit optimiser shares tables between weights, which safetensors refuses.
                    state[f"optimizer/{name}/{index}/{key}"] = torch.as_tensor(value).to("cpu", copy=True)
        return state

    @torch.no_grad()
    def restore(self, state: dict[str, Tensor]) -> None:
        self.step = int(state["step"])
        for name, weight in self._weights().items():
            weight.copy_(state[name])
        for path, value in state.items():
            if path.startswith("optimizer/"):
                _, name, index, key = path.split("/")
                optimizer = self.optimizers[name]
                parameter = optimizer.param_groups[0]["params"][int(index)]
                optimizer.state[parameter][key] = (
                    int(value) if value.dtype == torch.int64 else value.to(parameter.device)
                )

    def _weights(self) -> dict[str, Tensor]:
        groups: dict[str, Mapping[str, Tensor]] = {**self.networks, "average": self.average.values}
        return {f"{group}/{name}": weight for group, weights in groups.items() for name, weight in weights.items()}


def _gradient_buffer(parameters: list[nn.Parameter]) -> Tensor:
    buffer = parameters[0].new_zeros(sum(parameter.numel() for parameter in parameters))
    for parameter, part in zip(parameters, buffer.split([p.numel() for p in parameters]), strict=True):
        parameter.grad = part.view_as(parameter)
    return buffer
