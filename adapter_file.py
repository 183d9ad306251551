"""The adapter file: a LoRA under ComfyUI's module names, a step embedding, and what the nodes need to know."""

import hashlib
import json
from dataclasses import astuple
from pathlib import Path
from typing import Annotated, Any, Literal

import torch
from pydantic import BaseModel, Field, ValidationError, model_validator
from torch import Tensor

from .errors import FewStepError
from .files import checksum, read_metadata, read_tensors, write_tensors
from .samplers.corrections import Corrections
from .samplers.embedding import ENCODING
from .samplers.placement import Placement, main_count

FORMAT_VERSION = 3
METADATA_KEY = "fewstep"
CHECKSUM_KEY = "fewstep_checksum"
EMBEDDING_PREFIX = "step_embedding."
# Trained weights stay under about 10.
LARGEST_WEIGHT = 1000
# A family's names in Stability AI's ModelSpec and in kohya's trainer, by which model sites sort files.
SITE_NAMES = {
    "SD1.5": ("stable-diffusion-v1", "sd_v1"),
    "SDXL": ("stable-diffusion-xl-v1-base", "sdxl_base_v1-0"),
    "SD3": ("stable-diffusion-3", "sd3"),
    "Flux dev": ("flux-1-dev", "flux1"),
    "Flux schnell": ("flux-1-schnell", "flux1"),
}

Method = Literal["shortcut", "flash", "flow"]


def digest(text: str) -> str:
    """A short hash, by which a private text can be recognised but not read."""
    return hashlib.sha256(text.encode(errors="replace")).hexdigest()[:12]


class TeacherLora(BaseModel, frozen=True, allow_inf_nan=False):
    strength: float
    name: str | None = None
    name_digest: str
    weights_digest: str | None = None


class AdapterInfo(BaseModel, frozen=True, allow_inf_nan=False):
    """The metadata in an adapter file."""

    format_version: Annotated[int, Field(ge=1)] = FORMAT_VERSION
    method: Method
    family: str
    fingerprint: dict[str, list[float]]
    """A few values of some base weights. Empty when the adapter replaces them all."""
    placement: Placement = Placement()
    for_steps: tuple[Annotated[int, Field(ge=1, le=128)], ...] = ()
    """The step counts that it was trained for. Empty for one that was trained for any."""
    corrections: Corrections = Corrections()
    shift: Annotated[float, Field(gt=0, le=100)] | None
    step_encoding: str = ENCODING
    guidance: tuple[float, float]
    default_guidance: float
    negative_prompt: str = ""
    negative_digest: str = digest("")
    task: str
    prediction: str | None = None
    """The teacher's, such as "eps" or "flow"."""
    loras: tuple[TeacherLora, ...] = ()
    embedder: str | None = None
    """The module whose output is the timestep embedding, to which a Shortcut adapter adds. Formats 1 and 2 lack it."""
    distilled: dict[str, str] = {}
    """The guider patches that it has learnt: each one's key in `model_options`, and the nodes that set it."""
    span: tuple[float, float] = (1.0, 0.0)
    """The levels from and to which it was trained. 1 stands for the top of the model's schedule."""
    base_format: str | None = None
    """How the base's weights were stored in training, such as "bfloat16" or "scaled fp8"."""
    private: bool = True
    """Whether a file holds only digests of the negative prompt and of the LoRAs' names."""

    @model_validator(mode="after")
    def _require_sense(self) -> "AdapterInfo":
        if not 0 <= self.guidance[0] <= self.default_guidance <= self.guidance[1]:
            raise ValueError("default_guidance is outside guidance")
        top, max_sigma, ceiling, warp, ends = astuple(self.placement)
        if not (0 < top <= 1 and 0 < ceiling <= 1 and (max_sigma is None or max_sigma > 0) and warp > 0 and ends > 2):
            raise ValueError("placement is out of range")
        values, jumps = self.corrections.values, self.corrections.jumps
        if len(values) != len(jumps) + 1 or not torch.tensor(values).abs().max() < 100:
            raise ValueError("corrections is out of range")
        if not 1 >= self.span[0] > self.span[1] >= 0:
            raise ValueError("span is out of range")
        return self

    @property
    def shown_steps(self) -> tuple[int, ...]:
        """The counts at which reports and previews draw it."""
        return self.for_steps[:4] or (1, 2, 4)

    @property
    def usual_steps(self) -> int:
        return main_count(self.shown_steps)

    @property
    def is_plain_lora(self) -> bool:
        """Whether its weights are all that it needs."""
        return self.method != "shortcut" and self.placement == Placement() and self.span == (1, 0)

    def as_written(self) -> "AdapterInfo":
        changes: dict[str, Any] = {"negative_digest": digest(self.negative_prompt)} if self.negative_prompt else {}
        if self.private:
            nameless = tuple(lora.model_copy(update={"name": None}) for lora in self.loras)
            changes |= {"negative_prompt": "", "loras": nameless}
        return self.model_copy(update=changes)


def _migrated(values: dict[str, Any]) -> dict[str, Any]:
    """Formats 1 and 2. Format 1 only lacks keys, whose defaults are what it did."""
    loras = values.get("loras", {}).items()
    return values | {
        "format_version": FORMAT_VERSION,
        "negative_digest": digest(values["negative_prompt"]),
        "loras": [{"name": name, "name_digest": digest(name), "strength": strength} for name, strength in loras],
    }


def _site_metadata(tensors: dict[str, Tensor], info: AdapterInfo) -> dict[str, str]:
    architecture, base = SITE_NAMES.get(info.family, (info.family.lower().replace(" ", "-"),) * 2)
    metadata = {
        "modelspec.sai_model_spec": "1.0.0",
        "modelspec.architecture": f"{architecture}/lora",
        "modelspec.implementation": "FewStep",
        "modelspec.title": f"FewStep {info.method.title()} adapter for {info.family}",
        "ss_base_model_version": base,
    }
    if info.prediction and (kind := {"eps": "epsilon", "v": "v"}.get(info.prediction.split()[0])):
        metadata["modelspec.prediction_type"] = kind
    if ranks := [len(down) for name, down in tensors.items() if name.endswith(("lora_A.weight", "lora_down.weight"))]:
        metadata |= {"ss_network_module": "networks.lora", "ss_network_dim": str(max(ranks))}
    return metadata


def write_adapter(
    path: Path, tensors: dict[str, Tensor], info: AdapterInfo, metadata: dict[str, str] | None = None
) -> None:
    halves = {name: tensor.detach().cpu().half().contiguous() for name, tensor in tensors.items()}
    ours = {METADATA_KEY: info.as_written().model_dump_json(by_alias=True), CHECKSUM_KEY: checksum(halves)}
    write_tensors(path, halves, _site_metadata(halves, info) | (metadata or {}) | ours)


def read_adapter_info(path: Path) -> AdapterInfo | None:
    """None for a LoRA that another trainer wrote."""
    text = read_metadata(path).get(METADATA_KEY)
    if text is None:
        return None
    try:
        values = json.loads(text)
        version = int(values["format_version"])
        values = _migrated(values) if version in (1, 2) else values
        info = AdapterInfo.model_validate(values) if version <= FORMAT_VERSION else None
    except (ValueError, KeyError, TypeError, AttributeError, OverflowError, RecursionError) as error:
        problem = error.errors()[0] if isinstance(error, ValidationError) else None
        cause = " ".join(map(str, (*problem["loc"][:1], problem["msg"]))) if problem else error
        raise FewStepError(f"{path.name} has damaged metadata ({cause}). Download or export it again.") from error
    if info is None or info.step_encoding != ENCODING:
        raise FewStepError(f"{path.name} was written by a newer FewStep (format {version}). Update the pack.")
    return info


def _ends_in_zeros(key: str, tensor: Tensor) -> bool:
    """A stopped download ends in zeros. An output layer of the step embedding that never trained is all zeros."""
    if not key.startswith(EMBEDDING_PREFIX) or tensor.ndim != 2 or tensor[-1:].any():
        return False
    return bool(tensor.any()) or not key.endswith(".out.weight")


def read_weights(path: Path) -> dict[str, Tensor]:
    """Any LoRA's tensors, unless they are plainly damaged. Ours also carry a checksum, from format 2 on."""
    tensors, cure = read_tensors(path), "Download or train it again."
    for key, tensor in tensors.items():
        if not torch.isfinite(tensor.float()).all():
            raise FewStepError(f"{path.name} has NaN or infinite values in {key}. {cure}")
        if tensor.ndim and (tensor.float().abs() > LARGEST_WEIGHT).any():
            raise FewStepError(f"{path.name} has huge values in {key}: it is damaged, or its run diverged. {cure}")
    written = read_metadata(path).get(CHECKSUM_KEY)
    if written is not None and written != checksum(tensors):
        raise FewStepError(f"{path.name} is damaged or was edited: its weights do not match its checksum. {cure}")
    if written is None and any(_ends_in_zeros(key, tensor) for key, tensor in tensors.items()):
        raise FewStepError(f"{path.name} is damaged: it ends in zeros. {cure}")
    return tensors
