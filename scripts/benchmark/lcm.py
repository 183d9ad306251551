"""Latent consistency distillation (arXiv 2310.04378) with the settings of diffusers' LoRA example: a baseline only."""

from dataclasses import dataclass

import torch
from fewstep.samplers.noise import Streams
from fewstep.samplers.schedule import add_noise, per_row
from fewstep.training.contract import ONE_PASS, Denoiser, GuidanceRange, Losses, Passes, RealLatents, TrainedNetwork
from fewstep.training.microbatches import backward_mean
from fewstep.training.objectives.losses import distance
from fewstep.training.rollouts import guided_velocity
from torch import Tensor

SOLVER_STEPS = 50
HUBER = 0.001


@dataclass(frozen=True)
class LatentConsistency:
    """The student's end point from one level should be its own end point from one teacher step further on."""

    net: Denoiser
    real: RealLatents
    streams: Streams
    guidance: GuidanceRange

    def auxiliary_networks(self) -> dict[str, TrainedNetwork]:
        return {}

    def backward(self, step: int, progress: float, passes: Passes = ONE_PASS) -> Losses:
        net, stream = self.net, self.streams("lcm", step)
        data, conditions = self.real(step)
        index = stream.choice(torch.ones(SOLVER_STEPS), len(data))
        level, below = (net.schedule.level(point / SOLVER_STEPS) for point in (index + 1, index))
        x = add_noise(data, stream.normal_like(data), level)

        def end_point(state: Tensor, s: Tensor, rows: slice) -> Tensor:
            return state - per_row(s, state) * net.velocity("student", state, s.clamp(min=1e-3), conditions[rows])

        with torch.no_grad():
            slope = guided_velocity(net, x, level, conditions, stream.uniform(len(x), *self.guidance))
            target = end_point(x - per_row(level - below, x) * slope, below, slice(None))

        def row_losses(rows: slice) -> Tensor:
            return distance(end_point(x[rows], level[rows], rows), target[rows], HUBER)

        return {"distil": backward_mean(row_losses, len(x), passes)}
