"""What a run tells the train node. Nothing reads meaning from an event's words, so they must suit the script too."""

import json
from collections.abc import Callable
from contextlib import suppress
from dataclasses import asdict, dataclass, field
from typing import get_args

from tqdm import tqdm


@dataclass(frozen=True)
class Progress:
    phase: str
    done: int = 0
    total: int | None = None
    seconds_left: float | None = None
    detail: str | None = None


@dataclass(frozen=True)
class Note:
    """Each record of the `fewstep` logger becomes one."""

    text: str
    is_warning: bool = False


@dataclass(frozen=True)
class Failed:
    """A FewStepError that ended the run."""

    key: str | None
    cure: str
    node: str | None = None


@dataclass(frozen=True)
class Done:
    adapter: str
    verdict: str
    files: list[str] = field(default_factory=list)
    """Those that the teacher was read from."""


Event = Progress | Note | Failed | Done
listeners: list[Callable[[Event], None]] = []


def report(event: Event) -> None:
    for listener in listeners:
        listener(event)


def to_json(event: Event) -> str:
    return json.dumps([type(event).__name__, asdict(event)])


def from_json(line: str | bytes) -> Event:
    kind, values = json.loads(line)
    return {each.__name__: each for each in get_args(Event)}[kind](**values)


class Bar(tqdm):
    """A bar on the console that also reports its progress."""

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
