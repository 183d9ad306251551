"""Reads a pickle of arrays and containers. Nothing that the file names is imported or called."""

import pickle
from pathlib import Path
from typing import Any

import numpy as np

ARRAY_LIBRARIES = ("numpy", "jax", "flax", "optax")
MOST_BYTES_COPIED = 1 << 16


class Recorded:
    """Stands for any class or function that the file names, and only keeps what it is given."""

    arguments: tuple[Any, ...]
    state: Any = None

    def __new__(cls, *arguments: Any) -> "Recorded":
        made = super().__new__(cls)
        made.arguments = arguments
        return made

    def __setstate__(self, state: Any) -> None:
        self.state = state


class _MappedFile:
    """Gives a large array's bytes as a view of the file, since a checkpoint is 11 GB and a quarter of it is needed."""

    def __init__(self, path: Path) -> None:
        self.data, self.place = np.memmap(path, mode="r").data, 0

    def read(self, count: int) -> bytes | memoryview:
        start, self.place = self.place, self.place + count
        if self.place > len(self.data):
            raise EOFError
        view = self.data[start : self.place]
        return view if count > MOST_BYTES_COPIED else view.tobytes()

    def readline(self) -> bytes:
        line, _, _ = self.data[self.place : self.place + 200].tobytes().partition(b"\n")
        return bytes(self.read(len(line) + 1))


# Python's own unpickler: the one in C copies every array, and allocates whatever size a damaged file claims.
class _Unpickler(pickle._Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        if module.partition(".")[0] not in ARRAY_LIBRARIES:
            raise ValueError(f"it names {module}.{name}, which is no array or container. Nothing in it was run")
        return dict if name == "FrozenDict" else Recorded


def read_pickle(path: Path) -> Any:
    return _Unpickler(_MappedFile(path)).load()  # type: ignore[arg-type]


def float_array(array: Recorded) -> np.ndarray:
    """A copy of one of the arrays that `read_pickle` found. JAX passes NumPy's state as an argument."""
    _, shape, dtype, is_fortran, data = array.state or array.arguments[2]
    if (dtype.arguments[0], dtype.state[1]) != ("f4", "<"):
        raise ValueError("its weights are not 32-bit floats")
    return np.frombuffer(data, "<f4").reshape(shape, order="F" if is_fortran else "C").copy()
