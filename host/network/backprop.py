"""What ComfyUI's inference-only models need before gradients can flow through them."""

import torch
from torch import Tensor, nn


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


def keep_rotary_positions_exact(diffusion_model: nn.Module, device: torch.device) -> None:
    """CUDA's autocast would round the positions to bf16, which holds only every second one past 256."""
    for module in diffusion_model.modules():
        if type(module).__name__ == "EmbedND":
            module.forward = torch.autocast(device.type, enabled=False)(module.forward)
