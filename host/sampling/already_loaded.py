"""Recognises an adapter that reached a model some other way: through Load LoRA, or merged into its file."""

from functools import cache
from pathlib import Path
from typing import Any, NamedTuple
from uuid import UUID
from weakref import WeakKeyDictionary

import comfy.lora
import folder_paths
import torch

from ...adapter_file import AdapterInfo, read_adapter_info
from ...errors import FewStepError
from ...files import read_tensors
from ..models.fingerprint import sampled, sampled_weight
from ..models.lora_keys import weight_shapes
from .teacher_match import file_digest, matrix_digest, name_digest, patched_digests

# Standard errors by which the weights must follow the adapter. Chance reaches this once in a billion times.
SIGNIFICANT = 6
LEAST_MERGED_STRENGTH = 0.3


class AdapterFile(NamedTuple):
    path: Path
    info: AdapterInfo | None
    weights_digest: str | None


def is_merged(patcher: Any, patches: dict[Any, Any], fingerprint: dict[str, list[float]]) -> bool:
    """Whether the model's file differs from the adapter's base in the adapter's own direction."""
    shapes, agreements, strengths = weight_shapes(patcher), [], []
    for key in fingerprint.keys() & patches.keys():
        count = len(fingerprint[key])
        moved = torch.tensor(sampled_weight(patcher, key, count)) - torch.tensor(fingerprint[key])
        if not moved.any():
            continue
        whole = comfy.lora.calculate_weight([(1.0, patches[key], 1.0, None, None)], torch.zeros(shapes[key]), key)
        if (change := sampled(whole.flatten(), count)).any():
            agreements.append(torch.cosine_similarity(moved, change, 0, 1e-20) * count**0.5)
            strengths.append(moved @ change / (change @ change))
    return bool(
        agreements
        and torch.stack(agreements).mean() * len(agreements) ** 0.5 > SIGNIFICANT
        and torch.stack(strengths).median() > LEAST_MERGED_STRENGTH
    )


@cache
def _read_adapter(path: Path, _modified: int) -> AdapterFile | None:
    try:
        info = read_adapter_info(path)
    except FewStepError:
        return None
    return AdapterFile(path, info, file_digest(path)) if info and info.method != "flow" else None


_found_by_patches: WeakKeyDictionary[UUID, list[AdapterFile]] = WeakKeyDictionary()


def adapters_in_patches(patcher: Any) -> list[AdapterFile]:
    """The FewStep adapters in models/loras whose weights are among the model's patches."""
    if patcher.patches_uuid not in _found_by_patches:
        present, found = patched_digests(patcher), []
        for name in folder_paths.get_filename_list("loras"):
            # ComfyUI's list is cached, so it may name a file that is gone.
            if present and (path := folder_paths.get_full_path("loras", name)):
                adapter = _read_adapter(Path(path), Path(path).stat().st_mtime_ns)
                if adapter and adapter.weights_digest in present:
                    found.append(adapter)
        _found_by_patches[patcher.patches_uuid] = found
    return _found_by_patches[patcher.patches_uuid]


@cache
def _all_digests(path: Path, _version: str | None) -> set[str]:
    return {matrix_digest(each) for each in read_tensors(path).values() if each.ndim > 1}


def require_alone(patcher: Any, this: AdapterFile, own: float) -> None:
    """Stops if the model holds this adapter above its `own` strength, or another that was no part of its teacher."""
    name, teachers = this.path.name, {lora.name_digest for lora in this.info.loras} if this.info else set()
    if sum(patched_digests(patcher).get(this.weights_digest, ())) > own + 0.05:
        raise FewStepError(f"{name} is in this model twice: remove the Load LoRA or merge node that adds it.")
    for other in adapters_in_patches(patcher):
        if other.weights_digest == this.weights_digest or name_digest(other.path.name) in teachers:
            continue
        # An export of this adapter orders its layers differently, and so is known by another of its matrices.
        if other.weights_digest not in _all_digests(this.path, this.weights_digest):
            raise FewStepError(f"{other.path.name} and {name} do not stack: remove one.")
