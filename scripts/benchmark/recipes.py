"""Training recipes side by side, on short runs."""

import hashlib
import json
import time
from statistics import fmean, stdev
from typing import Any, Literal

import torch
from fewstep.adapter_file import Method
from fewstep.evaluation.metrics import frechet_distance
from fewstep.files import MODEL_NAME
from fewstep.host.models import demo
from fewstep.host.training.assembly import Training
from fewstep.host.training.conditioning import make_row
from fewstep.samplers.noise import Stream, Streams
from fewstep.training.generate import generate
from fewstep.training.teacher import real_latents

from .common import GUIDANCE, OUTPUT, Options, dino, set_up, table, test_features
from .lcm import LatentConsistency

Settings = dict[str, Any]
Result = dict[str, float]
STEP_COUNTS = (1, 2, 4)

# The presets' own learning rates are for runs of tens of thousands of updates.
SHORTCUT_PAPER: Settings = {"preset": "shortcut_paper", "lr": 2e-3, "guidance": GUIDANCE}
FLASH_PAPER: Settings = {"preset": "flash_sd15", "lr": 2e-3, "guidance": [1.5, 2.5], "rank": 32, "lora_layers": "all"}
NO_REALISM = {"adversarial": 0, "dmd": 0}
# LCM keeps the example's own rate: at the presets' it diverges.
LCM = {"method": "flash", "optimizer": "adamw", "lr": 1e-4, "lr_decay": False, "weight_decay": 0.01, **NO_REALISM}
UNCLIPPED = {"saturation": 0}
UNET_TEACHER: Settings = {"method": "flow", "model": "demo-unet", "from_scratch": True, "momentum": 0.95}


def _score(training: Training, who: Method | Literal["teacher"], steps: int, count: int, scale: float) -> float:
    negative = training.dataset.text("")
    rows = [
        make_row(training.base.model, training.base.family, training.dataset.text(name), negative, {}, (1, 4, 14, 14))
        for name in demo.CLASSES
    ] * 5
    with training.trainer.ema.applied():
        noises = Stream("benchmark").normal((count, 4, 14, 14), training.base.device).split(len(rows))
        pictures = [training.base.decode(generate(training.net, who, z, rows, steps, scale)) for z in noises]
    with torch.autocast("cpu", torch.bfloat16, enabled=training.base.dtype == torch.bfloat16):
        features = dino().of_all(pictures)
    return frechet_distance(features, test_features())


def _train_and_score(settings: Settings, options: Options) -> Result:
    name = hashlib.sha256(repr((sorted(settings.items()), options.quick)).encode()).hexdigest()[:12]
    path = OUTPUT / "results" / f"{name}.json"
    if options.resume and path.exists():
        return json.loads(path.read_text())
    training, trainer = set_up({key: value for key, value in settings.items() if key != "lcm"})
    if settings.get("lcm"):
        trainer.objective = LatentConsistency(
            training.net,
            real_latents(training.batches, None),
            Streams(training.plan.config.seed),
            training.plan.config.guidance,
        )
    started = time.process_time()
    history = [trainer.update() for _ in range(training.plan.config.steps)]
    result = {"seconds": time.process_time() - started}
    for key in ("adversarial_gradient_ratio", "dmd_gradient_ratio"):
        if values := [losses[key] for losses in history[-len(history) // 4 :] if key in losses]:
            result[key] = fmean(values)
    count, scale = 200 if options.quick else 500, 1.0 if training.plan.config.from_scratch else GUIDANCE
    result |= {str(steps): _score(training, training.plan.config.method, steps, count, scale) for steps in STEP_COUNTS}
    print(settings, result, flush=True)
    path.parent.mkdir(exist_ok=True)
    path.write_text(json.dumps(result))
    return result


def _compare(arms: dict[str, Settings], options: Options, extra_columns: dict[str, str] | None = None) -> str:
    extra_columns, rows = extra_columns or {}, []
    for label, settings in arms.items():
        steps = max(4, settings["steps"] // 5) if options.quick else settings["steps"]
        seeds = (0,) if options.quick else (0, 1, 2)
        runs = [_train_and_score(settings | {"steps": steps, "seed": seed}, options) for seed in seeds]
        figures = [[run[str(count)] for run in runs] for count in STEP_COUNTS]
        cells = [f"{fmean(values):.0f}" + (f" ± {stdev(values):.0f}" if len(values) > 1 else "") for values in figures]
        extras = [f"{fmean(run[key] for run in runs):.2g}" if key in runs[0] else "" for key in extra_columns]
        rows.append([label, steps, f"{fmean(run['seconds'] for run in runs):.0f}", *cells, *extras])
    return table(["Recipe", "Updates", "CPU seconds", "1 step", "2 steps", "4 steps", *extra_columns.values()], rows)


def recipes(options: Options) -> str:
    shortcut, flash = {"method": "shortcut"}, {"method": "flash"}
    arms: dict[str, Settings] = {
        "Shortcut, paper preset": SHORTCUT_PAPER | {"steps": 400},
        "Shortcut, default, a quarter of the time": shortcut | {"steps": 56},
        "The same with `saturation: 0`": shortcut | UNCLIPPED | {"steps": 56},
        "Flash, paper preset": FLASH_PAPER | {"steps": 64},
        "Flash, default, a quarter of the time": flash | {"steps": 48},
        "The same with `saturation: 0` ": flash | UNCLIPPED | {"steps": 48},
        "LCM-LoRA": LCM | {"lcm": True, "steps": 300},
        "Shortcut, default, LCM's time": shortcut | {"steps": 160},
        "The same with `saturation: 0`  ": shortcut | UNCLIPPED | {"steps": 160},
    }
    return _compare(arms, options)


def ablation(options: Options) -> str:
    arms: dict[str, Settings] = {
        "Distillation only": NO_REALISM,
        "With DMD": {"adversarial": 0},
        "With the GAN": {"dmd": 0},
        "All three (the default)": {},
        "All three, the paper's weights and critic": {
            "adversarial": [0, 0.1, 0.2, 0.3],
            "dmd": [0, 0.3, 0.5, 0.7],
            "balance": False,
            "critic": "student",
            "huber": 0,
            "dmd_power": 1,
            "discriminator_positions": [0.01, 0.25, 0.5, 0.75],
        },
    }
    columns = {"adversarial_gradient_ratio": "GAN gradient", "dmd_gradient_ratio": "DMD gradient"}
    return _compare({label: {"method": "flash", "steps": 160} | arm for label, arm in arms.items()}, options, columns)


def scratch(options: Options) -> str:
    usual = {"from_scratch": True, "steps": 1200}
    arms: dict[str, Settings] = {
        "Shortcut": usual | {"method": "shortcut"},
        "The same with `saturation: 0`": usual | {"method": "shortcut"} | UNCLIPPED,
        "Flow matching": usual | {"method": "flow"},
    }
    return _compare(arms, options)


def unet(options: Options) -> str:
    teacher = OUTPUT / "unet" / MODEL_NAME
    if not (options.resume and teacher.exists()):
        training, trainer = set_up(UNET_TEACHER | {"steps": 100 if options.quick else 1500})
        for _ in range(training.plan.config.steps):
            trainer.update()
        teacher.parent.mkdir(exist_ok=True)
        training.export(teacher.parent)
    arms: dict[str, Settings] = {
        "Shortcut, paper preset": SHORTCUT_PAPER | {"steps": 120},
        "Shortcut, default": {"method": "shortcut", "steps": 80},
        "The same with `saturation: 0`": {"method": "shortcut", "steps": 80} | UNCLIPPED,
        "Flash, default": {"method": "flash", "steps": 64},
    }
    training, _ = set_up({"method": "flow", "model": str(teacher)})
    *few, full = (f"{_score(training, 'teacher', steps, 500, GUIDANCE):.0f}" for steps in (*STEP_COUNTS, 32))
    students = _compare({label: arm | {"model": str(teacher)} for label, arm in arms.items()}, options)
    return f"{students}\n| Teacher, Euler with CFG ({full} at 32 steps) |  |  | {' | '.join(few)} |"


SECTIONS = {"recipes": recipes, "ablation": ablation, "scratch": scratch, "unet": unet}
