"""Training recipes side by side, on short runs of equal time."""

import hashlib
import time
from pathlib import Path
from typing import Any

import torch
from fewstep.files import ADAPTER_NAME
from fewstep.host.sampling.solvers import Solver
from fewstep.training.objectives.distillation import Distillation
from fewstep.training.optimizers import DISTILLATION_LR
from torch import Tensor

from .common import OUTPUT, Options, set_up, table
from .lcm import LatentConsistency
from .samples import Judge

Settings = dict[str, Any]
STEP_COUNTS = (1, 2, 4)
SECONDS = 60
WITH_GAN = {"perceptual": 0, "colour": 0, "adversarial": [0, 0, 2, 2], "dmd": [0, 0, 2, 2]}
LCM = {"method": "flash", "optimizer": "adamw", "lr_decay": False, "weight_decay": 0.01, "placement": "even"}
OWN_RATES = (DISTILLATION_LR / 3, DISTILLATION_LR, DISTILLATION_LR * 3)
# The papers' own rates are for tens of thousands of updates, so theirs is the lowest tried.
RECIPES: dict[str, tuple[Settings, tuple[float, ...]]] = {
    "Shortcut, default": ({"method": "shortcut"}, OWN_RATES),
    "Flash, default": ({"method": "flash"}, OWN_RATES),
    "LCM-LoRA": (LCM | {"lcm": True, "adversarial": 0, "dmd": 0}, (1e-4, 3e-4, 1e-3)),
    "`shortcut_paper`": ({"preset": "shortcut_paper"}, (1e-4, 3e-4, 1e-3)),
    "`flash_sd15`": ({"preset": "flash_sd15", "guidance": 1}, (1e-5, 1e-4, 1e-3)),
}


def train_for(seconds: float, settings: Settings, options: Options) -> tuple[Path, int]:
    """The adapter, and how many updates fitted. Rollouts count towards the time."""
    folder = OUTPUT / "adapters" / hashlib.sha256(repr((seconds, settings)).encode()).hexdigest()[:12]
    clock = time.perf_counter if options.on_gpu else time.process_time

    def make() -> dict[str, Tensor]:
        keys = {key: value for key, value in settings.items() if key != "lcm"}
        training, trainer = set_up(keys | {"gradient_checkpointing": False})
        if settings.get("lcm"):
            assert isinstance(own := trainer.objective, Distillation)
            trainer.objective = LatentConsistency(own.net, own.realism.real, own.streams, trainer.config.guidance)
        started = clock()
        while (spent := (clock() - started) / seconds) < 1:
            # The phases and the rate follow the share of the time that is spent.
            expected = round(trainer.step / spent) if trainer.step else trainer.config.steps
            trainer.config = trainer.config.model_copy(update={"steps": max(expected, trainer.step + 1)})
            trainer.update()
        folder.mkdir(parents=True, exist_ok=True)
        training.export(folder)
        return {"updates": torch.tensor(trainer.step)}

    return folder / ADAPTER_NAME, int(options.kept((seconds, settings), make)["updates"])


def recipes(options: Options) -> str:
    judge, rows = Judge("cifar10", options), []
    for name, (settings, rates) in RECIPES.items():
        seconds = 5 if options.quick else SECONDS
        runs = {lr: train_for(seconds, settings | {"model": "cifar10", "lr": lr}, options) for lr in rates}
        searched = {lr: judge.kid(judge.student(adapter, 2, "search")) for lr, (adapter, _) in runs.items()}
        best = min(searched, key=lambda lr: searched[lr].value)
        adapter, updates = runs[best]
        tried = ", ".join(f"{lr:.1g}: {kid.value:.1f}" for lr, kid in searched.items())
        rows.append([name, updates, tried, *(judge.kid(judge.student(adapter, steps)) for steps in STEP_COUNTS)])
    return table(["Recipe", "Updates", "`lr`: KID in the search", "1 step", "2 steps", "4 steps"], rows)


def fashion(options: Options) -> str:
    """The same defaults on a flow model with guidance, without the loss that only its latent can have."""
    judge, counts = Judge("demo", options), (*STEP_COUNTS, 16)
    euler = (judge.kid(judge.teacher(Solver("euler", "simple"), steps)) for steps in counts)
    rows: list[list[object]] = [["Teacher, Euler with CFG", "", *euler]]
    for method in ("shortcut", "flash"):
        for name, change in (("default", {}), ("GAN in place of the perceptual loss", WITH_GAN)):
            settings = {"method": method, "model": "demo", "saturation": 0} | change
            adapter, updates = train_for(5 if options.quick else SECONDS, settings, options)
            scores = (judge.kid(judge.student(adapter, steps)) for steps in counts)
            rows.append([f"{method.capitalize()}, {name}", updates, *scores])
    return table(["Sampler", "Updates", "1 step", "2 steps", "4 steps", "16 steps"], rows)


SECTIONS = {"recipes": recipes, "fashion": fashion}
