"""An accelerator LoRA in a graph is part of the teacher or the start of the student, and never both."""

from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path

import comfy.samplers
import torch

from ...errors import FewStepError
from ..models.example import Example
from ..models.families import Family, accelerator_sampler
from ..models.loading import quick_digest

# At up to this many steps for a whole picture, and up to this cfg, the teacher is taken to be distilled already.
FEW_STEPS, LOW_CFG = 10.5, 2.0


def is_few_step(example: Example) -> bool:
    first, last = example.span
    return len(example.sigmas) - 1 <= FEW_STEPS * (first - last) and example.cfg <= LOW_CFG


def unaccelerated(example: Example, family: Family) -> Example:
    """Without its accelerator, a model needs its usual steps and guidance over the same stretch."""
    schedule, (first, last) = example.schedule, example.span
    sigmas = schedule.to_sigma(schedule.level(torch.linspace(first, last, Family.steps + 1))).float()
    example = replace(example, sampler=comfy.samplers.sampler_object("euler"), sigmas=sigmas)
    return example.at_guidance(max(example.guidance, family.usual_guidance))


def was_skipped(skipped: list[str], start: Path | None) -> bool:
    return any(accelerator_sampler(name) or (start and name.endswith(start.name)) for name in skipped)


def choices(loras: Mapping[Path, bool], start: Path | None, is_distilled: bool) -> list[str]:
    """Notes on learning with or without an accelerator. `loras` tells if each came from the config, not the graph."""
    notes = []
    for path, is_typed in loras.items():
        own_look = f"For your look without it, {'take it out of loras' if is_typed else f'set skip: [{path.name}]'}."
        if start and quick_digest(path) == quick_digest(start):
            raise FewStepError(
                f"init: {path.name} is also in the teacher, and cannot be both. {own_look} "
                "For fewer steps with it, remove init.",
                key="init",
            )
        if is_distilled and accelerator_sampler(path.name):
            notes.append(f"This learns fewer steps with {path.name}. {own_look}")
    return notes
