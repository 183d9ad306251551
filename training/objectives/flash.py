"""Flash Diffusion (Chadebec et al., arXiv 2406.02347): one call predicts the end of the teacher's path."""

from collections.abc import Sequence

import torch
from torch import Tensor

from ...samplers.noise import Stream
from ...samplers.schedule import add_noise, even_positions, per_row, pure_noise
from ..config import phase_of
from ..contract import Condition, Learner, Losses
from ..teacher import Examples, solve_euler
from .distance import loss_gradient, sample_error
from .realism import Realism

MIXTURE_CENTRES = (1.0, 0.75, 0.5, 0.25)


def mixture_weights(shares: Sequence[float], points: int) -> Tensor:
    """The chance of each of the positions 1, 1 - 1/K, ..., 1/K under Gaussians of width sqrt(0.5) / K."""
    distance = (even_positions(points)[:-1, None] - torch.tensor(MIXTURE_CENTRES)) * points
    bells = torch.softmax(-distance.square(), dim=0)
    return bells @ torch.tensor(shares, dtype=bells.dtype) / sum(shares)


class Flash:
    def __init__(self, examples: Examples) -> None:
        self.examples = examples
        self.realism = Realism(examples)

    def helpers(self) -> dict[str, Learner]:
        return self.realism.helpers()

    def backward(self, draw: int, progress: float) -> Losses:
        net, config = self.examples.net, self.examples.config
        stream = self.examples.stream("flash", draw)
        weights = mixture_weights(config.mixture[phase_of(progress)], config.teacher_steps)
        make_pair = self._from_rollout if config.targets == "rollouts" else self._from_noised_data
        x, level, target, conditions, guidance = make_pair(draw, stream, weights)
        sample = x - per_row(level, x) * net.velocity("student", x, level, conditions, guidance)
        error = sample_error(sample.detach(), target, per_row(level, x), config.saturation)
        gradient = loss_gradient(error, config.huber)
        pull, losses = self.realism.gradient(sample.detach(), conditions, guidance, gradient, draw, progress)
        sample.backward(gradient + pull)
        return {"distil": error.square().mean(), **losses}

    def _from_noised_data(
        self, draw: int, stream: Stream, weights: Tensor
    ) -> tuple[Tensor, Tensor, Tensor, Sequence[Condition], Tensor]:
        """The paper's pair: a noised latent, and a new solution of the ODE from there."""
        net = self.examples.net
        data, conditions = self.examples.real(draw)
        levels = net.schedule.level(even_positions(len(weights))).float()
        first = stream.choice(weights, len(data))
        level, noise, guidance = levels[first], stream.normal_like(data), self.examples.guidance(stream, len(data))
        x = torch.where(per_row(first == 0, data), pure_noise(noise, level), add_noise(data, noise, level))
        return x, level, solve_euler(net, x, levels, first, conditions, guidance), conditions, guidance

    def _from_rollout(
        self, draw: int, stream: Stream, weights: Tensor
    ) -> tuple[Tensor, Tensor, Tensor, Sequence[Condition], Tensor]:
        """Every point of a pooled rollout has the same end, so one rollout serves many updates."""
        rollout = self.examples.rollout(draw)
        count = len(rollout.guidance)
        position = 1 - stream.choice(weights, count) / len(weights)
        # Other step counts and denoise call the model between the grid's points.
        position = torch.where(stream.uniform(count) < 0.15, stream.uniform(count, 0.02), position)
        level = self.examples.net.schedule.level(position)
        return rollout.at(level), level, rollout.end, rollout.conditions, rollout.guidance
