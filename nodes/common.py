"""What all the nodes share."""

from typing import Any

from comfy_api.latest import io

CATEGORY = "FewStep"


def show_text(node: type[io.ComfyNode], text: str) -> None:
    """Writes under the node in the graph, if a server is running."""
    from server import PromptServer

    server: Any = getattr(PromptServer, "instance", None)
    if server is not None and node.hidden is not None:
        server.send_progress_text(text, node.hidden.unique_id)
