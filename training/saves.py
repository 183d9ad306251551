"""A run's folder: its lock, and the two files that resume it."""

import json
import logging
import zlib
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch
from filelock import FileLock, Timeout

from ..errors import FewStepError
from ..files import ADAPTER_NAME, MODEL_NAME, checksum, copy_file, read_metadata, read_tensors, write_tensors
from .config import ADJUSTABLE, FREE_ON_RESUME, Config
from .trainer import Trainer

log = logging.getLogger("fewstep")
FORMAT_VERSION = 2
# What runs of format 1 did, in keys that they did not have.
FORMAT_1_SETTINGS = {"perceptual": [0.0] * 4, "colour": 0.0, "placement": "even", "critic_lr_scale": 1.0, "init": None}
METADATA_KEY, CHECKSUM_KEY = "fewstep_run", "fewstep_checksum"
STATE_NAME, PREVIOUS_NAME = "state.safetensors", "state_before.safetensors"
SIZE_KEYS = ("resolution", "sizes")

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
            if (folder / name).exists() and not any((folder / save).exists() for save in (STATE_NAME, PREVIOUS_NAME)):
                raise FewStepError(f"{folder} holds {name} but no run to resume. Choose another output.")
        yield


@dataclass(frozen=True)
class SavedRun:
    """A sound save. The default stands for none."""

    path: Path | None = None
    step: int = 0
    identity: dict[str, Any] = field(default_factory=dict)
    """Its settings, and the digests of its files."""
    typed: frozenset[str] = frozenset()
    """The settings that the user chose. The others were defaults."""
    progress: float = 0.0


def _seal(header: str, state: dict[str, torch.Tensor]) -> str:
    return f"{zlib.crc32(header.encode()):08x}{checksum(state)}"


def _read_save(path: Path) -> SavedRun | None:
    """None if it is damaged."""
    try:
        metadata, state = read_metadata(path), read_tensors(path)
        header, step = json.loads(metadata[METADATA_KEY]), int(state["step"])
        version, identity = header["format_version"], header["identity"]
    except (ValueError, KeyError):
        return None
    if CHECKSUM_KEY in metadata:
        is_sound = metadata[CHECKSUM_KEY] == _seal(metadata[METADATA_KEY], state)
    else:
        is_sound = all(value.isfinite().all() for value in state.values())
    if not is_sound:
        return None
    if version not in (1, FORMAT_VERSION):
        raise FewStepError(f"{path} is not a saved run that this FewStep can read. Update the pack.")
    identity = (FORMAT_1_SETTINGS if version == 1 else {}) | identity
    progress = header.get("progress", step / identity["steps"])
    return SavedRun(path, step, identity, frozenset(header.get("typed", ())), progress)


def find_save(folder: Path) -> SavedRun:
    """The last save, or if that is damaged the one before it."""
    paths = [folder / name for name in (STATE_NAME, PREVIOUS_NAME) if (folder / name).exists()]
    for path in paths:
        if saved := _read_save(path):
            if path.name != STATE_NAME:
                log.warning("The last save is damaged or gone. The one before it, of step %d, is used.", saved.step)
            return saved
    if paths:
        raise FewStepError(
            f"{paths[0]} is damaged, and there is no sound save before it. Choose another output, and to keep what "
            "was learnt, set init to this run's adapter or to one of its snapshots."
        )
    return SavedRun()


class Saves:
    def __init__(self, config: Config, saved: SavedRun, typed: frozenset[str]) -> None:
        self.path, self.previous = config.folder / STATE_NAME, config.folder / PREVIOUS_NAME
        self.saved, self.typed = saved, typed
        self.step = saved.step if saved.path == self.path else None
        """That of the last save, if it is sound."""
        self.identity = {key: value for key, value in config.flat().items() if key not in FREE_ON_RESUME}

    def require_same(self, more: dict[str, Any]) -> None:
        """Adds to what identifies the run, and refuses to go on if a saved run differs."""
        self.identity |= more
        saved = self.saved.identity
        changed = [key for key, value in self.identity.items() if saved.get(key, value) != value]
        free = set(ADJUSTABLE)
        # `data` also depends on the sizes, and `contents` is the part of it that does not.
        free.add("data" if any(key in changed for key in SIZE_KEYS) else "contents")
        if "lr" in changed and self.identity["lr"] < saved["lr"]:
            free.add("lr")
        if self.identity["init"] is None:
            free.add("init")
        removed = self.saved.typed - self.typed
        if changes := [
            f"{key}: was {saved[key]!r}, is now {self.identity[key]!r}" + " because it was removed" * (key in removed)
            for key in changed
            if key not in free
        ]:
            raise FewStepError(
                f"{self.path.parent} holds a different run:\n  " + "\n  ".join(changes) + "\n"
                "Undo the change to resume it, or choose another output to start afresh."
            )

    def write(self, trainer: Trainer, history: History) -> None:
        curves = {f"history/{name}": torch.tensor(points, dtype=torch.float64) for name, points in history.items()}
        state = {name: value.detach().cpu() for name, value in (trainer.state_dict() | curves).items()}
        details = {"identity": self.identity, "typed": sorted(self.typed), "progress": trainer.progress}
        header = json.dumps({"format_version": FORMAT_VERSION} | details)
        if self.step not in (None, trainer.step):
            # With room for only one more file, the new save matters more.
            with suppress(FewStepError):
                copy_file(self.path, self.previous)
        write_tensors(self.path, state, {METADATA_KEY: header, CHECKSUM_KEY: _seal(header, state)})
        self.step = trainer.step

    def drop_from(self, step: int) -> None:
        """Goes back by one save, if the last is of this step or later. An adapter's only save is never dropped."""
        if self.step is not None and self.step >= step:
            if self.previous.exists():
                self.previous.replace(self.path)
            elif not self.path.with_name(ADAPTER_NAME).exists():
                self.path.unlink()

    def resume(self, trainer: Trainer) -> History:
        if self.saved.path is None:
            return {}
        state = read_tensors(self.saved.path)
        trainer.load_state_dict(state)
        trainer.least_progress = self.saved.progress if self.saved.step else 0.0
        return {
            key.removeprefix("history/"): [(int(step), value) for step, value in points.tolist()]
            for key, points in state.items()
            if key.startswith("history/")
        }
