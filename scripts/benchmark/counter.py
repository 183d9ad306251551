"""Counts the bytes, FLOPs and kernel launches of work on the meta device, which stands for a card."""

import weakref
from collections.abc import Hashable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cache
from typing import Any, NamedTuple

import torch
from torch import Tensor

# Torch documents dispatch modes under this private module, and has no other name for them.
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.flop_counter import flop_registry

aten = torch.ops.aten
CARD = torch.device("meta")
# CUDA's allocator rounds every block up to this.
GRAIN = 512
# Anything larger that leaves the card is a weight, whose pages are never touched and so cost no memory.
LARGEST_READ = 4096


@dataclass
class Count:
    peak: int = 0
    flops: int = 0
    """Of matrix products, convolutions and attention."""
    launches: int = 0
    traffic: int = 0
    """Bytes that all the other kernels read and write."""
    fetched: int = 0
    """Bytes copied to the card from system memory."""


class Layout(NamedTuple):
    shape: torch.Size
    strides: tuple[int, ...]
    dtype: torch.dtype


def _tensors(value: Any) -> Iterator[Tensor]:
    for part in value if isinstance(value, list | tuple) else (value,):
        if isinstance(part, Tensor):
            yield part
        elif isinstance(part, list | tuple):
            yield from _tensors(part)


def _signature(value: Any) -> Hashable:
    if isinstance(value, Tensor):
        return value.shape, value.stride(), value.dtype, value.is_meta
    return tuple(map(_signature, value)) if isinstance(value, list | tuple) else repr(value)


def _layouts(result: Any) -> Any:
    if isinstance(result, Tensor):
        return Layout(result.shape, result.stride(), result.dtype)
    return type(result)(map(_layouts, result)) if isinstance(result, list | tuple) else result


def _allocated(layouts: Any) -> Any:
    if isinstance(layouts, Layout):
        return torch.empty_strided(layouts.shape, layouts.strides, dtype=layouts.dtype, device=CARD)
    return type(layouts)(map(_allocated, layouts)) if isinstance(layouts, list | tuple) else layouts


@cache
def _only_relabels(operator: Any) -> bool:
    return operator.is_view or torch.Tag.inplace_view in operator.tags or operator is aten._unsafe_view.default


class Counter(TorchDispatchMode):
    """While it is entered, whatever is read back from the card is 1, and more than `capacity` bytes do not fit."""

    def __init__(self, capacity: float = float("inf")) -> None:
        super().__init__()
        self.capacity, self.live = capacity, 0
        self._open: list[Count] = []
        self._storages: dict[int, weakref.ref] = {}
        # Torch works out most meta shapes in Python, and a model repeats the same few calls.
        self._known: dict[Hashable, tuple[Any, int]] = {}

    @contextmanager
    def counting(self) -> Iterator[Count]:
        self._open.append(count := Count(peak=self.live))
        try:
            yield count
        finally:
            self._open.pop()

    def __torch_dispatch__(self, operator: Any, _types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if _only_relabels(operator):
            return operator(*args, **kwargs)
        inputs = list(_tensors((args, tuple(kwargs.values()))))
        reads_card, target = any(tensor.is_meta for tensor in inputs), kwargs.get("device")
        if not reads_card and target != CARD:
            return operator(*args, **kwargs)
        if operator is aten._local_scalar_dense.default:
            return torch.ones((), dtype=args[0].dtype).item()
        if operator is aten._to_copy.default and target not in (None, CARD):
            make = torch.ones if args[0].numel() <= LARGEST_READ else torch.empty
            return make(args[0].shape, dtype=kwargs.get("dtype") or args[0].dtype)
        result, flops = self._run(operator, args, kwargs)
        outputs = [tensor for tensor in _tensors(result) if tensor.is_meta]
        for tensor in outputs:
            self._hold(tensor.untyped_storage())
        if "empty" not in operator.__name__:
            traffic = 0 if flops else sum(_bytes_read(tensor) for tensor in inputs + outputs if tensor.is_meta)
            fetched = sum(tensor.nbytes for tensor in inputs if tensor.ndim and not tensor.is_meta) if outputs else 0
            for count in self._open:
                count.launches += 1
                count.flops += flops
                count.traffic += traffic
                count.fetched += fetched
        return result

    def _run(self, operator: Any, args: Any, kwargs: dict[str, Any]) -> tuple[Any, int]:
        # A private name, but the only record of what an operator returns.
        schema = operator._schema
        if schema.is_mutable:
            result = kwargs.get("out", args[0]) if schema.returns else None
            return result, _flops(operator, args, kwargs, result)
        call = operator, _signature(args), _signature(list(kwargs.items()))
        if call not in self._known:
            result = operator(*args, **kwargs)
            self._known[call] = _layouts(result), _flops(operator, args, kwargs, result)
        layouts, flops = self._known[call]
        return _allocated(layouts), flops

    def _hold(self, storage: torch.UntypedStorage) -> None:
        name, size = id(storage), storage.nbytes() + -storage.nbytes() % GRAIN
        if name in self._storages:
            return
        if self.live + size > self.capacity:
            raise torch.OutOfMemoryError(f"{size} more bytes do not fit beside {self.live}.")

        def release(_: object) -> None:
            self.live -= size
            del self._storages[name]

        self._storages[name] = weakref.ref(storage, release)
        self.live += size
        for count in self._open:
            count.peak = max(count.peak, self.live)


def _bytes_read(tensor: Tensor) -> int:
    """A broadcast tensor is read once."""
    return min(tensor.nbytes, tensor.untyped_storage().nbytes())


def _flops(operator: Any, args: Any, kwargs: dict[str, Any], result: Any) -> int:
    packet = aten.addmm if operator is aten.addmm_.default else operator.overloadpacket
    return flop_registry[packet](*args, **kwargs, out_val=result) if packet in flop_registry else 0
