"""Gives the meta device the fused kernels of a CUDA card, and counts what runs on it."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor

from .counter import Counter, aten


def _fused_attention(query: Tensor, key: Tensor, value: Tensor, *_: Any, **__: Any) -> Tensor:
    """A mask changes neither the FLOPs nor the memory. Torch has no public way to ask for this kernel off a card."""
    return aten._scaled_dot_product_flash_attention(query, key, value)[0]


def _fused_rms_norm(x: Tensor, shape: list[int], weight: Tensor | None = None, eps: float | None = None) -> Tensor:
    """CUDA runs it in LayerNorm's kernel."""
    return torch.native_layer_norm(x, shape, weight, None, eps or 0)[0]


@contextmanager
def meta_card(capacity: float = float("inf")) -> Iterator[Counter]:
    library = torch.library.Library("aten", "IMPL")
    library.impl("scaled_dot_product_attention", _fused_attention, "AutogradMeta")
    library.impl("rms_norm", _fused_rms_norm, "AutogradMeta")
    try:
        with Counter(capacity) as counter:
            yield counter
    finally:
        del library  # Which takes its kernels back.
