"""What ComfyUI's inference-only modules need before gradients can flow through them."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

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


def checkpoint_blocks(
    diffusion_model: nn.Module, family: Family, role_now: Callable[[], Any], switch_to: Callable[[Any], None]
) -> None:
    """Recomputes each block in the backward pass, in the role that its forward pass had."""

    def own(value: Any) -> Any:
        return value.clone() if family.adds_in_place and isinstance(value, Tensor) else value

    def checkpointed(forward: Callable[..., Any]) -> Callable[..., Any]:
        def run(*args: Any, **kwargs: Any) -> Any:
            if not torch.is_grad_enabled():
                return forward(*args, **kwargs)
            role = role_now()

            def recompute() -> Any:
                switch_to(role)
                # Copies, or a block that adds in place would be recomputed from its own output.
                return forward(*map(own, args), **{name: own(value) for name, value in kwargs.items()})

            return checkpoint(recompute, use_reentrant=False, preserve_rng_state=True)

        return run

    for module in diffusion_model.modules():
        if type(module).__name__ in family.blocks:
            module.forward = checkpointed(module.forward)
