"""Keeps each measured batch on disk, so that neither a stop nor a later round draws it again."""

import hashlib
import shutil
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

from torch import Tensor

from ..errors import FewStepError
from ..files import read_tensors, write_tensors

Tensors = dict[str, Tensor]


@dataclass(frozen=True)
class BatchStore:
    folder: Path
    scope: str
    """Describes all that the rows have in common: the teacher, the prompts and the measures."""
    used: set[Path] = field(default_factory=set)

    def _row_folder(self, row: str) -> Path:
        path = self.folder / hashlib.sha256(f"{self.scope} {row}".encode(errors="replace")).hexdigest()[:16]
        self.used.add(path)
        return path

    def read(self, row: str) -> Iterator[Tensors]:
        for path in sorted(self._row_folder(row).glob("*.batch")):
            # A damaged batch is drawn again.
            with suppress(FewStepError):
                yield read_tensors(path)

    def write(self, row: str, batch: Tensors) -> None:
        self.folder.mkdir(exist_ok=True)
        write_tensors(self._row_folder(row) / f"{int(batch['numbers'][0]):05}.batch", batch, {})

    def remove_unused(self) -> None:
        for path in {batch.parent for batch in self.folder.glob("*/*.batch")} - self.used:
            shutil.rmtree(path)
