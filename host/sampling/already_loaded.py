"""Recognises an adapter that reached a model some other way: through Load LoRA, or merged into its file."""

from collections.abc import Iterable
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any

import comfy.lora
import torch
from torch import Tensor

from ...adapter_file import AdapterInfo, read_adapter_info
from ...errors import FewStepError
from ...files import read_tensors, tensor_names
from ..models.fingerprint import VALUES, take_fingerprint
from ..models.lora_keys import weight_shapes

PROBES = 4
LEAST_PROBE_SIZE = 256
SAME_DIRECTION = 0.98
# Chance reaches this many standard errors about once in a billion times.
SIGNIFICANT = 6
LEAST_MERGED_STRENGTH = 0.3


def _change(patch: Any, shape: torch.Size, window: Any = None, reorder: Any = None) -> Tensor:
    """What one of ComfyUI's patches adds to a weight at strength 1."""
    return comfy.lora.calculate_weight([(1.0, patch, 1.0, window, reorder)], torch.zeros(shape), "").flatten()


@dataclass(frozen=True)
class Probes:
    """An adapter's changes to a few small layers, which are the same in every key style."""

    changes: dict[str, Tensor]

    @classmethod
    def of(cls, patcher: Any, patches: dict[Any, Any]) -> "Probes":
        shapes = weight_shapes(patcher)
        keys = [key for key in patches if isinstance(key, str) and shapes[key].numel() >= LEAST_PROBE_SIZE]
        smallest = sorted(keys, key=lambda key: (shapes[key].numel(), key))[:PROBES]
        changes = {key: _change(patches[key], shapes[key]).view(shapes[key]) for key in smallest}
        return cls({key: change for key, change in changes.items() if change.any()})

    def strength_in(self, patcher: Any) -> float:
        """The total strength at which the model's patches hold the adapter."""
        found = [_strength(patcher.patches.get(key, []), change) for key, change in self.changes.items()]
        return max(found, default=0.0)


def _strength(patches: list[Any], change: Tensor) -> float:
    total = 0.0
    for strength, patch, kept, window, reorder in patches:
        if not strength:
            share = 0.0
        elif isinstance(patch, list):
            # A merge node's patch: another model's weight, followed by that model's own patches.
            share = _strength(patch[1:], change)
        else:
            theirs, ours = _change(patch, change.shape, window, reorder), change.flatten()
            is_same = len(theirs) == len(ours) and torch.cosine_similarity(theirs, ours, 0, 1e-20) > SAME_DIRECTION
            share = float(theirs.norm() / ours.norm()) if is_same else 0.0
        total = kept * total + strength * share
    return total


def is_merged(patcher: Any, patches: dict[Any, Any], fingerprint: dict[str, list[float]]) -> bool:
    """Whether the model's file differs from the adapter's base in the adapter's own direction."""
    shapes, current = weight_shapes(patcher), take_fingerprint(patcher)
    agreements, strengths = [], []
    for key in fingerprint.keys() & current.keys() & patches.keys():
        moved = torch.tensor(current[key]) - torch.tensor(fingerprint[key])
        places = torch.linspace(0, shapes[key].numel() - 1, VALUES, dtype=torch.float64).long()
        if moved.any() and (change := _change(patches[key], shapes[key])[places]).any():
            agreements.append(torch.cosine_similarity(moved, change, 0, 1e-20))
            strengths.append(moved @ change / (change @ change))
    return bool(
        agreements
        and torch.stack(agreements).mean() * (VALUES * len(agreements)) ** 0.5 > SIGNIFICANT
        and torch.stack(strengths).median() > LEAST_MERGED_STRENGTH
    )


@cache
def _signature(path: Path, _modified: int) -> tuple[AdapterInfo, Tensor] | None:
    try:
        info = read_adapter_info(path)
    except FewStepError:
        return None
    if info is None:
        return None
    names = [name for name in tensor_names(path) if name.endswith(("lora_B.weight", "lora_up.weight"))][:1]
    return next(((info, up) for up in read_tensors(path, names).values() if up.any()), None)


def loaded_as_plain_lora(patcher: Any, paths: Iterable[Path]) -> tuple[Path, AdapterInfo] | None:
    """Which of our adapters among `paths` the stock loader put in. It keeps their tensors, but not their names."""
    patches = [patch for listed in patcher.patches.values() for strength, patch, *_ in listed if strength]
    ups = [patch.weights[0] for patch in patches if getattr(patch, "name", None) == "lora"]
    for path in paths if ups else ():
        if found := _signature(path, path.stat().st_mtime_ns):
            info, ours = found
            if any(up.shape == ours.shape and torch.equal(up.to(ours), ours) for up in ups):
                return path, info
    return None
