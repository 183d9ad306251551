"""All that is known of saved runs of formats 1 to 3. docs/runs.md describes them."""

import hashlib
import math
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from ...files import ADAPTER_NAME, SNAPSHOTS_NAME
from ...training.config import Config

# What runs of these formats did, in keys that they did not have.
FORMAT_2_SETTINGS = {"for_steps": [1, 2, 4]}
FORMAT_1_SETTINGS = {"perceptual": [0.0] * 4, "colour": 0.0, "placement": "even", "init": None}
# The model card is left out, since the user may have edited it.
FILES_ON_THE_WAY = (f"{SNAPSHOTS_NAME}/step_{'[0-9]' * 7}.safetensors", f"previews/{'[0-9]' * 7}.png")
FILES_AT_THE_END = (ADAPTER_NAME, "model.safetensors", "report.html", "comparison.png", "scores.json")


def migrated_header(header: dict[str, Any], step: int) -> dict[str, Any]:
    if header["format_version"] > 2:
        return header
    identity = FORMAT_2_SETTINGS | (FORMAT_1_SETTINGS if header["format_version"] == 1 else {}) | header["identity"]
    if "negative_prompt" not in header.get("typed", ["negative_prompt"]):
        # Format 2 saved its default here, and not the negative prompt of the user's graph.
        del identity["negative_prompt"]
    missing = {"typed": [], "progress": step / identity["steps"], "finished": step >= identity["steps"]}
    return missing | header | {"identity": identity}


def migrated_state(state: dict[str, Tensor], fresh: Mapping[str, Tensor], is_finished: bool) -> dict[str, Tensor]:
    """Formats 1 to 3 go on from their last good weights at the default rate. `fresh` is a new trainer's state."""
    # Formats 1 and 2 learnt no corrections, which is the same as zeros.
    missing = {name: torch.zeros_like(value) for name, value in fresh.items() if name.startswith("corrections/")}
    for name, value in state.items():
        if "corrections" in name and value.ndim:
            # A run of format 3 for two steps may also hold those of one step, which come first.
            state = state | {name: value[-len(fresh["corrections/values"]) :]}
    step = state["step"].double()
    controller = {f"controller/{name}": step for name in ("schedule_start", "validated_step", "kept_step")}
    controller["controller/is_searching"] = torch.tensor(False)
    if is_finished:
        controller |= {"controller/last_round_end": step, "controller/has_converged": torch.tensor(True)}
    kept = {name.removeprefix("kept/"): value for name, value in state.items() if name.startswith("kept/")}
    return missing | state | controller | kept


def is_sound_without_checksum(header: dict[str, Any], state: dict[str, Tensor]) -> bool:
    return header["format_version"] == 1 and all(value.isfinite().all() for value in state.values())


def unlisted_files(folder: Path) -> list[Path]:
    """The files that a run of format 1 or 2 wrote. Those formats kept no list of them."""
    patterns = FILES_ON_THE_WAY + FILES_AT_THE_END if (folder / ADAPTER_NAME).exists() else FILES_ON_THE_WAY
    return [path for pattern in patterns for path in folder.glob(pattern)]


def meant_shift(identity: dict[str, Any], given: float, found: float | None) -> float:
    """For some families, format 1 read `shift` as a logarithm. `found` is the teacher's, in that format's units."""
    is_saved = math.isclose(given, identity.get("shift") or 0)
    return math.exp(given) if is_saved and not math.isclose(given, found or 0) else given


def model_digest(identity: dict[str, Any], config: Config, files: Mapping[str, Path]) -> dict[str, str]:
    """Formats 1 and 2 identify their teacher by a digest of its whole file."""
    if "model" not in identity or not files or config.workflow or config.loras:
        return {}
    digest = hashlib.sha256()
    with next(iter(files.values())).open("rb") as file:
        while chunk := file.read(1 << 24):
            digest.update(chunk)
    return {"model": digest.hexdigest()[:16]}
