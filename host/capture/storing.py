"""Caches an Example as its difference from the graph's own Example, so that no Python object is serialised.

A ControlNet, a model patch or any other object is rebuilt as a copy of the graph's own, with its tensors replaced.
"""

import copy
import json
from dataclasses import replace
from types import FunctionType
from typing import Any

import torch
from comfy.model_patcher import ModelPatcher
from torch import Tensor, nn

from ...errors import FewStepError
from ..models.example import Example

Tensors = dict[str, Tensor]
STRUCTURE = "structure"
SAME = None
# Objects are compared to this depth, since they may refer to one another in a cycle.
DEEPEST = 12
_ABSENT = object()


def _parts(example: Example) -> dict[str, Any]:
    guider = {name: getattr(example.guider, name) for name in ("original_conds", "model_options")}
    return {"guider": guider, "latent": example.latent, "mask": example.mask, "sigmas": example.sigmas}


def differs(value: Any, own: Any) -> bool:
    return _difference(value, own, {}) is not SAME


def stored(example: Example, own: Example, dtype: torch.dtype) -> Tensors:
    tensors: Tensors = {}
    text = json.dumps(_difference(_parts(example), _parts(own), tensors))
    # The model reads a prompt in its own precision, which is half the disk.
    tensors = {name: tensor.to(dtype) if name.endswith("cross_attn") else tensor for name, tensor in tensors.items()}
    return tensors | {STRUCTURE: torch.tensor(list(text.encode()), dtype=torch.uint8)}


def restored(tensors: Tensors, own: Example) -> Example:
    parts = dict(_rebuilt(json.loads(tensors[STRUCTURE].numpy().tobytes()), _parts(own), tensors))
    guider = copy.copy(own.guider)
    vars(guider).update(parts.pop("guider"))
    return replace(own, guider=guider, **parts)


def _members(value: Any) -> dict[Any, Any]:
    if isinstance(value, list | tuple):
        return dict(enumerate(value))
    return value if isinstance(value, dict) else getattr(value, "__dict__", {})


def _difference(value: Any, own: Any, tensors: Tensors, path: tuple[str, ...] = ()) -> Any:
    if value is own or len(path) > DEEPEST:
        return SAME
    if isinstance(value, Tensor):
        if isinstance(own, Tensor) and value.dtype == own.dtype and torch.equal(value.cpu(), own.cpu()):
            return SAME
        tensors["/".join(path)] = value
        return "tensor", "/".join(path)
    if value is None or isinstance(value, int | float | str):
        return SAME if type(value) is type(own) and value == own else ("value", value)
    kind = next((kind.__name__ for kind in (dict, list, tuple) if isinstance(value, kind)), "object")
    if kind == "object" and type(value).__name__ != type(own).__name__:
        raise FewStepError(f"With another prompt or picture the sampler also gets a {type(value).__name__}.")
    if isinstance(value, nn.Module | ModelPatcher | FunctionType):
        return SAME
    theirs = _members(own)
    changes = {
        str(key): _difference(member, theirs.get(key, _ABSENT), tensors, (*path, str(key)))
        for key, member in _members(value).items()
    }
    is_same = type(value).__name__ == type(own).__name__ and len(changes) == len(theirs) and not any(changes.values())
    return SAME if is_same else (kind, changes)


def _rebuilt(difference: Any, own: Any, tensors: Tensors) -> Any:
    if difference is SAME:
        return own
    kind, content = difference
    if kind == "value":
        return content
    if kind == "tensor":
        # A patch may keep its own on the card, and never move it again.
        return tensors[content].to(own.device if isinstance(own, Tensor) else "cpu")
    theirs = _members(own)
    keys = {str(key): key for key in theirs}
    members = {
        keys.get(name, name): _rebuilt(change, theirs.get(keys.get(name)), tensors) for name, change in content.items()
    }
    if kind == "object":
        rebuilt = copy.copy(own)
        vars(rebuilt).update(members)
        return rebuilt
    return members if kind == "dict" else (list if kind == "list" else tuple)(members.values())
