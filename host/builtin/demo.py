"""The demo model: ComfyUI's own architectures at toy size, with a stand-in text encoder and VAE."""

from pathlib import Path
from typing import Any

import comfy.latent_formats
import comfy.model_base
import comfy.model_management
import comfy.model_patcher
import comfy.supported_models
import torch
from torch import Tensor
from torch.nn import functional

from ...errors import FewStepError
from ...files import read_metadata, read_tensors
from ..bootstrap import PACK
from .stand_ins import StandInClip, StandInVae, require_size

FOLDER = PACK / "demo"
WEIGHTS = FOLDER / "demo_model.safetensors"
ARCHITECTURE_KEY = "fewstep_demo"
CLASSES = ("t-shirt", "trouser", "pullover", "dress", "coat", "sandal", "shirt", "sneaker", "bag", "ankle boot")
TEXT_WIDTH = 16
PIXELS = 112
# A tiny model learns a smooth function of time sooner from slower sinusoids than SD3's.
TIME_MULTIPLIER = 100


class DemoLatent(comfy.latent_formats.LatentFormat):
    def __init__(self) -> None:
        self.latent_rgb_factors = [[0.25] * 3] * 4


class DemoFlow(comfy.model_base.SD3):
    def process_timestep(self, timestep: Tensor, **_: Any) -> Tensor:
        """ModelSamplingSD3 and its like bring their own multiplier along with the shift."""
        return timestep * (TIME_MULTIPLIER / getattr(self.model_sampling, "multiplier", 1))


class DemoDiT(comfy.supported_models.SD3):
    latent_format = DemoLatent
    sampling_settings = {"shift": 1.0, "multiplier": TIME_MULTIPLIER}
    unet_config = {
        "in_channels": 4, "patch_size": 2, "depth": 2, "num_blocks": 3, "input_size": None, "pos_embed_max_size": 7,
        "adm_in_channels": TEXT_WIDTH,
        "context_embedder_config": {
            "target": "torch.nn.Linear", "params": {"in_features": TEXT_WIDTH, "out_features": 128},
        },
    }  # fmt: skip

    def get_model(self, state_dict: Any, prefix: str = "", device: Any = None) -> Any:
        return DemoFlow(self, device=device)


class DemoUNet(comfy.supported_models.SD15):
    """An epsilon model, as the benchmark's second teacher."""

    latent_format = DemoLatent
    unet_extra_config = {"num_heads": 2, "num_head_channels": -1}
    # At 32 channels each GroupNorm group is one channel, whose mean it would erase.
    unet_config = {
        "image_size": 14, "in_channels": 4, "out_channels": 4, "model_channels": 64, "channel_mult": [1, 1],
        "num_res_blocks": [1, 1], "transformer_depth": [0, 0], "transformer_depth_output": [0, 0, 0, 0],
        "transformer_depth_middle": 1, "context_dim": TEXT_WIDTH, "use_spatial_transformer": True,
        "use_linear_in_transformer": True, "legacy": False,
    }  # fmt: skip


ARCHITECTURES: dict[str, Any] = {"demo": DemoDiT, "demo-unet": DemoUNet}


class DemoClip(StandInClip):
    """Encodes a class name as a one-hot vector."""

    def tokenize(self, text: str, **_: Any) -> int:
        name = " ".join(text.lower().split())
        if name and name not in CLASSES:
            raise FewStepError(f"The demo model does not know {text[:80]!r}. Its prompts are: {', '.join(CLASSES)}.")
        return CLASSES.index(name) if name else len(CLASSES)

    def encode_from_tokens_scheduled(self, tokens: int, **_: Any) -> list[list[Any]]:
        vector = functional.one_hot(torch.tensor([tokens]), TEXT_WIDTH) * TEXT_WIDTH**0.5
        return [[vector[:, None], {"pooled_output": vector}]]


class DemoVae(StandInVae):
    """The latent is a grey image folded 2x2."""

    side, zoom = 28, 4

    def to_latent(self, small: Tensor) -> Tensor:
        return functional.pixel_unshuffle(small.mean(1, keepdim=True), 2)

    def from_latent(self, latent: Tensor) -> Tensor:
        return functional.pixel_shuffle(latent, 2).repeat(1, 3, 1, 1)


def build_demo(architecture: str, dtype: torch.dtype = torch.float32) -> Any:
    """A model whose weights are still raw memory."""
    config_class = ARCHITECTURES[architecture]
    config = config_class(config_class.unet_config)
    config.set_inference_dtype(dtype, torch.float32 if dtype.itemsize == 1 else None)
    model = config.get_model({})
    model.diffusion_model.register_forward_pre_hook(lambda _, inputs: require_size("demo", PIXELS, inputs[0]))
    devices = comfy.model_management.get_torch_device(), comfy.model_management.unet_offload_device()
    return comfy.model_patcher.ModelPatcher(model, *devices)


def load_demo(path: Path = WEIGHTS, dtype: torch.dtype = torch.float32) -> Any:
    patcher = build_demo(read_metadata(path)[ARCHITECTURE_KEY], dtype)
    patcher.model.diffusion_model.load_state_dict(read_tensors(path))
    return patcher
