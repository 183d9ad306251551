"""Teachers whose every answer has a closed form: a flow model, and an epsilon model on SD1.5's schedule."""

from collections import Counter
from contextlib import nullcontext
from itertools import pairwise
from types import SimpleNamespace

import torch
from fewstep.samplers.noise import Stream, Streams
from fewstep.samplers.placement import Placement
from fewstep.samplers.schedule import Schedule, add_noise, per_row
from fewstep.training.config_file import build_config
from fewstep.training.contract import Batch, TeacherPath, Trajectory, span_of
from fewstep.training.objectives import build_objective
from fewstep.training.rollouts import guided_velocity

LINEAR = Schedule.from_sigmas(torch.arange(1, 1001) / 1000, is_flow=True)
_KEPT = (1 - torch.linspace(0.00085**0.5, 0.012**0.5, 1000).square()).cumprod(0)
EPSILON = Schedule.from_sigmas(((1 - _KEPT) / _KEPT).sqrt(), is_flow=False)
UNCONDITIONAL = SimpleNamespace(mean=0.0, deviation=1.0)
CONDITIONAL = SimpleNamespace(mean=1.0, deviation=0.3, negative=UNCONDITIONAL)


def pure_noise(noise, level):
    """Where sampling starts. Epsilon models stop short of s = 1 and expect unit variance there."""
    s = per_row(level, noise)
    return noise * torch.hypot(s, 1 - s)


class Gaussians:
    """The exact velocity of Gaussian data, which counts its calls. The student is that plus a learnt constant."""

    takes_guidance = False

    def __init__(self, device="cpu", schedule=LINEAR, span=(1, 0)):
        self.schedule, self.placement = schedule, Placement.for_model(schedule, predicts_noise=not schedule.is_flow)
        self.device, self.rows, self.calls = torch.device(device), Counter(), Counter()
        self.offsets = {role: torch.nn.Parameter(torch.zeros(1, device=device)) for role in ("student", "critic")}

        self.path = TeacherPath(schedule.level(torch.linspace(*span, 33)))

    def kept_by_mask(self, conditions):
        return torch.zeros(len(conditions), 1, 1, 1, device=self.device)

    def start(self, noise, conditions):
        top = self.path.levels[:1]
        return pure_noise(noise, top) if top > 0.93 else self.exact_state(noise, top)

    def velocity(self, role, x, level, conditions, guidance=None, jump=None):
        self.rows[role] += len(x)
        self.calls[role] += 1
        mean, deviation = (
            per_row(torch.tensor([getattr(c, key) for c in conditions]), x) for key in ("mean", "deviation")
        )
        s = per_row(level, x)
        slope = (s - (1 - s) * deviation**2) / (s**2 + ((1 - s) * deviation) ** 2)
        return slope * (x - (1 - s) * mean) - mean + self.offsets.get(role, 0)

    def roll_out(self, noise, conditions, guidance, steps, seed=0):
        """A distilled teacher takes plain steps. Any other takes midpoint steps, which are nearly exact."""
        high, low = span_of(self)
        levels = self.schedule.level(torch.linspace(high, low, steps + 1)).float()
        x, ones, states, predictions = self.start(noise, conditions), torch.ones(len(noise)), [], []
        if x.is_meta:
            return Trajectory(levels, *torch.zeros(2, len(levels), *x.shape))

        def slope(x, level):
            return guided_velocity(self, x, level * ones, conditions, guidance * ones)

        for level, below in pairwise(levels):
            velocity = slope(x, level)
            states.append(x)
            predictions.append(x - level * velocity)
            if self.path.adds_noise:
                x = add_noise(predictions[-1], Stream(seed, len(states)).normal_like(x), below)
            elif self.path.is_distilled:
                x = x - (level - below) * velocity
            else:
                x = x - (level - below) * slope(x - (level - below) / 2 * velocity, (level + below) / 2)
        return Trajectory(levels, torch.stack([*states, x]), torch.stack([*predictions, x]))

    def exact_state(self, noise, level):
        """Where the conditional ODE takes `noise`: each value keeps its distance from the mean, in deviations."""
        top, s = self.schedule.level(torch.ones(1)), per_row(level, noise)
        deviations = (pure_noise(noise, top) - (1 - top)) / torch.hypot(top, 0.3 * (1 - top))
        return (1 - s) + deviations * torch.hypot(s, 0.3 * (1 - s))

    def features(self, x, level, conditions):
        self.calls["features"] += 1
        return [torch.cat([x, x.sin(), x.cos(), (2 * x).cos()], dim=1)[:, :, None]]

    def trainable(self, role):
        return {"offset": self.offsets[role]}


def objective_for(net, count=8, has_images=True, **settings):
    config = build_config({"model": "m", "data": "d", "output": "o"} | settings)
    shape = (count, 1, 2, 2)

    def batches(number):
        latents = 1 + 0.3 * Stream(number).normal(shape, net.device) if has_images else None
        return Batch([CONDITIONAL] * count, shape, latents)

    return build_objective(net, config.objective, batches, Streams(0), config.guidance, nullcontext, {}, config.steps)
