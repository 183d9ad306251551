"""Models at their real size with random weights, which are as slow and as large as trained ones."""

import dataclasses
import zlib
from typing import Any, NamedTuple

import comfy.ldm.flux.model
import comfy.model_management as memory
import comfy.model_patcher
import comfy.sd
import comfy.supported_models
import torch
from comfy.ldm.models.autoencoder import AutoencoderKL

import nodes as stock

from ...graph import Graph
from .families import Family

SDXL = {
    "image_size": 32, "in_channels": 4, "out_channels": 4, "use_spatial_transformer": True, "legacy": False,
    "channel_mult": [1, 2, 4], "num_res_blocks": [2] * 3, "num_classes": "sequential",
    "transformer_depth_output": [0] * 3 + [2] * 3 + [10] * 3, "transformer_depth_middle": 10,
}  # fmt: skip
FLUX: dict[str, Any] = {
    "in_channels": 16, "out_channels": 16, "vec_in_dim": 768, "context_in_dim": 4096, "hidden_size": 3072,
    "mlp_ratio": 4.0, "num_heads": 24, "depth": 19, "depth_single_blocks": 38, "axes_dim": [16, 56, 56],
    "theta": 10_000, "patch_size": 2, "qkv_bias": True,
}  # fmt: skip
FLUX |= {each.name: [] for each in dataclasses.fields(comfy.ldm.flux.model.FluxParams) if each.name == "txt_ids_dims"}
VAE = {"double_z": True, "resolution": 256, "in_channels": 3, "out_ch": 3, "ch": 128, "ch_mult": [1, 2, 4, 4]}
VAE |= {"num_res_blocks": 2, "attn_resolutions": []}


class Shape(NamedTuple):
    """The dimensions of one full-size model."""

    config: str
    """The class in comfy.supported_models."""
    settings: dict[str, Any]
    text: tuple[int, int]
    pooled: int
    parameters: float
    cfg: float
    side: int = 1024


MODELS = {
    "sdxl": Shape("SDXL", SDXL, (77, 2048), 1280, 2.57e9, 7),
    "flux": Shape("Flux", FLUX, (256, 4096), 768, 11.9e9, 1),
}


def randomise(network: torch.nn.Module) -> None:
    """Fills each matrix with shifted copies of one random row: drawing billions of numbers would take minutes."""
    generator = torch.Generator().manual_seed(0)
    for name, weight in network.state_dict().items():
        if weight.ndim > 1:
            width = weight[0].numel()
            values = torch.randn(len(weight) + width - 1, generator=generator) * 0.5 / width**0.5
            weight.view(len(weight), width).copy_(values.to(weight.dtype).unfold(0, width, 1))
        else:
            weight.fill_(not name.endswith("bias"))


class RandomWeights:
    """A loader node. It is also its own text encoder, whose outputs are noise of the right shape."""

    RETURN_TYPES, FUNCTION = ("MODEL", "CLIP", "VAE"), "load"

    @classmethod
    def INPUT_TYPES(cls) -> dict[str, Any]:
        return {"required": {"name": (list(MODELS),), "fp8": ("BOOLEAN",)}}

    def load(self, name: str, fp8: bool) -> tuple[Any, ...]:
        self.shape, device = MODELS[name], memory.get_torch_device()
        kind = getattr(comfy.supported_models, self.shape.config)
        config = kind(kind.unet_config | self.shape.settings)
        supported = config.supported_inference_dtypes
        dtype = torch.float8_e4m3fn if fp8 else memory.unet_dtype(supported_dtypes=supported)
        config.set_inference_dtype(dtype, memory.unet_manual_cast(dtype, device, supported))
        model, channels = config.get_model({}), config.latent_format.latent_channels
        vae = AutoencoderKL(ddconfig=VAE | {"z_channels": channels}, embed_dim=channels)
        randomise(model.diffusion_model)
        randomise(vae)
        patcher = comfy.model_patcher.ModelPatcher(model, device, torch.device("cpu"))
        return patcher, self, comfy.sd.VAE(vae.state_dict())

    def tokenize(self, text: str) -> int:
        return zlib.crc32(text.encode())

    def encode_from_tokens_scheduled(self, tokens: int) -> list[list[Any]]:
        generator = torch.Generator().manual_seed(tokens)
        text, pooled = (torch.randn(1, *size, generator=generator) for size in (self.shape.text, [self.shape.pooled]))
        return [[text, {"pooled_output": pooled}]]


def full_size_graph(name: str, fp8: bool = False) -> Graph:
    """An ordinary text-to-image graph."""
    stock.NODE_CLASS_MAPPINGS["RandomWeights"] = RandomWeights
    side, cfg = MODELS[name].side, MODELS[name].cfg
    graph: Graph = {
        "model": {"class_type": "RandomWeights", "inputs": {"name": name, "fp8": fp8}},
        "latent_image": {"class_type": "EmptyLatentImage", "inputs": {"width": side, "height": side, "batch_size": 1}},
        "decoder": {"class_type": "VAEDecode", "inputs": {"samples": ["sampler", 0], "vae": ["model", 2]}},
    }
    usual = Family(name=name, steps=20, embeds_guidance=cfg == 1, usual_guidance=3.5 if cfg == 1 else cfg)
    graph["sampler"] = graph.pop(usual.add_text_to_image(graph, ["model", 0], ["model", 1], ["latent_image", 0]))
    return graph
