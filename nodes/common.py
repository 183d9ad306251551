"""What all the nodes share."""

import re
import sys
from typing import Any

from comfy_api.latest import io
from comfy_execution.utils import get_executing_context

from ..graph import feeding
from ..host.capture.choice import guider_of
from ..host.sampling.adapters import adapter_names, adapter_path

NONE = "none"
_shown: dict[tuple[str | None, str | None], str] = {}


class Node(io.ComfyNode):
    """Its id and its title come from the name of its class. `inputs` is a method, since lists of files change."""

    description: str
    outputs: tuple[io.Output, ...]
    hidden_inputs: tuple[io.Hidden, ...] = ()
    is_output_node = False

    @classmethod
    def define_schema(cls) -> io.Schema:
        return io.Schema(
            node_id=cls.__name__,
            display_name=" ".join(re.findall("FewStep|[A-Z][a-z]+", cls.__name__)),
            category="FewStep",
            description=cls.description,
            inputs=cls.inputs(),
            outputs=list(cls.outputs),
            hidden=list(cls.hidden_inputs),
            is_output_node=cls.is_output_node,
        )


def seed_input(tooltip: str, most: int) -> io.Input:
    return io.Int.Input("seed", default=0, min=0, max=most, control_after_generate=True, tooltip=tooltip)


def guidance_input(tooltip: str, name: str = "guidance", optional: bool = True) -> io.Input:
    return io.Float.Input(name, default=0.0, min=0.0, max=30.0, step=0.1, optional=optional, tooltip=tooltip)


def adapter_times(values: dict[str, Any]) -> list[int]:
    """When each adapter among a node's inputs was written, so that one that is replaced is loaded again."""
    chosen = {value for name, value in values.items() if name.startswith("adapter")}
    return sorted(adapter_path(name).stat().st_mtime_ns for name in chosen.intersection(adapter_names()))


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
        if text or any(node == other for other, _ in _shown):
            _shown[node, subject] = _shown[None, subject] = text
            server.send_progress_text(text, node)


def queued_jobs() -> tuple[list[Any], list[Any]]:
    """Those that run and those that wait, as (number, id, graph, extra data, outputs, secrets)."""
    server = running_server()
    return server.prompt_queue.get_current_queue_volatile() if server else ([], [])


def texts_feeding(name: str) -> list[str]:
    """All that is typed in upstream of an input of the running node, or of its guider."""
    context, (running, _) = get_executing_context(), queued_jobs()
    graph = next((job[2] for job in running if context and context.node_id in job[2]), None)
    if graph is None:
        return []
    nodes = [graph[key] for key in feeding(graph, guider_of(graph, context.node_id), [name])]
    return [value for node in nodes for value in node["inputs"].values() if isinstance(value, str)]
