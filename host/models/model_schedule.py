"""Reads and shifts a ComfyUI model's noise schedule."""

import copy
import math
from collections.abc import Sequence
from typing import Any

import comfy.model_sampling

from ...adapter_file import Method
from ...errors import FewStepError
from ...samplers.placement import Placement
from ...samplers.schedule import Schedule
from .families import Family

PREDICTIONS = {"EPS": "eps", "V_PREDICTION": "v", "CONST": "flow"}
# A schedule with zero terminal SNR has a top sigma of 4,519 in ComfyUI. The usual ones stay under 200.
ZERO_SNR_SIGMA = 2000


def schedule_of(sampling: Any) -> Schedule:
    is_flow = isinstance(sampling, comfy.model_sampling.CONST)
    return Schedule.from_sigmas(sampling.sigmas, is_flow, getattr(sampling, "noise_scale", 1.0) if is_flow else 1.0)


def placement_for(sampling: Any, method: Method, counts: Sequence[int] = ()) -> Placement:
    # ComfyUI's v and EDM classes inherit from its epsilon one.
    predicts_noise = type(sampling).calculate_denoised is comfy.model_sampling.EPS.calculate_denoised
    return Placement.for_model(schedule_of(sampling), predicts_noise, method != "flash", counts)


def prediction_type(sampling: Any) -> str:
    """What the network outputs: eps, v, edm, flow, x0 and so on. A top of pure noise adds "with zero terminal SNR"."""
    # ComfyUI's classes inherit from one another, so the nearest that defines the conversion is the true one.
    owner = next(kind.__name__ for kind in type(sampling).__mro__ if "calculate_denoised" in vars(kind))
    name = PREDICTIONS.get(owner, owner.lower())
    if isinstance(sampling, comfy.model_sampling.ModelSamplingContinuousEDM):
        return name if name == "edm" else f"{name} on the EDM schedule"
    return f"{name} with zero terminal SNR" if float(sampling.sigma_max) > ZERO_SNR_SIGMA else name


def own_shift(sampling: Any, family: Family, typed: float) -> float:
    """The `shift` key, which means what it does in the family's templates, in the units of `shifted`."""
    return math.log(typed) if family.linear_shift and _is_logarithmic(sampling) else typed


def shift_between(sampling: Any, patched: Any) -> float | None:
    """What `shifted` needs to turn `sampling` into the schedule of a ModelSampling node, if both are flows."""
    if patched is sampling or not all(
        hasattr(each, "shift") and schedule_of(each).is_flow for each in (sampling, patched)
    ):
        return None
    if _is_logarithmic(sampling) == _is_logarithmic(patched):
        return patched.shift
    return math.log(patched.shift) if _is_logarithmic(sampling) else math.exp(patched.shift)


def shift_label(sampling: Any) -> str:
    if not (schedule_of(sampling).is_flow and hasattr(sampling, "shift")):
        return f"top sigma {float(sampling.sigma_max):.1f}"
    if _is_logarithmic(sampling):
        return f"shift {math.exp(sampling.shift):.3g} ({sampling.shift:.3g} in ModelSamplingFlux)"
    return f"shift {sampling.shift:.3g}"


def _is_logarithmic(sampling: Any) -> bool:
    return isinstance(sampling, comfy.model_sampling.ModelSamplingFlux)


def shifted(sampling: Any, shift: float) -> Any:
    """`shift` is in the schedule's own units, which adapters record: for Flux, Chroma and Qwen-Image a logarithm."""
    if not isinstance(sampling, comfy.model_sampling.CONST):
        raise FewStepError("shift: only flow models have one. Remove the key.")
    sampling = copy.deepcopy(sampling)
    multiplier = {"multiplier": sampling.multiplier} if hasattr(sampling, "multiplier") else {}
    sampling.set_parameters(shift=shift, **multiplier)
    return sampling
