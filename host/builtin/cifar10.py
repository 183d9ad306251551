"""The real teacher: Ho et al.'s CIFAR-10 model (arXiv 2006.11239, Apache-2.0) on ComfyUI's own class of that UNet."""

import re
from pathlib import Path
from typing import Any

import comfy.latent_formats
import comfy.model_base
import comfy.model_management
import comfy.model_patcher
import comfy.supported_models_base
import torch
from comfy.ldm.modules.diffusionmodules.model import Model
from torch import Tensor, nn

from ...downloads import downloaded
from ...errors import FewStepError
from ...files import read_tensors
from .stand_ins import StandInClip, StandInVae, require_size

NAME = "cifar10"
REPOSITORY = "google/ddpm-cifar10-32"
WEIGHTS = "diffusion_pytorch_model.safetensors"
LATENT_SIDE, SCALE = 32, 8
PIXELS = LATENT_SIDE * SCALE
CHANNEL_MULTIPLES = (1, 2, 2, 2)

# From diffusers' names to ComfyUI's, in order. The two number the up blocks from opposite ends.
RENAMES = {
    **{rf"^up_blocks\.{index}": f"up.{len(CHANNEL_MULTIPLES) - 1 - index}" for index in range(len(CHANNEL_MULTIPLES))},
    r"^down_blocks": "down",
    r"^mid_block\.resnets\.0": "mid.block_1",
    r"^mid_block\.resnets\.1": "mid.block_2",
    r"^mid_block\.attentions\.0": "mid.attn_1",
    r"^time_embedding\.linear_1": "temb.dense.0",
    r"^time_embedding\.linear_2": "temb.dense.1",
    r"samplers\.0": "sample",
    "resnets": "block",
    "attentions": "attn",
    "time_emb_proj": "temb_proj",
    "conv_shortcut": "nin_shortcut",
    "conv_norm_out": "norm_out",
    "group_norm": "norm",
    "query": "q",
    "key": "k",
    "value": "v",
    "proj_attn": "proj_out",
}


class Cifar10UNet(Model):
    def __init__(self, dtype: torch.dtype, **_: Any) -> None:
        super().__init__(
            ch=128,
            out_ch=3,
            ch_mult=CHANNEL_MULTIPLES,
            num_res_blocks=2,
            attn_resolutions=[16],
            in_channels=3,
            resolution=LATENT_SIDE,
        )
        # Its timestep embedding is always made in fp32.
        self.temb.dense[0].register_forward_pre_hook(lambda _, inputs: inputs[0].to(self.compute_dtype))
        self.store_in(dtype)

    def store_in(self, dtype: torch.dtype) -> None:
        self.dtype = self.compute_dtype = dtype
        for module in self.to(dtype).modules():
            # In place, each block's SiLU would change the time embedding that the next block reads.
            if isinstance(module, nn.SiLU):
                module.inplace = False
            # This class takes no `operations`, so its layers are told directly to cast fp8 weights as they run.
            if hasattr(module, "comfy_cast_weights"):
                module.comfy_cast_weights = dtype.itemsize == 1

    def forward(self, x: Tensor, timesteps: Tensor, **_: Any) -> Tensor:
        require_size(NAME, PIXELS, x)
        self.compute_dtype = x.dtype
        return super().forward(x, timesteps)


class Cifar10Latent(comfy.latent_formats.LatentFormat):
    latent_channels = 3

    def __init__(self) -> None:
        self.latent_rgb_factors = torch.eye(3).tolist()


class Cifar10(comfy.supported_models_base.BASE):
    latent_format = Cifar10Latent
    unet_extra_config: dict[str, Any] = {}
    # ComfyUI calls evenly spaced betas "sqrt_linear".
    sampling_settings = {"beta_schedule": "sqrt_linear", "linear_start": 1e-4, "linear_end": 0.02}


class Cifar10Clip(StandInClip):
    """The model is unconditional, so the empty prompt is its only one."""

    def tokenize(self, text: str, **_: Any) -> None:
        if text.strip():
            raise FewStepError(f"The {NAME} model takes no prompt, but was given {text[:80]!r}. Leave it empty.")

    def encode_from_tokens_scheduled(self, tokens: None, **_: Any) -> list[list[Any]]:
        return [[torch.zeros(1, 1, 1), {}]]


class Cifar10Vae(StandInVae):
    """The latent is the 32x32 picture itself, which is shown at eight times its size."""

    side, zoom = LATENT_SIDE, SCALE


def download(repository: str = REPOSITORY, file: str = WEIGHTS) -> Path:
    """From Hugging Face on first use, and from its cache after that. ComfyUI's Cancel ends the wait."""
    from huggingface_hub import hf_hub_download, try_to_load_from_cache

    if isinstance(cached := try_to_load_from_cache(repository, file), str):
        return Path(cached)
    check = comfy.model_management.throw_exception_if_processing_interrupted
    return Path(downloaded(repository, lambda: hf_hub_download(repository, file), check))


def comfyui_name(name: str) -> str:
    for pattern, replacement in RENAMES.items():
        name = re.sub(pattern, replacement, name)
    return name


def pretrained_weights(path: Path) -> dict[str, Tensor]:
    weights = {comfyui_name(name): weight for name, weight in read_tensors(path).items()}
    # The attention's linear layers are 1x1 convolutions here.
    return {name: w[..., None, None] if "attn" in name and w.ndim == 2 else w for name, w in weights.items()}


def assemble(config: Any, network: type[Cifar10UNet], weights: dict[str, Tensor], dtype: torch.dtype) -> Any:
    config.set_inference_dtype(dtype, None)
    model = comfy.model_base.BaseModel(config, unet_model=network)
    model.diffusion_model.load_state_dict(weights)
    devices = comfy.model_management.get_torch_device(), comfy.model_management.unet_offload_device()
    return comfy.model_patcher.ModelPatcher(model, *devices)


def load_cifar10(path: Path, dtype: torch.dtype = torch.float32) -> Any:
    return assemble(Cifar10({}), Cifar10UNet, pretrained_weights(path), dtype)
