"""Two nodes that exist only where a graph is captured, through which values go in and come out."""

from collections.abc import Callable
from typing import Any

from comfy.comfy_types import IO

import nodes as stock

TAKE, CALL = "FewStepTake", "FewStepCall"


class Call:
    """A node that calls a Python function. ComfyUI caches by inputs, so all that changes the result must be one."""

    RETURN_TYPES, FUNCTION = (IO.ANY,) * 3, "call"
    functions: dict[str, Callable[..., tuple[Any, ...]]] = {}

    @classmethod
    def INPUT_TYPES(cls) -> dict[str, Any]:
        optional = ("model", "vae", "width", "height", "length", "value", "stamp")
        return {"required": {"function": (IO.ANY,)}, "optional": dict.fromkeys(optional, (IO.ANY,))}

    def call(self, function: str, **inputs: Any) -> tuple[Any, ...]:
        return (*self.functions[function](**inputs), None, None)[:3]


class Take(Call):
    """The same as an output node, since ComfyUI validates only what one of those reads."""

    OUTPUT_NODE = True


stock.NODE_CLASS_MAPPINGS.update({TAKE: Take, CALL: Call})
