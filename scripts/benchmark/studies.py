"""The quality benchmark's runs. Each study trains what it needs and returns its scores, and needs no other."""

import json
import shutil
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from statistics import fmean
from typing import Any
from unittest.mock import patch

import comfy.sd
import torch
from built_in import parts_of, pictures
from fewstep.adapter_file import EMBEDDING_PREFIX
from fewstep.files import read_tensors, write_tensors
from fewstep.host.builtin import demo
from fewstep.host.builtin.cifar10_text import encode_prompts
from fewstep.host.models.families import family_of
from fewstep.host.sampling.solvers import EULER, Solver
from fewstep.run.curve import read_points
from fewstep.run.run import train
from fewstep.run.setup.builder import Run, open_run
from fewstep.run.storage.folder import RunFolder
from fewstep.samplers.noise import Stream
from fewstep.tensor_cache import TensorCache
from fewstep.training.config_file import build_config
from fewstep.training.contract import Condition, RealLatents
from fewstep.training.rollouts import RolloutPool, RolloutSettings
from fewstep.training.rounds import FIRST_ROUND
from PIL import Image
from text_teacher.captions import SETTINGS

from .baselines import as_dmd2, as_lcm
from .common import OUTPUT
from .obedience import subjects_seen
from .scoring import CONVERGED, SEED, TEST_PROMPTS, Scorer

Result = dict[str, Any]
Prepare = Callable[[Run], None]
TEXT = "cifar10_text"
TRAINING_PROMPTS = tuple((demo.FOLDER / "cifar10_text_prompts.txt").read_text("utf-8").splitlines())
SCORERS = {
    TEXT: Scorer(TEXT, 2 * len(TEST_PROMPTS), 5.0, TEST_PROMPTS),
    "cifar10": Scorer("cifar10", 200, 1.0, ("",)),
    "demo": Scorer("demo", 500, 2.0, tuple(demo.CLASSES)),
}
# By steps: the best of a search over ComfyUI's samplers, schedulers and first sigmas, on other seeds and prompts.
RIVALS = {
    TEXT: {4: Solver("deis", "beta"), 8: Solver("deis", "beta")},
    "cifar10": {4: Solver("gradient_estimation", "beta", 14.0), 8: Solver("gradient_estimation", "karras", 30.0)},
}
TRIGGER, TRIGGERED_SUBJECT = "zorbix", "a red car"
PLACES = [place for group in SETTINGS.values() for place in group]
SWEPT_RATES = (1e-3, 3e-3, 9e-3)
# Of each validation distance. SDXL's output in bf16 moves by about as much between two ways to batch it.
ROUNDING_NOISE = 0.05
# As any other model would train: without the loss that only this latent can have.
FASHION = {"model": "demo", "saturation": 0, "for_steps": [4, 8]}
LCM = {"method": "flash", "optimizer": "adamw", "lr": 1e-3, "dmd": 0, "placement": "even", "steps": 600}
ONE_STEP = {"model": "cifar10", "method": "shortcut", "for_steps": [1, 2, 4], "steps": 1280}
BASELINE_BATCHES = 80
PUBLISHED: dict[str, Any] = {"model": TEXT, "method": "flash", "targets": "paper", "placement": "even"}
# With no reuse, a run encodes the prompts of as many batches as it has updates.
PUBLISHED |= {"optimizer": "adamw", "rollout_reuse": 1}
DMD2 = {"dmd": 1, "dmd_power": 1, "colour": 0, "adversarial": 1, "discriminator_positions": [0.01, 0.25, 0.5, 0.75]}
# With the updates that take a CPU as long as a default Shortcut run, and the rates to try.
BASELINES: dict[str, tuple[Callable[[Run, RealLatents], None], dict[str, Any], tuple[float, ...]]] = {
    "LCM-LoRA": (as_lcm, {"dmd": 0, "steps": 640}, (1e-4, 3e-4, 1e-3)),
    "DMD2": (as_dmd2, DMD2 | {"steps": 96}, (1e-4, 3e-4, 1e-3)),
}


@dataclass(frozen=True)
class Study:
    name: str
    quick: bool
    resumes: bool = False

    @property
    def folder(self) -> Path:
        return OUTPUT / ("quick" if self.quick else "studies") / self.name

    def scorer(self, model: str, **changes: Any) -> Scorer:
        if self.quick:
            changes["count"] = 10 if model == "demo" else 3
        return replace(SCORERS[model], **changes)

    def counts(self, *counts: int) -> tuple[int, ...]:
        return counts[:1] if self.quick else counts

    def train(
        self, name: str, settings: dict[str, Any], prepare: Prepare = lambda _: None, rollouts: Path | None = None
    ) -> RunFolder:
        """A run as a user's, less its report. `prepare` may change it at the start of each round."""
        output = self.folder / name
        if not self.resumes:
            shutil.rmtree(output, ignore_errors=True)
        if self.quick:
            settings = settings | {"steps": 2, "batch_size": 1}

        @contextmanager
        def prepared(*arguments: Any, **options: Any) -> Iterator[Run]:
            with open_run(*arguments, **options) as run:
                if rollouts:
                    shutil.copytree(rollouts, RunFolder(output).rollouts, dirs_exist_ok=True)
                prepare(run)
                yield run

        with patch("fewstep.run.run.open_run", prepared):
            train(build_config(settings | {"output": str(output), "report_samples": 0, "preview_every": 0}))
        return RunFolder(output)


def as_anothers(adapter: Path, name: str) -> Path:
    """Its LoRA alone, with none of our metadata."""
    lora = {key: value for key, value in read_tensors(adapter).items() if not key.startswith(EMBEDDING_PREFIX)}
    write_tensors(path := adapter.with_name(f"{name}.safetensors"), lora, {})
    return path


def with_lora(model: Any, path: Path) -> Any:
    return comfy.sd.load_lora_for_models(model, None, read_tensors(path), 1, 0)[0]


def teacher(model: str, study: Study) -> Result:
    """Its own pictures and the plain samplers', by model calls."""
    scorer = study.scorer(model)
    setups = [scorer.generator.solver(solver, steps) for steps, solver in RIVALS[model].items()]
    rivals = {f"{each.steps * each.passes}": scorer.score(each) | {"name": each.settings} for each in setups}
    return {"own": scorer.score_of(scorer.converged), "rivals": rivals}


def unguided(study: Study) -> Result:
    scorer = study.scorer(TEXT)
    return scorer.score(replace(scorer, guidance=1.0).generator.solver(*CONVERGED[TEXT]))


def trained(
    settings: dict[str, Any], counts: tuple[int, ...], study: Study, prepare: Prepare = lambda _: None
) -> Result:
    folder = study.train("run", settings, prepare)
    scores = study.scorer(settings["model"]).adapter(folder.adapter, study.counts(*counts))
    return {"scores": scores, "end": read_points(folder)[-1]}


def headline_run(study: Study) -> Result:
    """Also each earlier round, the ends of the guidance range, and the prompts that it trained on."""
    result, folder = trained({"model": TEXT, "method": "shortcut"}, (2, 3, 4, 8, 16), study), study.folder / "run"
    scorer, (*earlier, last) = study.scorer(TEXT), RunFolder(folder).results()
    result["rounds"] = {path.stem[-7:].lstrip("0"): scorer.adapter(path, (4,))["4"] for path in earlier}
    ends = {f"{scale:g}": study.scorer(TEXT, guidance=scale, count=32) for scale in (3.0, 7.0)}
    result["slider"] = {scale: each.adapter(last, study.counts(2, 4, 8, 16)) for scale, each in ends.items()}
    with open_run(build_config({"model": TEXT, "method": "shortcut", "output": str(folder)})) as run:
        seen = dict.fromkeys(
            run.data.dataset.caption(item) for batch in range(16) for item in run.data.order.items(batch)
        )
    result["seen"] = study.scorer(TEXT, prompts=tuple(seen), count=len(seen)).adapter(last, (4,))["4"]
    return result


def flash_run(study: Study) -> Result:
    """Also as a plain LoRA under the stock `lcm`, which takes every step that it is asked for."""
    result = trained({"model": TEXT, "method": "flash"}, (4,), study)
    plain = as_anothers(RunFolder(study.folder / "run").adapter, "plain")
    return result | {"plain": study.scorer(TEXT).adapter(plain, study.counts(4, 8, 32))}


def with_rounding_noise(run: Run) -> None:
    controller, stream = run.trainer.controller, Stream("rounding")
    compare = controller.validation.compare

    def noisy(corrections: Any) -> Iterator[tuple[torch.Tensor, torch.Tensor]]:
        for found, wanted in compare(corrections):
            factors = 1 + ROUNDING_NOISE * stream.normal((len(found), *[1] * (found.ndim - 1)), found.device)
            yield wanted + factors * (found - wanted), wanted

    controller.validation = replace(controller.validation, compare=noisy)


def sweep(model: str, study: Study) -> Result:
    """The first round at fixed rates, and at the run's own choice. All replay the same rollouts."""
    settings, scorer = {"model": model, "method": "shortcut", "steps": FIRST_ROUND}, study.scorer(model)
    first = study.train("own", settings)

    def again(name: str, changes: dict[str, float], prepare: Prepare = lambda _: None) -> RunFolder:
        return study.train(name, settings | changes, prepare, rollouts=first.rollouts)

    folders = {"own": first, "noisy": again("noisy", {}, with_rounding_noise)}
    folders |= {f"{rate:g}": again(f"{rate:g}", {"lr": rate}) for rate in SWEPT_RATES}
    return {name: scorer.adapter(folder.adapter, (4,))["4"] for name, folder in folders.items()}


def teacher_pictures(run: Run, study: Study) -> RealLatents:
    """As many as a default run learns from. The published recipes take a dataset, so these cost them no time."""
    config, store = run.plan.config, TensorCache(study.folder.with_name("teacher_pictures"))
    pool = RolloutPool(run.net, RolloutSettings.model_validate({}), run.batches, config.seed, config.guidance, store)
    rollouts = [pool.get(number) for number in range(min(config.steps, BASELINE_BATCHES))]

    def real(step: int) -> tuple[torch.Tensor, Sequence[Condition]]:
        rollout = rollouts[step % len(rollouts)]
        return rollout.end, rollout.conditions

    return real


def baseline(name: str, study: Study) -> Result:
    """The rate is chosen at a quarter of the length, on other seeds and prompts."""
    convert, changes, rates = BASELINES[name]
    settings = PUBLISHED | changes
    scorer = study.scorer(TEXT, prompts=TRAINING_PROMPTS[-64:], count=64, seed=2 * SEED)

    def prepare(run: Run) -> None:
        convert(run, teacher_pictures(run, study))

    def kid_at(rate: float) -> list[float]:
        folder = study.train(f"{rate:g}", settings | {"lr": rate, "steps": changes["steps"] // 4}, prepare)
        return scorer.adapter(folder.adapter, (4,))["4"]["kid"]

    tried = {rate: kid_at(rate) for rate in rates}
    best = min(tried, key=tried.__getitem__)
    return trained(settings | {"lr": best}, (4,), study, prepare) | {"rate": best, "tried": tried}


def fashion(study: Study) -> Result:
    shortcut = study.train("shortcut", FASHION | {"method": "shortcut", "for_steps": [2, 3, 4, 8]})
    narrow = study.train("narrow", FASHION | {"method": "shortcut"})
    flash, usual = study.train("flash", FASHION | {"method": "flash"}), study.scorer("demo")
    counts = study.counts(2, 4, 8, 16)
    rows = {"Teacher, Euler with CFG": {str(n): usual.score(usual.generator.solver(EULER, n)) for n in counts}}
    for scale in (1.0, 2.0, 4.0):
        rows[f"Shortcut, guidance {scale:g}"] = study.scorer("demo", guidance=scale).adapter(shortcut.adapter, counts)
    rows["Shortcut, `for_steps: [4, 8]`"] = usual.adapter(narrow.adapter, study.counts(4, 8, 16))
    return rows | {"Flash, `for_steps: [4, 8]`": usual.adapter(flash.adapter, study.counts(4, 8, 16))}


def repair(study: Study) -> Result:
    """The fine-tune draws dark garments on white. The LCM-LoRA is the base model's."""
    base, data = study.scorer("demo"), study.folder / "pictures"
    data.mkdir(parents=True, exist_ok=True)
    drawn = pictures(replace(base.generator, seed=0).own(), base.count)
    for number, picture in enumerate(drawn):
        Image.fromarray((255 - picture).numpy()).save(data / f"{number}.png")
        (data / f"{number}.txt").write_text(demo.CLASSES[number * len(demo.CLASSES) // len(drawn)])
    tuned = study.train("look", {"method": "flow", "model": "demo", "data": str(data), "lr": 3e-3, "steps": 600})
    look = as_anothers(tuned.adapter, "look")
    lcm = as_anothers(study.train("lcm", FASHION | LCM, as_lcm).adapter, "lcm")
    changes = {"patcher": with_lora(parts_of("demo")[0], look), "teacher": (EULER, 64), "is_inverted": True}
    scorer = study.scorer("demo", **changes)
    scores = {"lcm": scorer.adapter(lcm, (4,))["4"]}
    for method in ("shortcut", "flash"):
        for start, init in (("fresh", {}), ("repaired", {"init": str(lcm)})):
            settings = FASHION | {"method": method, "loras": str(look), "steps": 150} | init
            scores[f"{method} {start}"] = scorer.adapter(study.train(f"{method}_{start}", settings).adapter, (4,))["4"]
    return scores


def _without_step_inputs(run: Run) -> None:
    """Leaves a plain LoRA for Euler, as Lightning is."""
    assert run.trainer.learnt
    run.trainer.learnt.weights.data.zero_()
    weights = [weight for name, weight in run.net.trainable("student").items() if name.startswith(EMBEDDING_PREFIX)]
    for weight in (*weights, run.trainer.learnt.weights):
        weight.register_hook(torch.zeros_like)


def write_graph(folder: Path, model: str, prompt: str, solver: Solver, steps: int, cfg: float) -> Path:
    side = family_of(parts_of(model)[0]).resolution
    text = {"class_type": "CLIPTextEncode", "inputs": {"clip": ["model", 1], "text": prompt}}
    sampler = {"seed": 0, "steps": steps, "cfg": cfg, "sampler_name": solver.sampler, "scheduler": solver.scheduler}
    sampler |= {"model": ["model", 0], "positive": ["text", 0], "negative": ["none", 0], "latent_image": ["empty", 0]}
    graph = {
        "model": {"class_type": "FewStepDemoLoader", "inputs": {} if model == "demo" else {"model": model}},
        "text": text,
        "none": text | {"inputs": {"clip": ["model", 1], "text": ""}},
        "empty": {"class_type": "EmptyLatentImage", "inputs": {"width": side, "height": side, "batch_size": 1}},
        "sampler": {"class_type": "KSampler", "inputs": sampler | {"denoise": 1.0}},
        "decode": {"class_type": "VAEDecode", "inputs": {"samples": ["sampler", 0], "vae": ["model", 2]}},
        "save": {"class_type": "SaveImage", "inputs": {"images": ["decode", 0], "filename_prefix": "study"}},
    }
    (path := folder / "graph.json").write_text(json.dumps(graph))
    return path


def write_trigger_lora(folder: Path) -> Path:
    """In closed form: it detects the trigger, and moves the prompt to where it would be with the subject's words."""
    prompts = [*TRAINING_PROMPTS, *PLACES]
    plain, triggered = (encode_prompts([start + each for each in prompts]) for start in ("", f"{TRIGGER}, "))
    vectors, is_triggered = torch.cat([plain, triggered]), torch.arange(2 * len(prompts)) >= len(prompts)
    down = torch.linalg.solve(vectors.T @ vectors + torch.eye(vectors.shape[1]), vectors.T @ is_triggered.float())
    subject = (encode_prompts([f"{TRIGGERED_SUBJECT} {each}" for each in PLACES]) - triggered[-len(PLACES) :]).mean(0)
    up = parts_of(TEXT)[0].model.diffusion_model.prompt_in.weight @ subject
    folder.mkdir(parents=True, exist_ok=True)
    halves = {"lora_A": down[None], "lora_B": up[:, None]}
    lora = {f"diffusion_model.prompt_in.{name}.weight": half.contiguous() for name, half in halves.items()}
    write_tensors(path := folder / "my_subject.safetensors", lora, {})
    return path


def trigger(study: Study) -> Result:
    """The first round of a run that is given only a graph, whose LoRA makes a made-up word draw one subject."""
    lora, (solver, steps) = write_trigger_lora(study.folder), CONVERGED[TEXT]
    graph = write_graph(study.folder, TEXT, f"{TRIGGER}, in a park", solver, steps, 5.0)
    run = study.train("run", {"method": "shortcut", "workflow": str(graph), "loras": str(lora), "steps": FIRST_ROUND})
    model = with_lora(parts_of(TEXT)[0], lora)

    def obeyed(start: str, is_student: bool) -> float:
        generator = study.scorer(TEXT, patcher=model, prompts=tuple(start + place for place in PLACES)).generator
        setup = generator.adapter(run.adapter, [4], "Adapter")[0] if is_student else generator.solver(solver, steps)
        zoom = generator.vae.zoom
        drawn = pictures(setup, 3 if study.quick else 2 * len(PLACES))[:, ::zoom, ::zoom]
        # At 32 pixels the classifier takes many cars for trucks.
        return fmean(subject in ("car", "truck") for subject in subjects_seen(drawn))

    return {
        "Teacher, with the trigger": obeyed(f"{TRIGGER}, ", False),
        "Shortcut, with the trigger": obeyed(f"{TRIGGER}, ", True),
        "Shortcut, without it": obeyed("", True),
    }


def fewer_steps(study: Study) -> Result:
    settings = FASHION | {"method": "shortcut", "for_steps": 8, "guidance": 2}
    eight = as_anothers(study.train("eight", settings, _without_step_inputs).adapter, "eight")
    workflow = write_graph(study.folder, "demo", "bag", EULER, 8, 1.0)
    scorer = study.scorer("demo", guidance=1.0, patcher=with_lora(parts_of("demo")[0], eight), teacher=(EULER, 8))
    scores = {}
    for steps, asked in ((4, {}), (2, {"for_steps": 2})):
        settings = {"method": "shortcut", "workflow": str(workflow), "loras": str(eight), "saturation": 0} | asked
        scores[f"teacher {steps}"] = scorer.score(scorer.generator.solver(EULER, steps))
        scores[f"adapter {steps}"] = scorer.adapter(study.train(f"to_{steps}", settings).adapter, (steps,))[str(steps)]
    return scores


STUDIES: dict[str, Callable[[Study], Result]] = {
    "text_shortcut": headline_run,
    "text_shortcut_seed_1": partial(trained, {"model": TEXT, "method": "shortcut", "seed": 1}, (2, 3, 4, 8, 16)),
    "text_flash": flash_run,
    "text_flash_seed_1": partial(trained, {"model": TEXT, "method": "flash", "seed": 1}, (4,)),
    "text_lcm": partial(baseline, "LCM-LoRA"),
    "text_dmd2": partial(baseline, "DMD2"),
    "text_teacher": partial(teacher, TEXT),
    "text_unguided": unguided,
    "plain_shortcut": partial(trained, {"model": "cifar10", "method": "shortcut"}, (2, 3, 4, 8)),
    "plain_shortcut_seed_1": partial(trained, {"model": "cifar10", "method": "shortcut", "seed": 1}, (2, 3, 4, 8)),
    "plain_flash": partial(trained, {"model": "cifar10", "method": "flash"}, (4,)),
    "plain_one_step": partial(trained, ONE_STEP, (1, 2, 4)),
    "plain_teacher": partial(teacher, "cifar10"),
    **{f"rates_{model}": partial(sweep, model) for model in SCORERS},
    "trigger": trigger,
    "fashion": fashion,
    "repair": repair,
    "fewer_steps": fewer_steps,
}
