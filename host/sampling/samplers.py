"""The SAMPLER and SIGMAS of both methods, and the run that every sampler node shares."""

from collections.abc import Callable
from typing import Any, Literal

import comfy.k_diffusion.sampling
import comfy.sample
import comfy.samplers
import comfy.utils
import torch
from torch import Tensor

from ...errors import FewStepError
from ...samplers.placement import Placement
from ...samplers.schedule import Schedule, flash_positions
from ..models.model_schedule import schedule_of
from .adapters import LOADERS
from .already_loaded import loaded_as_plain_loras
from .passes import OwnSampler, sample_flash
from .rules import require_trained_guidance, span_positions, watching_the_negative
from .student import Student, loaded_adapter

Latent = dict[str, Any]
Spacing = Literal["adapter", "diffusers", "authors_sd3"]


def _require_method(patcher: Any, method: str) -> Student | None:
    """None for a Flash LoRA that came through Load LoRA, as other trainers' and our own plain ones may."""
    if adapter := loaded_adapter(patcher):
        if adapter.method != method:
            title = adapter.method.title()
            raise FewStepError(f"{adapter.name} is a {title} adapter. Sample it with FewStep {title} Sampler.")
        return adapter
    found = loaded_as_plain_loras(patcher)
    for name, info, _ in found:
        if not method == info.method == "flash" or not info.is_plain_lora:
            kind, loader = LOADERS[info.method]
            raise FewStepError(
                f"{name} is {kind}, and Load LoRA takes only its weights. Replace that node with {loader}, "
                f"and sample with FewStep {info.method.title()} Sampler."
            )
    if len(found) > 1:
        names = " and ".join(name for name, *_ in found)
        raise FewStepError(f"This model has {names}. Few-step adapters do not stack: remove one Load LoRA node.")
    if method == "shortcut":
        raise FewStepError("This model has no Shortcut adapter. Pass it through FewStep Shortcut Patch first.")
    if not patcher.patches:
        raise FewStepError(
            "This model has no Flash adapter. Pass it through FewStep Flash Loader first. If the adapter is merged "
            "into the checkpoint, set the loader's strength to 0."
        )
    return None


class MethodSampler(OwnSampler):
    """Checks the guider's model, which in a custom sampler may not be the one that it was planned for."""

    def sample(self, guider: Any, sigmas: Tensor, extra_args: dict[str, Any], callback: Any, *rest: Any) -> Tensor:
        if not _require_method(guider.model_patcher, "flash" if self.sampler_function is sample_flash else "shortcut"):
            callback = watching_the_negative(extra_args["model_options"], callback)
        return super().sample(guider, sigmas, extra_args, callback, *rest)


def _schedule(patcher: Any) -> Schedule:
    return schedule_of(patcher.get_model_object("model_sampling"))


def _sigmas(schedule: Schedule, positions: Tensor) -> Tensor:
    return schedule.to_sigma(schedule.level(positions)).float() if positions[0] > positions[-1] else torch.empty(0)


def takes_jumps(patcher: Any, sigmas: Tensor) -> bool:
    """Whether any step is wider than the finest, at which a Shortcut model is its teacher."""
    schedule = _schedule(patcher)
    return bool(schedule.jumps(schedule.path_of(sigmas)).any())


def _trained_steps(
    schedule: Schedule, adapter: Student | None, steps: int, denoise: float
) -> tuple[Tensor, dict[float, float]]:
    """The sigmas, within the adapter's span, and for each the one that an even scheduler has in its place."""
    high, low = span_positions(adapter.info if adapter else None, schedule)
    start = max(low, min(high, denoise))
    trained, even = (
        _sigmas(schedule, low + placement.positions(steps, start - low))
        for placement in (adapter.placement if adapter else Placement(), Placement())
    )
    return trained, dict(zip(trained.tolist(), even.tolist(), strict=True))


def plan_shortcut(patcher: Any, steps: int, denoise: float = 1.0, guidance: float | None = None) -> tuple[Any, Tensor]:
    """A jump is an Euler step. The student reads its size from the sigmas, and the guidance from the sampler."""
    adapter = _require_method(patcher, "shortcut")
    if guidance is not None and adapter and adapter.info:
        require_trained_guidance(adapter.info, guidance)
    sigmas, stock = _trained_steps(_schedule(patcher), adapter, steps, denoise)
    return MethodSampler(comfy.k_diffusion.sampling.sample_euler, stock, guidance), sigmas


def plan_flash(patcher: Any, steps: int, denoise: float = 1.0, spacing: Spacing = "adapter") -> tuple[Any, Tensor]:
    schedule = _schedule(patcher)
    sigmas, stock = _trained_steps(schedule, _require_method(patcher, "flash"), steps, denoise)
    if spacing != "adapter":
        sigmas, stock = _sigmas(schedule, flash_positions(schedule, spacing, steps, denoise)), {}
    return MethodSampler(sample_flash, stock), sigmas


def plan_for_adapter(
    patcher: Any, steps: int, denoise: float = 1.0, guidance: float | None = None, spacing: Spacing = "adapter"
) -> tuple[Any, Tensor]:
    adapter = loaded_adapter(patcher)
    if adapter is None:
        raise FewStepError(
            "This model has no adapter. Pass it through FewStep Shortcut Patch or Flash Loader, in place of any "
            "Load LoRA that holds the adapter."
        )
    if adapter.method == "shortcut":
        if spacing != "adapter":
            raise FewStepError(f"The {spacing} schedule is for Flash adapters. Set schedule to adapter.")
        return plan_shortcut(patcher, steps, denoise, guidance)
    if guidance is not None:
        raise FewStepError(f"{adapter.name} is a Flash adapter, whose guidance is built in. Leave guidance unset (0).")
    return plan_flash(patcher, steps, denoise, spacing)


@torch.no_grad()
def run_sampler(
    patcher: Any,
    plan: tuple[Any, Tensor],
    positive: Any,
    latent: Latent,
    seed: int,
    negative: Any = None,
    cfg: float = 1.0,
    callback: Callable[..., None] | None = None,
) -> Latent:
    """Noise, masks and `batch_index` are handled by the functions that the stock KSampler calls."""
    sampler, sigmas = plan
    # Newer versions of ComfyUI put these on an empty latent, to resize it for the model.
    ratios = {key: value for key, value in latent.items() if key.startswith("downscale_ratio_")}
    samples = comfy.sample.fix_empty_latent_channels(patcher, latent["samples"], **ratios)
    channels = patcher.get_model_object("latent_format").latent_channels
    if not samples.is_nested and samples.shape[1] != channels:
        raise FewStepError(
            f"The latent has {samples.shape[1]} channels, not {channels}. Encode it with this model's VAE."
        )
    noise = comfy.sample.prepare_noise(samples, seed, latent.get("batch_index"))
    samples = comfy.sample.sample_custom(
        patcher, noise, cfg, sampler, sigmas, positive, negative or [], samples,
        noise_mask=latent.get("noise_mask"), callback=callback,
        disable_pbar=callback is None or not comfy.utils.PROGRESS_BAR_ENABLED, seed=seed,
    )  # fmt: skip
    return {key: value for key, value in latent.items() if key not in ratios} | {"samples": samples}
