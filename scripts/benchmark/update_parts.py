"""Splits a default run's update into a few parts, from whose cost, counted or timed, the whole run's follows."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path
from statistics import fmean
from typing import Any, Generic, TypeVar

import torch
from fewstep.host.training.assembly import Training, assemble
from fewstep.host.training.base import load_base
from fewstep.host.training.batches import open_dataset
from fewstep.host.training.plan import plan_run
from fewstep.host.training.run import make_accelerator
from fewstep.samplers.noise import Stream
from fewstep.training.config_file import build_config
from fewstep.training.contract import Passes
from fewstep.training.objectives import heaviest_objective
from fewstep.training.objectives.shortcut import draw_positions
from fewstep.training.optimizers import Muon
from fewstep.training.settings import PHASES
from fewstep.training.teacher import guided_velocity

GIB = 2**30
# The first prompt: a dataset counts from one.
ITEM = 1
NEVER = (0.0,) * PHASES
T = TypeVar("T")


def training_on(device: torch.device, files: Any, folder: Path, prompts: str = "a cat", **settings: Any) -> Training:
    """A Shortcut run at its family's defaults, in a `folder` of its own."""
    folder.mkdir(parents=True, exist_ok=True)
    (data := folder / "prompts.txt").write_text(prompts, encoding="utf-8")
    values = {"method": "shortcut", "model": files.name, "data": str(data), "output": str(folder)}
    plan = plan_run(build_config(values | settings), files)
    base = load_base(plan, device)
    dataset = open_dataset(plan.config, base, folder / "cache.sqlite", quiet=True)
    dataset.encode(base.encoder)
    return assemble(plan, base, dataset, make_accelerator())


def student_pass(training: Training) -> Callable[..., object]:
    """One pass in which every image is a finished sample, less the losses that it is called with."""
    config, images = training.plan.config, training.pace.fit.images
    batch = training.collate([ITEM] * images)
    objective: Any = heaviest_objective(training.split_net, config.objective, 0, batch, config.guidance)
    objective.draw_jumps(0, 0, Stream())  # Makes the rollout, which the passes then find in the pool.

    def run(*without: str) -> object:
        settings = objective.settings.model_copy(update=dict.fromkeys(without, NEVER))
        return replace(objective, settings=settings).backward(0, 0.0, Passes(images, training.trainer.loss_scale.value))

    return run


def teacher_step(training: Training, images: int, is_guided: bool = True) -> Callable[[], object]:
    batch, ones = training.collate([ITEM] * images), torch.ones(images)
    x = Stream().normal(batch.shape, training.base.device)
    guidance = ones * (training.plan.usual_guidance if is_guided else 1)
    return lambda: guided_velocity(training.split_net, x, ones / 2, batch.conditions, guidance)


@dataclass(frozen=True)
class Parts(Generic[T]):
    teacher_step: T
    pass_without_dmd: T
    pass_with_dmd: T
    optimiser: T

    @classmethod
    def of(cls, training: Training, meter: Callable[[Callable[[], object]], T]) -> "Parts[T]":
        """At the settings that are in force."""
        run, step = student_pass(training), teacher_step(training, training.pace.fit.teacher_images)
        # AdamW has only a few biases here, and its fused kernel refuses the meta device.
        muons = [optimizer for optimizer in training.trainer.optimizers.values() if isinstance(optimizer, Muon)]

        def optimise() -> None:
            for muon in muons:
                muon.step()

        optimise()  # The first step makes the momenta.
        return cls(meter(step), meter(lambda: run("dmd")), meter(run), meter(optimise))

    def per_update(self, training: Training, amount: Callable[[T], float], grows_with_batch: bool = True) -> float:
        """The mean over a run. DMD judges only finished samples, and one of them launches as many kernels as four."""
        settings: Any = training.plan.config.objective
        fit, images = training.pace.fit, training.plan.config.images_per_update
        finished = float((draw_positions(training.net.placement, Stream(), 100_000)[1] == 0).double().mean())
        judged = fmean(map(bool, settings.dmd)) * (finished if grows_with_batch else 1 - (1 - finished) ** fit.images)
        one_pass = (1 - judged) * amount(self.pass_without_dmd) + judged * amount(self.pass_with_dmd)
        rollouts = amount(self.teacher_step) * settings.teacher_steps / settings.rollout_reuse
        return images * (one_pass / fit.images + rollouts / fit.teacher_images) + amount(self.optimiser)
