"""Two published recipes that the benchmark sets beside ours. Each takes the place of a Flash run's objective."""

from dataclasses import dataclass, replace

import torch
from fewstep.run.setup.builder import Run
from fewstep.samplers.noise import Stream, Streams
from fewstep.samplers.schedule import add_noise, per_row, velocity_to_data
from fewstep.training.contract import (
    ONE_PASS,
    Denoiser,
    GuidanceRange,
    Losses,
    Passes,
    RealLatents,
    TrainedNetwork,
    trained_positions,
)
from fewstep.training.microbatches import backward_mean
from fewstep.training.objectives.distillation import Distillation
from fewstep.training.objectives.losses import distance
from fewstep.training.objectives.realism import Realism, Samples, denoising_loss
from fewstep.training.rollouts import guided_velocity
from torch import Tensor

SOLVER_STEPS = 50
HUBER = 0.001
DMD2_STEPS, CRITIC_UPDATES, ADVERSARIAL_WEIGHT = 4, 5, 5e-3


@dataclass(frozen=True)
class LatentConsistency:
    """LCM (arXiv 2310.04378), with the settings of diffusers' LoRA example.

    The student's end point from one level should be its own end point from one teacher step further on.
    """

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


@dataclass(frozen=True)
class Dmd2:
    """DMD2 (arXiv 2405.14867): no regression, inputs from the student's own steps, and five critic updates for one.

    Its GAN is ours, which reads the frozen teacher's hidden state where the paper's reads the critic's.
    """

    realism: Realism
    streams: Streams
    guidance: GuidanceRange
    critics: torch.optim.Optimizer

    def auxiliary_networks(self) -> dict[str, TrainedNetwork]:
        return {}

    def backward(self, step: int, progress: float, passes: Passes = ONE_PASS) -> Losses:
        for number in range(step * CRITIC_UPDATES, (step + 1) * CRITIC_UPDATES):
            stream = self.streams("critic", number)
            with torch.no_grad():
                samples = self._samples(number, stream)
            self.critics.zero_grad()
            self._critic_loss(samples, stream).backward()
            self.realism.adversarial_losses(samples, number, stream)[1].backward()
            self.critics.step()
        stream = self.streams("student", step)
        samples = self._samples(step, stream)
        dmd = self.realism.distribution_matching_losses(samples, stream)[0]
        adversarial = self.realism.adversarial_losses(samples, step, stream)[0]
        (dmd + ADVERSARIAL_WEIGHT * adversarial).backward()
        return {"dmd": dmd.detach(), "adversarial": adversarial.detach()}

    def _samples(self, number: int, stream: Stream) -> Samples:
        """The paper's backward simulation: the student takes some of its steps, and the last has a gradient."""
        net, (real, conditions) = self.realism.net, self.realism.real(number)
        rows = len(real)
        levels = net.schedule.level(trained_positions(net, DMD2_STEPS)).float()[: 1 + stream.below(DMD2_STEPS)]
        data = torch.zeros_like(real)
        for level in levels[:, None].expand(-1, rows):
            x = add_noise(data.detach(), stream.normal_like(data), level)
            with torch.set_grad_enabled(torch.is_grad_enabled() and bool(level[0] == levels[-1])):
                data = velocity_to_data(x, net.velocity("student", x, level, conditions), level)
        return Samples(data, conditions, stream.uniform(rows, *self.guidance), torch.zeros(rows), torch.arange(rows))

    def _critic_loss(self, samples: Samples, stream: Stream) -> Tensor:
        net, noise = self.realism.net, stream.normal_like(samples.latents)
        level = net.schedule.level(stream.uniform(len(noise), 0.01, 0.99))
        x = add_noise(samples.latents, noise, level)
        velocity = net.velocity("critic", x, level, samples.conditions, samples.guidance, samples.jump)
        return denoising_loss(net, velocity, samples.latents, noise, level)


def as_lcm(run: Run, real: RealLatents | None = None) -> None:
    assert isinstance(own := run.trainer.objective, Distillation)
    _train_on(run, LatentConsistency(own.net, real or own.realism.real, own.streams, run.plan.config.guidance))


def as_dmd2(run: Run, real: RealLatents) -> None:
    assert isinstance(own := run.trainer.objective, Distillation)
    critics = [run.trainer.trained.pop(name).weights for name in ("critic", "discriminator")]
    optimizer = torch.optim.AdamW([weight for each in critics for weight in each.values()], run.trainer.controller.rate)
    realism = replace(own.realism, real=real)
    _train_on(run, Dmd2(realism, own.streams, run.plan.config.guidance, optimizer))


def _train_on(run: Run, objective: LatentConsistency | Dmd2) -> None:
    """Neither aims at the teacher's picture for a seed, so the run keeps its last weights."""
    run.trainer.objective = objective
    controller = run.trainer.controller
    controller.validation = replace(controller.validation, measures_goal=False)
