"""The SAMPLER and SIGMAS of both methods, and the run that every sampler node shares."""

from typing import Any, Literal

import torch
from comfy.patcher_extension import WrapperExecutor
from comfy_extras.nodes_custom_sampler import SamplerCustom
from torch import Tensor

from ...errors import FewStepError
from ...samplers.schedule import flash_positions
from ..models.model_schedule import schedule_of
from .adapters import LOADERS
from .already_loaded import adapters_in_patches, require_alone
from .passes import OwnSampler, Pass, sigmas_at, span_positions, trained_pass
from .rules import NEEDS_FULL_NOISE, require_trained_guidance, starts_from_noise
from .student import Student, loaded_adapter
from .teacher_match import patched_digests

Latent = dict[str, Any]
Spacing = Literal["adapter", "diffusers", "authors_sd3"]


def _student(patcher: Any, method: str) -> Student:
    """The model's adapter. A Flash LoRA may also have come through Load LoRA, if its weights are all that it needs."""
    if adapter := loaded_adapter(patcher):
        if adapter.method != method:
            title = adapter.method.title()
            raise FewStepError(f"{adapter.name} is a {title} adapter. Sample it with FewStep {title} Sampler.")
        return adapter
    for file in adapters_in_patches(patcher):
        name, info = file.path.name, file.info
        if info and not (method == info.method == "flash" and info.is_plain_lora):
            raise FewStepError(f"{name} needs more than its weights: replace Load LoRA with {LOADERS[info.method][1]}.")
        require_alone(patcher, file, own=max(1, *patched_digests(patcher)[file.weights_digest]))
        return Student(name=name, method="flash", info=info)
    if method == "shortcut":
        raise FewStepError("This model has no Shortcut adapter. Pass it through FewStep Shortcut Patch first.")
    if not patcher.patches:
        raise FewStepError(
            "This model has no Flash adapter. Pass it through FewStep Flash Loader, at strength 0 if it is merged in."
        )
    return Student(name="This LoRA", method="flash", info=None)


class MethodSampler(OwnSampler):
    """Checks the guider's model, which in a custom sampler may not be the one that it was planned for."""

    def sample(
        self, guider: Any, sigmas: Tensor, extra_args: dict[str, Any], callback: Any, noise: Tensor, latent: Tensor,
        *rest: Any,
    ) -> Tensor:  # fmt: skip
        student, schedule = _student(guider.model_patcher, self.method), schedule_of(guider.inner_model.model_sampling)
        # Another trainer's LoRA may need any sigmas, so only those that come from our denoise are checked.
        is_checked = student.info is None and float(sigmas[0]) in self.even_sigma_of
        if is_checked and not latent.any() and not starts_from_noise(None, schedule, sigmas):
            raise FewStepError(f"{student.name} {NEEDS_FULL_NOISE}")
        # Load LoRA attaches no wrapper to the model, so its adapter gets one here.
        wrappers = [] if loaded_adapter(guider.model_patcher) else [student.sample]
        executor = WrapperExecutor.new_class_executor(super().sample, self, wrappers)
        return executor.execute(guider, sigmas, extra_args, callback, noise, latent, *rest)


def plan_for(
    method: str, patcher: Any, steps: int, denoise: float = 1.0, guidance: float | None = None,
    spacing: Spacing = "adapter",
) -> tuple[Any, Tensor]:  # fmt: skip
    """The sampler and sigmas of a model that must have an adapter of this method."""
    info, schedule = _student(patcher, method).info, schedule_of(patcher.get_model_object("model_sampling"))
    if guidance is not None and info:
        require_trained_guidance(info, guidance)
    high, low = span_positions(info, schedule)
    if denoise <= low:
        planned = Pass(torch.empty(0), torch.empty(0))
    elif spacing == "adapter":
        planned = trained_pass(info, schedule, steps, min(high, denoise), low)
    else:
        sigmas = sigmas_at(schedule, flash_positions(schedule, spacing, steps, denoise))
        planned = Pass(sigmas, sigmas)
    return MethodSampler(method, planned, guidance), planned.sigmas


def plan_for_adapter(
    patcher: Any, steps: int, denoise: float = 1.0, guidance: float | None = None, spacing: Spacing = "adapter"
) -> tuple[Any, Tensor]:
    adapter = loaded_adapter(patcher)
    if adapter is None:
        raise FewStepError("This model has no adapter. Pass it through FewStep Shortcut Patch or Flash Loader.")
    if adapter.method == "shortcut" and spacing != "adapter":
        raise FewStepError(f"The {spacing} schedule is for Flash adapters. Set schedule to adapter.")
    if adapter.method == "flash" and guidance is not None:
        raise FewStepError(f"{adapter.name} is a Flash adapter, whose guidance is built in. Leave guidance unset (0).")
    return plan_for(adapter.method, patcher, steps, denoise, guidance, spacing)


@torch.no_grad()
def run_sampler(
    patcher: Any, plan: tuple[Any, Tensor], positive: Any, latent: Latent, seed: int, negative: Any = None,
    cfg: float = 1.0,
) -> Latent:  # fmt: skip
    """ComfyUI's SamplerCustom sees to the noise, masks, `batch_index` and previews."""
    samples, channels = latent["samples"], patcher.get_model_object("latent_format").latent_channels
    if not samples.is_nested and samples.shape[1] != channels and samples.any():
        raise FewStepError(f"The latent has {samples.shape[1]} channels, not {channels}: use this model's VAE.")
    return SamplerCustom.execute(patcher, True, seed, cfg, positive, negative or [], *plan, latent).result[0]
