"""What a run tells the train node. Nothing reads meaning from an event's words, so they must suit the script too."""

import json
from dataclasses import asdict, dataclass, field

from ..progress import Progress, report

__all__ = ["Done", "Event", "Failed", "Note", "Progress", "from_json", "report", "to_json"]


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


def to_json(event: Event) -> str:
    return json.dumps([type(event).__name__, asdict(event)])


def from_json(line: str | bytes) -> Event:
    kind, values = json.loads(line)
    return {each.__name__: each for each in (Progress, Note, Failed, Done)}[kind](**values)
