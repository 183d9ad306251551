"""One copy of the base weights plays teacher, student and critic, by switching peft LoRAs."""

import re
from collections.abc import Container, Sequence
from typing import Any

import torch
from peft import LoraConfig, inject_adapter_in_model
from peft.tuners.lora import Conv2d, Linear, LoraLayer
from torch import Tensor, nn
from torch.nn import functional

from ...training.contract import Role

ATTENTION_LAYERS = r"attn|attention|single_blocks\.\d+\.linear"
# Those that start at zero when training from scratch: the last of each block, and of the model.
LAST_LAYERS = r"adaLN_modulation|final_layer|proj_out|^out\.2|out_layers\.3|conv2|conv_out"


class LoraLinear(Linear):
    """Computes in its base's dtype with no autocast, and adds within the last product. Alpha is the rank."""

    def forward(self, x: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        out = self.base_layer(x, *args, **kwargs)
        for role in self.active_adapters:
            down, up = self.lora_A[role].weight.to(out.dtype), self.lora_B[role].weight.to(out.dtype)
            hidden = functional.linear(x.reshape(-1, x.shape[-1]).to(out.dtype), down)
            out = torch.addmm(out.reshape(-1, len(up)), hidden, up.T).view(out.shape)
        return out


class LoraConv2d(Conv2d):
    def forward(self, x: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        out = self.base_layer(x, *args, **kwargs)
        for role in self.active_adapters:
            down, up = self.lora_A[role], self.lora_B[role]
            hidden = functional.conv2d(x, down.weight.to(x.dtype), None, down.stride, down.padding)
            out = out + functional.conv2d(hidden, up.weight.to(x.dtype))
        return out


class LoraRoles:
    base: Role = "teacher"

    def __init__(self) -> None:
        self.active: Role = "teacher"
        self._switched_on: list[Role] = []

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
        targets = [
            name
            for name, module in diffusion_model.named_modules()
            if isinstance(module, nn.Linear | nn.Conv2d)
            and module not in outside
            and (layers == "all" or re.search(ATTENTION_LAYERS, name))
        ]
        config = LoraConfig(r=rank, lora_alpha=rank, target_modules="|".join(map(re.escape, targets)))
        # peft's documented way to bring one's own layers, which it still marks as private.
        config._register_custom_module({nn.Linear: LoraLinear, nn.Conv2d: LoraConv2d})
        for role in roles:
            # peft leaves this record on the model, and warns of a second adapter if it finds one.
            vars(diffusion_model).pop("peft_config", None)
            inject_adapter_in_model(config, diffusion_model, adapter_name=role)
        self.layers = {name: layer for name, layer in diffusion_model.named_modules() if isinstance(layer, LoraLayer)}
        self.rank = rank
        for layer in self.layers.values():
            # A private name of peft. Its public switches also freeze the other adapters, which silently drops their
            # pending gradients.
            layer._active_adapter = self._switched_on
        for role in roles:
            self._reset(role, device)

    def _reset(self, role: Role, device: torch.device) -> None:
        """peft gives an adapter its base's dtype, even fp8, so the weights are made again in fp32."""
        for layer in self.layers.values():
            down, up = layer.lora_A[role], layer.lora_B[role]
            bound = down.weight[0].numel() ** -0.5
            down.weight = nn.Parameter(torch.empty(down.weight.shape).uniform_(-bound, bound).to(device))
            up.weight = nn.Parameter(torch.zeros(up.weight.shape, device=device))

    def switch_to(self, role: Role) -> None:
        self._switched_on[:] = [] if role == "teacher" else [role]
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
