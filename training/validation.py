"""How far the student's pictures are from the teacher's, on prompts and noise that it never trains on."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from itertools import pairwise

import torch
from torch import Tensor

from ..samplers.corrections import Corrections
from ..samplers.noise import Stream
from ..samplers.placement import main_count
from ..samplers.schedule import add_noise, velocity_to_data
from .config import Config
from .contract import Batches, Denoiser, span_of, trained_positions
from .generate import generate
from .objectives.distillation import DistillationSettings
from .objectives.losses import DistanceSettings, row_means
from .objectives.saturation import visible
from .rollouts import RolloutPool, RolloutSettings, RolloutStore

VALIDATION_PICTURES = 16


@dataclass(frozen=True)
class Validation:
    compare: Callable[[Corrections], Iterator[tuple[Tensor, Tensor]]]
    """Yields batches of what the student gives, and of what it should."""
    measures_goal: bool = True
    """False where DMD or a GAN trades distance for realism, or the target is noisy data that no model can predict."""

    @property
    def tolerance(self) -> float:
        """Weights within this factor of the least distance so far are as good."""
        return 1.05 if self.measures_goal else 2.0

    @torch.no_grad()
    def run(self, corrections: Corrections) -> tuple[Tensor, float]:
        """Each picture's mean absolute error, and the mean size of the targets."""
        parts = [
            (row_means((found - wanted).abs()), wanted.abs().mean()) for found, wanted in self.compare(corrections)
        ]
        distances, sizes = zip(*parts, strict=True)
        return torch.cat(distances).cpu(), float(torch.stack(sizes).mean())


def validation_batches(config: Config) -> int:
    return -(-VALIDATION_PICTURES // config.images_per_update)


def build_validation(
    net: Denoiser, config: Config, batches: Batches, guidance: float, store: RolloutStore
) -> Validation:
    """`batches` hold the held-out items. Every process runs all of their rows."""
    settings, numbers = config.objective.on(net.path), range(validation_batches(config))
    steps = main_count(settings.counts)

    def denoise_data(_: Corrections) -> Iterator[tuple[Tensor, Tensor]]:
        high, low = span_of(net)
        for number in numbers:
            batch, stream = batches(number), Stream("validation", config.seed, number)
            assert batch.latents is not None
            level = net.schedule.level(stream.uniform(len(batch.latents), max(low, 0.05), high))
            x = add_noise(batch.latents, net.schedule.noise_scale * stream.normal_like(batch.latents), level)
            yield velocity_to_data(x, net.velocity("student", x, level, batch.conditions), level), batch.latents

    if not isinstance(settings, RolloutSettings):
        return Validation(denoise_data, measures_goal=False)
    pool = RolloutPool(net, settings, batches, config.seed, (guidance, guidance), store, purpose="validation")
    bound = settings.saturation if isinstance(settings, DistanceSettings) else 0

    def sample(corrections: Corrections) -> Iterator[tuple[Tensor, Tensor]]:
        for number in numbers:
            rollout, noise = pool.get(number), pool.noise(number)
            found = generate(net, "shortcut", noise, rollout.conditions, steps, guidance, corrections=corrections)
            yield visible(found, bound), visible(rollout.at(rollout.levels[-1]), bound)

    def predict_ends(_: Corrections) -> Iterator[tuple[Tensor, Tensor]]:
        """Flash's own samples take fresh noise, so it is asked at points of the teacher's path."""
        for rollout in map(pool.get, numbers):
            levels = net.schedule.level(trained_positions(net, steps)).float()
            found, wanted = [], []
            for level, below in pairwise(levels[:, None].repeat(1, len(rollout.conditions))):
                x = rollout.at(level)
                velocity = net.velocity("student", x, level, rollout.conditions, rollout.guidance, level)
                found.append(velocity_to_data(x, velocity, level))
                wanted.append(rollout.end_for(below))
            yield visible(torch.stack(found, 1), bound), visible(torch.stack(wanted, 1), bound)

    seeks_realism = isinstance(settings, DistillationSettings) and any((*settings.dmd, *settings.adversarial))
    return Validation(sample if config.method == "shortcut" else predict_ends, measures_goal=not seeks_realism)
