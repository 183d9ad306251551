"""Checksummed values in one SQLite file that several runs can use at once."""

import shutil
import sqlite3
import time
import zlib
from pathlib import Path

from ...errors import FewStepError
from ..config import Config

CACHE_NAME = "cache.sqlite"
WRITE_EVERY_SECONDS = 5
WRITE_EVERY_BYTES = 32 * 1024 * 1024


def cache_file(config: Config) -> Path:
    """Where the run's cache lives. Makes its folder."""
    folder = Path(config.cache).expanduser() if config.cache else config.folder
    try:
        folder.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise FewStepError(
            f"cache: cannot use {folder} as a folder ({error.strerror}). Name a folder, which will hold {CACHE_NAME}."
        ) from None
    return folder / CACHE_NAME


def _checksum(key: str, value: bytes) -> bytes:
    return zlib.crc32(value, zlib.crc32(key.encode())).to_bytes(4, "little")


class Cache:
    """Writes wait in memory and go in together, so the file is never locked while something is computed."""

    def __init__(self, path: Path) -> None:
        self.path = Path(path)
        self.db = sqlite3.connect(path, timeout=600, isolation_level="IMMEDIATE")
        self.db.execute("CREATE TABLE IF NOT EXISTS encoded (key TEXT PRIMARY KEY, tensors BLOB)")
        self._waiting: dict[str, bytes] = {}
        self._waiting_bytes, self._written_at = 0, time.monotonic()

    def get(self, key: str) -> bytes | None:
        """None if the entry is absent or damaged."""
        if key in self._waiting:
            return self._waiting[key]
        for (entry,) in self.db.execute("SELECT CAST(tensors AS BLOB) FROM encoded WHERE key = ?", (key,)).fetchall():
            if entry and entry[-4:] == _checksum(key, value := entry[:-4]):
                return value
        return None

    def put(self, key: str, value: bytes) -> None:
        self._waiting[key] = value
        self._waiting_bytes += len(value)
        if self._waiting_bytes > WRITE_EVERY_BYTES or time.monotonic() > self._written_at + WRITE_EVERY_SECONDS:
            self.write()

    def write(self) -> None:
        if self._waiting:
            entries = ((key, value + _checksum(key, value)) for key, value in self._waiting.items())
            with self.db:
                self.db.executemany("INSERT OR REPLACE INTO encoded VALUES (?, ?)", entries)
        self._waiting, self._waiting_bytes, self._written_at = {}, 0, time.monotonic()

    def free_bytes(self) -> int:
        return shutil.disk_usage(self.path.parent).free
