"""Draws with a built-in model as `fewstep sample` does, for the scripts and the tests."""

from collections.abc import Sequence
from functools import cache
from pathlib import Path
from typing import Any

import torch
from fewstep.evaluation.judge import SamplerSetup
from fewstep.host.builtin import catalog, demo
from fewstep.host.models.families import family_of
from fewstep.host.sampling.drawing import ImageGenerator
from fewstep.host.sampling.prompted import prompted_generator
from torch import Tensor

TEACHER_STEPS = 32


@cache
def parts_of(model: str) -> tuple[Any, Any, Any]:
    built_in = catalog.by_name(model, torch.float32, from_scratch=False)
    assert built_in
    return built_in.load()


def generator_of(model: str, prompts: Sequence[str], seed: int = 0, guidance: float | None = None) -> ImageGenerator:
    family = family_of(parts_of(model)[0])
    size, guidance = (family.resolution,) * 2, guidance or family.usual_guidance
    return prompted_generator(*parts_of(model), prompts, guidance=guidance, size=size, steps=TEACHER_STEPS, seed=seed)


def student(generator: ImageGenerator, adapter: Path | str, steps: int) -> SamplerSetup:
    """`adapter` is a path, or the name of a shipped one."""
    return generator.adapter(demo.FOLDER / adapter, [steps], "Adapter")[0]


def pictures(setup: SamplerSetup, count: int) -> Tensor:
    """All of the first prompt's, then the next one's."""
    return torch.cat([batch.pictures[:, 0] for batch in setup.draw(count)])
