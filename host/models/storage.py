"""How a model's weights are stored, and what they stand for."""

from typing import Any

import comfy.model_management
import torch
from torch import Tensor

# Of a card. The rest holds the adapters, their optimisers and the activations.
SHARE_FOR_WEIGHTS = 0.75
# Smaller models suffer most from fp8, and offloading them costs little.
LEAST_PARAMETERS_FOR_FP8 = 4e9


def storage_default(parameters: int) -> dict[str, bool]:
    """fp8 only where 16 bits would not fit the card. A CPU keeps the family's default, and Apple's GPU has no fp8."""
    device = comfy.model_management.get_torch_device()
    if device.type == "cpu":
        return {}
    fits = 2 * parameters <= SHARE_FOR_WEIGHTS * comfy.model_management.get_total_memory(device)
    return {"fp8_base": not fits and parameters >= LEAST_PARAMETERS_FOR_FP8 and device.type != "mps"}


def true_weight(layer: Any, stored: Any) -> Tensor:
    """The values that `stored`, a weight of `layer` in any format, stands for."""
    if hasattr(stored, "tensor_type"):
        # ComfyUI-GGUF hangs the loaded LoRAs on the tensor itself.
        bare = stored.to("cpu", copy=True)
        bare.patches = []
        return layer.get_weight(bare, torch.float32).as_subclass(Tensor)
    if hasattr(layer, "convert_weight"):
        return layer.convert_weight(stored)
    return stored
