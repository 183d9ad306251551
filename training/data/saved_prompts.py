"""Finds the positive prompts in a graph that ComfyUI ran, without its nodes, which may not be installed."""

from contextlib import suppress
from typing import Any

from ...graph_file import Graph
from .text import MAX_CAPTION_BYTES, tidy
from .wildcards import LORA_TAG

# Where text encoders hold their prompt, the fullest first.
TEXT_INPUTS = ("populated_text", "text", "t5xxl", "text_g", "user_prompt", "prompt", "mt5xl", "clip_l", "text_l")
HELD_VALUES = ("value", "text", "string", "prompt")
MAX_LINKS = 256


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
        if chosen := self._passed_on(kind, inputs):
            return self.source(inputs[chosen])
        return node

    def _passed_on(self, kind: str, inputs: dict[str, Any]) -> str | None:
        if "switch" in kind.lower():  # Core's, Impact Pack's, and rgthree's, which takes the first that is wired.
            if "select" in inputs:
                return f"input{self.value(inputs['select'])}"
            if inputs.keys() & {"on_true", "on_false"}:
                return "on_true" if self.value(inputs.get("switch", inputs.get("boolean"))) else "on_false"
            return min((name for name in inputs if name.startswith("any_")), default=None)
        holds = [isinstance(value, list) for value in inputs.values()] == [False]
        return next((name for name in inputs if name == "populated_text" or (holds and name in HELD_VALUES)), None)
