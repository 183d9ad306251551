"""Flash Diffusion (Chadebec et al., arXiv 2406.02347): one call predicts the end of the teacher's path."""

from collections.abc import Hashable, Sequence
from dataclasses import dataclass

import torch
from pydantic import Field, field_validator
from torch import Tensor

from ...samplers.noise import Stream
from ...samplers.schedule import add_noise, even_positions, per_row
from ..contract import Denoiser, GuidanceRange, RealLatents, span_of
from ..rollouts import RolloutPool, solve_euler
from ..settings import PerPhase, Share
from .distillation import DistillationSettings, Jumps
from .steps import StepSettings, draw_steps

MIXTURE_CENTRES = (1.0, 0.75, 0.5, 0.25)
Mixture = tuple[Share, Share, Share, Share]
USUAL_MIXTURE = (0.4, 0.2, 0.2, 0.2)
# Of the rows after a sampling's first step.
RENOISED_SHARE = 0.5


class FlashSettings(StepSettings):
    perceptual: PerPhase = (1.5, 1.5, 1.5, 1.5)
    dmd: PerPhase = (0.0, 4.0, 4.0, 4.0)

    # Each further step draws the picture anew, and loses more than it mends.
    default_counts = (4,)


class PaperFlashSettings(DistillationSettings):
    teacher_steps: int = Field(16, ge=2, le=128)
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


def placed_level(net: Denoiser, position: Tensor) -> Tensor:
    """The mixture's centres become the four steps of the student's own placement."""
    steps = torch.tensor(len(MIXTURE_CENTRES))
    return net.schedule.level(
        net.placement.position(position * steps, steps, position.new_tensor(span_of(net)[0]))
    ).float()


@dataclass(frozen=True)
class RolloutEnds:
    """Every point of a pooled rollout has the same end, so one rollout serves many updates."""

    net: Denoiser
    settings: StepSettings
    pool: RolloutPool

    def __call__(self, step: int, phase: int, stream: Stream) -> Jumps:
        rollout = self.pool.for_step(step)
        steps = draw_steps(self.net, self.settings, stream, len(rollout.guidance))
        level, end = self.net.schedule.level(steps.start), rollout.end_for(self.net.schedule.level(steps.stop))
        # In sampling a later step gets a finished picture with new noise, and must not guide that picture again.
        is_renoised = (steps.before > steps.start) & (stream.uniform(len(level)) < RENOISED_SHARE)
        # Without DMD these rows would learn the blurred mean of all pictures that fit.
        is_renoised &= self.settings.dmd[phase] > 0
        renoised = add_noise(end, self.net.schedule.noise_scale * stream.normal_like(end), level)
        x = torch.where(per_row(is_renoised, end), renoised, rollout.at(level))
        return Jumps(x, level, level, rollout.conditions, rollout.guidance, end, level > 0)


@dataclass(frozen=True)
class SolvedEnds:
    """The paper's pairs: a noised latent, and a new solution of the teacher's ODE from there."""

    net: Denoiser
    settings: PaperFlashSettings
    real: RealLatents
    guidance: GuidanceRange

    def __call__(self, step: int, phase: int, stream: Stream) -> Jumps:
        net, points = self.net, self.settings.teacher_steps
        data, conditions = self.real(step)
        levels = placed_level(net, even_positions(points))
        first = stream.choice(mixture_weights(self.settings.mixture[phase], points), len(data))
        level, noise, guidance = levels[first], stream.normal_like(data), stream.uniform(len(data), *self.guidance)
        x = add_noise(data, net.schedule.noise_scale * noise, level)
        x = torch.where(per_row(first == 0, data), net.start(noise, conditions), x)
        end = solve_euler(net, x, levels, first, conditions, guidance)
        return Jumps(x, level, level, conditions, guidance, end, torch.ones(len(x), dtype=torch.bool))
