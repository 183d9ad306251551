"""Cuts a user's graph down to the nodes that may run, and says which of them cannot."""

import re
from collections.abc import Sequence
from functools import partial
from pathlib import PureWindowsPath
from typing import Any

import folder_paths

from ...errors import FewStepError
from ...graph import Graph, is_link, label, links, named, take_out, upstream, wire_past
from .choice import LOADER_NODES
from .own_nodes import CALL
from .packs import input_type, is_paid, load_nodes, load_samplers, node_class, output_types
from .runner import Problem

# They trade exactness for speed, keep state between steps or have no gradient, and a student needs none of them.
SPEED_UPS = re.compile(
    r"(tea|easy|lazy|mag|fb|block|deep|animate2?|image21)_?cache|sage_?att|sparse|attentionbackend|compile|block_?swap",
    re.IGNORECASE,
)
# Output nodes with such a name hand on what they are given. One that makes a part of the teacher may change it.
VIEWERS = re.compile("preview|show|save|display", re.IGNORECASE)
TEACHER_PARTS = {"MODEL", "CLIP", "CONDITIONING", "GUIDER", "SAMPLER"}


def keep_only(graph: Graph, ends: Sequence[str]) -> None:
    for key in graph.keys() - upstream(graph, ends):
        del graph[key]


def bypass(graph: Graph, key: str) -> None:
    """As Ctrl-B does: each output becomes an input of the same type. A node that is not installed goes by names."""
    made, inputs = output_types(graph[key]["class_type"]), graph[key]["inputs"]

    def type_of(value: Any) -> Any:
        if not is_link(value):
            return "STRING" if isinstance(value, str) else None
        types = output_types(graph[value[0]]["class_type"]) if value[0] in graph else []
        return types[value[1]] if value[1] < len(types) else "*"

    def stand_in(number: int, read_as: str) -> Any:
        wanted, wired = made[number] if number < len(made) else None, links(graph, key)
        # A wire goes before typed text.
        fitting = [name for name in wired | inputs if type_of(inputs[name]) == wanted is not None]
        fitting = fitting or [name for name in wired if name in (read_as, str(wanted).lower())]
        fitting = fitting or [name for name in wired if wanted in (None, "*") or type_of(wired[name]) == "*"]
        place = made[:number].count(wanted)
        chosen = fitting[place] if wanted and place < len(fitting) else next(iter(fitting), None)
        return inputs.get(chosen)

    take_out(graph, key, stand_in)


def skip(graph: Graph, names: Sequence[str], ends: Sequence[str]) -> list[str]:
    """Bypasses nodes by id, title or class, or takes out a LoRA by its file's name. Returns the files that go."""
    gone: list[str] = []
    for name in names:
        is_file = partial(_is_file, name)
        keys = named(graph, name) or [key for key in graph if any(map(is_file, texts_of(graph[key]["inputs"])))]
        if not keys or set(keys) & set(ends):
            problem = "is the sampler or its VAE" if keys else "is no node's id, title, class or file in this graph"
            raise FewStepError(f"skip: {name!r} {problem}. Remove it.", key="skip")
        load_nodes({graph[link[0]]["class_type"] for key in keys for link in [[key], *links(graph, key).values()]})
        for key in keys:
            inputs = graph[key]["inputs"]
            # A node that holds a list of LoRAs keeps the others.
            rows = [row for row in inputs if isinstance(inputs[row], dict) and any(map(is_file, texts_of(inputs[row])))]
            gone += [name] if rows else texts_of(inputs)
            for row in rows:
                del inputs[row]
            if not rows:
                bypass(graph, key)
    return gone


def pass_over(graph: Graph, ends: Sequence[str]) -> list[str]:
    """Bypasses what only shows a value or only saves time, and loads the rest. Returns notes for the user."""
    notes = []
    for key in list(graph):
        if SPEED_UPS.search(graph[key]["class_type"]) and key not in ends and "model" in links(graph, key):
            notes.append(f"{label(graph, key)} is passed over: it saves time, and is no part of the look.")
            wire_past(graph, key, "model")
    keep_only(graph, ends)
    load_nodes({node["class_type"] for node in graph.values()})
    load_samplers(graph)
    for key in sorted(graph.keys() - set(ends)):
        kind = graph[key]["class_type"]
        is_viewer = VIEWERS.search(kind) and not TEACHER_PARTS & set(map(str, output_types(kind)))
        if is_viewer and getattr(node_class(kind), "OUTPUT_NODE", False) and graph[key]["inputs"]:
            name = next(iter(links(graph, key) or graph[key]["inputs"]))
            if output_types(kind) == ["STRING"] and str(input_type(kind, name)) != "STRING":
                # Graphs use such a viewer to turn a number into text.
                graph[key] = {"class_type": CALL, "inputs": {"function": "text", "value": graph[key]["inputs"][name]}}
            else:
                wire_past(graph, key, name)
    return notes


def forbidden(graph: Graph, sampler: str | None) -> list[Problem]:
    problems = []
    for key, node in graph.items():
        kind, cure = node["class_type"], f"To leave it out, set skip: [{key}]."
        if is_paid(kind):
            problem = f"it is a paid API node. If it writes the prompt, name the input after it in prompt_input. {cure}"
        elif node_class(kind) is None:
            problem = f"its class, {kind[:80]}, is not installed or fails to load. Install its pack. {cure}"
        elif kind in LOADER_NODES.values():
            problem = "a FewStep adapter is no teacher. Use a picture that was made without it, and name it in init."
        elif key != sampler and getattr(node_class(kind), "OUTPUT_NODE", False):
            problem = f"it is an output node, and those are never run. {cure}"
        else:
            continue
        problems.append((key, problem))
    return problems


def absent_loras(graph: Graph) -> list[Problem]:
    """A node that holds a list of LoRAs may pass over one that it cannot find."""
    rows = [(key, row) for key, node in graph.items() for row in node["inputs"].values() if isinstance(row, dict)]
    names = [(key, str(row["lora"])) for key, row in rows if row.get("on") and row.get("lora")]
    return [
        (key, f"this ComfyUI has no LoRA {name[:200]!r}.")
        for key, name in names
        if name != "None" and not folder_paths.get_full_path("loras", name)
    ]


def refuse(graph: Graph, problems: Sequence[Problem]) -> None:
    if problems:
        listed = "".join(f"\n  {label(graph, key)}: {text}" for key, text in problems[:40])
        raise FewStepError(f"This graph cannot be the teacher:{listed}", node=problems[0][0])


def texts_of(inputs: dict[str, Any]) -> list[str]:
    """Those in rows too, such as a list of LoRAs."""
    rows = [text for row in inputs.values() if isinstance(row, dict) for text in texts_of(row)]
    return rows + [value for value in inputs.values() if isinstance(value, str)]


def _is_file(name: str, value: str) -> bool:
    return PureWindowsPath(value).name == PureWindowsPath(name).name
