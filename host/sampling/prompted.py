"""Text-to-image Examples from a loaded model and CLIP, as a stock graph would make them."""

from collections.abc import Sequence
from functools import lru_cache
from typing import Any

import comfy.sample
import comfy.samplers
import torch
from comfy_extras.nodes_lumina2 import CLIPTextEncodeLumina2

from ...errors import FewStepError
from ..models.example import Example
from ..models.families import family_of
from .drawing import ImageGenerator
from .solvers import EULER, Solver

KEPT_PROMPTS = 64


def prompted_generator(
    model: Any, clip: Any, vae: Any, prompts: Sequence[str], *, guidance: float, size: Sequence[int], steps: int,
    seed: int, negative: str = "", solver: Solver = EULER,
) -> ImageGenerator:  # fmt: skip
    if not 1 <= guidance <= 30:
        raise FewStepError(f"The guidance must be from 1 to 30, not {guidance:g}.")
    family, (width, height) = family_of(model), (side // vae.spacial_compression_encode() for side in size)
    latent = comfy.sample.fix_empty_latent_channels(model, torch.zeros(1, 4, height, width))
    sigmas = comfy.samplers.KSampler(model, steps, "cpu", solver.sampler, solver.scheduler).sigmas
    sampler = comfy.samplers.sampler_object(solver.sampler)
    system = CLIPTextEncodeLumina2.SYSTEM_PROMPT.get(family.system_prompt)
    prefix = f"{system} <Prompt Start> " if system else ""
    unwanted = clip.encode_from_tokens_scheduled(clip.tokenize(negative))

    @lru_cache(KEPT_PROMPTS)
    def example(number: int) -> Example:
        guider = comfy.samplers.CFGGuider(model)
        guider.set_conds(clip.encode_from_tokens_scheduled(clip.tokenize(prefix + prompts[number])), unwanted)
        return Example(guider, latent, None, sampler, sigmas).at_guidance(guidance)

    return ImageGenerator(prompts, example, vae, seed)
