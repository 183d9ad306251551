"""Keeps tensors that are slow to compute on disk: encoded data, the teacher's rollouts, and a report's pictures."""

import hashlib
import math
import os
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from safetensors.torch import save

from .errors import FewStepError
from .files import Tensors, read_tensors, replacing


@dataclass(frozen=True)
class TensorCache:
    """Each entry is a file of its own, so several runs can share the folder. A damaged entry counts as missing."""

    folder: Path
    scope: str = ""
    """All that the entries depend on besides their names."""
    most_bytes: float = math.inf
    """Past this size, the oldest entries are removed."""

    def get(self, name: str, keys: Iterable[str] | None = None) -> Tensors | None:
        try:
            return read_tensors(self._path(name), keys)
        except FewStepError:
            return None

    def __contains__(self, name: str) -> bool:
        return self.get(name, keys=()) is not None

    def write(self, name: str, tensors: Tensors) -> int:
        """Returns the entry's size in bytes."""
        # Another run may be writing the same entry, so the scratch file is this process's own.
        with replacing(self._path(name), tag=str(os.getpid())) as scratch:
            return scratch.write_bytes(save({key: value.cpu().contiguous().clone() for key, value in tensors.items()}))

    def __setitem__(self, name: str, tensors: Tensors) -> None:
        """For what can be computed again when it is needed, so a full disk is no error."""
        with suppress(FewStepError, OSError):
            self.write(name, tensors)
            size = 0
            if self.most_bytes < math.inf:
                for path in sorted(self.folder.glob("*.cached"), key=os.path.getmtime, reverse=True):
                    size += path.stat().st_size
                    if size > self.most_bytes:
                        path.unlink()

    def _path(self, name: str) -> Path:
        return self.folder / f"{hashlib.sha256(ascii((self.scope, name)).encode()).hexdigest()[:32]}.cached"
