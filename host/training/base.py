"""Loads the base model that a run trains on, with its encoders and its control model."""

import hashlib
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import comfy.model_management
import comfy.utils
import torch
from torch import Tensor

from ...errors import FewStepError
from ...files import digest_files
from ...training.config import Config
from ...training.torch_internals import has_native_bf16
from ..models.families import Family
from ..models.fingerprint import take_fingerprint
from ..models.loading import embedding_folders, load_control
from ..models.model_schedule import own_shift, shift_between, shifted
from .conditioning import ComfyEncoder, require_task_fits, unload_from_card
from .plan import Plan
from .warm_start import WarmStart

# An adapter's shift is above 0, and the logarithm of no shift is 0.
LEAST_SHIFT = 1e-9
DTYPES = {"bf16": torch.bfloat16, "fp16": torch.float16, "fp32": torch.float32}


@dataclass(frozen=True)
class Base:
    model: Any
    family: Family
    control: Any
    encoder: ComfyEncoder
    device: torch.device
    dtype: torch.dtype
    """What it computes in, which with `fp8_base` is not what it is stored in."""
    fingerprint: dict[str, list[float]]
    digests: dict[str, str]
    shift: float | None
    """What the adapter brings to sampling, in the units of `shifted`. None for the model's own."""
    start: WarmStart | None

    @torch.no_grad()
    def decode(self, latents: Tensor) -> Tensor:
        """8-bit pictures as (rows, height, width, 3). Of a video, the middle frame."""
        pictures = self.encoder.vae.decode(self.model.process_latent_out(latents.float()))
        if pictures.ndim == 5:
            pictures = pictures[:, pictures.shape[1] // 2]
        unload_from_card()
        return (pictures.float().cpu().clamp(0, 1) * 255).round().byte()


def compute_dtype(config: Config, family: Family, device: torch.device) -> torch.dtype:
    """bf16 where the hardware has it, since emulated it is slower than fp32. Else fp16, where ComfyUI would use it."""
    if config.precision == "fp16" and not family.runs_in_fp16:
        raise FewStepError(f"precision: {family.name} overflows in fp16, so ComfyUI never runs it so. Remove the key.")
    if config.precision != "auto":
        return DTYPES[config.precision]
    if device.type in ("cpu", "meta"):
        return torch.bfloat16 if has_native_bf16(device) else torch.float32
    if comfy.model_management.should_use_bf16(device):
        return torch.bfloat16
    return torch.float16 if family.runs_in_fp16 and comfy.model_management.should_use_fp16(device) else torch.float32


def storage_dtype(config: Config, family: Family, device: torch.device, dtype: torch.dtype) -> torch.dtype:
    if config.from_scratch and config.offload not in ("auto", 0):
        raise FewStepError("offload: only frozen weights can wait in system memory. Remove it or from_scratch.")
    if config.fp8_base and family.is_quantised:
        raise FewStepError("fp8_base: this model's file is quantised already, and stays as it is. Set fp8_base: false.")
    if config.fp8_base and device.type == "mps":
        raise FewStepError("fp8_base: Apple's GPU has no fp8. Set fp8_base: false.")
    return torch.float32 if config.from_scratch else torch.float8_e4m3fn if config.fp8_base else dtype


def load_base(plan: Plan, device: torch.device) -> Base:
    config, files = plan.config, plan.files
    dtype = compute_dtype(config, plan.family, device)
    patcher = files.load_model(storage_dtype(config, plan.family, device, dtype))
    model = patcher.model
    require_task_fits(model, plan.family, config)
    own, sampling = model.model_sampling, patcher.get_model_object("model_sampling")
    shift = shift_between(own, sampling)
    if config.shift is not None:
        # A save holds the schedule's own units, which some runs of format 1 also typed.
        is_saved = plan.saved.identity.get("shift") == config.shift
        shift = config.shift if is_saved else own_shift(own, plan.family, config.shift)
        sampling = shifted(own, shift)
    if shift is not None:
        if not 0 <= shift <= 100:
            raise FewStepError(f"shift: an adapter for {plan.family.name} cannot hold this one. Use one from 1 to 100.")
        shift = max(shift, LEAST_SHIFT)
    # Of the weights without their LoRAs, as the loaders take it.
    fingerprint = {} if config.from_scratch else take_fingerprint(patcher)
    control = load_control(plan.control, patcher) if plan.control else None
    start = WarmStart.read(plan.init, patcher, plan.family.name, config) if plan.init else None
    _merge_patches(patcher, device)
    model.model_sampling = sampling
    digests = files.digests() | ({"control": digest_files(plan.control)} if plan.control else {})
    version = "demo" if files.architecture else f"{digests['text_encoder']} {digests['vae']} {_embeddings_stamp()}"
    return Base(
        model=model,
        family=plan.family,
        fingerprint=fingerprint,
        control=control,
        encoder=ComfyEncoder(plan, model, version, dtype),
        device=device,
        dtype=dtype,
        digests=digests,
        shift=shift,
        start=start,
    )


@torch.no_grad()
def _merge_patches(patcher: Any, device: torch.device) -> None:
    """Writes LoRAs and merges into the weights for good, as ComfyUI does for a sampling, and keeps no second copy."""
    # Load Checkpoint may have put it on the card, which the text encoder needs first.
    unload_from_card()
    for key in list(patcher.patches):
        patcher.patch_weight_to_device(key, device)
        del patcher.patches[key]
        # ComfyUI-GGUF keeps no backup: it adds the patches whenever it expands the weight.
        patcher.backup.pop(key, None)
        comfy.utils.set_attr_param(patcher.model, key, comfy.utils.get_attr(patcher.model, key).to("cpu"))


def _embeddings_stamp() -> str:
    """Any prompt may name an embedding, so what is cached depends on them all."""
    files = [path for folder in embedding_folders() for path in sorted(Path(folder).rglob("*")) if path.is_file()]
    stamps = [(path.name, path.stat().st_size, path.stat().st_mtime_ns) for path in files]
    return hashlib.sha256(repr(stamps).encode()).hexdigest()[:16]
