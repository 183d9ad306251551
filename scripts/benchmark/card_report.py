"""Runs the parts of the GPU benchmark, and writes each row as it comes. A failure takes its row's place."""

import time
import traceback
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

from .common import table

FAILED = "**failed**"
# A model's other kernels and its transfers add about half to the time of its matrix products.
SLOWDOWN = 1.5


class Part(NamedTuple):
    title: str
    header: Sequence[str]
    rows: Callable[[], Iterator[list[str]]]
    seconds: float
    """Roughly what it takes on any card."""
    teraflop: float
    """Roughly what it computes on top of that."""


def attempt(cell: Callable[[], str]) -> str:
    try:
        return cell()
    except Exception as error:
        traceback.print_exc()
        # Errors may hold paths, and the report is for pasting in public.
        words = str(error).replace(str(Path.home()), "~").replace("|", "/").split()
        return f"{FAILED}: {type(error).__name__}: {' '.join(words)[:200]}"


class Report:
    def __init__(self, path: Path, tidy: Callable[[], None]) -> None:
        self.path, self.tidy, self.text = path, tidy, ""
        self.started = time.monotonic()

    def write(self, line: str) -> None:
        print(line, flush=True)
        self.text += line + "\n"
        self.path.write_text(self.text, encoding="utf-8")

    def run(self, parts: dict[str, Part], flops_per_second: float, most_seconds: float) -> None:
        for name, part in parts.items():
            self.write(f"\n### {part.title}\n")
            started = time.monotonic()
            needed = part.seconds + SLOWDOWN * part.teraflop * 1e12 / flops_per_second
            if started - self.started + needed > most_seconds:
                self.write(f"Left out for time. `--only {name}` runs it.")
                continue
            self.write(table(part.header, []))
            if failure := attempt(lambda: self._write_rows(part)):  # noqa: B023
                self.write(f"| {failure} |")
            attempt(lambda: self.tidy() or "")
            self.write(f"\n`{name}` took {time.monotonic() - started:.0f} s.")

    def _write_rows(self, part: Part) -> str:
        for row in part.rows():
            self.write(f"| {' | '.join(row)} |")
        return ""
