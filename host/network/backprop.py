"""What ComfyUI's inference-only models need before gradients can flow through them."""

import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any
from unittest.mock import patch

import comfy.model_management
import comfy.ops
import torch
from torch import Tensor, nn
from torch.nn.attention import SDPBackend

_add = torch.add


class Kept:
    """A tensor that the backward pass needs. Many models add in place to one that a layer has just saved."""

    def __init__(self, tensor: Tensor, copies: bool = True) -> None:
        self.value = tensor.detach().clone() if copies and tensor.requires_grad else tensor.detach()
        # A private name: how often it has been written to. Torch itself does not check what hooks save.
        self.version = self.value._version

    def tensor(self) -> Tensor:
        if self.value._version != self.version:
            raise RuntimeError("A tensor that the backward pass needs was overwritten.")
        return self.value


def _add_anew(*terms: Any, out: Tensor | None = None, **options: Any) -> Tensor:
    """Language-model blocks add into their own input, and return the sum. Autograd takes no `out`."""
    needs_gradient = torch.is_grad_enabled() and any(getattr(term, "requires_grad", False) for term in terms)
    return _add(*terms, out=None if needs_gradient else out, **options)


@contextmanager
def differentiable_kernels() -> Iterator[None]:
    with ExitStack() as patches:
        # With this internal flag, newer ComfyUI versions avoid most kernels that have no backward pass.
        patches.enter_context(patch.object(comfy.model_management, "in_training", True, create=True))
        # The others have plain torch twins.
        if eager := sys.modules.get("comfy_kitchen.backends.eager"):
            kitchen = sys.modules["comfy_kitchen"]
            for name in dir(eager):
                if ("rope" in name or "adaln" in name) and callable(getattr(kitchen, name, None)):
                    patches.enter_context(patch.object(kitchen, name, getattr(eager, name)))
        patches.enter_context(patch.object(torch, "add", _add_anew))
        # ComfyUI turns these kernels on again for each call. cuDNN's backward pass can give NaN (cudnn-frontend 160).
        preferred = [
            kind for kind in getattr(comfy.ops, "SDPA_BACKEND_PRIORITY", []) if kind != SDPBackend.CUDNN_ATTENTION
        ]
        patches.enter_context(patch.object(comfy.ops, "SDPA_BACKEND_PRIORITY", preferred, create=True))
        torch.backends.cuda.enable_cudnn_sdp(False)
        yield


def keep_rotary_positions_exact(diffusion_model: nn.Module, device: torch.device) -> None:
    """CUDA's autocast would round the positions to bf16, which holds only every second one past 256."""
    for module in diffusion_model.modules():
        if type(module).__name__ == "EmbedND":
            module.forward = torch.autocast(device.type, enabled=False)(module.forward)
