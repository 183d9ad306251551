"""The job that a run last trained with. It lets the run go on without its node, and a finished one start no trainer."""

import hashlib
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

from pydantic import BaseModel

from .job import Job


class Record(BaseModel):
    job: Job
    adapter: str | None = None
    """Its name in models/loras, once the run is finished and scored."""
    files: list[str] = []
    """What the finished run read and made."""
    stamp: str = ""

    @property
    def is_fresh(self) -> bool:
        return self.stamp == stamp_of(self.files)


def stamp_of(names: Iterable[str]) -> str:
    """Changes when any of these files does, or anything in these folders."""
    digest = hashlib.sha256()
    for top in map(Path, names):
        for path in [top, *sorted(top.rglob("*"))]:
            with suppress(OSError):
                status = path.stat()
                digest.update(ascii((str(path), status.st_size, status.st_mtime_ns)).encode())
    return digest.hexdigest()
