"""What all the nodes share."""

import sys
from typing import Any

from comfy_execution.utils import get_executing_context

CATEGORY = "FewStep"
_shown: dict[tuple[str, str | None], str] = {}


def running_server() -> Any:
    """None where the nodes are loaded without one."""
    server = sys.modules.get("server")
    return server and getattr(server.PromptServer, "instance", None)


def show_text(subject: str | None, text: str | None = None) -> None:
    """Writes under the running node, if there is a server. With no text, repeats what it last said of `subject`."""
    if (server := running_server()) and (context := get_executing_context()):
        key = context.node_id, subject
        if text is not None:
            _shown[key] = text
        if key in _shown:
            server.send_progress_text(_shown[key], context.node_id)
