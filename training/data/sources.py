"""Finds the samples in a folder, a table, tar shards or files of prompts."""

import os
import tarfile
from collections.abc import Iterable, Iterator
from itertools import chain
from pathlib import Path

from ...errors import FewStepError
from .names import (
    CAPTION_SUFFIXES,
    COMPANIONS,
    NOT_PROMPTS,
    TABLE_NAMES,
    by_stem,
    is_image,
    is_system,
    kohya_folder,
    split_name,
)
from .paths import Paths
from .samples import Blob, Findings, Sample
from .saved_prompts import saved_prompts
from .tables import (
    CAPTION_COLUMNS,
    FILE_COLUMNS,
    TABLE_SUFFIXES,
    Row,
    captions_of,
    column,
    lower_keys,
    parse_json,
    table_rows,
)
from .text import MAX_CAPTION_BYTES, MAX_LIST_BYTES, decode, tidy
from .wildcards import Wildcards, prompt_lines

DEFAULT_PROMPTS = Path(__file__).resolve().with_name("default_prompts.txt")
PROMPT_SUFFIXES = (".txt", ".caption", ".csv", ".tsv", ".jsonl")


class Scanner:
    """The caller vouches for `data` itself. All that it holds or names must lie in `confine_to`."""

    def __init__(self, findings: Findings, confine_to: Path | None = None, output: Path | None = None) -> None:
        self.findings, self.paths = findings, Paths(findings, confine_to, output)

    def scan(self, data: Path) -> Iterator[Sample]:
        suffix = data.suffix.lower()
        if os.path.isdir(data):
            for folder, names in self.paths.walk(data):
                yield from self._folder(folder, names)
        elif not os.path.exists(data):
            raise FewStepError(f"data: there is no file or folder at {os.path.abspath(data)}.")
        elif suffix == ".txt":
            yield from self._prompt_list(data, data.parent)
            self.findings.stop_on_problems()
        elif suffix == ".png":
            yield from self._saved_prompts([data])
        elif suffix == ".tar":
            yield from self._shard(data)
        elif suffix in TABLE_SUFFIXES:
            yield from self._table(data, data.parent)
        else:
            raise FewStepError(
                f"data: {data.name} must be a folder, a .tar shard, a table ({', '.join(TABLE_SUFFIXES)}), "
                "a .txt file or a PNG that ComfyUI saved."
            )

    def scan_for_text(self, data: Path) -> Iterator[Sample]:
        """As `scan`, but a folder with no captioned image gives the prompts that it holds, if it holds any."""
        if not os.path.isdir(data):
            return self.scan(data)
        trial, has_images = self._silent(), False
        for sample in trial.scan(data):
            if sample.caption or trial.findings.problems:
                return self.scan(data)
            has_images = True
        if trial.findings.problems:
            return self.scan(data)
        if not has_images:
            return self._prompt_files(data)
        # A stray text file among photographs is no reason to drop them.
        if any(trial._saved_prompts(trial._files(data))):
            return self._saved_prompts(list(self._files(data)))
        return self.scan(data)

    def _silent(self) -> "Scanner":
        return Scanner(Findings(), self.paths.confine_to, self.paths.output)

    def _files(self, data: Path) -> Iterator[Path]:
        return (self.paths.confine(folder / name) for folder, names in self.paths.walk(data) for name in names)

    def _wildcards(self, path: Path, root: Path) -> Wildcards:
        return Wildcards([path.parent, root, *filter(None, [self.paths.confine_to])], self.paths)

    def _prompt_files(self, data: Path) -> Iterator[Sample]:
        for path in self._files(data):
            if "wildcards" in (part.lower() for part in path.relative_to(data).parts):
                continue
            if path.suffix.lower() not in PROMPT_SUFFIXES or NOT_PROMPTS.match(path.name):
                self.findings.skipped.append(str(path))
            elif path.suffix.lower() in TABLE_SUFFIXES:
                yield from self._table(path, data)
            else:
                yield from self._prompt_list(path, data)

    def _prompt_list(self, path: Path, root: Path) -> Iterator[Sample]:
        wildcards = self._wildcards(path, root)
        with self.findings.blaming(path):
            text = decode(Blob.of_file(path).read(MAX_LIST_BYTES))
            wildcards.require_few(line for _, line in prompt_lines(text))
            for number, line in prompt_lines(text):
                with self.findings.blaming(f"{path}, line {number}"):
                    yield from map(Sample, wildcards.expand(line))

    def _saved_prompts(self, files: Iterable[Path]) -> Iterator[Sample]:
        """Each prompt once for each size that it was drawn at, however many seeds were tried."""
        seen = set()
        for path in files:
            prompts: list[str] = []
            if path.suffix.lower() == ".png" and path.is_file():
                with self.findings.blaming(path):
                    prompts, size = saved_prompts(str(path))
            if not prompts:
                self.findings.skipped.append(str(path))
            for prompt in prompts:
                if (prompt, size) not in seen:
                    seen.add((prompt, size))
                    yield Sample(prompt, shape=size)

    def _folder(self, folder: Path, names: list[str]) -> Iterator[Sample]:
        if tables := [name for name in names if name.lower() in TABLE_NAMES]:
            if len(tables) > 1:
                raise FewStepError(f"data: {folder} has both {' and '.join(tables)}. Keep one, or name it as data.")
            yield from self._folder_with_table(self.paths.confine(folder / tables[0]))
            return
        loose = []
        for name in names:
            if self.paths.confine(folder / name).suffix.lower() == ".tar":
                yield from self._shard(folder / name)
            else:
                loose.append(name)
        repeats, caption = kohya_folder(folder.resolve().name)
        if caption and any(map(is_image, loose)):
            self.findings.notes.append(
                f"{folder} is named as kohya does: its images count {repeats} times, "
                f"and those with no caption get {caption!r}. Rename it if that is not meant."
            )
        for group in by_stem(loose):
            yield from self._group([Blob.of_file(folder / name) for name in group], caption, repeats)

    def _folder_with_table(self, table: Path) -> Iterator[Sample]:
        listed, holds_prompts = set(), False
        for sample in self._table(table, table.parent):
            listed |= {os.path.realpath(blob.path) for blob in sample.pictures.values()}
            holds_prompts = not sample.pictures
            yield sample
        below = self._silent().paths.walk(table.parent, past_tables=True)
        images = [str(folder / name) for folder, names in below for name in names if is_image(name)]
        self.findings.skipped += [path for path in images if os.path.realpath(path) not in listed]
        if images and holds_prompts:
            self.findings.problems.append(
                f"{table}: no column names the images ({', '.join(FILE_COLUMNS)}). "
                "Add one, or for its prompts alone, name the table itself as data"
            )

    def _shard(self, path: Path) -> Iterator[Sample]:
        try:
            with tarfile.open(path, "r:") as shard:
                members = {
                    member.name: Blob(f"{path}/{member.name}", str(path), member.offset_data, member.size)
                    for member in shard
                    if member.isfile() and not is_system(member.name)
                }
                # tarfile takes a file that stops between two members for a finished one.
                if path.stat().st_size < shard.offset + tarfile.BLOCKSIZE:
                    raise tarfile.ReadError("unexpected end of data")
        except (tarfile.TarError, OSError) as error:
            self.findings.problems.append(f"{path}: not a whole, uncompressed tar file ({error})")
            return
        for group in by_stem(list(members)):
            yield from self._group([members[name] for name in group], "", 1)

    def _group(self, blobs: list[Blob], fallback_caption: str, repeats: int) -> Iterator[Sample]:
        """The samples among files that share a stem: images, their companions and their caption."""
        images, companions, captions = [], {}, []
        for blob in blobs:
            _, kind, suffix = split_name(blob.name)
            if kind in COMPANIONS:
                companions[kind] = blob
            elif is_image(blob.name) and not kind:
                images.append(blob)
            elif suffix in CAPTION_SUFFIXES:
                captions.append(blob)
            else:
                self.findings.skipped.append(blob.name)
        if not images:
            self.findings.skipped += [blob.name for blob in (*companions.values(), *captions)]
        for image in images:
            with self.findings.blaming(image.name):
                for caption in self._captions(image, captions) or [tidy(fallback_caption)]:
                    yield Sample(caption, {"image": image, **companions}, repeats)

    def _captions(self, image: Blob, files: list[Blob]) -> list[str]:
        def remoteness(blob: Blob) -> tuple[int, bool, bool]:
            """`a.jpg` and `A.png` may each have their own."""
            stem = os.path.splitext(blob.name)[0]
            suffix = CAPTION_SUFFIXES.index(split_name(blob.name)[2])
            return suffix, stem != image.name, stem != os.path.splitext(image.name)[0]

        if blob := min(files, key=remoteness, default=None):
            with self.findings.blaming(blob.name):
                text = decode(blob.read(MAX_CAPTION_BYTES))
                is_json = blob.name.lower().endswith(".json")
                return captions_of(lower_keys(parse_json(text)) if is_json else {"text": text})
        return []

    def _table(self, path: Path, root: Path) -> Iterator[Sample]:
        """A table of images if its first row has a file column, and of prompts if not."""
        rows, wildcards = table_rows(path, self.findings), self._wildcards(path, root)
        if not (first := next(rows, None)):
            return
        has_files, has_captions = bool(first[1].keys() & FILE_COLUMNS), False
        for place, row in chain([first], rows):
            has_captions |= bool(row.keys() & CAPTION_COLUMNS)
            with self.findings.blaming(place):
                yield from self._image_row(row, path.parent) if has_files else _prompt_row(row, wildcards)
        advice = f"Name its caption column {' or '.join(CAPTION_COLUMNS)}. It has {', '.join(first[1])[:200]}."
        if has_files:
            self.findings.caption_advice = f"Write the captions in {path}. " + ("" if has_captions else advice)
        elif not has_captions:
            self.findings.problems.append(f"{path}: no prompts. {advice}")

    def _image_row(self, row: Row, folder: Path) -> list[Sample]:
        names = {kind: column(row, (kind, f"{kind}_file_name")) for kind in COMPANIONS}
        names["image"] = column(row, FILE_COLUMNS)
        if not names["image"]:
            raise FewStepError(f"no file is named (columns: {', '.join(FILE_COLUMNS)})")
        pictures = {}
        for kind in filter(names.get, names):
            if not (path := self.paths.locate(folder, names[kind])):
                raise FewStepError(f"{names[kind]} does not exist")
            pictures[kind] = Blob.of_file(path)
        return [Sample(caption, pictures) for caption in captions_of(row) or [""]]


def _prompt_row(row: Row, wildcards: Wildcards) -> list[Sample]:
    for name, cell in row.items():
        if name not in CAPTION_COLUMNS and isinstance(cell, str) and is_image(cell.strip()):
            raise FewStepError(
                f"{name} names an image. To train on images, give every row a file_name; for prompts, remove {name}"
            )
    return [Sample(prompt) for caption in captions_of(row) for prompt in wildcards.expand(caption)]
