"""A LoRA that runs beside its layer, in place of being merged into the layer's weight."""

from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional


class Pair(NamedTuple):
    down: Tensor
    up: Tensor
    """Already multiplied by any alpha and strength."""


def add_lora(pair: Pair, layer: Any, inputs: tuple[Tensor, ...], output: Tensor) -> Tensor:
    """A forward hook for a Linear or Conv2d layer. It computes in the dtype of the layer's output."""
    x, down, up = inputs[0].to(output.dtype), pair.down.to(output), pair.up.to(output)
    if down.ndim == 4:
        return output + functional.conv2d(functional.conv2d(x, down, None, layer.stride, layer.padding), up)
    rows, hidden = output.reshape(-1, len(up)), x.reshape(-1, x.shape[-1]) @ down.T
    # Adding in place saves a pass over the output.
    total = rows.addmm(hidden, up.T) if torch.is_grad_enabled() else rows.addmm_(hidden, up.T)
    return total.view(output.shape)
