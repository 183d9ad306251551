"""Flash Diffusion (Chadebec et al., arXiv 2406.02347): one call predicts the end of the teacher's path."""

from collections.abc import Hashable, Sequence
from dataclasses import dataclass

import torch
from pydantic import field_validator
from torch import Tensor

from ...samplers.noise import Stream, Streams
from ...samplers.schedule import add_noise, even_positions, per_row, pure_noise, velocity_to_data
from ..contract import Condition, Denoiser, GuidanceRange, Losses, RealLatents, TrainedNetwork
from ..settings import Share, phase_of
from ..teacher import RolloutPool, RolloutSettings, solve_euler
from .distance import loss_gradient, sample_error
from .realism import Realism, RealismSettings

MIXTURE_CENTRES = (1.0, 0.75, 0.5, 0.25)
Mixture = tuple[Share, Share, Share, Share]
USUAL_MIXTURE = (0.4, 0.2, 0.2, 0.2)


class FlashSettings(RealismSettings, RolloutSettings):
    mixture: tuple[Mixture, Mixture, Mixture, Mixture] = (USUAL_MIXTURE, USUAL_MIXTURE, USUAL_MIXTURE, USUAL_MIXTURE)

    @field_validator("mixture")
    @classmethod
    def _require_a_share(cls, mixture: tuple[Mixture, ...]) -> tuple[Mixture, ...]:
        if not all(map(any, mixture)):
            raise ValueError("mixture: each phase needs a share above zero")
        return mixture

    def work_in(self, phase: int) -> Hashable:
        return super().work_in(phase), self.mixture[phase]


def mixture_weights(shares: Sequence[float], points: int) -> Tensor:
    """The chance of each of the positions 1, 1 - 1/K, ..., 1/K under Gaussians of width sqrt(0.5) / K."""
    distance = (even_positions(points)[:-1, None] - torch.tensor(MIXTURE_CENTRES)) * points
    bells = torch.softmax(-distance.square(), dim=0)
    return bells @ torch.tensor(shares, dtype=bells.dtype) / sum(shares)


@dataclass(frozen=True)
class Flash:
    net: Denoiser
    settings: FlashSettings
    pool: RolloutPool
    real: RealLatents
    realism: Realism
    streams: Streams
    guidance: GuidanceRange

    def auxiliary_networks(self) -> dict[str, TrainedNetwork]:
        return self.realism.auxiliary_networks()

    def backward(self, micro_step: int, progress: float) -> Losses:
        net, settings = self.net, self.settings
        stream = self.streams("flash", micro_step)
        weights = mixture_weights(settings.mixture[phase_of(progress)], settings.teacher_steps)
        make_pair = self._from_rollout if settings.targets == "rollouts" else self._from_noised_data
        x, level, target, conditions, guidance = make_pair(micro_step, stream, weights)
        sample = velocity_to_data(x, net.velocity("student", x, level, conditions, guidance), level)
        error = sample_error(sample.detach(), target, per_row(level, x), settings.saturation)
        gradient = loss_gradient(error, settings.huber)
        realism_gradient, losses = self.realism.gradient(
            sample.detach(), conditions, guidance, gradient, micro_step, progress
        )
        sample.backward(gradient + realism_gradient)
        return {"distil": error.square().mean(), **losses}

    def _from_noised_data(
        self, micro_step: int, stream: Stream, weights: Tensor
    ) -> tuple[Tensor, Tensor, Tensor, Sequence[Condition], Tensor]:
        """The paper's pair: a noised latent, and a new solution of the ODE from there."""
        net = self.net
        data, conditions = self.real(micro_step)
        levels = net.schedule.level(even_positions(len(weights))).float()
        first = stream.choice(weights, len(data))
        level, noise, guidance = levels[first], stream.normal_like(data), stream.uniform(len(data), *self.guidance)
        x = torch.where(per_row(first == 0, data), pure_noise(noise, level), add_noise(data, noise, level))
        return x, level, solve_euler(net, x, levels, first, conditions, guidance), conditions, guidance

    def _from_rollout(
        self, micro_step: int, stream: Stream, weights: Tensor
    ) -> tuple[Tensor, Tensor, Tensor, Sequence[Condition], Tensor]:
        """Every point of a pooled rollout has the same end, so one rollout serves many updates."""
        rollout = self.pool.rollout(micro_step)
        count = len(rollout.guidance)
        position = 1 - stream.choice(weights, count) / len(weights)
        # Other step counts and denoise call the model between the grid's points.
        position = torch.where(stream.uniform(count) < 0.15, stream.uniform(count, 0.02), position)
        level = self.net.schedule.level(position)
        return rollout.at(level), level, rollout.end, rollout.conditions, rollout.guidance
