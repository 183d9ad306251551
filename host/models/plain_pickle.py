"""Reads a pickle of arrays and containers without unpickling it: nothing that the file names is imported or called."""

import mmap
import pickletools
from dataclasses import dataclass
from typing import Any

import numpy as np

ARRAYS = {
    *(f"numpy.{core}.multiarray._reconstruct" for core in ("core", "_core")),
    "jax._src.array._reconstruct_array",
}
# The rest of what a checkpoint names: the parts of an array, Flax's dictionary and the optimiser's tuples.
FROZEN_DICT = "flax.core.frozen_dict.FrozenDict"
ADMITTED = ARRAYS | {
    "numpy.ndarray",
    "numpy.dtype",
    *(f"numpy.{core}.multiarray.scalar" for core in ("core", "_core")),
    FROZEN_DICT,
    "optax._src.base.EmptyState",
    "optax._src.transform.ScaleByAdamState",
    "optax._src.transform.ScaleByScheduleState",
}
VALUES = {"BININT", "BININT1", "BININT2", "LONG1", "BINFLOAT", "SHORT_BINUNICODE", "BINUNICODE"}
CONSTANTS = {"NONE": None, "NEWTRUE": True, "NEWFALSE": False, "EMPTY_TUPLE": ()}
# The largest released checkpoint has about 40,000.
MOST_OPERATIONS = 500_000


@dataclass(eq=False, repr=False)
class Named:
    """Stands for a callable, or for what calling it would make."""

    name: str
    arguments: Any = ()
    state: Any = None


def _named(module: Any, name: Any) -> Named:
    if not (isinstance(module, str) and isinstance(name, str)):
        raise ValueError("a name is not text")
    if (full := f"{module}.{name}") not in ADMITTED:
        raise ValueError(f"it names {full[:80]!r}, and only arrays and containers are admitted. Nothing in it was run")
    return Named(full)


def _add_items(target: dict[str, Any], items: list[Any]) -> None:
    if not isinstance(target, dict) or not all(isinstance(key, str) for key in items[::2]):
        raise ValueError("a dictionary's keys are not text")
    target.update(zip(items[::2], items[1::2], strict=True))


def read_pickle(file: mmap.mmap) -> Any:
    """Bytes come as slices of `file`, so memory does not grow with it. A bad file raises ValueError or LookupError."""
    stack: list[Any] = []
    outer: list[list[Any]] = []
    memo: dict[int, Any] = {}
    for count, (operation, value, _) in enumerate(pickletools.genops(file)):  # type: ignore[arg-type]
        if count > MOST_OPERATIONS:
            raise ValueError("it is oversized, with far more objects than a checkpoint has")
        match name := operation.name:
            case "PROTO" | "FRAME" | "STOP":
                pass
            case "SHORT_BINBYTES" | "BINBYTES" | "BINBYTES8":
                stack.append(slice(file.tell() - len(value or b""), file.tell()))
            case _ if name in VALUES or name in CONSTANTS:
                stack.append(CONSTANTS.get(name, value))
            case "EMPTY_DICT" | "EMPTY_LIST":
                stack.append({} if name == "EMPTY_DICT" else [])
            case "MEMOIZE" | "BINPUT" | "LONG_BINPUT":
                memo[len(memo) if value is None else value] = stack[-1]
            case "BINGET" | "LONG_BINGET":
                stack.append(memo[value or 0])
            case "MARK":
                outer.append(stack)
                stack = []
            case "TUPLE":
                stack = [*outer.pop(), tuple(stack)]
            case "TUPLE1" | "TUPLE2" | "TUPLE3":
                stack[-int(name[-1]) :] = [tuple(stack[-int(name[-1]) :])]
            case "APPEND" | "APPENDS" | "SETITEM" | "SETITEMS":
                size = 1 if name == "APPEND" else 2
                items, stack = (stack, outer.pop()) if name.endswith("S") else (stack[-size:], stack[:-size])
                (list.extend if name.startswith("APPEND") else _add_items)(stack[-1], items)
            case "GLOBAL":
                stack.append(_named(*str(value).split(" ", 1)))
            case "STACK_GLOBAL":
                stack[-2:] = [_named(*stack[-2:])]
            case "REDUCE" | "NEWOBJ":
                maker, arguments = stack[-2:]
                stack[-2:] = [arguments[0] if maker.name == FROZEN_DICT else Named(maker.name, arguments)]
            case "BUILD":
                state = stack.pop()
                stack[-1].state = state
            case _:
                raise ValueError(f"it uses pickle's {name}, which no checkpoint does. Nothing in it was run")
    return stack[-1]


def float_array(array: Named, file: mmap.mmap) -> np.ndarray:
    """A copy of one of the arrays that `read_pickle` found."""
    _, shape, dtype, is_fortran, place = array.arguments[2] if array.name.startswith("jax") else array.state
    if array.name not in ARRAYS or (dtype.arguments[0], dtype.state[1]) != ("f4", "<"):
        raise ValueError("its weights are not 32-bit floats")
    return np.frombuffer(file[place], "<f4").reshape(shape, order="F" if is_fortran else "C").copy()
