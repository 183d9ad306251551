"""Lets gradients through ComfyUI's quantised layers, and stores others in scaled fp8."""

from collections.abc import Sequence
from typing import Any

import comfy.ops
import torch
from comfy.quant_ops import QuantizedTensor
from torch import Tensor, nn
from torch.nn import functional

FP8 = torch.float8_e4m3fn


class QuantisedLinear(nn.Linear):
    """Keeps the stored weight, and expands it for each product.

    ComfyUI's own layer may round its input too, by another path with gradients than without.
    """

    def __init__(self, layer: Any) -> None:
        nn.Module.__init__(self)
        self.in_features, self.out_features = layer.in_features, layer.out_features
        self.weight, self.bias = layer.weight, layer.bias
        # Scaled fp8 as older ComfyUI versions hold it, and AWQ's smoothing of the input.
        self.scale_weight = getattr(layer, "scale_weight", None)
        self.pre_quant_scale = getattr(layer, "pre_quant_scale", None)

    @torch.no_grad()
    def round_to_fp8(self, device: torch.device) -> None:
        """Each row has its own scale. A plain cast would flush small weights to zero, which draws a grid on Qwen."""
        weight = self.weight.to(device, torch.float32)
        scale = weight.abs().amax(1, keepdim=True).clamp(min=1e-12) / torch.finfo(FP8).max
        self.weight = nn.Parameter((weight / scale).to(FP8).to(self.weight.device), requires_grad=False)
        self.scale_weight = scale.to(device)

    def forward(self, x: Tensor) -> Tensor:
        weight = (self.weight.dequantize() if isinstance(self.weight, QuantizedTensor) else self.weight).to(x)
        if self.scale_weight is not None:
            weight = weight * self.scale_weight.to(x)
        if self.pre_quant_scale is not None:
            x = x * self.pre_quant_scale.to(x)
        return functional.linear(x, weight, None if self.bias is None else self.bias.to(x))


def replace_quantised_layers(network: nn.Module, fp8_blocks: Sequence[nn.Module], device: torch.device) -> None:
    """Also stores the linear layers of `fp8_blocks` in fp8. GGUF's layers stay, since they pass gradients."""
    in_blocks = {module for block in fp8_blocks for module in block.modules()}
    for parent in list(network.modules()):
        for name, layer in list(parent.named_children()):
            is_packed = hasattr(layer, "convert_weight") and hasattr(layer, "in_features")
            is_rounded = layer in in_blocks and isinstance(layer, nn.Linear)
            if is_packed or is_rounded or isinstance(layer, comfy.ops.fp8_ops.Linear):
                setattr(parent, name, replacement := QuantisedLinear(layer))
                if is_rounded:
                    replacement.round_to_fp8(device)


def rounded_layers(network: nn.Module) -> list[nn.Module]:
    """The linear layers whose weights have 8 bits or fewer."""
    layers = [layer for layer in network.modules() if isinstance(layer, nn.Linear)]
    return [layer for layer in layers if isinstance(layer, QuantisedLinear) or layer.weight.dtype.itemsize == 1]
