"""Finds the samples in a folder, a metadata table, tar shards or a file of prompts."""

import json
import os
import re
import tarfile
import unicodedata
from collections.abc import Iterator
from dataclasses import dataclass, field
from itertools import groupby
from pathlib import Path
from typing import NamedTuple

from ...errors import FewStepError
from .tables import CAPTION_COLUMNS, FILE_COLUMNS, column, lower_keys, table_rows
from .text import decode, tidy

IMAGE_SUFFIXES = {"png", "jpg", "jpeg", "jfif", "webp", "bmp", "tif", "tiff", "gif", "avif"}
CAPTION_SUFFIXES = ("txt", "caption", "json")
COMPANIONS = ("mask", "lowres", "control", "face")
TABLE_NAMES = ("metadata.jsonl", "metadata.csv")
SYSTEM_NAMES = {"thumbs.db", "ehthumbs.db", "desktop.ini", "__macosx", "@eadir", "$recycle.bin", "__pycache__"}
KOHYA_FOLDER = re.compile(r"([1-9]\d{0,2})_(.+)")
MAX_CAPTION_BYTES = 64 * 1024


class Blob(NamedTuple):
    """A file, or a stretch of a tar file."""

    name: str
    path: str
    offset: int = 0
    size: int = -1

    def read(self, limit: int) -> bytes:
        size = self.size if self.size >= 0 else os.path.getsize(self.path)
        if size > limit:
            raise FewStepError(f"{size:,} bytes is over the limit of {limit:,}")
        with open(self.path, "rb") as file:
            file.seek(self.offset)
            return file.read(size)


@dataclass(frozen=True)
class Sample:
    caption: str
    pictures: dict[str, Blob] = field(default_factory=dict)
    """The image, under "image", and its companions. Empty for a prompt."""
    repeats: int = 1


@dataclass
class Findings:
    """What the check has to tell: problems stop the run, the rest is reported."""

    problems: list[str] = field(default_factory=list)
    skipped: list[str] = field(default_factory=list)
    uncaptioned: list[str] = field(default_factory=list)


def _is_system(name: str) -> bool:
    return any(part.lower() in SYSTEM_NAMES or re.match(r"\.[^.]", part) for part in name.split("/"))


def _folded(name: str) -> str:
    return unicodedata.normalize("NFC", name).casefold()


class Scanner:
    def __init__(self, findings: Findings, confine_to: Path | None = None) -> None:
        self.findings, self.confine_to = findings, confine_to

    def scan(self, data: Path) -> Iterator[Sample]:
        suffix = data.suffix.lower()
        if data.is_dir():
            yield from self._folder(data, set())
        elif not data.exists():
            raise FewStepError(f"data: there is no file or folder at {data.resolve()}.")
        elif suffix == ".txt":
            yield from (Sample(tidy(line)) for line in decode(data.read_bytes()).splitlines() if line.strip())
        elif suffix == ".tar":
            yield from self._shard(data)
        elif suffix in (".jsonl", ".csv"):
            yield from self._table(data)
        else:
            raise FewStepError(
                f"data: {data.name} must be a folder, a .tar shard, a .jsonl or .csv table, or a .txt file."
            )

    def _folder(self, folder: Path, parents: set[Path]) -> Iterator[Sample]:
        if folder.resolve() in parents:
            return
        names = sorted(name for name in os.listdir(folder) if not _is_system(name))
        if tables := [name for name in names if name.lower() in TABLE_NAMES]:
            if len(tables) > 1:
                raise FewStepError(f"data: {folder} has both {' and '.join(tables)}. Keep one, or name it as data.")
            unlisted = {name for name in names if _split_name(name)[2] in IMAGE_SUFFIXES}
            for sample in self._table(Path(self._confine(folder / tables[0]))):
                unlisted -= {os.path.basename(blob.path) for blob in sample.pictures.values()}
                yield sample
            self.findings.skipped += [os.path.join(folder, name) for name in sorted(unlisted)]
            return
        files = []
        for name in names:
            path = self._confine(os.path.join(folder, name))
            if os.path.isdir(path):
                yield from self._folder(Path(path), parents | {folder.resolve()})
            elif name.lower().endswith(".tar"):
                yield from self._shard(Path(path))
            else:
                files.append(name)
        kohya = KOHYA_FOLDER.fullmatch(folder.resolve().name)
        repeats, caption = (int(kohya[1]), tidy(kohya[2])) if kohya else (1, "")
        for group in _by_stem(files):
            blobs = [Blob(path := os.path.join(folder, name), path) for name in group]
            yield from self._group(blobs, caption, repeats)

    def _shard(self, path: Path) -> Iterator[Sample]:
        try:
            with tarfile.open(path, "r:") as shard:
                members = {
                    member.name: Blob(f"{path}/{member.name}", str(path), member.offset_data, member.size)
                    for member in shard
                    if member.isfile() and not _is_system(member.name)
                }
                # tarfile takes a file that stops between two members for a finished one.
                if path.stat().st_size < shard.offset + tarfile.BLOCKSIZE:
                    raise tarfile.ReadError("unexpected end of data")
        except (tarfile.TarError, OSError) as error:
            self.findings.problems.append(f"{path}: not a whole, uncompressed tar file ({error})")
            return
        for group in _by_stem(list(members)):
            yield from self._group([members[name] for name in group], "", 1)

    def _group(self, blobs: list[Blob], fallback_caption: str, repeats: int) -> Iterator[Sample]:
        """The samples among files that share a stem: images, their companions and their caption."""
        images, companions, captions = [], {}, []
        for blob in blobs:
            _, kind, suffix = _split_name(blob.name)
            if suffix in IMAGE_SUFFIXES and kind:
                companions[kind] = blob
            elif suffix in IMAGE_SUFFIXES:
                images.append(blob)
            elif suffix in CAPTION_SUFFIXES:
                captions.append(blob)
            else:
                self.findings.skipped.append(blob.name)
        if not images:
            self.findings.skipped += [blob.name for blob in (*companions.values(), *captions)]
        for image in images:
            yield Sample(self._caption(image, captions) or fallback_caption, {"image": image, **companions}, repeats)

    def _caption(self, image: Blob, captions: list[Blob]) -> str:
        def remoteness(blob: Blob) -> tuple[int, bool, bool]:
            """`a.jpg` and `A.png` may each have their own."""
            stem = os.path.splitext(blob.name)[0]
            suffix = CAPTION_SUFFIXES.index(_split_name(blob.name)[2])
            return suffix, stem != image.name, stem != os.path.splitext(image.name)[0]

        if not captions:
            return ""
        blob = min(captions, key=remoteness)
        try:
            text = decode(blob.read(MAX_CAPTION_BYTES))
            is_json = blob.name.lower().endswith(".json")
            return tidy(column(lower_keys(json.loads(text)), CAPTION_COLUMNS) if is_json else text)
        except (OSError, ValueError, RecursionError) as error:
            self.findings.problems.append(f"{blob.name}: {error}")
            return ""

    def _table(self, path: Path) -> Iterator[Sample]:
        listings: dict[Path, dict[str, str]] = {}
        for line, row in table_rows(path, self.findings.problems):
            names = {kind: column(row, (kind, f"{kind}_file_name")) for kind in COMPANIONS}
            names["image"] = column(row, FILE_COLUMNS)
            try:
                if not names["image"]:
                    raise FewStepError(f"no file is named (columns: {', '.join(FILE_COLUMNS)})")
                pictures = {kind: self._locate(path.parent, name, listings) for kind, name in names.items() if name}
            except (OSError, ValueError) as error:
                self.findings.problems.append(f"{path}, line {line}: {error}")
                continue
            yield Sample(tidy(column(row, CAPTION_COLUMNS)), pictures)

    def _locate(self, folder: Path, name: str, listings: dict[Path, dict[str, str]]) -> Blob:
        """Finds a file as Windows would: with either slash and in any letter case."""
        typed = Path(name.replace("\\", "/"))
        self._confine(folder / typed)
        path = folder
        for part in typed.parts:
            if not (path / part).exists() and path not in listings:
                listings[path] = {_folded(entry): entry for entry in os.listdir(path)}
            path /= part if (path / part).exists() else listings[path].get(_folded(part), part)
        if not path.is_file():
            raise FewStepError(f"{name} does not exist")
        return Blob(str(path), self._confine(path))

    def _confine(self, path: Path | str) -> str:
        if self.confine_to and not Path(path).resolve().is_relative_to(self.confine_to):
            raise FewStepError(f"{path} leads outside ComfyUI's input folder. Move it inside, or use train.py.")
        return str(path)


def _split_name(name: str) -> tuple[str, str, str]:
    """`a.mask.png` is (a, mask, png). `a.jpg.txt` captions `a.jpg`, so its stem is `a` too."""
    stem, suffix = os.path.splitext(_folded(name))
    inner_stem, inner = os.path.splitext(stem)
    if inner[1:] in COMPANIONS and suffix[1:] in IMAGE_SUFFIXES:
        return inner_stem, inner[1:], suffix[1:]
    return inner_stem if inner[1:] in IMAGE_SUFFIXES else stem, "", suffix[1:]


def _by_stem(names: list[str]) -> Iterator[list[str]]:
    def stem(name: str) -> str:
        return _split_name(name)[0]

    names.sort(key=stem)
    return (list(group) for _, group in groupby(names, stem))
