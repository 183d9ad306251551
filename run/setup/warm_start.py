"""The key `init`: starts the student from one of our adapters, or from another accelerator LoRA."""

import logging
from collections import defaultdict
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad

from ...adapter_file import EMBEDDING_PREFIX, AdapterInfo, read_adapter_info, read_weights
from ...errors import FewStepError
from ...host.models.lora_keys import by_module, lora_patches, weight_shapes
from ...samplers.placement import Placement
from ...training.config import Config
from ...training.low_rank import DOWN, UP, load_weights

log = logging.getLogger("fewstep")


def init_defaults(path: Path) -> dict[str, Any]:
    """Other accelerators were all trained at their true noise levels."""
    info = read_adapter_info(path)
    ranks = [len(parts["down"]) for parts in by_module(read_weights(path)).values() if "down" in parts]
    defaults: dict[str, Any] = {"placement": "fitted" if info and info.placement != Placement() else "even"}
    defaults |= {"for_steps": info.for_steps or info.shown_steps} if info else {}
    return defaults | ({"rank": max(ranks)} if ranks else {})


@dataclass(frozen=True)
class WarmStart:
    name: str
    info: AdapterInfo | None
    weights: dict[str, Tensor]
    """Under the student's names."""

    @classmethod
    def read(cls, path: Path, patcher: Any, family: str, config: Config) -> "WarmStart":
        info, tensors = read_adapter_info(path), read_weights(path)
        if info and info.family != family:
            raise FewStepError(f"init: {path.name} was made for {info.family}, and this model is {family}.")
        embedding = {key: tensors.pop(key) for key in list(tensors) if key.startswith(EMBEDDING_PREFIX)}
        if embedding and config.method != "shortcut":
            raise FewStepError(f"init: {path.name} needs its step embedding, which only method shortcut has.")
        return cls(path.name, info, embedding | _pairs(patcher, tensors, path))

    def load_into(self, student: dict[str, torch.nn.Parameter], placement: Placement) -> None:
        if self.info and self.info.placement.max_sigma != placement.max_sigma:
            needed = "even" if self.info.placement == Placement() else "fitted"
            raise FewStepError(
                f"init: {self.name} learnt its steps at other noise levels than this run would use. "
                f"Train with placement: {needed} and without for_steps, on the teacher that it was made for."
            )
        downs = [name for name in self.weights if name.endswith(DOWN)]
        if left := [name.removesuffix(DOWN) for name in downs if name not in student]:
            log.warning(
                "init: left out %d of %d layers, which are not trained, such as %s.", len(left), len(downs), left[0]
            )
        if cut := [len(self.weights[n]) for n in downs if n in student and len(self.weights[n]) > len(student[n])]:
            log.warning("init: %d layers were cut down to this run's rank. rank: %d keeps all.", len(cut), max(cut))
        load_weights(student, self.weights)


def _pairs(patcher: Any, tensors: dict[str, Tensor], path: Path) -> dict[str, Tensor]:
    """One pair for each layer, with its scale inside. The parts of a fused layer are stacked."""
    shapes, layers, left = weight_shapes(patcher), defaultdict(list), []
    # Wan's accelerators also change its modulation, which is no layer.
    left += [key for key in tensors if key.endswith(".diff_m")]
    tensors = {key: tensor for key, tensor in tensors.items() if key not in left}
    for target, patch in lora_patches(patcher, tensors, path).items():
        key, window, *reorder = (target, None) if isinstance(target, str) else target
        if not hasattr(patch, "weights"):
            left.append(key)
            continue
        up, down = (half.flatten(1).float() for half in patch.weights[:2])
        up = (reorder[0](up) if reorder else up) * (patch.weights[2] / len(down))
        if window:
            axis, first, size = window
            margins = (first, shapes[key][axis] - first - size)
            up, down = (up, pad(down, margins)) if axis else (pad(up, (0, 0, *margins)), down)
        layers[key.removesuffix(".weight")].append((down, up))
    if not layers:
        raise FewStepError(f"init: {path.name} replaces weights and holds no LoRA to go on from.", key="init")
    if left:
        log.warning("init: left out %d changes to biases and whole weights, such as %s.", len(left), left[0])
    weights: dict[str, Tensor] = {}
    for layer, parts in layers.items():
        downs, ups = zip(*parts, strict=True)
        weights |= {layer + DOWN: torch.cat(downs), layer + UP: torch.cat(ups, 1)}
    return weights
