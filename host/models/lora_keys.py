"""Reads a LoRA in any common key style, and accounts for every key and for its scale."""

import json
import re
from collections import defaultdict
from collections.abc import Callable
from pathlib import Path
from typing import Any

import comfy.lora
from torch import Size, Tensor, tensor

from ...errors import FewStepError
from ...files import read_metadata

KEY = re.compile(
    r"(?P<module>.+?)(?:"
    r"(?:[._]lora(?:_linear_layer)?[._](?P<half>down|up|A|B)(?:\.[^.]+)?\.weight)|\.(?P<other>alpha|set_weight|diff|diff_b))"
)
PREFIX = re.compile(r"^(?:(?:base_model|model|diffusion_model|unet|transformer)\.)*(?:lora_unet_|lora_transformer_)?")
HALVES = {"down": "down", "A": "down", "up": "up", "B": "up"}
# How much a layer's change may amplify its input. Trained adapters stay under about 3.
LARGEST_GAIN = 30


def plain_name(module: str) -> str:
    """One spelling for kohya, old and new diffusers, PEFT and ComfyUI names."""
    name = PREFIX.sub("", module).replace(".processor.", ".").replace(".", "_")
    return name + "_0" if name.endswith("_to_out") else name


def weight_shapes(patcher: Any) -> dict[str, Size]:
    """A quantised layer's state holds its packed shape, and its parameter the true one."""
    weights = patcher.model.state_dict() | dict(patcher.model.named_parameters())
    return {name: weight.shape for name, weight in weights.items()}


def by_module(tensors: dict[str, Tensor]) -> dict[str, dict[str, Tensor]]:
    """Each module's parts: down, up, alpha and so on. A key that is none of these is a module with no parts."""
    modules: dict[str, dict[str, Tensor]] = defaultdict(dict)
    for key, value in tensors.items():
        if found := KEY.fullmatch(key):
            modules[found["module"]][found["other"] or HALVES[found["half"]]] = value
        else:
            modules[key] = {}
    return modules


def lora_patches(patcher: Any, tensors: dict[str, Tensor], path: Path) -> dict[Any, Any]:
    """ComfyUI's patches for all of `tensors`. The stock loader would skip what it cannot place, and sample on."""
    modules = by_module(tensors)
    targets = {plain_name(name): target for name, target in comfy.lora.model_lora_keys_unet(patcher.model, {}).items()}
    shapes = weight_shapes(patcher)
    problems = {module: _misfit(parts, targets.get(plain_name(module)), shapes) for module, parts in modules.items()}
    failures = [f"{module} ({problem})" for module, problem in problems.items() if problem]
    if failures or not modules:
        raise FewStepError(
            f"Only {len(modules) - len(failures)} of {len(modules)} modules of {path.name} match this model. "
            f"Load the adapter that was made for it. Not matched: {'; '.join(failures[:3]) or 'the file is empty'}."
        )

    lacking = [module for module, parts in modules.items() if "down" in parts and "alpha" not in parts]
    alpha_of = _alpha_source(path, lacking)
    spelled = {"down": "lora_down.weight", "up": "lora_up.weight"}
    renamed: dict[str, Tensor] = {}
    for module, parts in modules.items():
        if "down" in parts:
            if "alpha" not in parts:
                parts["alpha"] = tensor(alpha_of(module, len(parts["down"])))
            require_sound_pair(parts, module, path)
        renamed |= {f"{module}.{spelled.get(part, part)}": value for part, value in parts.items()}
    return comfy.lora.load_lora(renamed, {module: targets[plain_name(module)] for module in modules})


def _misfit(parts: dict[str, Tensor], target: Any, shapes: dict[str, Any]) -> str | None:
    if not parts:
        return "not a plain LoRA weight"
    key, window = target[:2] if isinstance(target, tuple) else (target, None)
    if key not in shapes:
        return "no such layer"
    shape = list(shapes[key])
    if window:
        shape[window[0]] = window[2]
    bias = shapes.get(key.removesuffix("weight") + "bias")
    if "diff_b" in parts and (window or parts["diff_b"].shape != bias):
        return "no such bias"
    if any(list(parts[whole].shape) != shape for whole in parts.keys() & {"set_weight", "diff"}):
        return f"the model's is {shape}"
    if not parts.keys() & {"down", "up", "alpha"}:
        return None
    if not {"down", "up"} <= parts.keys():
        return "half of the pair is missing"
    down, up = parts["down"], parts["up"]
    fits = all(half.ndim > 1 and half.numel() for half in (down, up)) and (
        len(up) == shape[0] and up[0].numel() == len(down) and down[0].numel() == tensor(shape[1:]).prod()
    )
    return None if fits else f"{list(up.shape)} x {list(down.shape)} does not make {shape}"


def require_sound_pair(parts: dict[str, Tensor], module: str, path: Path) -> None:
    down, up, alpha = parts["down"].flatten(1).float(), parts["up"].flatten(1).float(), parts["alpha"].float()
    if alpha.numel() != 1 or not alpha > 0:
        problem = "an alpha that is not one positive number"
    elif not down.any():
        # Training starts this half at random, so zeros are a download that stopped.
        problem = "only zeros"
    # The squared norm of up @ down, without forming that product.
    elif ((up.T @ up) * (down @ down.T)).sum() * (alpha / len(down)) ** 2 > LARGEST_GAIN**2 * len(up):
        problem = "huge values"
    else:
        return
    raise FewStepError(f"{path.name} is damaged: {module} has {problem}. Download or train it again.")


def _alpha_source(path: Path, lacking: list[str]) -> Callable[[str, int], float]:
    """For modules with no alpha: the file's PEFT config, or else diffusers' rule that alpha is the rank."""
    embedded = read_metadata(path).get("lora_adapter_metadata")
    side_files = [path.with_suffix(".json"), path.with_name("adapter_config.json")]
    if not lacking or not (embedded or any("base_model.model." in module for module in lacking)):
        return lambda _module, rank: float(rank)
    # Model managers keep their own notes in a JSON file of the same name.
    texts: list[Any] = [embedded] if embedded else [file.read_bytes() for file in side_files if file.is_file()]
    try:
        configs = [{PREFIX.sub("", key): value for key, value in json.loads(text).items()} for text in texts]
        [config, *_] = [config for config in configs if "lora_alpha" in config]
        usual_rank, usual_alpha = int(config["r"]), float(config["lora_alpha"])
    except (ValueError, KeyError, TypeError, AttributeError, OverflowError, RecursionError):
        raise FewStepError(
            f"{path.name} is a PEFT file, and its scale is in the adapter_config.json that was released with it. "
            f"Put that file in the same folder, under its own name or as {side_files[0].name}."
        ) from None

    def setting(patterns: str, module: str, usual: float) -> float:
        # PEFT reads these as regular expressions. A downloaded file's are taken as plain names.
        named = (config.get(patterns) or {}).items()
        return next((value for name, value in named if f".{module}".endswith("." + name.lstrip("^"))), usual)

    def alpha_of(module: str, rank: int) -> float:
        if setting("rank_pattern", module, usual_rank) != rank:
            raise FewStepError(
                f"The adapter_config.json beside {path.name} is for rank {usual_rank}, but {module} has rank {rank}. "
                "It belongs to another adapter: give each its own folder."
            )
        return float(setting("alpha_pattern", module, usual_alpha)) * (rank**0.5 if config.get("use_rslora") else 1)

    return alpha_of
