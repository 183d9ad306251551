"""What all the nodes share."""

import sys
from typing import Any

from comfy_api.latest import io

CATEGORY = "FewStep"


def running_server() -> Any:
    """None where the nodes are loaded without one."""
    server = sys.modules.get("server")
    return server and getattr(server.PromptServer, "instance", None)


def show_text(node: type[io.ComfyNode], text: str) -> None:
    """Writes under the node in the graph, if a server is running."""
    if (server := running_server()) and node.hidden is not None:
        server.send_progress_text(text, node.hidden.unique_id)
