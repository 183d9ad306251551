"""The two files that resume a run, and what a run may change when it does."""

import json
import logging
import math
import zlib
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch

from ...errors import FewStepError
from ...files import checksum, copy_file, read_metadata, read_tensors, write_tensors
from ...training.config import FREE_ON_RESUME, LENGTH_KEYS, MEMORY_KEYS, Config
from ...training.trainer import Trainer
from .folder import SAVE_KEY, RunFolder
from .migration import is_sound_without_checksum, migrated_header, migrated_state

log = logging.getLogger("fewstep")
FORMAT_VERSION = 4
CHECKSUM_KEY = "fewstep_checksum"
# The parts of a run's identity that are digests, whose values would tell the user nothing.
DIGESTS = {
    "teacher": "another model, or with other LoRAs or nodes before the sampler",
    "model": "another model",
    "data": "other prompts or pictures",
    "contents": "other prompts or pictures",
}


@dataclass(frozen=True)
class SavedRun:
    """A sound save. The default stands for none."""

    path: Path | None = None
    step: int = 0
    identity: dict[str, Any] = field(default_factory=dict)
    """Its settings, and the digests of its files."""
    user_set_keys: frozenset[str] = frozenset()
    """The settings that the user chose. The others were defaults."""
    progress: float = 0.0
    is_finished: bool = False


def _seal(header: str, state: dict[str, torch.Tensor]) -> str:
    return f"{zlib.crc32(header.encode()):08x}{checksum(state)}"


def _read_save(path: Path) -> SavedRun | None:
    """None if it is damaged."""
    try:
        metadata, state = read_metadata(path), read_tensors(path)
        header, step = json.loads(metadata[SAVE_KEY]), int(state["step"])
        version = header["format_version"]
    except (ValueError, KeyError):
        return None
    seal = metadata.get(CHECKSUM_KEY)
    if not (seal == _seal(metadata[SAVE_KEY], state) if seal else is_sound_without_checksum(header, state)):
        return None
    if version > FORMAT_VERSION:
        raise FewStepError(f"{path} was saved by a newer FewStep. Update the pack.")
    header = migrated_header(header, step)
    is_finished = RunFolder(path.parent).has_ended(header, step)
    return SavedRun(path, step, header["identity"], frozenset(header["typed"]), header["progress"], is_finished)


def find_save(output: Path) -> SavedRun:
    """The last save, or if that is damaged the one before it."""
    folder = RunFolder(output)
    paths = [path for path in (folder.save, folder.previous_save) if path.exists()]
    for path in paths:
        if saved := _read_save(path):
            if path != folder.save:
                log.warning("The last save is damaged or gone. The one before it, of step %d, is used.", saved.step)
            return saved
    if paths:
        raise FewStepError(
            f"{paths[0]} is damaged, and there is no sound save before it. Choose another output, and to keep what "
            "was learnt, set init to this run's adapter or to one of its snapshots.",
            key="output",
        )
    return SavedRun()


def identity_of(config: Config, digests: dict[str, Any]) -> dict[str, Any]:
    """All that decides what a run learns."""
    return {key: value for key, value in config.flat().items() if key not in FREE_ON_RESUME} | digests


def _is_same(before: Any, now: Any) -> bool:
    return math.isclose(before, now) if isinstance(before, float) and isinstance(now, float) else before == now


def require_same(saved: SavedRun, config: Config, user_set_keys: frozenset[str], digests: dict[str, Any]) -> None:
    """Refuses to go on with a saved run that is another one. A key that the save lacks is not compared."""
    now, before = identity_of(config, digests), saved.identity
    changed = [key for key, value in now.items() if not _is_same(before.get(key, value), value)]
    # The digest `data` covers the files and the picture sizes, and `contents` covers the files alone.
    ignored = {*LENGTH_KEYS, "data" if {"resolution", "sizes"} & set(changed) else "contents"}
    ignored |= {"init"} if config.init is None else set()
    adjustable = MEMORY_KEYS | ({"lr"} if "lr" in changed and (now["lr"] or 0) < (before["lr"] or 1) else set())

    def difference(key: str) -> str:
        if key in DIGESTS:
            return f"It was trained on {DIGESTS[key]}."
        cause = ", because the key was removed" if key in saved.user_set_keys - user_set_keys else ""
        return f"{key} was {before[key]!r} and is now {now[key]!r}{cause}."

    changed = [key for key in changed if key not in ignored]
    if refused := [key for key in changed if key not in adjustable]:
        raise FewStepError(
            f"The name {config.folder.resolve().name!r} belongs to a different run. "
            f"{' '.join(map(difference, refused))} Undo the change to go on with it, or choose a new name as output.",
            key="output",
        )
    if changed and (config.steps <= saved.step or (saved.is_finished and not user_set_keys & LENGTH_KEYS)):
        raise FewStepError(
            f"This run is finished, so new settings would change nothing: {' '.join(map(difference, changed))} "
            f"Raise {'hours' if config.hours else 'steps'} to train on with them, or choose a new name as output.",
            key="steps",
        )


def resume(saved: SavedRun, trainer: Trainer) -> None:
    """What this release trains and the save lacks starts anew, and what only the save has is left out."""
    if saved.path is None:
        return
    state, fresh = read_tensors(saved.path), trainer.state_dict()
    if not any(name.startswith("controller/") for name in state):
        state = migrated_state(state, fresh, saved.is_finished)
    trainer.load_state_dict(fresh | state)
    trainer.least_progress = saved.progress if saved.step else 0.0
    for name, points in state.items():
        if name.startswith("history/"):
            trainer.history[name.removeprefix("history/")] = [(int(step), value) for step, value in points.tolist()]


class Saves:
    def __init__(self, folder: RunFolder, saved: SavedRun, header: dict[str, Any]) -> None:
        self.folder, self.header = folder, {"format_version": FORMAT_VERSION} | header
        self.step = saved.step if saved.path == folder.save else None
        """That of the last save, if it is sound."""

    def write(self, trainer: Trainer) -> None:
        history = trainer.history
        curves = {f"history/{name}": torch.tensor(points, dtype=torch.float64) for name, points in history.items()}
        state = {name: value.detach().cpu() for name, value in (trainer.state_dict() | curves).items()}
        header = json.dumps(self.header | {"progress": trainer.progress, "finished": trainer.is_finished})
        if self.step not in (None, trainer.step):
            # With room for only one more file, the new save matters more.
            with suppress(FewStepError):
                copy_file(self.folder.save, self.folder.previous_save)
        write_tensors(self.folder.save, state, {SAVE_KEY: header, CHECKSUM_KEY: _seal(header, state)})
        self.step = trainer.step
