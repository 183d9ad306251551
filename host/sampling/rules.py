"""The settings under which one of our adapters gives the right picture, and the cure for the others."""

import math
from collections.abc import Callable
from typing import Any

import comfy.k_diffusion.sampling
from comfy.patcher_extension import WrappersMP
from torch import Tensor

from ...adapter_file import AdapterInfo
from ...errors import FewStepError
from ...samplers.schedule import Schedule
from ..models.step_hook import takes_guidance
from .passes import OwnSampler, Pass, end_positions, is_plain_model, span_positions

STOCK_SAMPLERS = {"flash": "lcm", "shortcut": "euler"}
# An empty latent must start at this share of the highest noise level or above.
LEAST_START = 0.9
# How far a sampling may go beyond the trained span, as a share of the schedule.
SPAN_MARGIN = 0.1
NEEDS_FULL_NOISE = "cannot fill an empty latent from part of the noise: set denoise to 1, or connect a picture."
READS_NEGATIVE = "disable_cfg1_optimization"
ATTENTION_PATCHES = "attn1_output_patch"


def uses_cfg(guider: Any) -> bool:
    return any(not math.isclose(getattr(guider, name, 1), 1) for name in ("cfg", "cfg1", "cfg2"))


def starts_from_noise(info: AdapterInfo | None, schedule: Schedule, sigmas: Tensor) -> bool:
    """Whether these sigmas are meant for a whole picture, and not for a denoise well under 1."""
    levels, top = schedule.path_of(sigmas), schedule.levels[-1]
    if info and info.method == "flash":
        top = info.placement.call_level(top, top)
    first, second = schedule.position(levels[:2]).tolist()
    # ddim_uniform starts just under a step below the top, and kl_optimal's single step starts at NaN.
    return first + (first - second) > 1.0005 or not levels[0] < LEAST_START * top


def problem_with(
    info: AdapterInfo, schedule: Schedule, guider: Any, sampler: Any, sigmas: Tensor, is_empty: bool
) -> str | None:
    """Why the adapter cannot serve this pass, as the rest of a sentence that starts with its name."""
    (high, low), (start, stop) = span_positions(info, schedule), end_positions(schedule, sigmas)
    if is_empty and high < LEAST_START:
        return "goes on from a picture or an earlier pass, and this latent is empty: connect one."
    if is_empty and not starts_from_noise(info, schedule, sigmas):
        return NEEDS_FULL_NOISE
    if is_plain_model(info, schedule, sigmas):
        return None
    if not is_empty and not start > stop:
        return "needs falling noise levels, and these do not fall: use the simple scheduler."
    if start > high + SPAN_MARGIN:
        return f"was trained from denoise {high:.2f} down: lower denoise, or start at {1 - high:.0%} of the steps."
    if stop < low - SPAN_MARGIN:
        return (
            f"was trained for the first {1 - low:.0%} of the steps: end there in KSampler (Advanced), with "
            "return_with_leftover_noise."
        )
    # A single step to the end is the same in both samplers.
    names = STOCK_SAMPLERS.values() if len(sigmas) == 2 and stop == 0 else [STOCK_SAMPLERS[info.method]]
    allowed = [getattr(comfy.k_diffusion.sampling, f"sample_{name}") for name in names]
    cures = ["cfg to 1"] if uses_cfg(guider) else []
    if not isinstance(sampler, OwnSampler) and getattr(sampler, "sampler_function", None) not in allowed:
        cures.append(f"the sampler to {STOCK_SAMPLERS[info.method]}")
    return f"would give a wrong picture: set {' and '.join(cures)}." if cures else None


def too_few_steps(info: AdapterInfo, schedule: Schedule, this: Pass) -> str | None:
    """Says if the steps are longer than any that were trained. A part of a sampling needs only its share of them."""
    (high, low), (start, stop) = span_positions(info, schedule), end_positions(schedule, this.even_sigmas)
    needed = math.ceil(min(info.for_steps, default=0) * min(1, (start - stop) / (high - low)) - 0.501)
    if len(this.sigmas) - 1 >= needed:
        return None
    return f"was trained for {info.for_steps[0]} steps or more: take {needed} or more in this pass."


def require_trained_guidance(info: AdapterInfo, guidance: float) -> None:
    low, high = info.guidance
    if not low - 1e-6 <= guidance <= high + 1e-6:
        trained = f"only at {low:g}" if low == high else f"from {low:g} to {high:g}"
        raise FewStepError(f"guidance {guidance:g} is outside the trained range: this adapter was trained {trained}.")


def guidance_for(info: AdapterInfo, chosen: float | None, guider: Any) -> float:
    """The guidance input of a Shortcut model: the chosen one, or else FluxGuidance's, or 1 under true CFG."""
    if chosen is None and takes_guidance(guider.inner_model):
        chosen = guider.conds.get("positive", [{}])[0].get("guidance")
    elif chosen is None and uses_cfg(guider):
        return 1.0
    guidance = info.default_guidance if chosen is None else chosen
    require_trained_guidance(info, guidance)
    return guidance


def _has_nag(options: dict[str, Any]) -> bool:
    patches = options["transformer_options"].get("patches", {})
    return bool(options.get(READS_NEGATIVE) and patches.get(ATTENTION_PATCHES))


def leave_out_distilled(options: dict[str, Any], info: AdapterInfo) -> None:
    """Removes the patches that the adapter has learnt from a copy of a model's options, with their negative pass."""
    learnt = info.distilled.keys() & options.keys()
    for key in learnt:
        del options[key]
    if learnt and not _has_nag(options):
        options.pop(READS_NEGATIVE, None)


def leave_out_cfg_override(guider: Any) -> None:
    """CFG Override raises cfg for some steps, unseen by `uses_cfg`. During a sampling the options are a copy."""
    if uses_cfg(guider):
        return
    wrappers = guider.model_options["transformer_options"].get("wrappers", {}).get(WrappersMP.PREDICT_NOISE, {})
    for key, listed in wrappers.items():
        wrappers[key] = [each for each in listed if not getattr(each, "__qualname__", "").startswith("CFGOverride.")]


def watching_the_negative(options: dict[str, Any], callback: Callable[..., None] | None) -> Callable[..., None] | None:
    """Normalized Attention Guidance silently does nothing unless it sees both prompts, so this stops in that case."""
    if not _has_nag(options):
        return callback
    batches: list[set[int]] = []

    def note(output: Tensor, extra_options: dict[str, Any]) -> Tensor:
        batches.append(set(extra_options.get("cond_or_uncond", ())))
        return output

    def check(*progress: Any) -> None:
        if not any(batch >= {0, 1} for batch in batches):
            why = "here, since ComfyUI ran the two prompts apart" if batches else "on this kind of model"
            raise FewStepError(f"Normalized Attention Guidance cannot act {why}: remove it and the negative prompt.")
        if callback:
            callback(*progress)

    patches = options["transformer_options"]["patches"]
    patches[ATTENTION_PATCHES] = [*patches[ATTENTION_PATCHES], note]
    return check
