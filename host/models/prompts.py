"""Encodes a prompt as the family's own text node does."""

from collections.abc import Sequence
from typing import Any

from comfy_extras.nodes_lumina2 import CLIPTextEncodeLumina2
from comfy_extras.nodes_qwen import TextEncodeQwenImageEdit, TextEncodeQwenImageEditPlus
from torch import Tensor

from ...errors import FewStepError
from .families import Family

PROMPT_START = "<Prompt Start>"
# The text nodes that show the reference pictures to the text encoder, and their inputs for them.
EDIT_NODES: dict[str, tuple[Any, tuple[str, ...]]] = {
    "TextEncodeQwenImageEdit": (TextEncodeQwenImageEdit, ("image",)),
    "TextEncodeQwenImageEditPlus": (TextEncodeQwenImageEditPlus, ("image1", "image2", "image3")),
}


def system_prefix(name: str | None) -> str:
    if name is not None and name not in CLIPTextEncodeLumina2.SYSTEM_PROMPT:
        raise FewStepError(f"CLIPTextEncodeLumina2 has no system prompt named {name!r}.")
    return f"{CLIPTextEncodeLumina2.SYSTEM_PROMPT[name]} {PROMPT_START} " if name else ""


def encode_prompt(clip: Any, family: Family, text: str, is_negative: bool = False) -> Any:
    prefix = "" if is_negative or PROMPT_START in text else system_prefix(family.system_prompt)
    return clip.encode_from_tokens_scheduled(clip.tokenize(prefix + text))


def encode_instruction(clip: Any, edit_node: str, text: str, references: Sequence[Tensor]) -> Any:
    node, sockets = EDIT_NODES[edit_node]
    if len(references) > len(sockets):
        raise FewStepError(f"{edit_node} takes one picture, so this model cannot use a .face.png. Remove them.")
    return node.execute(clip, text, **dict(zip(sockets, references, strict=False)))[0]
