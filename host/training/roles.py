"""One copy of the base weights plays teacher, student and critic, by switching peft LoRAs."""

import re
from collections.abc import Sequence

import torch
from peft import LoraConfig, inject_adapter_in_model
from peft.tuners.lora import LoraLayer
from torch import Tensor, nn

from ...training.contract import Role
from ..models.families import Family


class LoraRoles:
    def __init__(
        self, diffusion_model: nn.Module, family: Family, roles: Sequence[Role], rank: int, layers: str
    ) -> None:
        diffusion_model.requires_grad_(False)
        targets = [
            name
            for name, module in diffusion_model.named_modules()
            if isinstance(module, nn.Linear | nn.Conv2d)
            and not (family.frozen_layers and re.search(family.frozen_layers, name))
            and (layers == "all" or re.search(family.attention_layers, name))
        ]
        config = LoraConfig(r=rank, lora_alpha=rank, target_modules="|".join(map(re.escape, targets)))
        for role in roles:
            # peft leaves this record on the model, and warns of a second adapter if it finds one.
            vars(diffusion_model).pop("peft_config", None)
            inject_adapter_in_model(config, diffusion_model, adapter_name=role)
        self.layers = {name: layer for name, layer in diffusion_model.named_modules() if isinstance(layer, LoraLayer)}
        self.rank = rank
        self.active: Role | None = None
        for role in roles:
            self._reset(role)

    def _reset(self, role: Role) -> None:
        """peft gives an adapter its base's dtype, even fp8, so the weights are made again in fp32."""
        for layer in self.layers.values():
            down, up = layer.lora_A[role], layer.lora_B[role]
            device = layer.get_base_layer().weight.device
            bound = down.weight[0].numel() ** -0.5
            down.weight = nn.Parameter(torch.empty(down.weight.shape).uniform_(-bound, bound).to(device))
            up.weight = nn.Parameter(torch.zeros(up.weight.shape, device=device))
            # Autocast chooses the dtype. peft would first copy every input to fp32.
            layer.cast_input_dtype_enabled = False

    def switch_to(self, role: Role) -> None:
        if role != self.active:
            # A private name of peft. Its public switches also freeze the other adapters, which silently drops their
            # pending gradients.
            for layer in self.layers.values():
                layer._active_adapter = [] if role == "teacher" else [role]
            self.active = role

    def trainable(self, role: Role) -> dict[str, nn.Parameter]:
        return {
            f"diffusion_model.{name}.{half}.weight": getattr(layer, half)[role].weight
            for name, layer in self.layers.items()
            for half in ("lora_A", "lora_B")
        }

    def export(self) -> dict[str, Tensor]:
        alphas = {f"diffusion_model.{name}.alpha": torch.tensor(float(self.rank)) for name in self.layers}
        return {**self.trainable("student"), **alphas}


class WholeModel:
    """Training from scratch: the base is the student, and there is no teacher."""

    active: Role | None = "student"

    def __init__(self, diffusion_model: nn.Module, family: Family) -> None:
        self.diffusion_model = diffusion_model.requires_grad_(True)
        with torch.no_grad():
            for name, weight in diffusion_model.named_parameters():
                if name.endswith("bias") or (weight.ndim > 1 and re.search(family.zero_init_layers, name)):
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
