"""Loads the node classes that a graph names, and no pack that it does not need."""

import asyncio
import re
import sys
from collections.abc import Collection, Iterator
from functools import cache
from pathlib import Path
from typing import Any
from weakref import WeakSet

import folder_paths
from comfy.cli_args import args

import nodes as stock

from ...graph_file import Graph

COMFYUI = Path(folder_paths.__file__).parent
_tried: set[Path] = set()
models_in_use: WeakSet[Any] = WeakSet()
"""Those that custom nodes have loaded. Some packs keep them for ever, and hand the same one out again."""


@cache
def idle_server() -> Any:
    """The executor and many nodes expect a server. This one never listens."""
    import server

    idle = server.PromptServer(asyncio.new_event_loop())
    idle.send_sync = lambda *_, **__: None
    return idle


def wait_for(work: Any) -> Any:
    # Not asyncio.run, which would hold back a Ctrl-C.
    return idle_server().loop.run_until_complete(work)


def node_class(kind: str) -> Any:
    return stock.NODE_CLASS_MAPPINGS.get(kind)


def output_types(kind: str) -> list[Any]:
    return list(getattr(node_class(kind), "RETURN_TYPES", ()))


def input_type(kind: str, name: str) -> Any:
    declared = node_class(kind).INPUT_TYPES()
    return (declared.get("required", {}) | declared.get("optional", {})).get(name, [None])[0]


def pack_of(kind: str) -> str | None:
    parent, _, name = str(getattr(node_class(kind), "RELATIVE_PYTHON_MODULE", "")).partition(".")
    return name if parent == "custom_nodes" else None


def packs_in(graph: Graph) -> list[str]:
    return sorted({pack for node in graph.values() if (pack := pack_of(node["class_type"]))})


def is_paid(kind: str) -> bool:
    """ComfyUI's own API nodes are never even loaded."""
    if known := node_class(kind):
        return bool(getattr(known, "API_NODE", False))
    return any(_mentions(path, f'"{kind}"') for path in COMFYUI.glob("comfy_api_nodes/nodes_*.py"))


def load_nodes(kinds: Collection[str]) -> None:
    """A class is looked for in the sources that hold its name. One that none of them has stays missing."""
    for kind in kinds:
        if kind.startswith("FewStep") and not node_class(kind):
            from ...nodes import FewStepExtension

            idle_server()
            own = wait_for(FewStepExtension().get_node_list())
            stock.NODE_CLASS_MAPPINGS.update({node.GET_SCHEMA().node_id: node for node in own})
        _load_first(kind, f'"{kind}"', COMFYUI.glob("comfy_extras/**/nodes_*.py"), "comfy_extras")
    if missing := [kind for kind in kinds if not node_class(kind) and not is_paid(kind)]:
        _load_all_of_comfyui()
        for kind in missing:
            # Packs often add their own name to a class's, in brackets or after a bar.
            for words in (f'"{kind}"', f"'{kind}'", re.split(r" \(|\|", kind)[0]):
                _load_first(kind, words, _installed_packs(), "custom_nodes")


def forget_kept_models() -> None:
    """Training changes a model, so the packs are imported anew if one still has that of an earlier run."""
    for place in [place for place in _tried if models_in_use and "comfy_extras" not in place.parts]:
        _tried.remove(place)
        for name, module in list(sys.modules.items()):
            if Path(getattr(module, "__dict__", {}).get("__file__") or "").is_relative_to(place):
                del sys.modules[name]
        for kind in [kind for kind in stock.NODE_CLASS_MAPPINGS if pack_of(kind) in (place.name, place.stem)]:
            del stock.NODE_CLASS_MAPPINGS[kind]


@cache
def _load_all_of_comfyui() -> None:
    """A custom pack may build on any of ComfyUI's nodes."""
    wait_for(stock.init_extra_nodes(init_custom_nodes=False, init_api_nodes=False))


def _load_first(kind: str, words: str, places: Iterator[Path], parent: str) -> None:
    for place in () if node_class(kind) else sorted(places):
        if not node_class(kind) and place not in _tried and _mentions(place, words):
            _tried.add(place)
            wait_for(stock.load_custom_node(str(place), set(stock.NODE_CLASS_MAPPINGS), parent))


def _installed_packs() -> Iterator[Path]:
    for folder in folder_paths.get_folder_paths("custom_nodes"):
        for path in Path(folder).glob("*"):
            is_allowed = not args.disable_all_custom_nodes or path.name in args.whitelist_custom_nodes
            is_pack = path.suffix == ".py" or (path.suffix != ".disabled" and (path / "__init__.py").exists())
            # This pack names many nodes that it does not have.
            if is_allowed and is_pack and not (path / "host" / "capture").is_dir():
                yield path


def _mentions(place: Path, words: str) -> bool:
    sources = [place] if place.is_file() else place.rglob("*.py")
    return any(words.encode(errors="replace") in source.read_bytes() for source in sources if source.is_file())
