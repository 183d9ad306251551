"""Loads the node classes that a graph names, and no pack that it does not need."""

import asyncio
import inspect
import logging
import re
import runpy
import sys
import threading
from collections.abc import Callable, Collection, Iterator
from contextlib import suppress
from functools import cache, partial
from itertools import filterfalse
from pathlib import Path
from typing import Any
from weakref import WeakSet

import comfy.samplers
import folder_paths
import torch
from comfy.cli_args import args

import nodes as stock

from ...graph import Graph

COMFYUI = Path(folder_paths.__file__).parent
_node_loop = asyncio.new_event_loop()
_tried: set[Path] = set()
_sampler_packs: dict[str, str] = {}
"""By the name of each sampler or scheduler that a pack has added: that pack."""
models_in_use: WeakSet[Any] = WeakSet()
"""The models that custom nodes have loaded. Some packs keep them for ever, and return the same one again."""


@cache
def idle_server() -> Any:
    """The executor and many nodes expect a server. This one never listens."""
    import server

    loop = asyncio.new_event_loop()
    if "asset_manager" in inspect.signature(server.PromptServer).parameters:
        from app.assets.manager import default_asset_manager

        idle = server.PromptServer(loop, default_asset_manager())
    else:
        idle = server.PromptServer(loop)
    idle.send_sync = lambda *_, **__: None
    return idle


def wait_for(work: Any) -> Any:
    """Runs nodes as the server does: on a loop of their own, while another thread runs the server's."""
    server_loop = idle_server().loop
    (serving := threading.Thread(target=server_loop.run_forever, daemon=True)).start()
    try:
        # Not asyncio.run, which would hold back a Ctrl-C.
        return _node_loop.run_until_complete(work)
    finally:
        server_loop.call_soon_threadsafe(server_loop.stop)
        serving.join()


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
    packs = [pack_of(node["class_type"]) for node in graph.values()]
    return sorted(set(filter(None, [*packs, *map(_sampler_packs.get, _sampler_names(graph))])))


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
        _load_until(partial(node_class, kind), f'"{kind}"', COMFYUI.glob("comfy_extras/**/nodes_*.py"))
    if missing := [kind for kind in kinds if not node_class(kind) and not is_paid(kind)]:
        _load_all_of_comfyui()
        for kind in missing:
            # Packs often add their own name to a class's, in brackets or after a bar.
            for words in (f'"{kind}"', f"'{kind}'", re.split(r" \(|\|", kind)[0]):
                _load_until(partial(node_class, kind), words, _installed_packs())


def load_samplers(graph: Graph) -> None:
    """A pack may add samplers and schedulers to the lists of nodes that are not its own."""

    def is_listed(name: str) -> bool:
        return name in (*comfy.samplers.KSampler.SAMPLERS, *comfy.samplers.KSampler.SCHEDULERS)

    for name in filterfalse(is_listed, _sampler_names(graph)):
        _load_all_of_comfyui()
        for words in (f'"{name}"', f"'{name}'"):
            if pack := _load_until(partial(is_listed, name), words, _installed_packs()):
                _sampler_packs[name] = pack.stem if pack.is_file() else pack.name


def _sampler_names(graph: Graph) -> list[str]:
    values = [node["inputs"].get(name) for node in graph.values() for name in ("sampler_name", "scheduler")]
    return [value for value in values if isinstance(value, str)]


def forget_kept_models() -> None:
    """Training changes a model, so the packs are imported anew if one still has that of an earlier run."""
    if not models_in_use:
        return
    for place in [place for place in _tried if "comfy_extras" not in place.parts]:
        _tried.remove(place)
        for name, module in list(sys.modules.items()):
            if Path(getattr(module, "__dict__", {}).get("__file__") or "").is_relative_to(place):
                del sys.modules[name]
        for kind in [kind for kind in stock.NODE_CLASS_MAPPINGS if pack_of(kind) in (place.name, place.stem)]:
            del stock.NODE_CLASS_MAPPINGS[kind]


@cache
def _load_all_of_comfyui() -> None:
    """A custom pack may build on any of ComfyUI's nodes."""
    idle_server().loop.run_until_complete(stock.init_extra_nodes(init_custom_nodes=False, init_api_nodes=False))


def _load_until(is_found: Callable[[], object], words: str, places: Iterator[Path]) -> Path | None:
    """Loads the places whose source has these words, one by one. Returns the one that brought what is wanted."""
    if is_found():
        return None
    for place in sorted(places):
        if place not in _tried and _mentions(place, words):
            _tried.add(place)
            _load(place)
            if is_found():
                return place
    return None


def _load(place: Path) -> None:
    """As the server does: first any prestartup script, whose failure is only logged, then the import on its loop."""
    loop, parent = idle_server().loop, "comfy_extras" if "comfy_extras" in place.parts else "custom_nodes"
    # The block restores torch's gradient mode, which some packs turn off on import.
    with torch.set_grad_enabled(torch.is_grad_enabled()), suppress(SystemExit):
        if (script := place / "prestartup_script.py").is_file():
            try:
                runpy.run_path(str(script))
            except Exception:
                logging.exception("The prestartup script of %s failed.", place.name)
        loop.run_until_complete(stock.load_custom_node(str(place), set(stock.NODE_CLASS_MAPPINGS), parent))


def _installed_packs() -> Iterator[Path]:
    for folder in folder_paths.get_folder_paths("custom_nodes"):
        for path in Path(folder).glob("*"):
            is_allowed = not args.disable_all_custom_nodes or path.name in args.whitelist_custom_nodes
            is_pack = path.suffix == ".py" or (path.suffix != ".disabled" and (path / "__init__.py").exists())
            # FewStep itself is left out: its source names many nodes that it does not define.
            if is_allowed and is_pack and not (path / "host" / "capture").is_dir():
                yield path


def _mentions(place: Path, words: str) -> bool:
    sources = [place] if place.is_file() else place.rglob("*.py")
    return any(words.encode(errors="replace") in source.read_bytes() for source in sources if source.is_file())
