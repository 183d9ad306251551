"""What all the nodes share."""

import sys
from typing import Any

from comfy_execution.utils import get_executing_context

from ..host.capture.graph import feeding

CATEGORY = "FewStep"
_nodes_with_notes: set[str] = set()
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


def show_note(text: str) -> None:
    """Writes under the running node, or clears an earlier note. A node that never had one is left as it is."""
    if (server := running_server()) and (context := get_executing_context()):
        if text:
            _nodes_with_notes.add(context.node_id)
        if context.node_id in _nodes_with_notes:
            server.send_progress_text(text, context.node_id)


def texts_feeding(name: str) -> list[str]:
    """All that is typed in upstream of an input of the running node, or of its guider."""
    if not ((server := running_server()) and (context := get_executing_context())):
        return []
    graphs = [job[2] for job in server.prompt_queue.get_current_queue_volatile()[0] if context.node_id in job[2]]
    if not graphs:
        return []
    graph = graphs[0]
    key = graph[context.node_id]["inputs"].get("guider", [context.node_id])[0]
    values = [value for each in feeding(graph, key, [name]) for value in graph[each]["inputs"].values()]
    return [value for value in values if isinstance(value, str)]
