"""Reads a LoRA in any common key style, and accounts for every key and for its scale."""

import json
import re
from collections import defaultdict
from collections.abc import Callable
from pathlib import Path
from typing import Any

import comfy.lora
from torch import Tensor, tensor

from ...errors import FewStepError
from ...files import read_metadata

KEY = re.compile(
    r"(?P<module>.+?)(?:"
    r"(?:[._]lora(?:_linear_layer)?[._](?P<half>down|up|A|B)(?:\.[^.]+)?\.weight)|\.(?P<other>alpha|set_weight))"
)
PREFIX = re.compile(r"^(?:(?:base_model|model|diffusion_model|unet|transformer)\.)*(?:lora_unet_|lora_transformer_)?")
PARTS = {"down": "down", "A": "down", "up": "up", "B": "up", "alpha": "alpha", "set_weight": "set_weight"}


def plain_name(module: str) -> str:
    """One spelling for kohya, old and new diffusers, PEFT and ComfyUI names."""
    name = PREFIX.sub("", module).replace(".processor.", ".").replace(".", "_")
    return name + "_0" if name.endswith("_to_out") else name


def lora_patches(patcher: Any, tensors: dict[str, Tensor], path: Path) -> dict[Any, Any]:
    """ComfyUI's patches for all of `tensors`. The stock loader would skip what it cannot place, and sample on."""
    modules: dict[str, dict[str, Tensor]] = defaultdict(dict)
    for key, value in tensors.items():
        if found := KEY.fullmatch(key):
            modules[found["module"]][PARTS[found["half"] or found["other"]]] = value
        else:
            modules[key] = {}
    targets = {plain_name(name): target for name, target in comfy.lora.model_lora_keys_unet(patcher.model, {}).items()}
    shapes = {name: weight.shape for name, weight in patcher.model.state_dict().items()}
    problems = {module: _misfit(parts, targets.get(plain_name(module)), shapes) for module, parts in modules.items()}
    failures = [f"{module} ({problem})" for module, problem in problems.items() if problem]
    if failures or not modules:
        raise FewStepError(
            f"Only {len(modules) - len(failures)} of {len(modules)} modules of {path.name} match this model. "
            f"Load the adapter that was made for it. Not matched: {'; '.join(failures[:3]) or 'the file is empty'}."
        )

    alpha_of = _alpha_source(path, [module for module, parts in modules.items() if parts.keys() == {"down", "up"}])
    spelled = {"down": "lora_down.weight", "up": "lora_up.weight"}
    renamed: dict[str, Tensor] = {}
    for module, parts in modules.items():
        if parts.keys() == {"down", "up"}:
            parts["alpha"] = tensor(alpha_of(module, len(parts["down"])))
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
    if "set_weight" in parts:
        return None if list(parts["set_weight"].shape) == shape else f"the model's is {shape}"
    if not {"down", "up"} <= parts.keys():
        return "half of the pair is missing"
    down, up = parts["down"], parts["up"]
    fits = len(up) == shape[0] and up[0].numel() == len(down) and down[0].numel() == tensor(shape[1:]).prod()
    return None if fits else f"{list(up.shape)} x {list(down.shape)} does not make {shape}"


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
    except (ValueError, KeyError, TypeError, AttributeError):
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
