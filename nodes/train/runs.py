"""The train node's runs, each a named folder in output/fewstep."""

import hashlib
import json
import re
from collections.abc import Iterable
from contextlib import suppress
from itertools import count
from pathlib import Path

import folder_paths
from pydantic import BaseModel

from ...errors import FewStepError
from ...files import SNAPSHOTS_NAME, copy_file, read_metadata, replacing
from ...host.sampling.adapters import SHIPPED_ADAPTERS, adapter_path
from ...run.storage.folder import RunFolder
from .job import Job

MAX_NAME = 64
# File systems limit a name to 255 bytes, and the adapter's and the export's names add to this one.
MAX_NAME_BYTES = 192
WINDOWS_DEVICES = r"(?i)con|prn|aux|nul|(com|lpt)[0-9¹²³]"
HOLDS = ("paused", "stopped")
RECORD_NAME = "node_job.json"


def runs_folder() -> Path:
    return Path(folder_paths.get_output_directory()).resolve() / "fewstep"


class Record(BaseModel):
    """The job that a run last trained with. With it, a run goes on without its node, and a finished one is reused."""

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


class NamedRun(RunFolder):
    def __init__(self, name: str) -> None:
        if not re.fullmatch(r"\w([\w -]*[\w-])?", name):
            rule = "may hold letters, digits, spaces, - and _ only, with no space at either end and no - at the start"
            raise FewStepError(f"output_name {rule}, not {name!r}.")
        if len(name) > MAX_NAME or len(name.encode()) > MAX_NAME_BYTES:
            raise FewStepError(f"output_name may be {MAX_NAME} characters and {MAX_NAME_BYTES} bytes long at most.")
        if re.fullmatch(WINDOWS_DEVICES, name):
            raise FewStepError(f"output_name may not be {name!r}, which Windows keeps for a device.")
        super().__init__(runs_folder() / name)
        self.name = name

    @property
    def held(self) -> str | None:
        """One of HOLDS, while the user does not want it to train."""
        with suppress(OSError):
            return "stopped" if self.hold.read_bytes() == b"stopped" else "paused"
        return None

    def set_hold(self, hold: str | None) -> None:
        if hold is None:
            self.hold.unlink(missing_ok=True)
        else:
            self._write(self.hold.name, hold)

    def recorded(self) -> Record | None:
        with suppress(OSError, ValueError):
            return Record.model_validate(json.loads((self.path / RECORD_NAME).read_bytes()))
        return None

    def set_record(self, record: Record) -> None:
        self._write(RECORD_NAME, json.dumps(record.model_dump()))

    def _write(self, name: str, text: str) -> None:
        self.path.mkdir(parents=True, exist_ok=True)
        with replacing(self.path / name) as scratch:
            scratch.write_text(text)

    def keep_newest(self) -> str | None:
        """The adapter that has had the most training, by its name in the loaders."""
        if (newest := self.newest_adapter()) is None:
            return None
        self.keep(newest)
        return f"{SNAPSHOTS_NAME}/{self.name}/{newest.name}"

    def install(self) -> Path:
        """Copies the adapter into loras/ under the first name that is free, or that already holds the same file."""
        folder = Path(folder_paths.get_folder_paths("loras")[0])
        folder.mkdir(parents=True, exist_ok=True)
        for number in count(1):
            candidate = f"{self.name}.safetensors" if number == 1 else f"{self.name}_{number}.safetensors"
            existing = folder_paths.get_full_path("loras", candidate)
            if existing is None and candidate not in SHIPPED_ADAPTERS:
                copy_file(self.adapter, folder / candidate)
                return folder / candidate
            # The metadata holds a checksum of the weights.
            with suppress(FewStepError):
                if existing and read_metadata(Path(existing)) == read_metadata(self.adapter):
                    return Path(existing)
        raise AssertionError


def keep_snapshot(name: object) -> None:
    """A snapshot that the user chose must outlive the next save. Any other value is passed over."""
    if isinstance(name, str) and name.startswith(f"{SNAPSHOTS_NAME}/"):
        with suppress(FewStepError):
            if (path := adapter_path(name).resolve()).is_relative_to(runs_folder()):
                RunFolder(path.parent.parent).keep(path)
