"""Reads the positive prompts out of the graph that ComfyUI saves in a PNG."""

import json
from typing import Any

from PIL.PngImagePlugin import PngImageFile

from .samples import Size
from .text import MAX_CAPTION_BYTES, tidy
from .wildcards import LORA_TAG

# Where text encoders hold their prompt, the fullest first.
TEXT_INPUTS = ("populated_text", "text", "t5xxl", "text_g", "user_prompt", "prompt", "mt5xl", "clip_l", "text_l")
MAX_TEXT_NODES = 64

Graph = dict[str, dict[str, Any]]


def saved_prompts(path: str) -> tuple[list[str], Size]:
    """The prompts, if any can be read, and the picture's size. The pixels are not decoded."""
    try:
        with PngImageFile(path) as picture:
            saved, size = picture.info.get("prompt", "{}"), picture.size
    except SyntaxError:  # Pillow's word for a file that is no PNG.
        return [], (0, 0)
    try:
        texts = _positive_texts(json.loads(saved))
    except (ValueError, TypeError, LookupError, AttributeError, RecursionError):
        # Other programs write a "prompt" too, and custom nodes can hold anything.
        return [], size
    # A custom node took these tags out before the text was encoded.
    return sorted({tidy(LORA_TAG.sub("", text)) for text in texts} - {""}), size


def _positive_texts(graph: Graph) -> list[str]:
    """Follows conditioning upstream from each `positive` input, and from guiders that have no negative."""
    waiting = [
        value
        for node in graph.values()
        for name, value in node.get("inputs", {}).items()
        if name == "positive" or (name in ("conditioning", "cond1") and node["class_type"].endswith("Guider"))
    ]
    texts, visited = [], set()
    while waiting:
        link = waiting.pop()
        if isinstance(link, str):
            texts.append(link)
        if not isinstance(link, list) or link[0] in visited:
            continue
        visited.add(link[0])
        node = graph[link[0]]
        inputs = node["inputs"]
        if node["class_type"] != "ConditioningZeroOut":
            found = (_text(graph, inputs[name], []) for name in TEXT_INPUTS if name in inputs)
            texts.append(next(filter(None, found), ""))
            waiting += [value for name, value in inputs.items() if name.startswith("cond") and isinstance(value, list)]
    return texts


def _text(graph: Graph, value: Any, followed: list[str]) -> str | None:
    """None where a node computes the text, since the graph does not hold its result."""
    if isinstance(value, str):
        return value[: MAX_CAPTION_BYTES + 1]
    followed.append(value[0])
    if len(followed) > MAX_TEXT_NODES:
        return None
    kind, inputs = graph[value[0]]["class_type"], graph[value[0]]["inputs"]
    if kind == "StringConcatenate":
        first, between, second = (_text(graph, inputs[key], followed) for key in ("string_a", "delimiter", "string_b"))
        return None if first is None or between is None or second is None else first + between + second
    if "populated_text" in inputs:
        return _text(graph, inputs["populated_text"], followed)
    if len(inputs) == 1 and inputs.keys() <= {"value", "text", "string", "prompt"}:
        [typed] = inputs.values()
        return _text(graph, typed, followed) if isinstance(typed, str) else None
    return None
