"""The adapter file: a LoRA under ComfyUI's module names, a step embedding, and what the nodes need to know."""

import json
from pathlib import Path
from typing import Literal

import torch
from pydantic import BaseModel, ValidationError
from torch import Tensor

from .errors import FewStepError
from .files import read_metadata, write_tensors
from .samplers.embedding import ENCODING
from .samplers.placement import Placement

FORMAT_VERSION = 2
METADATA_KEY = "fewstep"
EMBEDDING_PREFIX = "step_embedding."

Method = Literal["shortcut", "flash", "flow"]


class AdapterInfo(BaseModel, frozen=True):
    format_version: int = FORMAT_VERSION
    method: Method
    family: str
    fingerprint: dict[str, list[float]]
    """A few values of some base weights. Empty when the adapter replaces them all."""
    placement: Placement = Placement()
    shift: float | None
    step_encoding: str = ENCODING
    guidance: tuple[float, float]
    default_guidance: float
    negative_prompt: str
    task: str
    prediction: str | None = None
    """The teacher's, as `prediction_of` names it."""
    loras: dict[str, float] = {}
    """The LoRAs that were part of the teacher, with their strengths."""


def write_adapter(path: Path, tensors: dict[str, Tensor], info: AdapterInfo) -> None:
    write_tensors(
        path, {name: tensor.half() for name, tensor in tensors.items()}, {METADATA_KEY: info.model_dump_json()}
    )


def read_adapter_info(path: Path) -> AdapterInfo | None:
    """None for a LoRA that another trainer wrote."""
    text = read_metadata(path).get(METADATA_KEY)
    if text is None:
        return None
    try:
        values = json.loads(text)
        version = int(values["format_version"])
        info = AdapterInfo.model_validate(values) if version <= FORMAT_VERSION else None
    except (ValidationError, ValueError, KeyError, TypeError) as error:
        raise FewStepError(f"{path.name} has damaged metadata ({error}). Download or export it again.") from error
    if info is None or info.step_encoding != ENCODING:
        raise FewStepError(f"{path.name} was written by a newer FewStep (format {version}). Update the pack.")
    return info


def require_finite(tensors: dict[str, Tensor], name: str) -> None:
    for key, tensor in tensors.items():
        if not torch.isfinite(tensor.float()).all():
            raise FewStepError(f"{name} has NaN or infinite values in {key}. Download or train it again.")
