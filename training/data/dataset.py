"""The checked data and its encodings. Both live in SQLite, so memory does not grow with the data."""

import hashlib
import json
import os
import sqlite3
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Protocol

from safetensors.torch import load, save
from torch import Tensor
from tqdm import tqdm

from ...errors import FewStepError
from ..config import Config
from .images import TASK_COMPANIONS, TASKS_THAT_NEED_FILES, Size, bucket_for, open_picture, task_pictures
from .sources import Blob, Findings, Sample, Scanner

Tensors = dict[str, Tensor]

# Samples are ordered by content, so names, folders and file formats make no difference to a run.
SCHEMA = """
CREATE TABLE IF NOT EXISTS seen (stamp TEXT PRIMARY KEY, content TEXT, width INT, height INT);
CREATE TABLE IF NOT EXISTS encoded (key TEXT PRIMARY KEY, tensors BLOB);
CREATE TEMP TABLE found (width INT, height INT, content TEXT, caption TEXT, pictures TEXT);
"""
ORDER = "CREATE TEMP TABLE samples AS SELECT * FROM found ORDER BY width, height, content, caption; DROP TABLE found"


class Encoder(Protocol):
    @property
    def version(self) -> str:
        """Changes whenever the same input would encode differently."""

    def check_text(self, caption: str) -> None: ...

    def encode_text(self, caption: str) -> Tensors: ...

    def encode_pictures(self, pictures: Tensors) -> Tensors: ...


def _digest(*parts: object) -> str:
    return hashlib.sha256(repr(parts).encode()).hexdigest()[:32]


class Dataset:
    def __init__(self, config: Config, cache: Path, encoder_version: str) -> None:
        self.config, self.encoder_version = config, encoder_version
        self.findings = Findings()
        self.db = sqlite3.connect(cache, timeout=600)
        self.db.executescript(SCHEMA)

    def check(self, confine_to: Path | None = None, quiet: bool = False) -> None:
        """Reads every file, then stops with all the problems at once."""
        findings, data = self.findings, Path(self.config.data).expanduser()
        for sample in tqdm(Scanner(findings, confine_to).scan(data), "Checking data", unit=" items", disable=quiet):
            self._add(sample)
        self.db.executescript(ORDER)
        if findings.problems:
            raise FewStepError("Fix or remove these, then run again:\n  " + "\n  ".join(findings.problems))
        if not len(self):
            raise FewStepError(
                f"data: found no images or prompts in {data}. For prompts alone, name the .txt file itself."
            )
        if not self.has_images and (
            self.config.method == "flow" or self.config.from_scratch or self.config.task != "text"
        ):
            raise FewStepError(
                "data: method flow, from_scratch and every task but text need images, not prompts alone."
            )
        if self.config.task != "upscale" and not self._one("SELECT count(*) FROM samples WHERE caption != ''"):
            raise FewStepError(f"data: no image in {data} has a caption. Put a .txt file of the same name beside each.")

    def __len__(self) -> int:
        return self._one("SELECT count(*) FROM samples")

    @property
    def has_images(self) -> bool:
        return bool(self._one("SELECT content != '' FROM samples LIMIT 1"))

    def digest(self) -> str:
        digest = hashlib.sha256()
        for row in self.db.execute("SELECT content, caption FROM samples ORDER BY rowid"):
            digest.update(repr(row).encode())
        return f"{len(self)} items, {digest.hexdigest()[:16]}"

    def buckets(self) -> dict[Size, range]:
        rows = self.db.execute("SELECT width, height, min(rowid), max(rowid) FROM samples GROUP BY 1, 2 ORDER BY 1, 2")
        return {(width, height): range(first, last + 1) for width, height, first, last in rows}

    def captions(self) -> Iterator[str]:
        yield self.config.negative_prompt
        yield from (caption for (caption,) in self.db.execute("SELECT DISTINCT caption FROM samples"))

    def encode(self, encoder: Encoder, items: list[int] | None = None) -> None:
        """Encodes what the cache lacks, of all items or of a few. All text goes first: one encoder at a time."""
        where = f"WHERE rowid IN ({','.join(map(str, items))})" if items else ""
        captions = f"SELECT ? UNION SELECT caption FROM samples {where}"
        for (caption,) in self._progress("Encoding captions", captions, self.config.negative_prompt):
            self._fill(self._text_key(caption), encoder.encode_text, caption)
        if self.has_images:

            def encode_row(width: int, height: int, content: str, pictures: str) -> Tensors:
                blobs = {kind: Blob(*blob) for kind, blob in json.loads(pictures).items()}
                return encoder.encode_pictures(task_pictures(blobs, (width, height), self.config.task, content))

            for row in self._progress(
                "Encoding images", f"SELECT width, height, content, pictures FROM samples {where}"
            ):
                self._fill(self._picture_key(*row[:3]), encode_row, *row)
        self.db.commit()

    def text(self, caption: str) -> Tensors:
        return self._read(self._text_key(caption))

    def item(self, number: int) -> tuple[str, Size, Tensors]:
        """An item's caption, its size in pixels, and its encoded pictures."""
        query = "SELECT width, height, content, caption FROM samples WHERE rowid = ?"
        width, height, content, caption = self.db.execute(query, (number,)).fetchone()
        return caption, (width, height), self._read(self._picture_key(width, height, content)) if content else {}

    def _add(self, sample: Sample) -> None:
        config = self.config
        size, content, pictures = (config.resolution, config.resolution), "", {}
        if sample.pictures:
            name, companions = sample.pictures["image"].name, TASK_COMPANIONS[config.task]
            pictures = {kind: sample.pictures[kind] for kind in ("image", *companions) if kind in sample.pictures}
            if config.task in TASKS_THAT_NEED_FILES:
                self.findings.problems += [
                    f"{name}: task {config.task} needs a .{kind}.png beside it"
                    for kind in companions
                    if kind not in pictures
                ]
            seen = {kind: self._inspect(blob) for kind, blob in pictures.items()}
            size = bucket_for(seen["image"][1:], config.resolution, config.aspect_buckets)
            content = _digest(seen)
            if not sample.caption:
                self.findings.uncaptioned.append(name)
        row = (*size, content, sample.caption, json.dumps(pictures))
        self.db.executemany("INSERT INTO found VALUES (?, ?, ?, ?, ?)", [row] * sample.repeats)

    def _inspect(self, blob: Blob) -> tuple[str, int, int]:
        """A digest of a picture's pixels, and its size. An unchanged file is decoded only once."""
        try:
            status = os.stat(blob.path)
            stamp = _digest(
                os.path.abspath(blob.path), blob.offset, status.st_size, status.st_mtime_ns, status.st_ctime_ns
            )
            if known := self.db.execute("SELECT content, width, height FROM seen WHERE stamp = ?", (stamp,)).fetchone():
                return known
            picture = open_picture(blob)
        except (OSError, ValueError, SyntaxError, EOFError) as error:
            self.findings.problems.append(f"{blob.name}: {error}")
            return "", 1, 1
        found = (hashlib.sha256(picture.tobytes()).hexdigest()[:32], *picture.size)
        self.db.execute("INSERT OR REPLACE INTO seen VALUES (?, ?, ?, ?)", (stamp, *found))
        return found

    def _one(self, query: str, *values: object) -> int:
        return self.db.execute(query, values).fetchone()[0]

    def _progress(self, label: str, query: str, *values: object) -> Iterable[tuple]:
        bar = tqdm(
            self.db.execute(query, values), label, self._one(f"SELECT count(*) FROM ({query})", *values), delay=1
        )
        for count, row in enumerate(bar, 1):
            yield row
            if count % 256 == 0:
                self.db.commit()

    def _text_key(self, caption: str) -> str:
        return _digest(self.encoder_version, caption)

    def _picture_key(self, width: int, height: int, content: str) -> str:
        return _digest(self.encoder_version, self.config.task, width, height, content)

    def _fill(self, key: str, encode: Callable[..., Tensors], *inputs: object) -> None:
        if not self._one("SELECT count(*) FROM encoded WHERE key = ?", key):
            tensors = {name: tensor.detach().cpu().contiguous().clone() for name, tensor in encode(*inputs).items()}
            self.db.execute("INSERT OR REPLACE INTO encoded VALUES (?, ?)", (key, save(tensors)))

    def _read(self, key: str) -> Tensors:
        return load(self.db.execute("SELECT tensors FROM encoded WHERE key = ?", (key,)).fetchone()[0])
