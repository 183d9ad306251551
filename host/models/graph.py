"""Reads a teacher out of a graph in ComfyUI's API format.

A graph may be anyone's. So no node runs but those that are listed, and a file is only ever a name in ComfyUI's
model folders.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from ...errors import FewStepError
from . import cifar10
from .loading import ModelFiles, find_in_folders
from .teacher import STOCK_NODES, Lora, Source, StockNode

Graph = dict[str, dict[str, Any]]
MAX_VISITS = 250
CLIP_LOADERS = {"CLIPLoader": None, "DualCLIPLoader": None, "TripleCLIPLoader": "sd3"}
CLIP_LOADERS |= {f"{name}GGUF": clip_type for name, clip_type in CLIP_LOADERS.items()}
UNET_LOADERS = ("UNETLoader", "UnetLoaderGGUF", "UnetLoaderGGUFAdvanced")
POWER_LORA_LOADER = "Power Lora Loader (rgthree)"
HONOURED = "Stock and ComfyUI-GGUF loaders, LoRAs, merges, CLIP Set Last Layer and ModelSampling nodes can be."


@dataclass(frozen=True)
class Node:
    graph: Graph
    key: str
    path: tuple[str, ...] = ()
    """The nodes through which this one was reached."""

    @property
    def kind(self) -> str:
        return self.graph[self.key]["class_type"]

    @property
    def inputs(self) -> dict[str, Any]:
        return self.graph[self.key]["inputs"]

    @property
    def label(self) -> str:
        return f"{self.kind} (node {self.key})"

    def refusal(self, reason: str) -> FewStepError:
        return FewStepError(f"{self.label} {reason}")

    def is_linked(self, name: str) -> bool:
        return isinstance(self.inputs.get(name), list)

    def upstream(self, name: str) -> "Node":
        """The node that feeds an input, looking through switches."""
        link = self.inputs.get(name)
        if not (isinstance(link, list) and link and str(link[0]) in self.graph):
            raise self.refusal(f"has nothing wired to {name}.")
        node = Node(self.graph, str(link[0]), (*self.path, self.key))
        if node.key in node.path or len(node.path) > MAX_VISITS:
            raise node.refusal(f"is in a loop, or in a chain of over {MAX_VISITS} nodes.")
        return node.upstream(node.chosen) if node.kind == "ComfySwitchNode" and node.is_linked(node.chosen) else node

    @property
    def chosen(self) -> str:
        return "on_true" if self.value("switch", bool) else "on_false"

    def value(self, name: str, kind: Any = object) -> Any:
        """What is typed into an input, or into the primitive that feeds it."""
        if self.is_linked(name):
            node = self.upstream(name)
            if node.kind == "ComfySwitchNode":
                return node.value(node.chosen, kind)
            if not node.kind.startswith("Primitive"):
                raise node.refusal(f"computes the {name} of {self.label}. Type the value in instead.")
            return node.value("value", kind)
        if name not in self.inputs or not isinstance(self.inputs[name], kind):
            raise self.refusal(f"has no valid {name}.")
        return self.inputs[name]

    def number(self, name: str) -> float:
        if not math.isfinite(number := self.value(name, int | float)):
            raise self.refusal(f"has no valid {name}.")
        return float(number)

    def file(self, name: str, folder: str) -> Path:
        return find_in_folders(self.label, self.value(name, str), folder)


class SourceReader:
    """Turns all that lies upstream of a MODEL, CLIP or VAE input into a `Source`."""

    def __init__(self) -> None:
        self._files: dict[str, ModelFiles] = {}
        self._visits = 0

    def read(self, node: Node, socket: str, is_clip: bool = False) -> Source:
        node = node.upstream(socket)
        self._visits += 1
        if self._visits > MAX_VISITS:
            raise node.refusal(f"is in a teacher of over {MAX_VISITS} nodes, which is the limit.")
        if node.kind in ("LoraLoader", "LoraLoaderModelOnly", POWER_LORA_LOADER):
            source = self.read(node, "clip" if is_clip else "model", is_clip)
            for path, strength in _loras(node, is_clip):
                source = Lora(source, path, strength)
            return source
        if node.kind in STOCK_NODES:
            return self._stock_node(node, is_clip)
        if node.key not in self._files:
            self._files[node.key] = _files(node)
        return self._files[node.key]

    def _stock_node(self, node: Node, is_clip: bool) -> StockNode:
        declared = STOCK_NODES[node.kind].INPUT_TYPES()["required"]
        sockets = [name for name, (kind, *_) in declared.items() if kind in ("MODEL", "CLIP")]
        settings = {name: node.value(name) for name in declared if name not in sockets}
        if "shift" in settings and node.number("shift") <= 0:
            raise node.refusal("needs a shift above 0.")
        return StockNode(node.kind, node.label, settings, {name: self.read(node, name, is_clip) for name in sockets})


def _loras(node: Node, is_clip: bool) -> Iterator[tuple[Path, float]]:
    """Those that act, with their strength on this half."""
    rows = [node]
    if node.kind == POWER_LORA_LOADER:
        on = [row for name, row in node.inputs.items() if isinstance(row, dict) and row.get("on") and "lora" in row]
        rows = [_as_stock_loader(node, row) for row in on if row["lora"] not in (None, "None")]
    for row in rows:
        if strength := row.number("strength_clip" if is_clip else "strength_model"):
            yield row.file("lora_name", "loras"), strength


def _as_stock_loader(node: Node, row: dict[str, Any]) -> Node:
    on_clip = row.get("strength") if row.get("strengthTwo") is None else row["strengthTwo"]
    inputs = {"lora_name": row["lora"], "strength_model": row.get("strength"), "strength_clip": on_clip}
    return replace(node, graph={node.key: {"class_type": node.kind, "inputs": inputs}})


def _files(node: Node) -> ModelFiles:
    if node.kind == "FewStepDemoLoader":
        return ModelFiles.find(cifar10.NAME if node.inputs.get("model") == cifar10.NAME else "demo")
    if node.kind == "CheckpointLoaderSimple":
        return ModelFiles.at(node.file("ckpt_name", "checkpoints"))
    if node.kind in UNET_LOADERS:
        return replace(ModelFiles.at(node.file("unet_name", "diffusion_models")), model_only=True)
    if node.kind == "VAELoader":
        return ModelFiles(None, None, vae=node.file("vae_name", "vae"))
    if node.kind in CLIP_LOADERS:
        paths = tuple(node.file(name, "text_encoders") for name in sorted(node.inputs) if name.startswith("clip_name"))
        return ModelFiles(None, None, paths, clip_type=(CLIP_LOADERS[node.kind] or node.value("type", str)).upper())
    raise node.refusal(f"cannot be part of a teacher. {HONOURED} Bypass it, or replace it with one of those.")
