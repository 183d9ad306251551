"""Finds the samples in a folder, a table, tar shards or files of prompts."""

import os
import tarfile
from collections.abc import Iterator
from contextlib import suppress
from itertools import chain, starmap
from pathlib import Path

from ...errors import FewStepError
from ...graph_file import NoGraph, read_graph
from . import names, tables
from .images import open_undecoded
from .paths import Paths
from .samples import Blob, Findings, Sample, Size
from .saved_prompts import SAVED_SUFFIXES, saved_prompts
from .text import MAX_CAPTION_BYTES, MAX_LIST_BYTES, decode, tidy
from .wildcards import Wildcards, prompt_lines

DEFAULT_PROMPTS = Path(__file__).resolve().with_name("default_prompts.txt")
LIST_SUFFIXES = (".txt", ".caption")


class Scanner:
    """Lists the items of a data source. The source may lie anywhere, but their files must lie in `confine_to`."""

    def __init__(
        self, findings: Findings, confine_to: Path | None = None, output: Path | None = None, as_format_3: bool = False
    ) -> None:
        self.findings, self.paths, self.as_format_3 = findings, Paths(findings, confine_to, output), as_format_3
        self._saved: set[tuple[str, Size | None]] = set()

    def scan(self, data: Path) -> Iterator[Sample]:
        if os.path.isdir(data):
            return chain.from_iterable(starmap(self._folder, self.paths.walk(data)))
        if not os.path.exists(data):
            raise FewStepError(f"data: there is no file or folder at {os.path.abspath(data)}.")
        if data.suffix.lower() not in (".tar", *LIST_SUFFIXES, *SAVED_SUFFIXES, *tables.TABLE_SUFFIXES):
            raise FewStepError(
                f"data: {data.name} must be a folder, a .tar shard, a table ({', '.join(tables.TABLE_SUFFIXES)}), "
                "a .txt file, or a picture or video that ComfyUI saved."
            )
        return self._file(data, data.parent)

    def scan_for_text(self, data: Path) -> Iterator[Sample]:
        """As `scan`, but a folder with no captioned image gives the prompts that it holds, if it holds any."""
        if not os.path.isdir(data):
            return self.scan(data)
        trial, has_images = Scanner(Findings(), self.paths.confine_to, self.paths.output), False
        for sample in trial.scan(data):
            if sample.caption or trial.findings.problems:
                return self.scan(data)
            has_images = True
        # A stray text file among photographs is no reason to drop them.
        suffixes = SAVED_SUFFIXES if has_images else (*SAVED_SUFFIXES, *LIST_SUFFIXES, ".csv", ".tsv", ".jsonl")
        if trial.findings.problems or (has_images and not any(trial._prompt_files(data, suffixes))):
            return self.scan(data)
        return self._prompt_files(data, suffixes)

    def _prompt_files(self, data: Path, suffixes: tuple[str, ...]) -> Iterator[Sample]:
        for path in self.paths.files(data):
            if "wildcards" in (part.lower() for part in path.relative_to(data).parts):
                continue
            if path.suffix.lower() in suffixes and not names.NOT_PROMPTS.match(path.name):
                yield from self._file(path, data)
            else:
                self.findings.skipped.append(str(path))

    def _file(self, path: Path, root: Path) -> Iterator[Sample]:
        suffix = path.suffix.lower()
        wildcards = Wildcards([path.parent, root, self.paths.confine_to or root], self.paths, self.as_format_3)
        with self.findings.blaming(path):
            if suffix == ".tar":
                yield from self._shard(path)
            elif suffix in SAVED_SUFFIXES:
                yield from self._saved_prompts(path)
            elif suffix in tables.TABLE_SUFFIXES:
                yield from self._table(path, wildcards)
            else:
                for number, line in prompt_lines(decode(Blob.of_file(path).read(MAX_LIST_BYTES))):
                    with self.findings.blaming(f"{path}, line {number}"):
                        yield from map(Sample, wildcards.expand(line))

    def _saved_prompts(self, path: Path) -> Iterator[Sample]:
        """Each prompt once for each size that it was drawn at, however many seeds were tried."""
        prompts: list[str] = []
        with suppress(NoGraph):
            prompts = saved_prompts(read_graph(path))
        if not prompts:
            self.findings.skipped.append(str(path))
        size = open_undecoded(Blob.of_file(path)).size if prompts and names.is_image(path.name) else None
        yield from (Sample(prompt, shape=size) for prompt in prompts if (prompt, size) not in self._saved)
        self._saved.update((prompt, size) for prompt in prompts)

    def _folder(self, folder: Path, files: list[str]) -> Iterator[Sample]:
        if found := [name for name in files if name.lower() in names.TABLE_NAMES]:
            if len(found) > 1:
                raise FewStepError(f"data: {folder} has both {' and '.join(found)}. Keep one, or name it as data.")
            yield from self._folder_with_table(self.paths.confine(folder / found[0]))
            return
        loose = []
        for name in files:
            if self.paths.confine(folder / name).suffix.lower() == ".tar":
                yield from self._shard(folder / name)
            else:
                loose.append(name)
        repeats, caption = names.kohya_folder(folder.resolve().name)
        if caption and any(map(names.is_image, loose)):
            self.findings.notes.append(
                f"{folder} is named as kohya does: its images count {repeats} times, "
                f"and those with no caption get {caption!r}. Rename it if that is not meant."
            )
        for group in names.by_stem(loose):
            yield from self._group([Blob.of_file(folder / name) for name in group], caption, repeats)

    def _folder_with_table(self, table: Path) -> Iterator[Sample]:
        listed, holds_prompts = set(), False
        for sample in self._file(table, table.parent):
            listed |= {os.path.realpath(blob.path) for blob in sample.pictures.values()}
            holds_prompts = not sample.pictures
            yield sample
        below = Paths(Findings(), self.paths.confine_to, self.paths.output).walk(table.parent, past_tables=True)
        images = [str(folder / name) for folder, files in below for name in files if names.is_image(name)]
        self.findings.skipped += [path for path in images if os.path.realpath(path) not in listed]
        if images and holds_prompts:
            self.findings.problems.append(
                f"{table}: no column names the images ({', '.join(tables.FILE_COLUMNS)}). "
                "Add one, or for its prompts alone, name the table itself as data"
            )

    def _shard(self, path: Path) -> Iterator[Sample]:
        try:
            with tarfile.open(path, "r:") as shard:
                members = {
                    member.name: Blob(f"{path}/{member.name}", str(path), member.offset_data, member.size)
                    for member in shard
                    if member.isfile() and not names.is_system(member.name)
                }
                # tarfile takes a file that stops between two members for a finished one.
                if path.stat().st_size < shard.offset + tarfile.BLOCKSIZE:
                    raise tarfile.ReadError("unexpected end of data")
        except (tarfile.TarError, OSError) as error:
            self.findings.problems.append(f"{path}: not a whole, uncompressed tar file ({error})")
            return
        for group in names.by_stem(list(members)):
            yield from self._group([members[name] for name in group], "", 1)

    def _group(self, blobs: list[Blob], fallback_caption: str, repeats: int) -> Iterator[Sample]:
        """The samples among files that share a stem: images, their companions and their caption."""
        images, companions, captions = [], {}, []
        for blob in blobs:
            _, kind, suffix = names.split_name(blob.name)
            if kind in names.COMPANIONS:
                companions[kind] = blob
            elif names.is_image(blob.name) and not kind:
                images.append(blob)
            elif suffix in names.CAPTION_SUFFIXES:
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
            """Lower for a closer name, since `a.jpg` and `A.png` may each have their own caption file."""
            stem = os.path.splitext(blob.name)[0]
            suffix = names.CAPTION_SUFFIXES.index(names.split_name(blob.name)[2])
            return suffix, stem != image.name, stem != os.path.splitext(image.name)[0]

        if blob := min(files, key=remoteness, default=None):
            with self.findings.blaming(blob.name):
                text = decode(blob.read(MAX_CAPTION_BYTES))
                is_json = blob.name.lower().endswith(".json")
                return tables.captions_of(tables.lower_keys(tables.parse_json(text)) if is_json else {"text": text})
        return []

    def _table(self, path: Path, wildcards: Wildcards) -> Iterator[Sample]:
        """A table of images if its first row has a file column, and of prompts if not."""
        rows = tables.table_rows(path, self.findings, keeps_footers=self.as_format_3)
        if not (first := next(rows, None)):
            return
        has_files, has_captions = bool(first[1].keys() & tables.FILE_COLUMNS), False
        for place, row in chain([first], rows):
            has_captions |= bool(row.keys() & tables.CAPTION_COLUMNS)
            with self.findings.blaming(place):
                yield from self._image_row(row, path.parent) if has_files else _prompt_row(row, wildcards)
        advice = (
            f"Name its caption column {' or '.join(tables.CAPTION_COLUMNS[:3])}. It has {', '.join(first[1])[:200]}."
        )
        if has_files:
            self.findings.caption_advice = f"Write the captions in {path}. " + ("" if has_captions else advice)
        elif not has_captions:
            self.findings.problems.append(f"{path}: no prompts. {advice}")

    def _image_row(self, row: tables.TableRow, folder: Path) -> list[Sample]:
        files = {kind: tables.column(row, (kind, f"{kind}_file_name")) for kind in names.COMPANIONS}
        files["image"] = tables.column(row, tables.FILE_COLUMNS)
        if not files["image"]:
            raise FewStepError(f"no file is named (columns: {', '.join(tables.FILE_COLUMNS)})")
        pictures = {}
        for kind in filter(files.get, files):
            if not (path := self.paths.locate(folder, files[kind])):
                raise FewStepError(f"{files[kind]} does not exist")
            pictures[kind] = Blob.of_file(path)
        return [Sample(caption, pictures) for caption in tables.captions_of(row) or [""]]


def _prompt_row(row: tables.TableRow, wildcards: Wildcards) -> list[Sample]:
    for name, cell in row.items():
        if name not in tables.CAPTION_COLUMNS and isinstance(cell, str) and names.is_image(cell.strip()):
            raise FewStepError(
                f"{name} names an image. To train on images, give every row a file_name; for prompts, remove {name}"
            )
    return [Sample(prompt) for caption in tables.captions_of(row) for prompt in wildcards.expand(caption)]
