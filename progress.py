"""The progress of a long phase, for the console and for the train node. Any code may report it.

for item in Bar(items, "Encoding prompts"): ...      # tqdm's interface, `update` included
begin("Loading the model")                           # a phase with nothing to count
"""

from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from tqdm import tqdm

listeners: list[Callable[[Any], None]] = []


@dataclass(frozen=True)
class Progress:
    phase: str
    done: int = 0
    total: int | None = None
    seconds_left: float | None = None
    detail: str | None = None


def report(event: object) -> None:
    """Hands one of run/events.py's events to whoever listens."""
    for listener in listeners:
        listener(event)


def begin(phase: str) -> None:
    report(Progress(phase))


class Bar(tqdm):
    def advance_to(self, done: int, total: int) -> None:
        self.total = total
        self.update(done - self.n)

    def display(self, msg: str | None = None, pos: int | None = None) -> None:
        rate = self.format_dict["rate"]
        left = (self.total - self.n) / rate if self.total and rate else None
        report(Progress(self.desc, int(self.n), int(self.total) if self.total else None, left, self.postfix))
        # After a failed write, as on a full disk, tqdm would keep the lock of all bars for ever.
        with suppress(OSError):
            super().display(msg, pos)
