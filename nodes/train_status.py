"""What the train node shows. web/train.js draws it, always as plain text."""

from dataclasses import asdict, dataclass, field
from typing import Any, Literal

import comfy.utils

from .common import running_server
from .train_folder import RunFolder
from .train_wording import reworded

STATUS_EVENT = "fewstep.train"
PREVIEW_SIDE = 1024
MAX_MESSAGES = 20
MAX_CHARACTERS = 4000
# The node says these in its own way.
CLOSING_NOTES = ("Adapter: ", "Report: ", "Dry run: ")

State = Literal["working", "done", "stopped", "failed"]


@dataclass
class Status:
    node: str
    workflow: str | None
    """The front end's id of the workflow, since the user may have turned to another."""
    state: State = "working"
    headline: str = ""
    warnings: list[str] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    report: str | None = None
    """The name of the run, once it has a report."""
    adapter: str | None = None

    def show(self, headline: str, state: State = "working") -> None:
        self.headline, self.state = headline[:MAX_CHARACTERS], state
        if server := running_server():
            server.send_sync(STATUS_EVENT, asdict(self))

    def follow(self, run: RunFolder, bar: comfy.utils.ProgressBar, event: dict[str, Any]) -> None:
        """Takes in one of the trainer's events."""
        for kind, kept in (("warning", self.warnings), ("note", self.notes)):
            if kind in event and not event[kind].startswith(CLOSING_NOTES):
                kept.append(reworded(event[kind]).strip()[:MAX_CHARACTERS])
                # The first tell of the data and the plan, so the middle ones make room.
                if len(kept) > MAX_MESSAGES:
                    del kept[MAX_MESSAGES // 2]
        is_last_step = "step" in event and event["step"] == event["steps"]
        self.show("Writing the report" if is_last_step else event.get("text", self.headline))
        if "step" in event:
            picture = run.preview(event["step"]) if "preview" in event else None
            bar.update_absolute(event["step"], event["steps"], ("JPEG", picture, PREVIEW_SIDE) if picture else None)

    def as_ui(self) -> dict[str, Any]:
        """ComfyUI keeps this with the node's result, and sends it again when it reuses that."""
        return {"fewstep": [asdict(self)]}
