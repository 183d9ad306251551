"""Applies a LoRA beside quantised layers, since merging it into them would round much of it away."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
from torch import nn

from ..models.side_lora import Pair, add_lora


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


def on_device(pairs: dict[str, Pair], device: torch.device, dtype: torch.dtype) -> dict[str, Pair]:
    return {name: Pair(pair.down.to(device, dtype), pair.up.to(device, dtype)) for name, pair in pairs.items()}


@contextmanager
def applied(model: nn.Module, pairs: dict[str, Pair]) -> Iterator[None]:
    """For one call, since all clones share the model."""
    with ExitStack() as hooks:
        for name, pair in pairs.items():
            layer: Any = model.get_submodule(name)
            hooks.enter_context(layer.register_forward_hook(partial(add_lora, pair)))
            # Without this flag, newer ComfyUI versions fuse some quantised layers and skip their hooks.
            hooks.callback(setattr, layer, "comfy_force_forward", getattr(layer, "comfy_force_forward", False))
            layer.comfy_force_forward = True
        yield
