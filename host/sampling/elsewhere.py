"""The settings with which a Flash adapter, loaded as a plain LoRA, gets the calls that our loader would give it."""

from dataclasses import dataclass
from typing import Any

import comfy.model_sampling
import comfy.supported_models

from ...adapter_file import AdapterInfo
from ..models import cifar10, demo
from ..models.families import FAMILIES
from ..models.model_schedule import schedule_of, shifted

STEP_COUNTS = (1, 2, 4)
OWN_CONFIGS = {config.__name__: config for config in (cifar10.Cifar10, *demo.ARCHITECTURES.values())}


@dataclass(frozen=True)
class Steps:
    sigmas: list[float]
    """Ending in zero."""
    timesteps: list[int] | None
    """For diffusers' LCMScheduler. None for a flow model."""
    denoise: float
    """The share of the model's schedule that lies under the first sigma."""


def _teacher_sampling(info: AdapterInfo) -> Any:
    """None where the adapter does not tell the schedule, as for EDM's, whose ends are the checkpoint's own."""
    prediction = info.prediction or ""
    name = next((family.configs[0] for family in FAMILIES if family.name == info.family), "")
    config_class = OWN_CONFIGS.get(name) or getattr(comfy.supported_models, name, None)
    if config_class is None or "edm" in prediction.lower():
        return None
    # Some configs read these sizes, on which no schedule depends.
    config = config_class({"disable_unet_model_creation": True, "in_channels": 4, "hidden_size": 1})
    if "zero terminal SNR" in prediction:
        return comfy.model_sampling.ModelSamplingDiscrete(config, zsnr=True)
    sampling = config.get_model({}).model_sampling
    return sampling if info.shift is None else shifted(sampling, info.shift)


def plain_lora_steps(info: AdapterInfo, steps: int) -> Steps | None:
    if (sampling := _teacher_sampling(info)) is None:
        return None
    schedule = schedule_of(sampling)
    levels = schedule.level(info.placement.positions(steps))
    levels = info.placement.call_level(levels, levels)
    # Schedulers need falling sigmas, so steps that are all called at the reach become one.
    levels = levels.unique_consecutive()
    sigmas = schedule.to_sigma(levels).float()
    timesteps = None if schedule.is_flow else sampling.timestep(sigmas[:-1]).tolist()
    return Steps(
        [float(f"{sigma:.4g}") for sigma in sigmas.tolist()], timesteps, round(float(schedule.position(levels[0])), 2)
    )


def settings_table(info: AdapterInfo) -> str:
    """Markdown, or nothing where the schedule is not known."""
    rows = []
    for count in STEP_COUNTS:
        if steps := plain_lora_steps(info, count):
            sigmas = ", ".join(f"{sigma:g}" for sigma in steps.sigmas)
            rows.append(f"| {count} | {sigmas} | {steps.timesteps or ''} | {steps.denoise:g} |")
    return "\n".join(["| Steps | Sigmas | Timesteps | Denoise |", "| --- | --- | --- | --- |", *rows]) if rows else ""


def usage_hint(info: AdapterInfo) -> str:
    hint = "Strength 1, CFG 1, the LCM sampler, 1 to 4 steps."
    if steps := plain_lora_steps(info, STEP_COUNTS[-1]):
        hint += f" For {STEP_COUNTS[-1]} steps, start from pure noise and use sigmas {steps.sigmas}"
        hint += f", which are timesteps {steps.timesteps}." if steps.timesteps else "."
    return hint


def revealed(info: AdapterInfo) -> list[str]:
    """What anyone who has the file can read of the user's own words."""
    prompt = [f"the negative prompt {info.negative_prompt!r}"] if info.negative_prompt else []
    return prompt + [f"the LoRA {name!r} at {strength:g}" for name, strength in info.loras.items()]
