"""Loads the base model that a run trains on, with its encoders and its control model."""

from dataclasses import dataclass
from typing import Any

import comfy.model_management
import torch
from torch import Tensor

from ...files import digest_files
from ...training.config import Config
from ...training.torch_internals import has_native_bf16
from ..models.families import Family
from ..models.fingerprint import take_fingerprint
from ..models.loading import load_control
from ..models.model_schedule import shifted
from .conditioning import ComfyEncoder, require_task_fits
from .plan import Plan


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

    @torch.no_grad()
    def decode(self, latents: Tensor) -> Tensor:
        """8-bit pictures as (rows, height, width, 3). Of a video, the middle frame."""
        pictures = self.encoder.vae.decode(self.model.process_latent_out(latents.float()))
        if pictures.ndim == 5:
            pictures = pictures[:, pictures.shape[1] // 2]
        comfy.model_management.unload_all_models()
        return (pictures.float().cpu().clamp(0, 1) * 255).round().byte()


def compute_dtype(config: Config, device: torch.device) -> torch.dtype:
    """bf16 where the hardware has it: emulated, it is slower than fp32."""
    use_bf16 = has_native_bf16(device) if config.precision == "auto" else config.precision == "bf16"
    return torch.bfloat16 if use_bf16 else torch.float32


def load_base(plan: Plan, device: torch.device) -> Base:
    config, files = plan.config, plan.files
    dtype = compute_dtype(config, device)
    storage = torch.float32 if config.from_scratch else torch.float8_e4m3fn if config.fp8_base else dtype
    patcher = files.load_model(storage)
    model = patcher.model
    require_task_fits(model, config)
    if config.shift is not None:
        model.model_sampling = shifted(model.model_sampling, config.shift)
    digests = files.digests() | ({"control": digest_files(plan.control)} if plan.control else {})
    version = "demo" if files.architecture else f"{digests['text_encoder']} {digests['vae']}"
    return Base(
        model=model,
        family=plan.family,
        fingerprint={} if config.from_scratch else take_fingerprint(patcher),
        control=load_control(plan.control, patcher) if plan.control else None,
        encoder=ComfyEncoder(lambda: files.load_clip(plan.family), files.load_vae, model, version, dtype),
        device=device,
        dtype=dtype,
        digests=digests,
    )
