"""Finds the positive prompts in a graph that ComfyUI ran, without its nodes, which may not be installed."""

import re
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path, PureWindowsPath
from typing import Any

from ...errors import FewStepError
from ...graph import Graph, switch_input
from ...graph_file import read_graph
from ...prompt_text import LORA_TAG
from .text import MAX_CAPTION_BYTES, tidy

SAVED_SUFFIXES = (".png", ".webp", ".mp4", ".webm", ".mkv")
MOST_FILES_READ, MOST_GATHERED = 5000, 500
# What a list of prompts would read as a choice, a wildcard or a comment.
LIST_SYNTAX = re.compile(r"[{}]|__|(?<!\S)#")

# Where text encoders hold their prompt, the fullest first.
TEXT_INPUTS = ("populated_text", "text", "t5xxl", "text_g", "user_prompt", "prompt", "mt5xl", "clip_l", "text_l")
HELD_VALUES = ("value", "text", "string", "prompt")
MAX_LINKS = 256


def gather_prompts(folder: Path, model_file_names: Iterable[str]) -> list[str]:
    """The prompts of the newest pictures and videos below `folder` whose graph names one of these files.

    Each comes once, newest first, as a line for a list of prompts. A file that cannot be read is passed over.
    """
    wanted = set(map(_file_name, model_file_names))
    files = [path for path in folder.rglob("*") if path.suffix.lower() in SAVED_SUFFIXES and not path.is_symlink()]
    files.sort(key=lambda path: path.stat().st_mtime, reverse=True)
    prompts: dict[str, None] = {}
    for path in files[:MOST_FILES_READ]:
        with suppress(FewStepError):
            graph = read_graph(path)
            values = [value for node in graph.values() for value in node["inputs"].values()]
            if any(isinstance(value, str) and _file_name(value) in wanted for value in values):
                prompts |= dict.fromkeys(saved_prompts(graph))
    return [LIST_SYNTAX.sub(r"\\\g<0>", prompt) for prompt in list(prompts)[:MOST_GATHERED]]


def _file_name(name: str) -> str:
    """The same in any folder and on any system."""
    return PureWindowsPath(name).name.casefold()


def saved_prompts(graph: Graph) -> list[str]:
    """One for each sampler, but for those whose text a node computes: the graph does not hold its result."""
    sampled, piped = [], []
    for node in graph.values():
        inputs = node["inputs"]
        if node["class_type"].endswith("Guider") or inputs.keys() & {"model", "latent_image"}:
            sampled += [inputs[name] for name in ("positive", "conditioning", "cond1") if name in inputs]
        elif isinstance(inputs.get("positive"), list) or inputs.keys() >= {"positive", "ckpt_name"}:
            piped.append(inputs["positive"])  # It reaches the sampler inside a custom pack's pipe or context.
    return _prompts(graph, sampled) or _prompts(graph, piped)


def _prompts(graph: Graph, links: list[Any]) -> list[str]:
    prompts = set()
    for link in links:
        with suppress(TypeError, LookupError, RecursionError):  # Custom nodes can hold anything.
            # A custom node took these tags out before the text was encoded.
            prompts.add(tidy(LORA_TAG.sub("", _Reader(graph).text(link))))
    return sorted(prompts - {""})


class _Reader:
    """Raises LookupError for what a node computes."""

    def __init__(self, graph: Graph) -> None:
        self.graph, self.followed = graph, 0

    def text(self, link: Any) -> str:
        """Of a conditioning. Those that are concatenated or combined make one prompt."""
        if isinstance(node := self.source(link), str):
            return node
        if node["class_type"] == "ConditioningZeroOut":
            return ""
        inputs = node["inputs"]
        if texts := [name for name in TEXT_INPUTS if name in inputs]:
            return next(filter(None, (self.value(inputs[name]) for name in texts)), "")
        if "positive" in inputs:
            return self.text(inputs["positive"])
        names = sorted((name for name in inputs if name.startswith("cond")), key=lambda name: name.endswith("_from"))
        parts = [self.text(inputs[name]) for name in names if isinstance(inputs[name], list)]
        return ", ".join(dict.fromkeys(filter(None, (part.strip(" ,\n") if parts[1:] else part for part in parts))))

    def value(self, link: Any) -> Any:
        if isinstance(node := self.source(link), dict):
            raise LookupError(node["class_type"])
        return node[: MAX_CAPTION_BYTES + 1] if isinstance(node, str) else node

    def source(self, link: Any) -> Any:
        """The typed value, or else the node, behind any switches and nodes that only hold or join text."""
        if not isinstance(link, list):
            return link
        self.followed += 1
        if self.followed > MAX_LINKS:
            raise LookupError("a loop")
        node = self.graph[link[0]]
        kind, inputs = node["class_type"], node["inputs"]
        if kind == "StringConcatenate":
            return "".join(self.value(inputs[name]) for name in ("string_a", "delimiter", "string_b"))
        if chosen := switch_input(self.graph, link[0]) or self._passed_on(kind, inputs):
            return self.source(inputs[chosen])
        return node

    def _passed_on(self, kind: str, inputs: dict[str, Any]) -> str | None:
        if "switch" in kind.lower():  # rgthree's takes the first input that is wired.
            return min((name for name in inputs if name.startswith("any_")), default=None)
        holds = [isinstance(value, list) for value in inputs.values()] == [False]
        return next((name for name in inputs if name == "populated_text" or (holds and name in HELD_VALUES)), None)
