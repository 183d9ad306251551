"""Reads and shifts a ComfyUI model's noise schedule."""

import copy
from typing import Any

import comfy.model_sampling

from ...errors import FewStepError
from ...samplers.placement import Placement
from ...samplers.schedule import Schedule


def schedule_of(sampling: Any) -> Schedule:
    return Schedule.from_sigmas(sampling.sigmas, is_flow=isinstance(sampling, comfy.model_sampling.CONST))


def placement_for(sampling: Any) -> Placement:
    # ComfyUI's v and EDM classes inherit from its epsilon one.
    predicts_noise = type(sampling).calculate_denoised is comfy.model_sampling.EPS.calculate_denoised
    return Placement.for_model(schedule_of(sampling), predicts_noise)


def shifted(sampling: Any, shift: float) -> Any:
    """`shift` means what it does in the model's ModelSampling node: for Flux and Qwen-Image it is a logarithm."""
    if not isinstance(sampling, comfy.model_sampling.CONST):
        raise FewStepError("shift: only flow models have one. Remove the key.")
    sampling = copy.deepcopy(sampling)
    multiplier = {"multiplier": sampling.multiplier} if hasattr(sampling, "multiplier") else {}
    sampling.set_parameters(shift=shift, **multiplier)
    return sampling
