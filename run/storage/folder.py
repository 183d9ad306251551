"""Every name in a run's folder, and which of its files the run wrote itself.

A file is ours while it is as we wrote it. Any other file is the user's: it is never replaced or removed, and ours goes
beside it under another name.
"""

import hashlib
import json
import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from itertools import count
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from ...errors import FewStepError
from ...files import ADAPTER_NAME, SNAPSHOTS_NAME, read_metadata, read_tensors, replacing
from ...training.config import LENGTH_KEYS
from .migration import migrated_header, unlisted_files

SAVE_KEY = "fewstep_run"
# Long enough to outlast someone who only looks whether the lock is held.
LOCK_SECONDS = 0.5
# A large file is known by its size and its start, where our safetensors files hold the checksum of the rest.
SIGNED_BYTES = 1 << 16


def free_path(path: Path) -> Path:
    """`path`, or the same with the first number that no file has."""
    numbered = (path.with_stem(f"{path.stem}_{number}") if number > 1 else path for number in count(1))
    return next(candidate for candidate in numbered if not os.path.lexists(candidate))


@dataclass(frozen=True)
class RunState:
    """What a folder says of its run. The default is a run with no save."""

    is_running: bool = False
    step: int = 0
    """That of the last save."""
    settings: dict[str, Any] = field(default_factory=dict)
    """Those of the last save, such as `steps` and `method`."""
    is_finished: bool = False
    """It has its adapter, and the same settings would train no further."""
    is_scored: bool = False
    """False if running again would add to the report."""
    verdict: str | None = None
    """On the adapter that is there. A run that was given more steps keeps both until it finishes again."""


class OwnFile:
    """The path of one of a run's files, which goes beside any file of the user's that has its name."""

    def __init__(self, name: str) -> None:
        self.name = name

    def __get__(self, folder: "RunFolder", _: type) -> Path:
        return folder.place(self.name)


class RunFolder:
    report, picture, scores = OwnFile("report.html"), OwnFile("comparison.png"), OwnFile("scores.json")
    card = OwnFile("README.md")
    rounds = OwnFile("rounds.json")
    """Its quality against time."""
    model = OwnFile("model.safetensors")
    """The whole model, after `from_scratch`."""
    graph = OwnFile("graph.json")
    """The run's own copy of its teacher's graph."""
    needs = OwnFile("needs.json")
    """The list of the files that the run needs."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.adapter = path / ADAPTER_NAME
        self.save, self.previous_save = path / "state.safetensors", path / "state_before.safetensors"
        self.log, self.tensorboard = path / "train.log", path / "tensorboard"
        self.inputs = path / "run_inputs"
        """Copies of its lists of prompts, and the place for its data on another machine."""
        self.rollouts = path / "rollouts"
        self.report_cache = path / "report_cache"
        """What the reports have drawn and measured, so that a later one draws only the new adapter."""
        self.hold = path / "hold"
        """The train node's note that the user paused or stopped the run."""
        self._lock, self._ledger = path / "run.lock", path / "fewstep_files"

    def preview(self, step: int) -> Path:
        return self.place(f"previews/{step:07}.png")

    def snapshot(self, step: int) -> Path:
        return self.place(f"{SNAPSHOTS_NAME}/step_{step:07}.safetensors")

    def result(self, step: int, suffix: str = ".safetensors") -> Path:
        """The adapter, or with ".html" the report, of the run as it finished at `step`. These are never removed."""
        return self.place(f"{SNAPSHOTS_NAME}/result_{step:07}{suffix}")

    def previews(self) -> list[Path]:
        return self._own("previews/*.png")

    def snapshots(self) -> list[Path]:
        """Oldest first, as are `previews` and `results`."""
        return self._own(f"{SNAPSHOTS_NAME}/step_*.safetensors")

    def results(self) -> list[Path]:
        return self._own(f"{SNAPSHOTS_NAME}/result_*.safetensors")

    def newest_adapter(self) -> Path | None:
        """The snapshot or result that has had the most training."""
        return max([*self.results(), *self.snapshots()], key=lambda path: path.stem.split("_")[1], default=None)

    def keep(self, snapshot: Path) -> None:
        """The user chose this snapshot, so it is theirs from now on. Needs no claim on the folder."""
        snapshot.with_suffix(".keep").touch()

    @contextmanager
    def writing(self, path: Path) -> Iterator[Path]:
        """As `replacing`, for one of the paths above. It is listed before it appears, so it is ours after any kill."""
        with replacing(path) as scratch:
            yield scratch
            with self._ledger.open("ab") as ledger:
                ledger.write(self._entry(path, scratch))
                ledger.flush()
                os.fsync(ledger.fileno())

    def copy(self, source: Path, path: Path) -> None:
        with self.writing(path) as scratch:
            shutil.copyfile(source, scratch)

    def remove(self, path: Path) -> None:
        if self.is_own(path) and not path.with_suffix(".keep").exists():
            path.unlink()

    def is_own(self, path: Path) -> bool:
        try:
            return self._entry(path, path) in self._entries()
        except OSError:
            return False

    @property
    def has_save(self) -> bool:
        return self.save.exists() or self.previous_save.exists()

    @property
    def is_running(self) -> bool:
        try:
            if self._lock.exists():
                FileLock(self._lock).acquire(timeout=0).lock.release()
        except OSError as error:
            return isinstance(error, Timeout)
        return False

    def record(self) -> dict[str, Any]:
        """What `scores` holds, if anything."""
        try:
            return json.loads(self.scores.read_bytes())
        except (OSError, ValueError):
            return {}

    def is_judged_good(self, step: int) -> bool:
        record = self.record()
        return record.get("steps") == step and record.get("is_good", False)

    def has_ended(self, header: dict[str, Any], step: int) -> bool:
        """For the save with this header. A good verdict ends a run whose length the user did not set."""
        return header["finished"] or (self.is_judged_good(step) and not LENGTH_KEYS & set(header["typed"]))

    def state(self) -> RunState:
        """Reads headers only. A damaged save counts as none: the trainer explains it."""
        try:
            step = int(read_tensors(self.save, ["step"])["step"])
            header = migrated_header(json.loads(read_metadata(self.save)[SAVE_KEY]), step)
            settings, is_finished = header["identity"], self.has_ended(header, step) and self.adapter.exists()
        except (ValueError, KeyError, TypeError):
            return RunState(self.is_running)
        record = self.record()
        is_scored = self.adapter.exists() and record.get("steps") == step and record["complete"]
        is_scored = is_scored and self.report.exists() and self.picture.exists()
        return RunState(self.is_running, step, settings, is_finished, is_scored, record.get("verdict"))

    @contextmanager
    def claimed(self) -> Iterator[None]:
        """The system drops the lock when its process dies, so a killed run leaves none behind."""
        try:
            self.path.mkdir(parents=True, exist_ok=True)
            held = FileLock(self._lock).acquire(timeout=LOCK_SECONDS)
        except Timeout:
            raise FewStepError(f"Another run is training in {self.path}. Stop it, or choose another output.") from None
        except OSError as error:
            raise FewStepError(f"output: cannot write to {self.path}: {error.strerror}.") from error
        with held:
            if self.adapter.exists() and not self.has_save:
                raise FewStepError(f"{self.path} holds an adapter but no run to resume. Choose another output.")
            if not self._ledger.exists():
                with replacing(self._ledger) as scratch:
                    scratch.write_bytes(self._entries())
            for left_by_a_kill in self.path.glob(f"{SNAPSHOTS_NAME}/step_*.safetensors.partial*"):
                left_by_a_kill.unlink()
            yield

    def place(self, name: str) -> Path:
        """Where our file of this name is, or else where it can go."""
        path = self.path / name
        if self.is_own(path):
            return path
        if beside := self._own(f"{name.removesuffix(path.suffix)}_fewstep*{path.suffix}"):
            return beside[0]
        return free_path(path.with_stem(f"{path.stem}_fewstep")) if os.path.lexists(path) else path

    def _own(self, pattern: str) -> list[Path]:
        return sorted(filter(self.is_own, self.path.glob(pattern)))

    def _entry(self, path: Path, contents: Path) -> bytes:
        """The ledger's line for a file that has these contents."""
        with contents.open("rb") as file:
            start = hashlib.sha256(file.read(SIGNED_BYTES if path.suffix in (".safetensors", ".png") else -1))
        return f"{start.hexdigest()[:16]}-{contents.stat().st_size} {path.relative_to(self.path).as_posix()}\n".encode()

    def _entries(self) -> bytes:
        if self._ledger.exists():
            return self._ledger.read_bytes()
        return b"".join(self._entry(path, path) for path in unlisted_files(self.path)) if self.has_save else b""
