"""Encoded data by key, in one SQLite file that several runs can use at once."""

import sqlite3
import time
from pathlib import Path

from ...errors import FewStepError
from ..config import Config

CACHE_NAME = "cache.sqlite"
WRITE_EVERY_SECONDS = 1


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


class Cache:
    def __init__(self, path: Path) -> None:
        self.path, self.db = Path(path), sqlite3.connect(path, timeout=600, isolation_level="IMMEDIATE")
        self.db.execute("CREATE TABLE IF NOT EXISTS entries (key TEXT PRIMARY KEY, value BLOB)")
        self._waiting: dict[str, bytes] = {}
        self._written_at = time.monotonic()

    def __contains__(self, key: str) -> bool:
        return bool(self.db.execute("SELECT 1 FROM entries WHERE key = ?", (key,)).fetchall())

    def __getitem__(self, key: str) -> bytes:
        [(value,)] = self.db.execute("SELECT value FROM entries WHERE key = ?", (key,)).fetchall()
        return value

    def __setitem__(self, key: str, value: bytes) -> None:
        """Entries wait in memory, since each write syncs the disk, and an open transaction would block other runs."""
        self._waiting[key] = value
        if time.monotonic() > self._written_at + WRITE_EVERY_SECONDS:
            self.write()

    def write(self) -> None:
        with self.db:
            self.db.executemany("INSERT OR REPLACE INTO entries VALUES (?, ?)", self._waiting.items())
        self._waiting, self._written_at = {}, time.monotonic()
