"""The SAMPLER and SIGMAS of both methods, and the run that every sampler node shares."""

from collections.abc import Callable
from typing import Any, Literal

import comfy.k_diffusion.sampling
import comfy.sample
import comfy.samplers
import comfy.utils
import torch
from torch import Tensor
from tqdm import tqdm

from ...errors import FewStepError
from ...samplers.noise import ImageNoise
from ...samplers.placement import Placement
from ...samplers.schedule import embedded_jump, even_positions, flash_positions
from ...samplers.updates import sample_flash
from ..models.families import family_of
from ..models.model_schedule import schedule_of
from .adapters import LOADERS, loaded_adapter, lora_files
from .already_loaded import loaded_as_plain_lora
from .any_sampler import OwnSampler
from .shortcut_patch import require_trained_guidance

Latent = dict[str, Any]
Spacing = Literal["adapter", "diffusers", "authors_sd3"]


def _refuse_plain_lora(patcher: Any, flash_passes: bool) -> None:
    """Stops on one of our adapters that came through Load LoRA, which drops all but its weights."""
    if found := loaded_as_plain_lora(patcher, lora_files()):
        path, info = found
        is_plain = info.method == "flash" and info.placement == Placement()
        if info.method != "flow" and not (flash_passes and is_plain):
            kind, loader = LOADERS[info.method]
            raise FewStepError(
                f"{path.name} is {kind}, and Load LoRA takes only its weights. Replace that node with {loader}, "
                f"and sample with FewStep {info.method.title()} Sampler."
            )


def require_shortcut(patcher: Any) -> None:
    adapter = loaded_adapter(patcher)
    if adapter is None:
        _refuse_plain_lora(patcher, flash_passes=False)
        raise FewStepError("This model has no Shortcut adapter. Pass it through FewStep Shortcut Patch first.")
    if adapter.method != "shortcut":
        raise FewStepError(f"{adapter.name} is a Flash adapter. Sample it with FewStep Flash Sampler.")


def require_flash(patcher: Any) -> None:
    """An unknown LoRA passes, because other trainers' Flash adapters also load in the stock loader."""
    family_of(patcher)
    adapter = loaded_adapter(patcher)
    if adapter is None and not patcher.patches:
        raise FewStepError(
            "This model has no Flash adapter. Pass it through FewStep Flash Loader first. If the adapter is merged "
            "into the checkpoint, set the loader's strength to 0."
        )
    if adapter is None:
        _refuse_plain_lora(patcher, flash_passes=True)
    elif adapter.method != "flash":
        raise FewStepError(f"{adapter.name} is a Shortcut adapter. Sample it with FewStep Shortcut Sampler.")


class ShortcutSampler(OwnSampler):
    """A jump is an Euler step. The patch on the model reads its size from the sigmas, and the guidance from here."""

    def __init__(self, guidance: float | None) -> None:
        super().__init__(comfy.k_diffusion.sampling.sample_euler)
        self.guidance = guidance

    def sample(self, guider: Any, *args: Any, **kwargs: Any) -> Tensor:
        require_shortcut(guider.model_patcher)
        return super().sample(guider, *args, **kwargs)


def _sample_flash(
    model: Any,
    x: Tensor,
    sigmas: Tensor,
    extra_args: dict[str, Any],
    callback: Callable[..., None] | None,
    disable: bool,
) -> Tensor:
    guider = model.inner_model
    require_flash(guider.model_patcher)
    schedule = schedule_of(guider.inner_model.model_sampling)
    levels = schedule.to_level(sigmas.cpu().double())
    scales = schedule.input_scale(levels).tolist()
    steps = iter(range(len(sigmas) - 1))

    def predict(state: Tensor, _level: Tensor, _next_level: Tensor) -> Tensor:
        step = next(steps)
        state = state * scales[step]
        data = model(state, sigmas[step].expand(len(state)), **extra_args)
        if callback:
            callback({"x": state, "i": step, "denoised": data})
        bar.update()
        return data

    with tqdm(total=len(sigmas) - 1, disable=disable) as bar:
        fresh_noise = ImageNoise(model.noise, extra_args.get("seed") or 0)
        return sample_flash(predict, x / scales[0], levels, fresh_noise) * scales[-1]


def _sigmas(patcher: Any, positions: Tensor) -> Tensor:
    schedule = schedule_of(patcher.get_model_object("model_sampling"))
    return schedule.to_sigma(schedule.level(positions)).float() if positions[0] > 0 else torch.empty(0)


def takes_jumps(patcher: Any, sigmas: Tensor) -> bool:
    """Whether any step is wider than the finest, at which a Shortcut model is its teacher."""
    schedule = schedule_of(patcher.get_model_object("model_sampling"))
    levels = schedule.to_level(sigmas.double())
    return bool(embedded_jump(schedule, levels[:-1], levels[1:]).any())


def plan_euler(patcher: Any, steps: int) -> tuple[Any, Tensor]:
    return comfy.samplers.sampler_object("euler"), _sigmas(patcher, even_positions(steps))


def plan_shortcut(patcher: Any, steps: int, denoise: float = 1.0, guidance: float | None = None) -> tuple[Any, Tensor]:
    require_shortcut(patcher)
    adapter = loaded_adapter(patcher)
    assert adapter is not None
    if guidance is not None and adapter.info:
        require_trained_guidance(adapter.info, guidance)
    return ShortcutSampler(guidance), _sigmas(patcher, adapter.placement.positions(steps, denoise))


def plan_flash(patcher: Any, steps: int, denoise: float = 1.0, spacing: Spacing = "adapter") -> tuple[Any, Tensor]:
    require_flash(patcher)
    adapter = loaded_adapter(patcher)
    if spacing == "adapter":
        positions = (adapter.placement if adapter else Placement()).positions(steps, denoise)
    else:
        positions = flash_positions(schedule_of(patcher.get_model_object("model_sampling")), spacing, steps, denoise)
    return OwnSampler(_sample_flash), _sigmas(patcher, positions)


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
    if samples.shape[1] != channels:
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
