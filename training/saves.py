"""A run's folder: its lock, and the one file that resumes it."""

import json
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from filelock import FileLock, Timeout

from ..errors import FewStepError
from ..files import ADAPTER_NAME, MODEL_NAME, read_metadata, read_tensors, write_tensors
from .config import FREE_ON_RESUME, Config
from .trainer import Trainer

FORMAT_VERSION = 2
# What runs of format 1 did, in keys that they did not have.
FORMAT_1_SETTINGS = {"perceptual": [0.0] * 4, "placement": "even", "critic_lr_scale": 1.0}
METADATA_KEY = "fewstep_run"
STATE_NAME = "state.safetensors"

History = dict[str, list[tuple[int, float]]]


@contextmanager
def claim_folder(folder: Path) -> Iterator[None]:
    """The system drops the lock when its process dies, so a killed run leaves none behind."""
    try:
        folder.mkdir(parents=True, exist_ok=True)
        held = FileLock(folder / "run.lock").acquire(timeout=0)
    except Timeout:
        raise FewStepError(f"Another run is training in {folder}. Stop it, or choose another output.") from None
    except OSError as error:
        raise FewStepError(f"output: cannot write to {folder}: {error.strerror}.") from error
    with held:
        for name in (ADAPTER_NAME, MODEL_NAME):
            if (folder / name).exists() and not (folder / STATE_NAME).exists():
                raise FewStepError(f"{folder} holds {name} but no run to resume. Choose another output.")
        yield


def saved_identity(path: Path) -> dict[str, Any]:
    """The settings and the digests of a saved run, or nothing if there is none."""
    if not path.exists():
        return {}
    header = json.loads(read_metadata(path).get(METADATA_KEY, "{}"))
    if header.get("format_version") not in (1, FORMAT_VERSION):
        raise FewStepError(f"{path} is not a saved run that this FewStep can read. Update the pack.")
    return (FORMAT_1_SETTINGS if header["format_version"] == 1 else {}) | header["identity"]


class Saves:
    def __init__(self, config: Config) -> None:
        self.path = config.folder / STATE_NAME
        self.identity: dict[str, Any] = {
            key: value for key, value in config.flat().items() if key not in FREE_ON_RESUME
        }

    def require_same(self, more: dict[str, Any]) -> None:
        """Adds to what identifies the run, and refuses to go on if a saved run differs."""
        self.identity |= more
        saved = saved_identity(self.path)
        changes = [
            f"{key}: was {saved[key]!r}, is now {value!r}"
            for key, value in self.identity.items()
            if key in saved and saved[key] != value
        ]
        if changes:
            raise FewStepError(
                f"{self.path.parent} holds a different run:\n  " + "\n  ".join(changes) + "\n"
                "Undo the change to resume it, or choose another output to start afresh."
            )

    def write(self, trainer: Trainer, history: History) -> None:
        curves = {f"history/{name}": torch.tensor(points, dtype=torch.float64) for name, points in history.items()}
        header = json.dumps({"format_version": FORMAT_VERSION, "identity": self.identity})
        write_tensors(self.path, trainer.state_dict() | curves, {METADATA_KEY: header})

    def resume(self, trainer: Trainer) -> History:
        if not self.path.exists():
            return {}
        state = read_tensors(self.path)
        trainer.load_state_dict(state)
        return {
            key.removeprefix("history/"): [(int(step), value) for step, value in points.tolist()]
            for key, points in state.items()
            if key.startswith("history/")
        }
