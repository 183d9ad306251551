"""SD1.5, SDXL and Flux at their real size with random weights, which are as slow and as large as trained ones."""

import dataclasses
from typing import Any

import comfy.ldm.flux.model
import comfy.model_management
import comfy.model_patcher
import comfy.supported_models
import torch
from fewstep.host.models.families import Family, family_named

UNET = {"image_size": 32, "in_channels": 4, "out_channels": 4, "use_spatial_transformer": True, "legacy": False}
FLUX: dict[str, Any] = {
    "in_channels": 16, "out_channels": 16, "vec_in_dim": 768, "context_in_dim": 4096, "hidden_size": 3072,
    "mlp_ratio": 4.0, "num_heads": 24, "depth": 19, "depth_single_blocks": 38, "axes_dim": [16, 56, 56],
    "theta": 10_000, "patch_size": 2, "qkv_bias": True,
}  # fmt: skip
if any(field.name == "txt_ids_dims" for field in dataclasses.fields(comfy.ldm.flux.model.FluxParams)):
    FLUX["txt_ids_dims"] = []
# Each is the architecture, and the shapes of its text embedding and pooled vector.
MODELS: dict[str, tuple[dict[str, Any], tuple[int, int], int]] = {
    "SD15": (
        UNET | {
            "channel_mult": [1, 2, 4, 4], "num_res_blocks": [2] * 4, "transformer_depth": [1] * 6 + [0] * 2,
            "transformer_depth_output": [1] * 9 + [0] * 3, "transformer_depth_middle": 1,
        },
        (77, 768), 768,
    ),
    "SDXL": (
        UNET | {
            "channel_mult": [1, 2, 4], "num_res_blocks": [2] * 3, "num_classes": "sequential",
            "transformer_depth_output": [0] * 3 + [2] * 3 + [10] * 3, "transformer_depth_middle": 10,
        },
        (77, 2048), 1280,
    ),
    "Flux": (FLUX, (256, 4096), 768),
}  # fmt: skip


@dataclasses.dataclass
class RandomFiles:
    """Stands where the files of a real model would, and is its own text encoder."""

    name: str
    architecture: None = None

    def peek_family(self, for_training: bool) -> Family:
        return family_named(self.name)

    def digests(self) -> dict[str, str]:
        return dict.fromkeys(("model", "text_encoder", "vae"), self.name)

    def load_model(self, dtype: torch.dtype) -> Any:
        config_class = getattr(comfy.supported_models, self.name)
        config = config_class(config_class.unet_config | MODELS[self.name][0])
        config.set_inference_dtype(dtype, torch.bfloat16 if dtype.itemsize == 1 else None)
        model, device = config.get_model({}), comfy.model_management.get_torch_device()
        pattern = torch.randn(1 << 20, generator=torch.Generator().manual_seed(0))
        for name, weight in model.diffusion_model.state_dict().items():
            values = pattern.repeat(weight.numel() // len(pattern) + 1)[: weight.numel()].view(weight.shape)
            weight.copy_(values * 0.5 / weight[0].numel() ** 0.5 if weight.ndim > 1 else 1 - name.endswith("bias"))
        return comfy.model_patcher.ModelPatcher(model, device, torch.device("cpu"))

    def load_clip(self, family: Family | None = None) -> "RandomFiles":
        return self

    def load_vae(self) -> None:
        return None

    def tokenize(self, text: str) -> int:
        return len(text)

    def encode_from_tokens_scheduled(self, tokens: int) -> list[list[Any]]:
        _, shape, pooled = MODELS[self.name]
        generator = torch.Generator().manual_seed(tokens)
        return [
            [
                torch.randn(1, *shape, generator=generator),
                {"pooled_output": torch.randn(1, pooled, generator=generator)},
            ]
        ]
