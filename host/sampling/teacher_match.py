"""Compares a model with what an adapter records of its teacher: the prediction type and the LoRAs."""

import re
from collections.abc import Mapping
from itertools import chain
from pathlib import Path, PureWindowsPath
from typing import Any
from uuid import UUID
from weakref import WeakKeyDictionary

import folder_paths
from torch import Tensor

from ...adapter_file import AdapterInfo, TeacherLora, digest
from ...errors import FewStepError
from ...files import read_tensors, tensor_names
from ..models.loading import SAFETENSORS
from ..models.model_schedule import prediction_type

TRAINED_MATRIX = re.compile(r"lora[._](up|B)|lokr_w2|hada_w1_a")
TEXT_ENCODER_KEY = re.compile(r"^(lora_te|text_encoder|te\d?\.)")
DIGESTED_VALUES = 32


def prediction_of(patcher: Any) -> str:
    return prediction_type(patcher.get_model_object("model_sampling"))


def require_same_prediction(patcher: Any, name: str, trained: str | None) -> None:
    if trained is not None and trained != (found := prediction_of(patcher)):
        raise FewStepError(
            f"{name} was trained on a model that predicts {trained}, and this one predicts {found}. Load the "
            "checkpoint that it was trained on, and add or remove ModelSampling nodes to match the teacher's."
        )


def matrix_digest(weight: Tensor) -> str:
    return digest(repr(weight.flatten()[:DIGESTED_VALUES].half().tolist()))


def file_digest(path: Path) -> str | None:
    """Identifies a LoRA file by one of its trained matrices, which can also be found among a model's patches."""
    if path.suffix.lower() not in SAFETENSORS:
        return None
    keys = [key for key in tensor_names(path) if TRAINED_MATRIX.search(key) and not TEXT_ENCODER_KEY.search(key)]
    matrices = (read_tensors(path, [key])[key] for key in keys[len(keys) // 2 :])
    return next((matrix_digest(each) for each in matrices if each.flatten()[:DIGESTED_VALUES].any()), None)


def _matrices(patches: list[Any]) -> list[tuple[Tensor, float]]:
    """The LoRA matrices among one weight's patches, each with the strength at which it acts in the end."""
    found: list[tuple[Tensor, float]] = []
    for strength, patch, kept, *_ in patches:
        if isinstance(patch, list):
            # A merge node's patch is another model's weight, followed by that model's own patches.
            added = _matrices(patch[1:])
        else:
            added = [(each, 1.0) for each in getattr(patch, "weights", ()) if getattr(each, "ndim", 0) > 1]
        found = [(each, kept * share) for each, share in found] + [(each, strength * share) for each, share in added]
    return found


_digests_by_patches: WeakKeyDictionary[UUID, dict[str | None, list[float]]] = WeakKeyDictionary()


def patched_digests(patcher: Any) -> dict[str | None, list[float]]:
    """The strengths of each LoRA matrix in the model, by its digest. ComfyUI's patches keep no file name."""
    if patcher.patches_uuid not in _digests_by_patches:
        found: dict[str | None, list[float]] = {}
        for matrix, strength in chain.from_iterable(map(_matrices, patcher.patches.values())):
            if strength:
                found.setdefault(matrix_digest(matrix), []).append(round(strength, 2))
        _digests_by_patches[patcher.patches_uuid] = found
    return _digests_by_patches[patcher.patches_uuid]


def name_digest(name: str) -> str:
    return digest(PureWindowsPath(name).name)


def _local(wanted: str) -> tuple[str | None, str | None]:
    """The name and the weights' digest of the file in models/loras whose name has this digest."""
    for name in folder_paths.get_filename_list("loras"):
        if name_digest(name) == wanted and (path := folder_paths.get_full_path("loras", name)):
            return name, file_digest(Path(path))
    return None, None


def describe_lora(name: str, strength: float) -> TeacherLora:
    """What an adapter records of one of its teacher's LoRAs."""
    name, hashed = PureWindowsPath(name).name, name_digest(name)
    return TeacherLora(strength=strength, name=name, name_digest=hashed, weights_digest=_local(hashed)[1])


def describe_loras(strengths: Mapping[str, float]) -> tuple[TeacherLora, ...]:
    return tuple(describe_lora(name, strength) for name, strength in strengths.items())


def missing_loras(patcher: Any, info: AdapterInfo) -> str | None:
    """Names the teacher's LoRAs that differ here. It is no error, since one may be merged in or added later."""
    present, notes = patched_digests(patcher), []
    for lora in info.loras:
        name, local_digest = _local(lora.name_digest)
        wanted = lora.weights_digest or local_digest
        # Without a digest only the strength can be compared.
        strengths = present.get(wanted, []) if wanted else list(chain.from_iterable(present.values()))
        if lora.strength and round(lora.strength, 2) not in (*strengths, round(sum(strengths), 2)):
            found = f"here {sum(strengths):g}" if wanted and strengths else "which is not loaded up to here"
            name = name or lora.name or "a LoRA that is not in models/loras"
            notes.append(f"Trained with {name} at {lora.strength:g}, {found}.")
    return " ".join(notes) or None
