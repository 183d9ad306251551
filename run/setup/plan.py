"""Captures a config's teacher, and resolves the config. This is the only place where it changes.

Later sources win: the teacher's defaults, those of `init`, a saved run's settings, and the keys that were given.
"""

from collections.abc import Iterator
from dataclasses import dataclass, fields, replace
from pathlib import Path
from typing import Any

import comfy.model_management
import torch

from ...errors import FewStepError
from ...host.capture.input_images import BLANK_SIDE
from ...host.capture.sampler import OTHER_PICTURES
from ...host.capture.shorthand import Source
from ...host.capture.teacher import Teacher
from ...host.models.loading import compute_dtype, find_file
from ...host.models.storage import is_quantised, needs_fp8
from ...training.config import FREE_ON_RESUME, LENGTH_KEYS, Config
from ...training.contract import TeacherPath
from ...training.objectives.steps import StepSettings
from ...training.rollouts import RolloutSettings
from ..storage.migration import meant_shift, model_digest
from ..storage.saves import SavedRun, find_save, require_same
from .prompt_defaults import prompt_defaults
from .warm_start import init_defaults

SLOW_RECIPE_STEPS = 4000
SQUARE_KEYS = {"resolution", "aspect_buckets"}
# Another value would be another run, so these come from the config and the graph each time, and are compared.
TEACHER_KEYS = {"shift", "negative_prompt", "sizes", "from_scratch", "targets"}
# An adapter's shift is above 0, and the logarithm of no shift is 0.
LEAST_SHIFT = 1e-9


@dataclass(frozen=True)
class Plan:
    config: Config
    """Complete: nothing changes it after this."""
    teacher: Teacher
    identity: dict[str, Any]
    """What a resumed run's teacher must share with its save."""
    saved: SavedRun
    user_set_keys: frozenset[str]
    """The keys that the user chose."""
    init: Path | None
    """The adapter to start from. A run that resumes no longer needs it."""
    dtype: torch.dtype
    """What the model computes in, which need not be what it is stored in."""

    @property
    def may_stop(self) -> bool:
        """Whether it ends by itself when it is good, or when a round gains nothing."""
        return not self.user_set_keys & LENGTH_KEYS

    @property
    def usual_guidance(self) -> float:
        return self.teacher.own.guidance


def plan_run(config: Config, steps: int | None = None) -> Plan:
    """`steps` is how many were measured to fit in `hours`."""
    user_set_keys, saved = frozenset(config.model_fields_set), find_save(config.folder)
    if config.sizes and (idle := sorted(user_set_keys & SQUARE_KEYS)):
        raise FewStepError(f"{idle[0]}: has no effect beside sizes. Remove the key.", key=idle[0])
    if {"steps", "hours"} <= user_set_keys:
        raise FewStepError("hours: it takes the place of steps. Keep one of the two.", key="hours")
    init = find_file("init", config.init, "loras") if config.init and not saved.path else None
    given, kept = config.given(saved.identity), _kept_settings(saved, config, steps)
    teacher = _capture(config, {key: kept[key] for key in ("task", "guidance") if key in kept} | given, init, saved)
    values = _defaults(teacher, config, saved) | (init_defaults(init) if init else {}) | kept | given
    config = _suited(config.resolved(values), teacher, user_set_keys)
    if config.steps < saved.step:
        raise FewStepError(f"steps: this run is already at step {saved.step}. Set steps to that or more.", key="steps")
    if isinstance(config.objective, RolloutSettings) and not teacher.rollout_sampler.keeps_seeds:
        teacher.notes.append(OTHER_PICTURES)
    model = teacher.patcher.model
    # A saved run has to keep what it began with.
    if problems := list(_problems(config, teacher, frozenset() if saved.path else user_set_keys)):
        raise FewStepError("\n".join(problems), key=problems[0].partition(":")[0])
    # A loader may insist on a precision of its own, and layers that do not cast their weights then compute in that.
    dtype = model.manual_cast_dtype or model.get_dtype()
    if model.manual_cast_dtype or config.from_scratch:
        dtype = compute_dtype(config.precision, dtype)
    shift = None if teacher.shift is None else max(teacher.shift, LEAST_SHIFT)
    identity = {"teacher": teacher.digest(), "shift": shift}
    require_same(saved, config, user_set_keys, identity | model_digest(saved.identity, config, teacher.files))
    return Plan(config, teacher, identity, saved, user_set_keys, init, dtype)


def _capture(config: Config, chosen: dict[str, Any], init: Path | None, saved: SavedRun) -> Teacher:
    """The teacher is given only the keys that were `chosen`, since it has its own value for the rest."""
    if config.from_scratch or config.method == "flow":
        # These learn the data, and no guided teacher.
        chosen.setdefault("guidance", (1.0, 1.0))
    chosen |= {"init": init and str(init), "precision": "fp32" if config.from_scratch else config.precision}
    teacher = Teacher(Source(**{each.name: chosen[each.name] for each in fields(Source) if each.name in chosen}))
    if config.shift and (meant := meant_shift(saved.identity, config.shift, teacher.shift)) != config.shift:
        return Teacher(replace(teacher.source, shift=meant))
    return teacher


def _defaults(teacher: Teacher, config: Config, saved: SavedRun) -> dict[str, Any]:
    family, network = teacher.family, teacher.patcher.model.diffusion_model
    defaults = {"resolution": family.resolution, "task": teacher.task} | family.defaults
    defaults["frames"] = 1 if teacher.is_users_graph else family.frames
    defaults |= {"negative_prompt": teacher.negative_prompt, "guidance": _guidance(teacher, config)}
    defaults["fp8_base"] = not config.from_scratch and needs_fp8(network, comfy.model_management.get_torch_device())
    # Without the graph's own picture, its size may be that of a blank one.
    is_sized = teacher.is_users_graph and (
        teacher.has_own_picture or teacher.size != (BLANK_SIDE, BLANK_SIDE) or teacher.task == "text"
    )
    if is_sized and not config.model_fields_set & SQUARE_KEYS and saved.identity.get("sizes") != []:
        defaults["sizes"] = [[max(16, side // 8 * 8) for side in teacher.size]]
    defaults |= prompt_defaults(teacher, config, is_resumed=saved.path is not None)
    if not isinstance(config.objective, StepSettings):
        defaults.setdefault("steps", SLOW_RECIPE_STEPS)
    if teacher.is_distilled:
        defaults.pop("for_steps", None)
    return defaults


def _suited(config: Config, teacher: Teacher, user_set_keys: frozenset[str]) -> Config:
    """With the recipe's settings as they apply to the teacher's own path."""
    asked = config.objective
    suited = asked.on(TeacherPath(teacher.levels, teacher.is_distilled))
    changes = {key: value for key, value in suited if value != getattr(asked, key)}
    if key := min(changes.keys() & user_set_keys - {"for_steps"}, default=None):
        kind = "is already distilled" if teacher.is_distilled else "stops before the picture is finished"
        raise FewStepError(f"{key}: does not apply to a teacher that {kind}. Remove the key.", key=key)
    return config.model_copy(update=changes)


def _guidance(teacher: Teacher, config: Config) -> tuple[float, float]:
    usual, family = teacher.own.guidance, teacher.family
    if usual <= 1 or teacher.is_distilled:
        return max(1, usual), max(1, usual)
    # A Flash student is not told the scale, so a wide range would only blur its target.
    is_known = config.method == "shortcut" and family.guidance and family.usual_guidance > 1
    low, high = family.guidance if is_known and family.guidance else (0.75 * usual, 1.25 * usual)
    return max(1, min(low, usual)), min(30, max(high, usual))


def _kept_settings(saved: SavedRun, config: Config, steps: int | None) -> dict[str, Any]:
    """A run keeps the defaults that it began with, whatever the pack's have become, but no key that was removed."""
    dropped = FREE_ON_RESUME | TEACHER_KEYS | saved.user_set_keys | {"hours"}
    kept = {key: value for key, value in saved.identity.items() if key not in dropped}
    if not steps and config.hours and (hours := saved.identity.get("hours")):
        steps = max(1, round(saved.identity["steps"] * config.hours / hours))
    return kept | {"steps": max(steps, saved.step)} if steps else kept


def _problems(config: Config, teacher: Teacher, user_set_keys: frozenset[str]) -> Iterator[str]:
    """Keys that do not suit this teacher or this machine."""
    family, model, (low, high) = teacher.family, teacher.patcher.model, config.guidance
    sides = {side for size in config.sizes or [(config.resolution,)] for side in size}
    if not family.takes_prompts and (config.data or high != 1):
        yield f"data: the {family.name} model takes no prompt, and needs neither data nor guidance. Remove them."
    if family.fixed_resolution and sides != {family.resolution}:
        yield f"resolution: the {family.name} model works at {family.resolution} only. Remove resolution and sizes."
    if teacher.is_users_graph and config.task == "text" != teacher.task and not teacher.has_own_picture:
        yield "task: with text, the graph needs its own picture. Put that in ComfyUI's input folder, or remove task."
    if "guidance" in user_set_keys and not low <= teacher.own.guidance <= high:
        yield "guidance: this graph's guider has no one scale to vary, and is learnt as it is. Remove the key."
    if "negative_prompt" in user_set_keys and config.negative_prompt and "caption_dropout" not in config.flat():
        if family.embeds_guidance and teacher.own.guider.cfg == 1:
            yield f"negative_prompt: has no effect on {family.name}, which reads none. Remove the key."
        if high == 1 and teacher.own.has_one_scale:
            yield "negative_prompt: has no effect at guidance 1. Remove the key, or raise guidance."
    if config.precision == "fp16" and torch.float16 not in model.model_config.supported_inference_dtypes:
        yield f"precision: {family.name} overflows in fp16, so ComfyUI never runs it so. Remove the key."
    if not 0 <= (teacher.shift or 0) <= 100:
        yield f"shift: an adapter for {family.name} cannot hold this one. Use one from 1 to 100."
    if config.from_scratch and config.offload not in ("auto", 0):
        yield "offload: only frozen weights can wait in system memory. Remove it or from_scratch."
    if config.fp8_base and is_quantised(model.diffusion_model):
        yield "fp8_base: this model's file is quantised already, and stays as it is. Set fp8_base: false."
    if config.fp8_base and comfy.model_management.get_torch_device().type == "mps":
        yield "fp8_base: Apple's GPU has no fp8. Set fp8_base: false."
