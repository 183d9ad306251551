"""One copy of the base weights plays teacher, student and critic, by switching LoRAs."""

import math
import re
from collections.abc import Container, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from ...training.contract import Role
from ..models.side_lora import Pair, add_lora

ATTENTION_LAYERS = r"attn|attention|single_blocks\.\d+\.linear"
# Training from scratch starts these layers at zero: the last of each block, and of the model.
LAST_LAYERS = r"adaLN_modulation|final_layer|proj_out|^out\.2|out_layers\.3|conv2|conv_out"


class LoraRoles:
    """Each trained layer holds a LoRA for each role, in fp32, with alpha equal to the rank."""

    base: Role = "teacher"
    active: Role = "teacher"

    def add_to(
        self,
        diffusion_model: nn.Module,
        outside: Container[nn.Module],
        roles: Sequence[Role],
        rank: int,
        layers: str,
        device: torch.device,
    ) -> None:
        """`outside` are the layers that ComfyUI runs once for a prompt, before any call of the model."""
        diffusion_model.requires_grad_(False)
        self.rank = rank
        self.layers: dict[str, Any] = {
            name: module
            for name, module in diffusion_model.named_modules()
            if isinstance(module, nn.Linear | nn.Conv2d)
            and module not in outside
            and (layers == "all" or re.search(ATTENTION_LAYERS, name))
        }
        for layer in self.layers.values():
            if isinstance(layer, nn.Conv2d):
                down, up = [rank, layer.in_channels, *layer.kernel_size], [layer.out_channels, rank, 1, 1]
            else:
                down, up = [rank, layer.in_features], [layer.out_features, rank]
            bound, layer.loras = math.prod(down[1:]) ** -0.5, {}
            for role in roles:
                halves = torch.empty(down).uniform_(-bound, bound), torch.zeros(up)
                layer.loras[role] = Pair(*(nn.Parameter(half.to(device)) for half in halves))
            layer.register_forward_hook(self._add_active)

    def _add_active(self, layer: Any, inputs: tuple[Tensor, ...], output: Tensor) -> Tensor:
        return output if self.active == "teacher" else add_lora(layer.loras[self.active], layer, inputs, output)

    def switch_to(self, role: Role) -> None:
        self.active = role

    def trainable(self, role: Role) -> dict[str, nn.Parameter]:
        return {
            f"diffusion_model.{name}.{half}.weight": weight
            for name, layer in self.layers.items()
            for half, weight in zip(("lora_A", "lora_B"), layer.loras[role], strict=True)
        }

    def export(self) -> dict[str, Tensor]:
        alphas = {f"diffusion_model.{name}.alpha": torch.tensor(float(self.rank)) for name in self.layers}
        return {**self.trainable("student"), **alphas}


class WholeModel:
    """Training from scratch: the base is the student, and there is no teacher."""

    base: Role = "student"
    active: Role = "student"

    def __init__(self, diffusion_model: nn.Module) -> None:
        self.diffusion_model = diffusion_model.requires_grad_(True)
        with torch.no_grad():
            for name, weight in diffusion_model.named_parameters():
                if name.endswith("bias") or (weight.ndim > 1 and re.search(LAST_LAYERS, name)):
                    weight.zero_()
                elif weight.ndim == 1:
                    weight.fill_(1)
                else:
                    weight.copy_(torch.randn(weight.shape) * (3 * weight[0].numel()) ** -0.5)

    def switch_to(self, role: Role) -> None:
        assert role == "student"

    def trainable(self, role: Role) -> dict[str, nn.Parameter]:
        return {f"diffusion_model.{name}": weight for name, weight in self.diffusion_model.named_parameters()}

    def export(self) -> dict[str, Tensor]:
        """ComfyUI's `set_weight` patches, so this adapter loads as any other and replaces every weight."""
        return {
            f"{name.removesuffix('.weight')}.set_weight": weight for name, weight in self.trainable("student").items()
        }
