"""What ComfyUI's inference-only modules need before gradients can flow through them."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import comfy.ops
import torch
from einops import rearrange
from torch import Tensor, nn
from torch.nn.attention import SDPBackend

from ..models.families import Family


def _copy_input(_module: nn.Module, inputs: tuple[Tensor, ...]) -> tuple[Tensor, ...] | None:
    return (inputs[0].clone(), *inputs[1:]) if torch.is_grad_enabled() else None


def protect_from_in_place_adds(diffusion_model: nn.Module, family: Family, has_control: bool) -> None:
    """Gives its own copy to each layer whose input is added to after the layer saved it for the backward pass.

    Some DiT blocks do that to their LayerNorm's input, and a ControlNet does it to a UNet's skip connections.
    """
    for module in diffusion_model.modules():
        reads_skip = type(module).__name__ in family.skip_readers
        if (family.adds_in_place and isinstance(module, nn.LayerNorm)) or (has_control and reads_skip):
            module.register_forward_pre_hook(_copy_input)


def keep_rotary_positions_exact(diffusion_model: nn.Module, device: torch.device) -> None:
    """CUDA's autocast would round the positions to bf16, which holds only every second one past 256."""
    for module in diffusion_model.modules():
        if type(module).__name__ == "EmbedND":
            module.forward = torch.autocast(device.type, enabled=False)(module.forward)


def avoid_cudnn_attention() -> None:
    """On Windows ComfyUI prefers cuDNN's kernel, whose backward pass can give NaN (cudnn-frontend issue 160)."""
    torch.backends.cuda.enable_cudnn_sdp(False)
    # ComfyUI's internal list, which exists only with a GPU, and turns its kernels on again for each call.
    preferred = getattr(comfy.ops, "SDPA_BACKEND_PRIORITY", [])
    preferred[:] = [backend for backend in preferred if backend != SDPBackend.CUDNN_ATTENTION]


def unfuse_rotary_kernels(diffusion_model: nn.Module) -> None:
    """Anima's attention norms and rotates in one kernel, which has no backward pass. Given no angles, it only norms."""

    def project(fused: Callable[..., Any], *args: Any, rope_emb: Tensor | None = None, **kwargs: Any) -> Any:
        query, key, value = fused(*args, **kwargs)
        return (query, key, value) if rope_emb is None else (_rotated(query, rope_emb), _rotated(key, rope_emb), value)

    modules: Iterator[Any] = diffusion_model.modules()
    for module in modules:
        if hasattr(module, "compute_qkv") and module.is_selfattn:
            module.compute_qkv = partial(project, module.compute_qkv)


def _rotated(heads: Tensor, matrices: Tensor) -> Tensor:
    """Each channel of a head's first half turns with its partner in the second, by its own 2x2 matrix."""
    pairs = rearrange(heads.float(), "... (half c) -> ... c 1 half", half=2)
    return rearrange((matrices * pairs).sum(-1), "... c half -> ... (half c)").to(heads.dtype)
