"""Models at their real size with random weights, which are as slow and as large as trained ones."""

import dataclasses
from typing import Any, NamedTuple

import comfy.ldm.flux.model
import comfy.model_management
import comfy.model_patcher
import comfy.supported_models
import torch
from fewstep.host.models.families import Family, family_of_file
from fewstep.host.models.storage import LEAST_PARAMETERS_FOR_FP8, SHARE_FOR_WEIGHTS
from torch import Tensor

UNET = {"image_size": 32, "in_channels": 4, "out_channels": 4, "use_spatial_transformer": True, "legacy": False}
SD15 = UNET | {
    "channel_mult": [1, 2, 4, 4], "num_res_blocks": [2] * 4, "transformer_depth": [1] * 6 + [0] * 2,
    "transformer_depth_output": [1] * 9 + [0] * 3, "transformer_depth_middle": 1,
}  # fmt: skip
SDXL = UNET | {
    "channel_mult": [1, 2, 4], "num_res_blocks": [2] * 3, "num_classes": "sequential",
    "transformer_depth_output": [0] * 3 + [2] * 3 + [10] * 3, "transformer_depth_middle": 10,
}  # fmt: skip
FLUX: dict[str, Any] = {
    "in_channels": 16, "out_channels": 16, "vec_in_dim": 768, "context_in_dim": 4096, "hidden_size": 3072,
    "mlp_ratio": 4.0, "num_heads": 24, "depth": 19, "depth_single_blocks": 38, "axes_dim": [16, 56, 56],
    "theta": 10_000, "patch_size": 2, "qkv_bias": True,
}  # fmt: skip
if any(field.name == "txt_ids_dims" for field in dataclasses.fields(comfy.ldm.flux.model.FluxParams)):
    FLUX["txt_ids_dims"] = []
# A prime, so that no two rows of a weight repeat each other.
PATTERN_LENGTH = 65_521


class Shape(NamedTuple):
    config: str
    """The class in comfy.supported_models."""
    settings: dict[str, Any]
    text: tuple[int, int]
    pooled: int | None
    parameters: float

    def stored_in_fp8(self, capacity: int) -> bool:
        """The trainer's default on a card of `capacity` bytes."""
        return self.parameters >= LEAST_PARAMETERS_FOR_FP8 and 2 * self.parameters > SHARE_FOR_WEIGHTS * capacity


MODELS = {
    "SD1.5": Shape("SD15", SD15, (77, 768), 768, 0.86e9),
    "SDXL": Shape("SDXL", SDXL, (77, 2048), 1280, 2.57e9),
    "Flux": Shape("Flux", FLUX, (256, 4096), 768, 11.9e9),
    "Qwen-Image": Shape("QwenImage", {"num_layers": 60}, (64, 3584), None, 20.4e9),
}


def _repeat_into(weight: Tensor, pattern: Tensor) -> None:
    """As fast as memory can be written, where drawing 20 billion numbers would take minutes."""
    whole, rest = divmod(weight.numel(), len(pattern))
    head, tail = weight.view(-1).view(torch.uint8).split([whole * pattern.nbytes, rest * pattern.itemsize])
    head.view(whole, pattern.nbytes).copy_(pattern.view(torch.uint8))
    tail.copy_(pattern[:rest].view(torch.uint8))


@dataclasses.dataclass
class RandomFiles:
    """Stands where the files of a real model would, and is its own text encoder."""

    name: str
    has_values: bool = True
    """Weights without values take no system memory, and serve for counting."""
    architecture: None = None
    model: None = None

    def _config(self) -> Any:
        config_class = getattr(comfy.supported_models, MODELS[self.name].config)
        return config_class(config_class.unet_config | MODELS[self.name].settings)

    def peek_family(self, for_training: bool) -> Family:
        return family_of_file(self._config(), self.name)

    def digests(self) -> dict[str, str]:
        return dict.fromkeys(("model", "text_encoder", "vae"), self.name)

    def load_model(self, dtype: torch.dtype) -> Any:
        config = self._config()
        config.set_inference_dtype(dtype, torch.bfloat16 if dtype.itemsize == 1 else None)
        model = config.get_model({})
        pattern = torch.randn(PATTERN_LENGTH, generator=torch.Generator().manual_seed(0))
        for name, weight in model.diffusion_model.state_dict().items() if self.has_values else ():
            if weight.ndim > 1:
                _repeat_into(weight, (pattern * 0.5 / weight[0].numel() ** 0.5).to(weight.dtype))
            else:
                weight.fill_(1 - name.endswith("bias"))
        return comfy.model_patcher.ModelPatcher(model, comfy.model_management.get_torch_device(), torch.device("cpu"))

    def load_clip(self, family: Family | None = None) -> "RandomFiles":
        return self

    def load_vae(self) -> None:
        return None

    def tokenize(self, text: str) -> int:
        return len(text)

    def encode_from_tokens_scheduled(self, tokens: int) -> list[list[Any]]:
        shape, generator = MODELS[self.name], torch.Generator().manual_seed(tokens)
        pooled = torch.randn(1, shape.pooled, generator=generator) if shape.pooled else None
        return [[torch.randn(1, *shape.text, generator=generator), {"pooled_output": pooled}]]
