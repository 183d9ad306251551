"""The settings under which one of our adapters gives the right picture, and the cure for the others."""

import math
from collections.abc import Callable
from typing import Any

import comfy.k_diffusion.sampling
import torch
from comfy.patcher_extension import WrappersMP
from torch import Tensor

from ...adapter_file import AdapterInfo
from ...errors import FewStepError
from ...samplers.schedule import FINEST_STEPS, Schedule
from ..models.model_schedule import schedule_of
from ..models.step_hook import takes_guidance
from .passes import OwnSampler

STOCK_SAMPLERS = {"flash": "lcm", "shortcut": "euler"}
NEGATIVE_CURE = (
    "A negative prompt can be trained in, as negative_prompt. On SD1.5, SDXL and Flux, newer ComfyUI's Normalized "
    "Attention Guidance also takes one."
)
# An empty latent must start at this share of the highest noise level or above.
LEAST_START = 0.9
# How far a sampling may go beyond the trained span, as a share of the schedule.
SPAN_MARGIN = 0.1
READS_NEGATIVE = "disable_cfg1_optimization"
ATTENTION_PATCHES = "attn1_output_patch"


def uses_cfg(guider: Any) -> bool:
    return any(not math.isclose(getattr(guider, name, 1), 1) for name in ("cfg", "cfg1", "cfg2"))


def span_positions(info: AdapterInfo | None, schedule: Schedule) -> list[float]:
    return schedule.position(torch.tensor(info.span).double()).clamp(max=1).tolist() if info else [1.0, 0.0]


def problem_with(info: AdapterInfo, guider: Any, sampler: Any, sigmas: Tensor, latent: Tensor) -> str | None:
    """The rest of a sentence that starts with the adapter's name."""
    schedule = schedule_of(guider.inner_model.model_sampling)
    levels = schedule.path_of(sigmas)
    if info.method == "shortcut" and not schedule.jumps(levels).any():
        return None
    if span_positions(info, schedule)[0] < LEAST_START and not latent.any():
        return "was trained to go on from a picture or from an earlier pass, and this latent is empty. Connect one."
    faults = ["at this cfg"] if uses_cfg(guider) else []
    if not isinstance(sampler, OwnSampler):
        # A single step to the end is the same in both.
        names = STOCK_SAMPLERS.values() if len(levels) == 2 and levels[1] == 0 else [STOCK_SAMPLERS[info.method]]
        allowed = [getattr(comfy.k_diffusion.sampling, f"sample_{name}") for name in names]
        if getattr(sampler, "sampler_function", None) not in allowed:
            faults.append("with this sampler")
        top = schedule.levels[-1]
        if info.method == "flash":
            top = info.placement.call_level(top, top)
        if levels[0] < LEAST_START * top and not latent.any():
            faults.append("from an empty latent unless it starts at full noise, with denoise 1")
    if not faults:
        return _outside_span(info, schedule, levels)
    problem = (
        f"gives a wrong picture {', or '.join(faults)}. Set cfg to 1, the sampler to {STOCK_SAMPLERS[info.method]} "
        f"and the scheduler to simple, with about 4 steps; or use FewStep {info.method.title()} Sampler. Its guidance "
        "is built in"
    )
    if info.method == "shortcut":
        problem += f": set it on FewStep Shortcut Patch. cfg works only at {FINEST_STEPS} steps"
    return f"{problem}. {NEGATIVE_CURE}"


def too_few_steps(info: AdapterInfo, schedule: Schedule, stock_sigmas: Tensor) -> str | None:
    """By the steps' mean size, so that a part of a sampling, or a lower denoise, may take fewer."""
    high, low = span_positions(info, schedule)
    first, last = schedule.position(schedule.path_of(stock_sigmas[[0, -1]])).tolist()
    needed = min(info.for_steps, default=0) * min(1, (first - last) / (high - low))
    if len(stock_sigmas) - 1 >= needed - 0.5:
        return None
    return (
        f"was trained for {info.for_steps[0]} steps or more, and steps this long would give a blurred picture. Take "
        f"{math.ceil(needed - 0.5)} or more here, or train an adapter with a lower for_steps."
    )


def _outside_span(info: AdapterInfo, schedule: Schedule, levels: Tensor) -> str | None:
    (high, low), (first, last) = span_positions(info, schedule), schedule.position(levels[[0, -1]]).tolist()
    if first > high + SPAN_MARGIN:
        return (
            f"was trained from denoise {high:.2f} down, and this sampling starts at {first:.2f}. Lower denoise to "
            f"{high:.2f}, or in KSampler (Advanced) set start_at_step to {1 - high:.0%} of the steps."
        )
    if last < low - SPAN_MARGIN:
        return (
            f"was trained for the first {1 - low:.0%} of a sampling only. In KSampler (Advanced), set end_at_step to "
            "that share of the steps and enable return_with_leftover_noise. Let the next model take the rest."
        )
    return None


def require_trained_guidance(info: AdapterInfo, guidance: float) -> None:
    low, high = info.guidance
    if not low - 1e-6 <= guidance <= high + 1e-6:
        trained = f"only at {low:g}" if low == high else f"from {low:g} to {high:g}"
        raise FewStepError(
            f"guidance {guidance:g} is outside the trained range: this adapter was trained {trained}. "
            "Stay within that, or set 0 on a FewStep node for the trained value."
        )


def guidance_for(info: AdapterInfo, chosen: float | None, guider: Any) -> float:
    """What a Shortcut model is told. Under true CFG that is 1."""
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
    """From a copy of a model's options. The negative pass that those patches asked for goes with them."""
    if [options.pop(key) for key in info.distilled if key in options] and not _has_nag(options):
        options.pop(READS_NEGATIVE, None)


def leave_out_cfg_override(guider: Any) -> None:
    """That node raises cfg for some steps, unseen by `uses_cfg`. During a sampling these options are a copy."""
    wrappers = guider.model_options["transformer_options"].get("wrappers", {}).get(WrappersMP.PREDICT_NOISE, {})
    for key, listed in () if uses_cfg(guider) else wrappers.items():
        wrappers[key] = [each for each in listed if not getattr(each, "__qualname__", "").startswith("CFGOverride.")]


def watching_the_negative(options: dict[str, Any], callback: Callable[..., None] | None) -> Callable[..., None] | None:
    """NAG does nothing, with no word, unless the model calls it with both prompts. This stops after such a step."""
    if not _has_nag(options):
        return callback
    batches: list[set[int]] = []

    def note(output: Tensor, extra_options: dict[str, Any]) -> Tensor:
        batches.append(set(extra_options.get("cond_or_uncond", ())))
        return output

    def check(*progress: Any) -> None:
        cure = "Remove that node and the negative prompt, or train the prompt in, as negative_prompt."
        if not batches:
            raise FewStepError(f"Normalized Attention Guidance cannot act on this kind of model. {cure}")
        if not any(batch >= {0, 1} for batch in batches):
            raise FewStepError(
                "Normalized Attention Guidance cannot act here, since ComfyUI ran the two prompts apart: their lengths "
                f"differ, or memory is short. {cure}"
            )
        if callback:
            callback(*progress)

    patches = options["transformer_options"]["patches"]
    patches[ATTENTION_PATCHES] = [*patches[ATTENTION_PATCHES], note]
    return check
