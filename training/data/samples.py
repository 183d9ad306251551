"""What a scan of the data gives: samples, and its problems and warnings."""

import os
import stat
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import NamedTuple

from ...errors import FewStepError

PROBLEMS_SHOWN = 20
PROBLEM_LENGTH = 600
# What Python, json and Pillow raise for a file that is missing or damaged.
BAD_FILE = (OSError, ValueError, SyntaxError, EOFError, RecursionError)

Size = tuple[int, int]


class Blob(NamedTuple):
    """A file, or a stretch of a tar file."""

    name: str
    path: str
    offset: int = 0
    size: int = -1

    @classmethod
    def of_file(cls, path: os.PathLike[str] | str) -> "Blob":
        return cls(str(path), str(path))

    def read(self, limit: int) -> bytes:
        status = os.stat(self.path)
        if not stat.S_ISREG(status.st_mode):
            raise FewStepError("not a regular file")
        size = self.size if self.size >= 0 else status.st_size
        if size > limit:
            stated = f"{limit >> 20} MB" if limit >> 20 else f"{limit >> 10} KB"
            raise FewStepError(f"{size:,} bytes is over the limit of {stated}")
        with open(self.path, "rb") as file:
            file.seek(self.offset)
            return file.read(size)


@dataclass(frozen=True)
class Sample:
    caption: str
    pictures: dict[str, Blob] = field(default_factory=dict)
    """The image, under "image", and its companions. Empty for a prompt."""
    repeats: int = 1
    shape: Size | None = None
    """For a prompt that was read from a picture, that picture's size."""


@dataclass
class Findings:
    """What reading the data found. Problems stop the run, and the rest become warnings."""

    problems: list[str] = field(default_factory=list)
    skipped: list[str] = field(default_factory=list)
    uncaptioned: list[str] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    """Sentences on how the data was read, where it could have been meant otherwise."""
    caption_advice: str = "Put a .txt file of the same name beside each."

    @contextmanager
    def blaming(self, place: object) -> Iterator[None]:
        """Records a failure to read as a problem of `place`, and goes on after the block."""
        try:
            yield
        except BAD_FILE as error:
            self.problems.append(f"{place}: {getattr(error, 'strerror', None) or error}")

    def warnings(self) -> list[str]:
        lines = list(self.notes)
        for label, names in (("Skipped", self.skipped), ("No caption", self.uncaptioned)):
            if names:
                more = f", and {len(names) - 50} more" if len(names) > 50 else ""
                lines.append(f"{label} ({len(names)}): {', '.join(names[:50])}{more}")
        return lines

    def stop_on_problems(self) -> None:
        if self.problems:
            lines = [problem[:PROBLEM_LENGTH] for problem in self.problems[:PROBLEMS_SHOWN]]
            if more := len(self.problems) - len(lines):
                lines.append(f"and {more:,} more")
            raise FewStepError("Fix or remove these, then run again:\n  " + "\n  ".join(lines))
