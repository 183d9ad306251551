"""Recognises an adapter that reached a model some other way: through Load LoRA, or merged into its file."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any
from uuid import UUID
from weakref import WeakKeyDictionary

import comfy.lora
import folder_paths
import torch
from torch import Tensor

from ...adapter_file import AdapterInfo, read_adapter_info
from ...errors import FewStepError
from ..models.fingerprint import sampled, sampled_weight
from ..models.lora_keys import weight_shapes
from .teacher_match import file_digest, name_digest, patched_digests

PROBES = 4
LEAST_PROBE_SIZE = 256
SAME_DIRECTION = 0.98
# Chance reaches this many standard errors about once in a billion times.
SIGNIFICANT = 6
LEAST_MERGED_STRENGTH = 0.3

Found = tuple[str, AdapterInfo, str | None]
"""An adapter's name in models/loras, its record, and its weights' digest."""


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

    def strengths_in(self, patcher: Any) -> Tensor:
        """For each layer, the total strength at which the model's patches hold the adapter."""
        return torch.tensor([_strength(patcher.patches.get(key, []), change) for key, change in self.changes.items()])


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
    shapes, agreements, strengths = weight_shapes(patcher), [], []
    for key in fingerprint.keys() & patches.keys():
        count = len(fingerprint[key])
        moved = torch.tensor(sampled_weight(patcher, key, count)) - torch.tensor(fingerprint[key])
        if moved.any() and (change := sampled(_change(patches[key], shapes[key]), count)).any():
            agreements.append(torch.cosine_similarity(moved, change, 0, 1e-20) * count**0.5)
            strengths.append(moved @ change / (change @ change))
    return bool(
        agreements
        and torch.stack(agreements).mean() * len(agreements) ** 0.5 > SIGNIFICANT
        and torch.stack(strengths).median() > LEAST_MERGED_STRENGTH
    )


@cache
def _ours(path: Path, _modified: int) -> tuple[AdapterInfo, str | None] | None:
    try:
        info = read_adapter_info(path)
    except FewStepError:
        return None
    return (info, file_digest(path)) if info and info.method != "flow" else None


_found_by_patches: WeakKeyDictionary[UUID, list[Found]] = WeakKeyDictionary()


def loaded_as_plain_loras(patcher: Any) -> list[Found]:
    """Our adapters in models/loras whose weights are among the model's patches, once for each time that they are."""
    if patcher.patches_uuid not in _found_by_patches:
        present, found = patched_digests(patcher), {}
        for name in folder_paths.get_filename_list("loras") if present else ():
            # ComfyUI's list is cached, so it may name a file that is gone.
            path = folder_paths.get_full_path("loras", name)
            if path and (ours := _ours(Path(path), Path(path).stat().st_mtime_ns)):
                found[ours[1]] = [(name, *ours)] * len(present.get(ours[1], ()))
        _found_by_patches[patcher.patches_uuid] = [each for listed in found.values() for each in listed]
    return _found_by_patches[patcher.patches_uuid]


@dataclass(frozen=True)
class DoubleCheck:
    """Keeps an adapter from being in a model twice, or beside another of ours."""

    name: str
    info: AdapterInfo | None
    weights_digest: str | None
    probes: Probes

    def require_absent(self, patcher: Any) -> None:
        if (self.probes.strengths_in(patcher) > 0).any():
            raise FewStepError(
                f"{self.name} is already in this model. Remove the Load LoRA or merge node that adds it."
            )
        self._require_no_other(patcher)

    def watch(self, patched: Any) -> Callable[[Any], None]:
        """The same check at sampling, for nodes that come after the loader."""
        checked, own = {patched.patches_uuid}, self.probes.strengths_in(patched)

        def require_alone(patcher: Any) -> None:
            if patcher.patches_uuid in checked:
                return
            if (self.probes.strengths_in(patcher) > own + 0.05).any():
                raise FewStepError(
                    f"{self.name} is in this model twice. Remove the Load LoRA or merge node that adds it."
                )
            self._require_no_other(patcher)
            checked.add(patcher.patches_uuid)

        return require_alone

    def _require_no_other(self, patcher: Any) -> None:
        """One that was part of the teacher belongs there."""
        teachers = {lora.name_digest for lora in self.info.loras} if self.info else set()
        for name, _, weights in loaded_as_plain_loras(patcher):
            if weights != self.weights_digest and name_digest(name) not in teachers:
                raise FewStepError(
                    f"This model already has {name}, through Load LoRA. Few-step adapters do not stack: remove one."
                )
