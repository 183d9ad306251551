"""The train node's runs, each a named folder in output/fewstep."""

import json
import re
import shutil
from contextlib import suppress
from itertools import count
from pathlib import Path

import folder_paths

from ...errors import FewStepError
from ...files import SNAPSHOTS_NAME, copy_file, read_metadata, replacing
from ...host.sampling.adapters import SHIPPED_ADAPTERS, adapter_path
from ...run.storage.folder import RunFolder
from .record import Record

MAX_NAME = 64
# File systems limit a name to 255 bytes, and the adapter's and the export's names add to this one.
MAX_NAME_BYTES = 192
WINDOWS_DEVICES = r"(?i)con|prn|aux|nul|(com|lpt)[0-9¹²³]"
# A failed start leaves a log, a lock and a bare cache. Anything larger holds encodings that are worth keeping.
BARE_BYTES = 256 * 1024
HOLDS = ("paused", "stopped")
RECORD_NAME = "node_job.json"


def runs_folder() -> Path:
    return Path(folder_paths.get_output_directory()).resolve() / "fewstep"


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

    def remove_if_bare(self) -> None:
        files = [path for path in self.path.rglob("*") if path.is_file() and path != self.log]
        if not self.has_save and sum(path.stat().st_size for path in files) < BARE_BYTES:
            shutil.rmtree(self.path, ignore_errors=True)


def keep_snapshot(name: object) -> None:
    """A snapshot that the user chose must outlive the next save. Any other value is passed over."""
    if isinstance(name, str) and name.startswith(f"{SNAPSHOTS_NAME}/"):
        with suppress(FewStepError):
            if (path := adapter_path(name).resolve()).is_relative_to(runs_folder()):
                RunFolder(path.parent.parent).keep(path)
