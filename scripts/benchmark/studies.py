"""The quality benchmark's runs. Each study trains what it needs and returns its scores, and needs no other."""

import json
import shutil
import time
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

import comfy.sd
import torch
import yaml
from built_in import parts_of, pictures
from fewstep.adapter_file import EMBEDDING_PREFIX
from fewstep.files import read_tensors, write_tensors
from fewstep.host.builtin import demo
from fewstep.host.sampling.solvers import EULER, Solver
from fewstep.run.setup.builder import Run, open_run
from fewstep.samplers.placement import USUAL_TOP
from fewstep.training.config_file import build_config
from fewstep.training.objectives.distillation import Distillation
from PIL import Image

from .common import OUTPUT
from .lcm import LatentConsistency
from .scoring import SEED, Scorer

Result = dict[str, Any]
SHORT_RUN, BEST_RATE = 240, 1e-3
# The best of a search over ComfyUI's samplers, schedulers and first sigmas, on other seeds.
RIVALS = {4: Solver("gradient_estimation", "beta", 14.0), 8: Solver("gradient_estimation", "karras", 30.0)}
# As any other model would train: without the loss that only this latent can have.
FASHION = {"model": "demo", "saturation": 0, "for_steps": [4, 8]}
LCM = {"method": "flash", "optimizer": "adamw", "lr": 1e-3, "dmd": 0, "placement": "even", "steps": 600}


@dataclass(frozen=True)
class Study:
    name: str
    quick: bool

    @property
    def folder(self) -> Path:
        return OUTPUT / ("quick" if self.quick else "studies") / self.name

    def scorer(self, model: str, **changes: Any) -> Scorer:
        count = (10 if model == "demo" else 3) if self.quick else 500
        return replace(Scorer(model, count, 2.0 if model == "demo" else 1.0), **changes)

    def counts(self, *counts: int) -> tuple[int, ...]:
        return counts[:1] if self.quick else counts

    def train(
        self, name: str, settings: dict[str, Any], prepare: Callable[[Run], None] = lambda _: None
    ) -> tuple[Path, Result]:
        """The adapter, and how its run went."""
        shutil.rmtree(output := self.folder / name, ignore_errors=True)
        output.mkdir(parents=True)
        brief = {"steps": 2, "teacher_steps": 2, "batch_size": 1} if self.quick else {}
        brief = {key: value for key, value in brief.items() if settings["method"] != "flow" or key != "teacher_steps"}
        with open_run(build_config(settings | brief | {"output": str(output), "gradient_checkpointing": False})) as run:
            prepare(run)
            trainer, started = run.trainer, time.monotonic()
            while not trainer.is_finished:
                if (distance := trainer.update().get("held_out")) and trainer.step % 40 == 0:
                    seconds = time.monotonic() - started
                    print(f"{self.name} {name}: {distance:.4f} at update {trainer.step}, {seconds:.0f} s", flush=True)
            run.write_adapter(path := output / "adapter.safetensors")
        course = {"updates": trainer.step, "rate": trainer.pilot.rate, "remark": trainer.remark}
        return path, course | {"seconds": time.monotonic() - started}


def shipped(name: str) -> dict[str, Any]:
    return yaml.safe_load((demo.FOLDER / f"{name}.yaml").read_text("utf-8"))


def as_anothers(adapter: Path, name: str) -> Path:
    """Its LoRA alone, with none of our metadata."""
    lora = {key: value for key, value in read_tensors(adapter).items() if not key.startswith(EMBEDDING_PREFIX)}
    write_tensors(path := adapter.with_name(f"{name}.safetensors"), lora, {})
    return path


def with_lora(model: Any, path: Path) -> Any:
    return comfy.sd.load_lora_for_models(model, None, read_tensors(path), 1, 0)[0]


def teacher(study: Study) -> Result:
    scorer = study.scorer("cifar10")
    rivals = {str(calls): scorer.score(scorer.generator.solver(solver, calls)) for calls, solver in RIVALS.items()}
    return {"scores": {"24": scorer.score_of(scorer.converged(SEED))} | rivals}


def trained(
    settings: dict[str, Any], counts: tuple[int, ...], study: Study, prepare: Callable[[Run], None] = lambda _: None
) -> Result:
    path, course = study.train("run", settings, prepare)
    return course | {"scores": study.scorer(settings["model"]).adapter(path, study.counts(*counts))}


def starting_at(rate: float) -> Callable[[Run], None]:
    return lambda run: setattr(run.trainer.pilot.course, "rate", rate)


def as_lcm(run: Run) -> None:
    assert isinstance(own := run.trainer.objective, Distillation)
    run.trainer.objective = LatentConsistency(own.net, own.realism.real, own.streams, run.plan.config.guidance)
    # The baseline keeps its last weights.
    run.trainer.pilot.gauge = replace(run.trainer.pilot.gauge, slack=1e9, margin=1e9)


def flash_in_stock_nodes(study: Study) -> Result:
    """Then as any LoRA, in KSampler's `lcm`, on the model with SD1.5's range of noise."""
    result = trained(shipped("cifar10_flash"), (4, 8, 16), study)
    scorer, model = study.scorer("cifar10"), with_lora(parts_of("cifar10")[0], study.folder / "run/adapter.safetensors")
    setup = replace(scorer, patcher=model).generator.solver(Solver("lcm", "simple", USUAL_TOP), 4)
    return result | {"stock": scorer.score(setup)}


def slider(study: Study) -> Result:
    path, course = study.train("run", FASHION | {"method": "shortcut"})
    scorers = {f"{scale:g}": study.scorer("demo", guidance=scale) for scale in (1.0, 2.0, 4.0)}
    scores = {scale: scorer.adapter(path, study.counts(4, 6, 8, 16, 32)) for scale, scorer in scorers.items()}
    usual = scorers["2"]
    euler = {
        str(steps): usual.score(usual.generator.solver(EULER, steps)) for steps in study.counts(1, 2, 4, 6, 8, 16, 32)
    }
    return course | {"slider": scores, "euler": euler}


def repair(study: Study) -> Result:
    """The fine-tune draws dark garments on white. The LCM-LoRA is the base model's."""
    base, data = study.scorer("demo"), study.folder / "pictures"
    data.mkdir(parents=True, exist_ok=True)
    drawn = pictures(replace(base.generator, seed=0).own(), base.count)
    for number, picture in enumerate(drawn):
        Image.fromarray((255 - picture).numpy()).save(data / f"{number}.png")
        (data / f"{number}.txt").write_text(demo.CLASSES[number * len(demo.CLASSES) // len(drawn)])
    tuned, _ = study.train("look", {"method": "flow", "model": "demo", "data": str(data), "lr": 3e-3, "steps": 600})
    look = as_anothers(tuned, "look")
    lcm = as_anothers(study.train("lcm", FASHION | LCM, as_lcm)[0], "lcm")
    changes = {"patcher": with_lora(parts_of("demo")[0], look), "teacher": (EULER, 64), "is_inverted": True}
    scorer = study.scorer("demo", **changes)
    scores = {"lcm": scorer.adapter(lcm, (4,))["4"]}
    for method in ("shortcut", "flash"):
        for start, init in (("fresh", {}), ("repaired", {"init": str(lcm)})):
            settings = FASHION | {"method": method, "loras": str(look), "steps": 150} | init
            scores[f"{method} {start}"] = scorer.adapter(study.train(f"{method}_{start}", settings)[0], (4,))["4"]
    return scores


def _without_step_inputs(run: Run) -> None:
    """Leaves a plain LoRA for Euler, as Lightning is."""
    assert run.trainer.learnt
    run.trainer.learnt.weights.data.zero_()
    weights = [weight for name, weight in run.net.trainable("student").items() if name.startswith(EMBEDDING_PREFIX)]
    for weight in (*weights, run.trainer.learnt.weights):
        weight.register_hook(torch.zeros_like)


def fewer_steps(study: Study) -> Result:
    settings = FASHION | {"method": "shortcut", "for_steps": 8, "guidance": 2}
    eight = as_anothers(study.train("eight", settings, _without_step_inputs)[0], "eight")
    text = {"class_type": "CLIPTextEncode", "inputs": {"clip": ["model", 1], "text": "bag"}}
    sampler = {"seed": 0, "steps": 8, "cfg": 1.0, "sampler_name": "euler", "scheduler": "simple", "denoise": 1.0}
    sampler |= {"model": ["model", 0], "positive": ["text", 0], "negative": ["none", 0], "latent_image": ["empty", 0]}
    graph = {
        "model": {"class_type": "FewStepDemoLoader", "inputs": {}},
        "text": text,
        "none": text | {"inputs": {"clip": ["model", 1], "text": ""}},
        "empty": {"class_type": "EmptyLatentImage", "inputs": {"width": 112, "height": 112, "batch_size": 1}},
        "sampler": {"class_type": "KSampler", "inputs": sampler},
        "decode": {"class_type": "VAEDecode", "inputs": {"samples": ["sampler", 0], "vae": ["model", 2]}},
        "save": {"class_type": "SaveImage", "inputs": {"images": ["decode", 0], "filename_prefix": "eight"}},
    }
    (workflow := study.folder / "eight_steps.json").write_text(json.dumps(graph))
    scorer = study.scorer("demo", guidance=1.0, patcher=with_lora(parts_of("demo")[0], eight), teacher=(EULER, 8))
    scores = {}
    for steps, asked in ((4, {}), (2, {"for_steps": 2})):
        settings = {"method": "shortcut", "workflow": str(workflow), "loras": str(eight), "saturation": 0} | asked
        scores[f"teacher {steps}"] = scorer.score(scorer.generator.solver(EULER, steps))
        scores[f"adapter {steps}"] = scorer.adapter(study.train(f"to_{steps}", settings)[0], (steps,))[str(steps)]
    return scores


CIFAR, SHORT = {"model": "cifar10", "method": "shortcut"}, {"steps": SHORT_RUN}
# Those that make the shipped adapters come first.
STUDIES: dict[str, Callable[[Study], Result]] = {
    "cifar10_flash": flash_in_stock_nodes,
    "cifar10_shortcut": partial(trained, shipped("cifar10_shortcut"), (4, 6, 8, 16, 32)),
    "demo_shortcut": partial(trained, shipped("shortcut"), (1, 2, 4, 6, 8, 16, 32)),
    "demo_flash": partial(trained, shipped("flash"), (1, 2, 4, 6, 8, 16, 32)),
    "teacher": teacher,
    "flash_seed_1": partial(trained, shipped("cifar10_flash") | {"seed": 1}, (4, 8)),
    "shortcut_seed_1": partial(trained, CIFAR | {"seed": 1}, (4, 8)),
    "repair": repair,
    "fewer_steps": fewer_steps,
    "one_step": partial(trained, CIFAR | {"for_steps": 1}, (1,)),
    "slider": slider,
    "short_seed_0": partial(trained, CIFAR | SHORT, (4,)),
    "short_seed_1": partial(trained, CIFAR | SHORT | {"seed": 1}, (4,)),
    "rate_low": partial(trained, CIFAR | SHORT, (4,), prepare=starting_at(BEST_RATE / 10)),
    "rate_high": partial(trained, CIFAR | SHORT, (4,), prepare=starting_at(BEST_RATE * 10)),
    "two_steps": partial(trained, CIFAR | {"for_steps": [2, 4]}, (2, 4)),
}
