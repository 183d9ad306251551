"""Finds the files that the data holds or names, without leaving the folder that a shared workflow may read."""

import os
from collections.abc import Iterator
from pathlib import Path

from ...errors import FewStepError
from .names import FOREIGN_FOLDERS, RUN_MARKS, RUN_OUTPUTS, TABLE_NAMES, folded, is_system
from .samples import Findings


class Paths:
    def __init__(self, findings: Findings, confine_to: Path | None = None, output: Path | None = None) -> None:
        self.findings, self.confine_to, self.output = findings, confine_to, output and output.resolve()
        self._listings: dict[Path, dict[str, str]] = {}

    def allows(self, path: Path) -> bool:
        return not self.confine_to or Path(os.path.realpath(path)).is_relative_to(self.confine_to)

    def confine(self, path: Path) -> Path:
        if not self.allows(path):
            raise FewStepError(f"{path} leads outside ComfyUI's input folder. Move it inside, or use train.py.")
        return path

    def locate(self, folder: Path, name: str) -> Path | None:
        """Finds a file or folder as Windows would: with either slash and in any letter case."""
        typed = Path(name.replace("\\", "/"))
        self.confine(folder / typed)
        path = folder
        for part in typed.parts:
            if (path / part).exists():
                path /= part
                continue
            if path not in self._listings:
                entries = os.listdir(self.confine(path)) if path.is_dir() else []
                self._listings[path] = {folded(entry): entry for entry in entries}
            path /= self._listings[path].get(folded(part), part)
        return path if self.confine(path).exists() else None

    def walk(
        self, folder: Path, past_tables: bool = False, parents: tuple[Path, ...] = ()
    ) -> Iterator[tuple[Path, list[str]]]:
        """Each folder of data with the names of its files. It stops at a metadata table, which lists the rest."""
        names = []
        with self.findings.blaming(folder):
            names = sorted(name for name in os.listdir(folder) if not is_system(name))
        if self._is_run(folder):
            names = [name for name in names if not RUN_OUTPUTS.fullmatch(name)]
        subfolders = {name for name in names if os.path.isdir(folder / name)}
        yield folder, [name for name in names if name not in subfolders]
        if not past_tables and any(name.lower() in TABLE_NAMES for name in names):
            return
        parents = (*parents, folder.resolve())
        for path in (folder / name for name in sorted(subfolders)):
            # Below a table only what it names is read, so a link that leads outside does no harm there.
            if past_tables and not self.allows(path):
                continue
            if self.confine(path).name.lower() in FOREIGN_FOLDERS or self._is_run(path):
                self.findings.skipped.append(str(path))
            elif path.resolve() not in parents:
                yield from self.walk(path, past_tables, parents)

    def files(self, data: Path) -> Iterator[Path]:
        return (self.confine(folder / name) for folder, names in self.walk(data) for name in names)

    def _is_run(self, folder: Path) -> bool:
        return folder.resolve() == self.output or any(os.path.exists(folder / mark) for mark in RUN_MARKS)
