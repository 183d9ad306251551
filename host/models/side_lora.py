"""A LoRA that runs beside its layer: in training, and on quantised weights, where merging would round it away."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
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


def _loses_in_merging(layer: Any) -> bool:
    layout = getattr(layer, "layout_type", None)
    if layout == "TensorWiseINT8Layout":
        # ComfyUI runs some INT8 MLPs' second layers without their hooks.
        return layer.in_features <= layer.out_features
    # GGUF's own pack never merges.
    return not hasattr(layer.weight, "tensor_type") and (layout is not None or layer.weight.dtype.itemsize == 1)


def take_unmerged(patcher: Any, patches: dict[Any, Any], strength: float) -> dict[str, Pair]:
    """Removes from `patches` those that should not be merged, and returns them by their layers' names."""
    pairs = {}
    for key, patch in list(patches.items()):
        if isinstance(key, str) and getattr(patch, "name", None) == "lora":
            name, (up, down, alpha, *_) = key.removesuffix(".weight"), patch.weights
            layer = patcher.model.get_submodule(name)
            is_plain = down.ndim == layer.weight.ndim == (4 if isinstance(layer, nn.Conv2d) else 2)
            if is_plain and _loses_in_merging(layer):
                pairs[name] = Pair(down, up.float() * (strength * alpha / len(down)))
                del patches[key]
    return pairs


@contextmanager
def running_beside(model: nn.Module, pairs: dict[str, Pair]) -> Iterator[None]:
    """For one call, since all clones share the model."""
    with ExitStack() as hooks:
        for name, pair in pairs.items():
            layer: Any = model.get_submodule(name)
            hooks.enter_context(layer.register_forward_hook(partial(add_lora, pair)))
            # Without this flag, newer ComfyUI versions fuse some quantised layers and skip their hooks.
            hooks.callback(setattr, layer, "comfy_force_forward", getattr(layer, "comfy_force_forward", False))
            layer.comfy_force_forward = True
        yield
