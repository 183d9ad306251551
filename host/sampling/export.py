"""Writes a Flash adapter with the keys that other programs read. Its own keys tell the model's shape."""

import re
from collections.abc import Callable
from itertools import count
from pathlib import Path
from typing import Any, Literal

import comfy.utils
from torch import Tensor

from ...adapter_file import AdapterInfo, read_adapter_info, read_weights, write_adapter
from ...errors import FewStepError
from ...files import require_new_safetensors
from ..models.lora_keys import by_module, require_sound_pair
from .elsewhere import usage_hint

KeyStyle = Literal["kohya", "diffusers"]
Modules = dict[str, dict[str, Tensor]]
PREFIX = "diffusion_model."
# Names are made for more levels than any UNet has, and the spare ones go unused.
UNET_LEVELS = 8


def _count(modules: Modules, blocks: str) -> int:
    found = (re.match(rf"{re.escape(blocks)}\.(\d+)\.", name) for name in modules)
    return max((int(match[1]) + 1 for match in found if match), default=0)


def _width(modules: Modules) -> int:
    return next(parts["down"].shape[1] for name, parts in modules.items() if name.endswith("attn.qkv"))


def _unet_names(modules: Modules) -> dict[str, Any]:
    def depth(block: str) -> int:
        return _count(modules, f"{block}.1.transformer_blocks")

    # A level's blocks all have attention or all lack it, and the downsampler after them never has any.
    first = next(index for index in range(_count(modules, "input_blocks")) if depth(f"input_blocks.{index}"))
    blocks = next(length for length in count() if not depth(f"input_blocks.{first + length}"))
    indices = range(UNET_LEVELS * (blocks + 1))
    config = {
        "num_res_blocks": [blocks] * UNET_LEVELS,
        "channel_mult": [1] * UNET_LEVELS,
        "transformer_depth": [depth(f"input_blocks.{index}") for index in indices if index % (blocks + 1)],
        "transformer_depth_output": [depth(f"output_blocks.{index}") for index in reversed(indices)],
        "transformer_depth_middle": depth("middle_block"),
    }
    # SDXL's second embedding is listed under two names, and diffusers' SDXL has only the other.
    names = comfy.utils.unet_to_diffusers(config)
    return {name: target for name, target in names.items() if not name.startswith("class_embedding")}


def _sd3_names(modules: Modules) -> dict[str, Any]:
    config = {"depth": _width(modules) // 64, "num_blocks": _count(modules, "joint_blocks")}
    return comfy.utils.mmdit_to_diffusers(config)


def _flux_names(modules: Modules) -> dict[str, Any]:
    depths = {"depth": _count(modules, "double_blocks"), "depth_single_blocks": _count(modules, "single_blocks")}
    names = comfy.utils.flux_to_diffusers(depths | {"hidden_size": _width(modules)})
    # Newer versions also list Flux 2's names for the same layers.
    of_flux_2 = re.compile("linear_in|linear_out|to_qkv_mlp|attn.to_out.weight")
    return {name: target for name, target in names.items() if not of_flux_2.search(name)}


# For each family, the pipeline's name for its network, and ComfyUI's map from diffusers' weights to its own.
DIFFUSERS: dict[str, tuple[str, Callable[[Modules], dict[str, Any]]]] = {
    **dict.fromkeys(("SD1.5", "SDXL"), ("unet", _unet_names)),
    "SD3": ("transformer", _sd3_names),
    **dict.fromkeys(("Flux dev", "Flux schnell"), ("transformer", _flux_names)),
}


def _in_diffusers_layout(modules: Modules, family: str) -> Modules:
    """A fused layer becomes several, which share its `down`."""
    renamed, used = {}, set()
    for name, target in DIFFUSERS[family][1](modules).items():
        key, window, *reorder = (target, None) if isinstance(target, str) else target
        if (module := key.removesuffix(".weight")) in modules:
            up = modules[module]["up"]
            up = up[window[1] : window[1] + window[2]] if window else up
            # The one reordering swaps two halves, so it is its own inverse.
            renamed[name.removesuffix(".weight")] = modules[module] | {"up": reorder[0](up) if reorder else up}
            used.add(module)
    if unplaced := sorted(modules.keys() - used):
        raise FewStepError(f"diffusers has no name for the layer {unplaced[0]}. Use the adapter as it was trained.")
    return renamed


def _kohya_keys(modules: Modules, family: str) -> dict[str, Tensor]:
    # kohya's trainer names SD1.5's layers as diffusers does, and every later model's as its authors do.
    modules = _in_diffusers_layout(modules, family) if family == "SD1.5" else modules
    spelled = {"down": "lora_down.weight", "up": "lora_up.weight", "alpha": "alpha"}
    return {
        f"lora_unet_{name.replace('.', '_')}.{spelled[part]}": value.clone()
        for name, parts in modules.items()
        for part, value in parts.items()
    }


def _diffusers_keys(modules: Modules, family: str) -> dict[str, Tensor]:
    if family not in DIFFUSERS:
        raise FewStepError(f"diffusers' keys are written for {', '.join(DIFFUSERS)}. For {family}, export as kohya.")
    tensors = {}
    for name, parts in _in_diffusers_layout(modules, family).items():
        key = f"{DIFFUSERS[family][0]}.{name}"
        tensors[f"{key}.lora_A.weight"] = parts["down"].clone()
        # diffusers takes alpha to be the rank.
        tensors[f"{key}.lora_B.weight"] = parts["up"].float() * (parts["alpha"].item() / len(parts["down"]))
    return tensors


def _trained_modules(adapter: Path) -> Modules:
    modules = by_module(read_weights(adapter))
    for name, parts in modules.items():
        if not name.startswith(PREFIX):
            raise FewStepError(f"{adapter.name} is already an export. Export the adapter that the run wrote.")
        if parts.keys() != {"down", "up", "alpha"} or min(parts["down"].ndim, parts["up"].ndim) < 2:
            raise FewStepError(f"{adapter.name} is not a plain LoRA at {name}, so it cannot be exported.")
        require_sound_pair(parts, name, adapter)
    return {name.removeprefix(PREFIX): parts for name, parts in modules.items()}


def export_adapter(adapter: Path, style: KeyStyle, output: Path, private: bool = False) -> AdapterInfo:
    """Returns what the new file records. `private` leaves out the negative prompt and the names of LoRAs."""
    info = read_adapter_info(adapter)
    if info is None or info.method != "flash":
        raise FewStepError(
            f"Only a Flash adapter that FewStep trained can be exported, and {adapter.name} is not one. A Shortcut "
            "adapter needs its step embedding, which other programs lack: train with method flash."
        )
    require_new_safetensors(output)
    if not output.parent.is_dir():
        raise FewStepError(f"There is no folder {output.parent}. Create it, or choose another.")
    info = info.model_copy(update={"private": private or info.private}).as_written()
    tensors = (_kohya_keys if style == "kohya" else _diffusers_keys)(_trained_modules(adapter), info.family)
    write_adapter(output, tensors, info, {"modelspec.title": output.stem, "modelspec.usage_hint": usage_hint(info)})
    return info
