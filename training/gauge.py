"""How far the student is from its teacher, on a few images whose noise it never trains on."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cache
from itertools import cycle, islice, pairwise

import torch
from torch import Tensor

from ..samplers.corrections import Corrections
from ..samplers.noise import Stream
from ..samplers.placement import main_count
from ..samplers.schedule import add_noise, per_row, velocity_to_data
from .config import Config
from .contract import Batch, Condition, Denoiser, span_of, take, trained_positions
from .generate import generate
from .objectives.distillation import DistillationSettings
from .objectives.losses import DistanceSettings
from .objectives.saturation import visible
from .objectives.steps import StepSettings
from .rollouts import Rollout, RolloutSettings, roll_out

FEWEST_ROWS, MOST_ROWS = 8, 16
# What four updates should change, as a share of what is left to learn. The best rates of two unlike teachers, which
# were 1e-3 and 3e-3, both gave about this. It is smaller for the error of one call, which does not add up over steps.
MOVEMENT_OVER_STEPS, MOVEMENT_OF_ONE_CALL = 0.27, 0.11
# A weak measure: DMD and the GAN trade distance for realism, and no model can predict the data's own noise.
TIGHT, LOOSE = 1.4, 2.0


@dataclass(frozen=True)
class Gauge:
    read: Callable[[Corrections], tuple[Tensor, Tensor]]
    """What the student gives, and what it should. Every process reads all the rows."""
    slack: float = TIGHT
    """Weights within this factor of the least distance so far are as good."""
    margin: float = 1.02
    """Weights beyond this factor of the first distance are worse than no training."""
    movement: float | None = None
    """None where no rate was ever measured."""


def build_gauge(net: Denoiser, config: Config, batch: Batch) -> Gauge:
    settings, stream = config.objective.on(net.path), Stream("held out", config.seed)
    count = min(max(len(batch.conditions), FEWEST_ROWS), MOST_ROWS)
    conditions: list[Condition] = list(islice(cycle(batch.conditions), count))
    noise = stream.normal((count, *batch.shape[1:]), net.device)
    guidance, steps = torch.linspace(*config.guidance, count), main_count(settings.counts)

    def fit_data(_: Corrections) -> tuple[Tensor, Tensor]:
        assert batch.latents is not None
        data, (high, low) = take(batch.latents, torch.arange(count) % len(batch.latents)), span_of(net)
        level = net.schedule.level(torch.linspace(low, high, count + 2)[1:-1])
        x = add_noise(data, noise, level)
        return velocity_to_data(x, net.velocity("student", x, level, conditions), level), data

    if not isinstance(settings, RolloutSettings):
        return Gauge(fit_data, LOOSE, LOOSE)
    teacher_steps, bound = settings.teacher_steps, settings.saturation if isinstance(settings, DistanceSettings) else 0

    @cache
    def rollout() -> Rollout:
        return roll_out(net, noise, teacher_steps, conditions, guidance, stream)

    def follow_path(corrections: Corrections) -> tuple[Tensor, Tensor]:
        ends = generate(net, "shortcut", noise, conditions, steps, guidance, corrections=corrections)
        return visible(ends, bound), visible(rollout().states[-1], bound)

    def predict_ends(_: Corrections) -> tuple[Tensor, Tensor]:
        """Flash's own samples take fresh noise, so it is asked at points of the teacher's path."""
        found, wanted = [], []
        for level, below in pairwise(
            net.schedule.level(trained_positions(net, steps)).float()[:, None].repeat(1, count)
        ):
            x = rollout().at(level)
            found.append(x - per_row(level, x) * net.velocity("student", x, level, conditions, guidance, level))
            wanted.append(rollout().end_for(below))
        return visible(torch.cat(found), bound), visible(torch.cat(wanted), bound)

    seeks_realism = isinstance(settings, DistillationSettings) and any((*settings.dmd, *settings.adversarial))
    movement = MOVEMENT_OVER_STEPS if config.method == "shortcut" and steps > 1 else MOVEMENT_OF_ONE_CALL
    return Gauge(
        follow_path if config.method == "shortcut" else predict_ends,
        LOOSE if seeks_realism else TIGHT,
        movement=movement if isinstance(settings, StepSettings) else None,
    )
