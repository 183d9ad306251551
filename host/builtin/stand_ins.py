"""The text encoder and VAE of a small model that has none of ComfyUI's own."""

from typing import Any

import comfy.model_management
import comfy.model_patcher
import torch
from torch import Tensor
from torch.nn import functional

from ...errors import FewStepError


class StandInClip:
    """What the stock nodes ask of a text encoder, for one that has no weights and no layers."""

    def __init__(self) -> None:
        self.cond_stage_model = torch.nn.Module()
        cpu = torch.device("cpu")
        self.patcher = comfy.model_patcher.ModelPatcher(self.cond_stage_model, cpu, cpu)

    def clone(self, **_: Any) -> "StandInClip":
        return type(self)()

    def add_patches(self, *_: Any) -> list[str]:
        return []

    def clip_layer(self, _layer: int) -> None:
        """With no layers to skip, every choice gives the same conditioning."""


class StandInVae:
    """For a model of small pictures at one size. Any picture is stretched to it, so that a mask still lines up."""

    downscale_ratio = 8
    side: int
    """Of the model's own pictures."""
    zoom: int
    """How many times larger they are shown."""

    def to_latent(self, small: Tensor) -> Tensor:
        return small

    def from_latent(self, latent: Tensor) -> Tensor:
        return latent

    def encode(self, pixels: Tensor, **_tiles: Any) -> Tensor:
        small = functional.adaptive_avg_pool2d(pixels[..., :3].float().movedim(-1, 1), self.side)
        return self.to_latent(small * 2 - 1)

    def decode(self, latent: Tensor, **_tiles: Any) -> Tensor:
        small = self.from_latent(latent.float().to(comfy.model_management.intermediate_device()))
        return functional.interpolate((small / 2 + 0.5).clamp(0, 1), scale_factor=float(self.zoom)).movedim(1, -1)

    def spacial_compression_encode(self) -> int:
        return self.downscale_ratio

    def temporal_compression_decode(self) -> None:
        return None

    encode_tiled, decode_tiled, spacial_compression_decode = encode, decode, spacial_compression_encode


def require_size(name: str, pixels: int, latent: Tensor) -> None:
    height, width = (StandInVae.downscale_ratio * side for side in latent.shape[-2:])
    if (width, height) != (pixels, pixels):
        raise FewStepError(f"The {name} model draws at {pixels}x{pixels} only, not {width}x{height}. Set that size.")
