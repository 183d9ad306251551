"""What a Flash adapter needs in another program, where it is a LoRA with no loader of ours."""

from types import SimpleNamespace

import comfy.model_sampling
from torch import Tensor

from ...adapter_file import AdapterInfo
from ...samplers.placement import Placement
from ..builtin import catalog
from ..models.model_schedule import schedule_of

_DDPM = {"beta_schedule": "sqrt_linear", "linear_start": 1e-4, "linear_end": 0.02}
# The families whose adapters may be trained on lower sigmas, and how their schedules differ from ComfyUI's default.
SCHEDULES = {
    **catalog.SCHEDULES,
    "SD1.5": {},
    "SDXL": {},
    **dict.fromkeys(("PixArt-alpha", "PixArt-Sigma"), _DDPM),
    "SD x4 upscaler": {"linear_start": 1e-4, "linear_end": 0.02},
}


def plain_lora_steps(info: AdapterInfo, steps: int) -> tuple[Tensor, Tensor] | None:
    """The sigmas and timesteps at which our loader calls the model, where the adapter tells its schedule."""
    prediction = info.prediction or ""
    if info.family not in SCHEDULES or "edm" in prediction.lower():
        return None
    config = SimpleNamespace(sampling_settings=SCHEDULES[info.family])
    sampling = comfy.model_sampling.ModelSamplingDiscrete(config, zsnr="zero terminal SNR" in prediction)
    schedule = schedule_of(sampling)
    levels = schedule.level(info.placement.positions(steps))
    # Schedulers need falling sigmas, so steps that are all called at `max_sigma` become one.
    sigmas = schedule.to_sigma(info.placement.call_level(levels, levels).unique_consecutive()).float()
    return sigmas, sampling.timestep(sigmas[:-1])


def usage_hint(info: AdapterInfo) -> str:
    """Markdown, for the exported file, the command and the card."""
    parts = ["Use strength 1, CFG 1 and the LCM sampler."]
    if info.for_steps:
        parts.append(f"It was trained for {' or '.join(map(str, info.for_steps))} steps.")
    if info.span != (1, 0):
        parts.append(
            "It was trained only for the noise levels from {:.2f} to {:.2f}, where 1 is pure noise.".format(*info.span)
        )
    if info.distilled:
        parts.append(f"It has learnt {', '.join(dict.fromkeys(info.distilled.values()))}: do not apply that again.")
    if info.placement == Placement():
        return " ".join([*parts, "Leave the steps' noise levels as that sampler has them."])
    rows = ["| Steps | Sigmas | Timesteps |", "| --- | --- | --- |"]
    for count in info.shown_steps:
        if (steps := plain_lora_steps(info, count)) is None:
            return " ".join([*parts, "It needs its own noise levels, which FewStep Custom Sampler gives."])
        sigmas, timesteps = steps
        rows.append(f"| {count} | {', '.join(f'{sigma:.4g}' for sigma in sigmas.tolist())} | {timesteps.tolist()} |")
    parts.append("It needs its own noise levels. Start from pure noise at the first sigma:")
    return " ".join(parts) + "\n\n" + "\n".join(rows)


def revealed(info: AdapterInfo) -> list[str]:
    """What anyone who has the file can read of the user's own words."""
    prompt = [f"the negative prompt {info.negative_prompt!r}"] if info.negative_prompt else []
    return prompt + [f"the LoRA {lora.name!r} at {lora.strength:g}" for lora in info.loras if lora.name]
