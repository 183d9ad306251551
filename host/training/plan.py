"""Finds a config's files, and completes it with the defaults of their family. Loads no weights."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ...errors import FewStepError
from ...training.config import Config
from ...training.data.sources import DEFAULT_PROMPTS
from ..models import demo
from ..models.families import Family
from ..models.loading import ModelFiles, find_file


@dataclass(frozen=True)
class Plan:
    config: Config
    """Complete: nothing changes it after this."""
    family: Family
    files: ModelFiles
    control: Path | None

    @property
    def usual_guidance(self) -> float:
        low, high = self.config.guidance
        return self.family.usual_guidance if low <= self.family.usual_guidance <= high else (low + high) / 2


def family_defaults(family: Family, config: Config) -> dict[str, Any]:
    defaults: dict[str, Any] = {"resolution": family.resolution} | family.defaults
    if family.takes_prompts:
        defaults["data"] = str(demo.FOLDER / family.own_prompts if family.own_prompts else DEFAULT_PROMPTS)
    if config.from_scratch:
        defaults |= {"guidance": 1, "fp8_base": False}
    elif config.method == "shortcut":
        defaults["guidance"] = family.guidance
    elif config.method == "flash" and family.usual_guidance > 1:
        # A Flash student is not told the scale, so a wide range would only blur its target.
        defaults["guidance"] = (0.75 * family.usual_guidance, 1.25 * family.usual_guidance)
    return defaults


def plan_run(config: Config, files: ModelFiles | None = None) -> Plan:
    files = files or ModelFiles.find(config.model, config.text_encoder, config.vae, config.from_scratch)
    control = find_file("control", config.control, "controlnet") if config.control else None
    family = files.peek_family(for_training=True)
    config = config.with_defaults(family_defaults(family, config))
    if not family.takes_prompts and (config.data or config.guidance != (1, 1)):
        raise FewStepError(f"data, guidance: the {family.name} model takes no prompt, and needs neither. Remove them.")
    if config.frames > 1 and not family.is_video:
        raise FewStepError(f"frames: {family.name} is not a video model. Remove the key.")
    if (config.frames - 1) % (step := family.time_scale):
        raise FewStepError(f"frames: must be 1, {step + 1}, {2 * step + 1}, ... ({step}n + 1), not {config.frames}.")
    if family.fixed_resolution and config.resolution != family.resolution:
        raise FewStepError(f"resolution: the {family.name} model works at {family.resolution} only. Remove the key.")
    return Plan(config, family, files, control)
