"""Finds a config's files, and completes it with the defaults of their family. Loads no weights."""

import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ...errors import FewStepError
from ...training.config import FREE_ON_RESUME, Config
from ...training.data.sources import DEFAULT_PROMPTS
from ...training.objectives.distillation import DistillationSettings
from ...training.optimizers import distillation_lr
from ...training.saves import SavedRun, find_save
from ...training.teacher import RolloutSettings
from ..models import demo
from ..models.families import Family
from ..models.loading import ModelFiles, find_file
from ..models.teacher import Teacher
from ..models.workflow import Workflow, open_workflow
from .warm_start import init_defaults

SQUARE_KEYS = {"resolution", "aspect_buckets"}
TEACHER_KEYS = {"loras", "clip_skip", "shift", "negative_prompt", "sizes", "from_scratch", "targets"}


@dataclass(frozen=True)
class Plan:
    config: Config
    """Complete: nothing changes it after this."""
    family: Family
    files: Teacher
    control: Path | None
    saved: SavedRun
    typed: frozenset[str]
    """The keys that the user chose."""
    init: Path | None
    """The adapter to start from. A run that resumes no longer needs it."""

    @property
    def usual_guidance(self) -> float:
        low, high = self.config.guidance
        return self.family.usual_guidance if low <= self.family.usual_guidance <= high else (low + high) / 2


def family_defaults(family: Family, config: Config) -> dict[str, Any]:
    defaults: dict[str, Any] = {"resolution": family.resolution} | family.defaults
    if config.optimizer == "muon" and isinstance(config.objective, DistillationSettings):
        defaults.setdefault("lr", distillation_lr(config.steps))
    if isinstance(settings := config.objective, RolloutSettings) and "accumulation" not in family.defaults:
        # A large model's rollouts are large, so its window holds as many single images as a small one's holds batches.
        defaults["rollout_window"] = max(1, settings.live_rollouts // Config.model_fields["accumulation"].default)
    if family.takes_prompts:
        defaults["data"] = str(demo.FOLDER / family.own_prompts if family.own_prompts else DEFAULT_PROMPTS)
    if config.from_scratch:
        defaults |= {"guidance": 1, "fp8_base": False}
    elif config.method == "shortcut":
        defaults["guidance"] = family.guidance
    elif config.method == "flash" and family.usual_guidance > 1:
        # A Flash student is not told the scale, so a wide range would only blur its target.
        defaults["guidance"] = (max(1, 0.75 * family.usual_guidance), min(30, 1.25 * family.usual_guidance))
    return defaults


def workflow_defaults(workflow: Workflow, config: Config) -> dict[str, Any]:
    defaults: dict[str, Any] = {"negative_prompt": workflow.negative_prompt}
    if workflow.size and not config.model_fields_set & SQUARE_KEYS:
        defaults["sizes"] = [workflow.size]
    return defaults


def _kept_settings(saved: SavedRun, config: Config) -> dict[str, Any]:
    """A run keeps the defaults that it began with, whatever the pack's have become, but no key that was removed.

    Another teacher is another run, though.
    """
    dropped = FREE_ON_RESUME | TEACHER_KEYS | saved.typed | {"hours"}
    kept = {key: value for key, value in saved.identity.items() if key not in dropped}
    if config.hours and (hours := saved.identity.get("hours")):
        kept["steps"] = max(1, saved.step, round(saved.identity["steps"] * config.hours / hours))
    return kept


def plan_run(config: Config, files: ModelFiles | None = None, steps: int | None = None) -> Plan:
    """`files` take the place of those that the config names. `steps` is how many were measured to fit in `hours`."""
    keys = config.model, config.workflow, config.text_encoder, config.vae, config.from_scratch
    workflow = Workflow(Teacher.of(files)) if files else open_workflow(*keys)
    teacher = workflow.teacher.styled(config.loras, config.clip_skip)
    control = find_file("control", config.control, "controlnet") if config.control else None
    family, typed = workflow.family(for_training=True), frozenset(config.model_fields_set)
    if config.sizes and (idle := sorted(typed & SQUARE_KEYS)):
        raise FewStepError(f"{idle[0]}: has no effect beside sizes. Remove the key.")
    if {"steps", "hours"} <= typed:
        raise FewStepError("hours: it takes the place of steps. Keep one of the two.")
    saved = find_save(config.folder)
    init = find_file("init", config.init, "loras") if config.init and not saved.path else None
    kept = (init_defaults(init) if init else {}) | _kept_settings(saved, config)
    if steps:
        config = config.model_copy(update={"steps": max(steps, saved.step)})
    if workflow.cfg is not None:
        kept.pop("guidance", None)
    config = config.with_defaults(family_defaults(family, config) | kept | workflow_defaults(workflow, config))
    if config.steps < saved.step:
        raise FewStepError(f"steps: this run is already at step {saved.step}. Set steps to that or more.")
    _require_suits_family(config, family)
    # A saved run has to keep the negative prompt that it began with.
    if "negative_prompt" in typed and not saved.path:
        _require_negative_acts(config, family)
    if config.check_teacher and family.experts and (path := teacher.files.model):
        _require_whole_schedule(path, family.experts)
    return Plan(config, family, teacher, control, saved, typed, init)


def _require_negative_acts(config: Config, family: Family) -> None:
    if not config.negative_prompt or "caption_dropout" in config.flat():
        return
    if family.embeds_guidance:
        raise FewStepError(f"negative_prompt: has no effect on {family.name}, which reads none. Remove the key.")
    if config.guidance == (1, 1):
        raise FewStepError("negative_prompt: has no effect at guidance 1. Remove the key, or raise guidance.")


def _require_whole_schedule(path: Path, experts: str) -> None:
    if re.search(experts, path.name, re.IGNORECASE):
        raise FewStepError(
            f"model: {path.name} is named as one expert of two, each of which knows only part of the schedule. "
            "Use a model that is one file. If this is one, set check_teacher: false."
        )


def _require_suits_family(config: Config, family: Family) -> None:
    if not family.takes_prompts and (config.data or config.guidance != (1, 1)):
        raise FewStepError(f"data, guidance: the {family.name} model takes no prompt, and needs neither. Remove them.")
    if config.frames > 1 and not family.is_video:
        raise FewStepError(f"frames: {family.name} is not a video model. Remove the key.")
    if (config.frames - 1) % (step := family.time_scale):
        raise FewStepError(f"frames: must be 1, {step + 1}, {2 * step + 1}, ... ({step}n + 1), not {config.frames}.")
    if family.fixed_resolution and config.resolution != family.resolution:
        raise FewStepError(f"resolution: the {family.name} model works at {family.resolution} only. Remove the key.")
    for width, height in config.sizes:
        if family.fixed_resolution and not width == height == family.resolution:
            raise FewStepError(f"sizes: the {family.name} model works at {family.resolution} only. Remove the key.")
        if width % family.latent_scale or height % family.latent_scale:
            raise FewStepError(f"sizes: {family.name} needs multiples of {family.latent_scale}, not {width}x{height}.")
    if config.task == "edit" and not family.takes_references:
        raise FewStepError(
            f"task: {family.name} takes no reference picture. Edit needs Flux Kontext, Flux.2 or Qwen-Image-Edit."
        )
