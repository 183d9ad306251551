"""Presents any of ComfyUI's models to the trainer as one velocity function."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from contextlib import nullcontext
from functools import partial
from typing import Any

import comfy.model_management
import torch
from comfy.ldm.modules.attention import attention_basic
from torch import Tensor, nn

from ...adapter_file import EMBEDDING_PREFIX
from ...samplers.embedding import StepEmbedding
from ...samplers.noise import to_device
from ...samplers.placement import Placement, as_if_at
from ...samplers.schedule import data_to_velocity, per_row
from ...training.config import Config
from ...training.contract import Role, pick
from ..models.families import Family
from ..models.model_schedule import placement_for, schedule_of
from ..models.step_hook import adding_to_timestep, embedding_width, takes_guidance
from .backprop import (
    avoid_cudnn_attention,
    keep_rotary_positions_exact,
    protect_from_in_place_adds,
    unfuse_rotary_kernels,
)
from .blocks import BlockRunner, blocks_of
from .compiling import Compiler, calls_before_compiling
from .conditioning import Row
from .features import hidden_states
from .offload import Offloader
from .quantised import replace_quantised_layers
from .roles import LoraRoles, WholeModel

SMALL_LATENT = 32 * 32


class ComfyDenoiser:
    """Takes over `model`, which no sampler may use afterwards: peft changes its modules."""

    def __init__(
        self, model: Any, family: Family, config: Config, device: torch.device, dtype: torch.dtype, control: Any = None
    ) -> None:
        # An internal flag of newer ComfyUI versions, which then avoid kernels that have no backward pass.
        comfy.model_management.in_training = True
        self.model, self.family, self.device, self.dtype, self.control = model, family, device, dtype, control
        self.schedule = schedule_of(model.model_sampling)
        is_fitted = config.objective.fits_placement
        self.placement = placement_for(model.model_sampling, config.method) if is_fitted else Placement()
        self.takes_guidance = takes_guidance(model)
        network = model.diffusion_model.eval()
        replace_quantised_layers(network)
        blocks = blocks_of(network, family)
        self.offloader = Offloader(model, [] if config.from_scratch else blocks, device)
        trained: list[Role] = ["student", "critic"] if config.objective.trains_critic else ["student"]
        beside = len(trained) * _adapter_bytes(network, config.rank) + _control_bytes(control)
        self.set_offload(self.offloader.least_share(beside) if config.offload == "auto" else config.offload)
        # Without this internal attribute, ComfyUI computes in the storage dtype, or for fp8 in one of its own choice.
        model.manual_cast_dtype = dtype
        if control is not None:
            # Before peft renames the base's weights, which a Control-LoRA reads.
            control.pre_run(model, model.model_sampling.percent_to_sigma)
            # With this internal range set, each call compares its sigma on the CPU, which waits for the device.
            control.timestep_range = None
            if hasattr(control, "control_model"):
                control.control_model.to(device)
        width = embedding_width(network, family)
        self.embeddings = {role: StepEmbedding(width).to(device) for role in trained if config.method == "shortcut"}
        self.roles: LoraRoles | WholeModel = (
            WholeModel(network, family)
            if config.from_scratch
            else LoraRoles(network, family, trained, config.rank, config.lora_layers, device)
        )
        protect_from_in_place_adds(network, family, control is not None)
        unfuse_rotary_kernels(network)
        # A frozen base is stored in `dtype` or casts itself to it, exactly as in sampling.
        self.autocasts = config.from_scratch and dtype != torch.float32
        if self.autocasts:
            keep_rotary_positions_exact(network, device)
        if comfy.model_management.WINDOWS:
            avoid_cudnn_attention()
        wait = calls_before_compiling(config.compile, device)
        compiler = None if wait is None else Compiler(blocks, wait)
        self.blocks = BlockRunner(network, family, self.roles, self.offloader, compiler, config.gradient_checkpointing)

    @property
    def offload(self) -> float:
        return self.offloader.share

    @property
    def block_bytes(self) -> int:
        """The size of all that can be offloaded."""
        return self.offloader.block_bytes

    def set_offload(self, share: float) -> None:
        """Between updates. It changes no result."""
        self.offloader.place(share)

    def set_checkpointing(self, on: bool) -> None:
        """Between updates. It changes no result, and an offloaded block is recomputed either way."""
        self.blocks.checkpointing = on

    def trainable(self, role: Role) -> dict[str, nn.Parameter]:
        return self.roles.trainable(role) | self._embedding_weights(role)

    def export(self) -> dict[str, Tensor]:
        return {**self.roles.export(), **self._embedding_weights("student")}

    def velocity(
        self,
        role: Role,
        x: Tensor,
        level: Tensor,
        conditions: Sequence[Row],
        guidance: Tensor | None = None,
        jump: Tensor | None = None,
    ) -> Tensor:
        jump = torch.zeros_like(level) if jump is None else jump
        call_level = self.placement.call_level(level, jump) if role == "student" else level
        offset = None
        if role in self.embeddings:
            scales = torch.ones_like(level) if guidance is None else guidance
            offset = self.embeddings[role](self._on_device(jump), self._on_device(scales))

        def run(rows: Tensor | slice, group: Sequence[Row]) -> list[Tensor]:
            network, scales = self.model.diffusion_model, None if guidance is None else guidance[rows]
            with nullcontext() if offset is None else adding_to_timestep(network, self.family, offset[rows]):
                data = self._predict(role, x[rows], level[rows], group, scales, call_level[rows])
            if kept := [row.kept for row in group if row.kept]:
                mask, source = (self._on_device(torch.cat(parts)) for parts in zip(*kept, strict=True))
                data = data * mask + source * (1 - mask)
            return [data]

        return data_to_velocity(x, _by_signature(run, conditions)[0], level)

    def features(self, x: Tensor, level: Tensor, conditions: Sequence[Row]) -> list[Tensor]:
        def run(rows: Tensor | slice, group: Sequence[Row]) -> list[Tensor]:
            forward = partial(self._predict, "teacher", x[rows], level[rows], group)
            return hidden_states(self.model.diffusion_model, self.family, x, forward)

        return _by_signature(run, conditions)

    def _predict(
        self,
        role: Role,
        x: Tensor,
        level: Tensor,
        group: Sequence[Row],
        guidance: Tensor | None = None,
        call_level: Tensor | None = None,
    ) -> Tensor:
        self.roles.switch_to(role)
        inputs = {name: self._collated([row.inputs[name] for row in group]) for name in group[0].inputs}
        if self.takes_guidance and guidance is not None:
            inputs["guidance"] = self._on_device(guidance)
        with torch.autocast(self.device.type, self.dtype) if self.autocasts else nullcontext():
            if self.control is not None:
                # As in sampling, a ControlNet sees the true level.
                inputs["control"] = self._control_signal(*self._in_comfyui_terms(x, level), inputs, group)
            if call_level is not None and not torch.equal(call_level, level):
                x, level = as_if_at(x, level, call_level), call_level
            options = self._options(x)
            return self.model.apply_model(*self._in_comfyui_terms(x, level), transformer_options=options, **inputs)

    def _collated(self, values: Sequence[Any]) -> Any:
        if isinstance(values[0], list):
            return [self._collated(references) for references in zip(*values, strict=True)]
        return self._on_device(torch.cat(list(values))) if isinstance(values[0], Tensor) else values[0]

    def _in_comfyui_terms(self, x: Tensor, level: Tensor) -> tuple[Tensor, Tensor]:
        return x * per_row(self.schedule.input_scale(level), x), self._on_device(self.schedule.to_sigma(level))

    def _options(self, x: Tensor) -> dict[str, Any]:
        # On a CPU the fused attention's bf16 backward pass is slow, and a small latent needs no memory saving.
        if x.is_cpu and self.dtype == torch.bfloat16 and x.shape[2:].numel() <= SMALL_LATENT:
            return {"optimized_attention_override": lambda _, *args, **kwargs: attention_basic(*args, **kwargs)}
        return {}

    @torch.no_grad()
    def _control_signal(self, x: Tensor, sigma: Tensor, inputs: dict[str, Any], group: Sequence[Row]) -> Any:
        # ComfyUI keeps one hint for a whole sampling. These internal attributes replace it and drop what it cached.
        self.control.cond_hint_original = torch.cat([row.hint for row in group if row.hint is not None]) / 255
        self.control.cond_hint = self.control.control_input = None
        return self.control.get_control(x, sigma, inputs, 1, {})

    def _embedding_weights(self, role: Role) -> dict[str, nn.Parameter]:
        weights = self.embeddings[role].named_parameters() if role in self.embeddings else ()
        return {EMBEDDING_PREFIX + name: weight for name, weight in weights}

    def _on_device(self, values: Tensor) -> Tensor:
        return to_device(values, self.device)


def _adapter_bytes(network: nn.Module, rank: int) -> int:
    """At most, with its gradients and its optimiser's momentum, all in fp32."""
    shapes = [weight.shape for weight in network.parameters() if len(weight.shape) > 1]
    return 3 * 4 * rank * sum(shape[0] + shape[1:].numel() for shape in shapes)


def _control_bytes(control: Any) -> int:
    return sum(patcher.model_size() for patcher in control.get_models()) if control else 0


def _by_signature(
    run: Callable[[Tensor | slice, Sequence[Row]], list[Tensor]], conditions: Sequence[Row]
) -> list[Tensor]:
    """Prompts of different lengths run apart, as in ComfyUI's sampler: padding them would change the result."""
    groups = defaultdict(list)
    for index, row in enumerate(conditions):
        groups[row.signature].append(index)
    if len(groups) == 1:
        return run(slice(None), conditions)
    members = [torch.tensor(indices) for indices in groups.values()]
    results, order = [run(rows, pick(conditions, rows)) for rows in members], torch.cat(members).argsort()
    return [torch.cat(parts)[order] for parts in zip(*results, strict=True)]
