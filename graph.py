"""Walks and edits a graph in ComfyUI's API format. Runs nothing."""

import hashlib
from collections.abc import Callable, Collection, Iterable, Mapping
from graphlib import CycleError, TopologicalSorter
from typing import Any

from .errors import FewStepError

Graph = dict[str, dict[str, Any]]
Link = list[Any]
"""A node's id, and the number of one of its outputs."""
MAX_NODES = 2000


def is_link(value: Any) -> bool:
    return isinstance(value, list) and len(value) == 2 and isinstance(value[0], str) and isinstance(value[1], int)


def links(graph: Graph, key: str) -> dict[str, Link]:
    return {name: value for name, value in graph[key]["inputs"].items() if is_link(value) and value[0] in graph}


def title(graph: Graph, key: str) -> str:
    meta = graph[key].get("_meta")
    return str(isinstance(meta, dict) and meta.get("title") or graph[key]["class_type"])[:80]


def label(graph: Graph, key: str) -> str:
    return f'"{title(graph, key)}" (node {key})'


def named(graph: Graph, name: str) -> list[str]:
    """The node with this id, or else all with this title or class."""
    words = name.strip().casefold()
    same = [key for key in graph if words in (title(graph, key).casefold(), graph[key]["class_type"].casefold())]
    return [name] if name in graph else same


def upstream(graph: Graph, keys: Iterable[str]) -> set[str]:
    """These nodes and all their ancestors."""
    found, waiting = set(), list(keys)
    while waiting:
        if (key := waiting.pop()) not in found:
            found.add(key)
            waiting += [link[0] for link in links(graph, key).values()]
    return found


def feeding(graph: Graph, key: str, names: Collection[str]) -> set[str]:
    """All that lies upstream of some of a node's inputs."""
    return upstream(graph, [link[0] for name, link in links(graph, key).items() if name in names])


def in_order(graph: Graph) -> list[str]:
    """Each node after those that feed it."""
    if len(graph) > MAX_NODES:
        raise FewStepError(f"workflow: it has {len(graph):,} nodes, and the limit is {MAX_NODES:,}.")
    sources = {key: [link[0] for link in links(graph, key).values()] for key in graph}
    try:
        return list(TopologicalSorter(sources).static_order())
    except CycleError as error:
        raise FewStepError(f"workflow: {label(graph, error.args[1][0])} is wired in a loop.") from None


def add(graph: Graph, kind: str, **inputs: Any) -> Link:
    """A new node's first output. Its id is one that the front end never gives."""
    key = next(key for number in range(len(graph) + 1) if (key := f"fewstep-{number}") not in graph)
    graph[key] = {"class_type": kind, "inputs": inputs}
    return [key, 0]


def output(link: Link, number: int) -> Link:
    return [link[0], number]


def take_out(graph: Graph, key: str, stand_in: Callable[[int, str], Any]) -> None:
    """Removes a node. `stand_in(output, name)` is what an input that read it gets, and None unplugs that."""
    for other in graph:
        inputs = graph[other]["inputs"]
        for name, link in links(graph, other).items():
            if link[0] == key:
                inputs[name] = stand_in(link[1], name)
                if inputs[name] is None:
                    del inputs[name]
    del graph[key]


def wire_past(graph: Graph, key: str, name: str) -> None:
    """Removes a node, and hands on one of its inputs."""
    value = graph[key]["inputs"][name]
    take_out(graph, key, lambda *_: value)


def switch_input(graph: Graph, key: str) -> str | None:
    """The name of the input that a switch hands on. None for another node, or if the position is computed."""
    inputs = graph[key]["inputs"]
    position = inputs.get("select", inputs.get("switch", inputs.get("boolean")))
    if is_link(position) and position[0] in graph and graph[position[0]]["class_type"].startswith("Primitive"):
        position = graph[position[0]]["inputs"].get("value")
    if "switch" not in graph[key]["class_type"].lower() or not isinstance(position, int):
        return None
    name = f"input{position}" if "select" in inputs else "on_true" if position else "on_false"
    return name if name in inputs else None


def settle_switches(graph: Graph) -> None:
    """Removes ComfyUI's own switches with their unused branches. A pack's may have other outputs, so those run."""
    for key in in_order(graph):
        if graph[key]["class_type"] == "ComfySwitchNode" and (name := switch_input(graph, key)):
            wire_past(graph, key, name)


def digest(graph: Graph, key: str, ignored: Callable[[str, str], bool], contents: Mapping[str, str]) -> str:
    """Of a node and its ancestors, whatever their ids and titles. `contents` stands for the files that they name."""
    digests: dict[str, str] = {}

    def plain(value: Any) -> Any:
        if isinstance(value, dict):
            return sorted((name, plain(part)) for name, part in value.items())
        if is_link(value):
            return digests.get(value[0]), value[1]
        return contents.get(value, value) if isinstance(value, str) else value

    for each in in_order({each: graph[each] for each in upstream(graph, [key])}):
        inputs = {name: value for name, value in graph[each]["inputs"].items() if not ignored(each, name)}
        digests[each] = hashlib.sha256(repr((graph[each]["class_type"], plain(inputs))).encode()).hexdigest()[:16]
    return digests[key]
