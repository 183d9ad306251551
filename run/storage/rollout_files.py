"""Keeps the teacher's rollouts on disk, so that no stop and no new round solves one again."""

import hashlib
from contextlib import suppress
from pathlib import Path

from torch import Tensor

from ...errors import FewStepError
from ...files import read_tensors, write_tensors
from ...training.processes import process_count, process_rank
from ...training.rollouts import POOL_BYTES

SUFFIX = ".rollout"


class RolloutFiles:
    def __init__(self, folder: Path, *identity: object) -> None:
        """`identity` is all that a rollout depends on besides its name. Files of another identity are removed."""
        key = hashlib.sha256(repr((identity, process_count())).encode()).hexdigest()[:12]
        self.folder, self.prefix = folder, f"{key}_{process_rank()}_"
        for path in folder.glob(f"*{SUFFIX}*"):
            if not path.name.startswith(key):
                path.unlink(missing_ok=True)

    def get(self, name: str) -> dict[str, Tensor] | None:
        try:
            return read_tensors(self._path(name))
        except FewStepError:
            return None

    def __setitem__(self, name: str, tensors: dict[str, Tensor]) -> None:
        # On a full disk a rollout is solved again, which is slow and no worse.
        with suppress(FewStepError):
            write_tensors(self._path(name), tensors, {})
        paths = self.folder.glob(f"{self.prefix}training_*{SUFFIX}")
        size = 0
        for path in sorted(paths, key=lambda path: -int(path.stem.rpartition("_")[2])):
            # The pool replays only the newest that fit. The rest of this room is for those that replace them.
            if size > 2 * POOL_BYTES:
                path.unlink()
            else:
                size += path.stat().st_size

    def _path(self, name: str) -> Path:
        return self.folder / f"{self.prefix}{name}{SUFFIX}"
