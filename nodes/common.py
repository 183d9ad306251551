"""What all the nodes share."""

import sys
from typing import Any

from comfy_execution.utils import get_executing_context

from ..graph import feeding

CATEGORY = "FewStep"
_nodes_with_text: set[str] = set()
_shown: dict[tuple[str | None, str | None], str] = {}


def running_server() -> Any:
    """None where the nodes are loaded without one."""
    server = sys.modules.get("server")
    return server and getattr(server.PromptServer, "instance", None)


def show_text(subject: str | None, text: str | None = None) -> None:
    """Writes under the running node. With no text, repeats what this node, or else another, last said of `subject`."""
    if (server := running_server()) and (context := get_executing_context()):
        node = context.node_id
        if text is None:
            text = _shown.get((node, subject), _shown.get((None, subject), ""))
        # An empty text clears an earlier one, but would only make any other node taller.
        if text or node in _nodes_with_text:
            _nodes_with_text.add(node)
            _shown[node, subject] = _shown[None, subject] = text
            server.send_progress_text(text, node)


def texts_feeding(name: str) -> list[str]:
    """All that is typed in upstream of an input of the running node, or of its guider."""
    if not ((server := running_server()) and (context := get_executing_context())):
        return []
    running, _ = server.prompt_queue.get_current_queue_volatile()
    graph = next((job[2] for job in running if context.node_id in job[2]), None)
    if graph is None:
        return []
    key = graph[context.node_id]["inputs"].get("guider", [context.node_id])[0]
    values = [value for each in feeding(graph, key, [name]) for value in graph[each]["inputs"].values()]
    return [value for value in values if isinstance(value, str)]
