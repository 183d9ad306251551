"""How a model's weights are stored, and what they stand for."""

from collections import Counter
from typing import Any

import comfy.model_management
import torch
from torch import Tensor

# The share of a card's memory that the frozen weights may take. Training needs the rest.
SHARE_FOR_WEIGHTS = 0.75
# Smaller models suffer most from fp8, and offloading them costs little.
LEAST_PARAMETERS_FOR_FP8 = 4e9


def is_quantised(network: torch.nn.Module) -> bool:
    """Scaled fp8, GGUF or another packed format, which stays as it is."""
    return not storage_format(network).startswith(("float", "bfloat"))


def needs_fp8(network: torch.nn.Module, device: torch.device) -> bool:
    """Only where its weights would not fit the card as they are. Apple's GPU has no fp8."""
    if device.type in ("cpu", "mps") or storage_format(network) not in ("bfloat16", "float16", "float32"):
        return False
    weights, room = list(network.parameters()), SHARE_FOR_WEIGHTS * comfy.model_management.get_total_memory(device)
    return sum(map(torch.numel, weights)) >= LEAST_PARAMETERS_FOR_FP8 and sum(each.nbytes for each in weights) > room


def storage_format(network: torch.nn.Module) -> str:
    """The format of most of its weights, such as bfloat16, scaled fp8 or GGUF."""
    counts: Counter[str] = Counter()
    for layer in network.modules():
        if isinstance(weight := getattr(layer, "weight", None), Tensor):
            name = str(weight.dtype).removeprefix("torch.")
            name = "scaled fp8" if getattr(layer, "scale_weight", None) is not None else name
            name = "GGUF" if hasattr(weight, "tensor_type") else name
            if hasattr(weight, "_layout_type") or hasattr(weight, "_layout_cls"):
                name = f"quantised {getattr(layer, 'quant_format', None) or name}"
            counts[name] += weight.shape.numel()
    return counts.most_common(1)[0][0]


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
