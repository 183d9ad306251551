"""Keeps a share of the frozen blocks in system memory, and brings each to the card just before it runs."""

import weakref
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import cached_property
from typing import Any

import comfy.model_management
import torch
from torch import Tensor, nn

Slot = tuple[nn.Module, str]
# The block that runs, and the one that is being fetched.
BLOCKS_IN_FLIGHT = 2


def _matrices(block: nn.Module) -> list[Slot]:
    """Biases, norms and scales are too small to be worth a transfer."""
    return [
        (layer, name)
        for layer in block.modules()
        for name, weight in layer.named_parameters(recurse=False)
        if weight.ndim > 1
    ]


def _frozen(weight: Tensor) -> nn.Parameter:
    return nn.Parameter(weight, requires_grad=False)


def _read(slots: Sequence[Slot]) -> list[Any]:
    return [getattr(layer, name) for layer, name in slots]


def _write(slots: Sequence[Slot], weights: Sequence[Tensor | None]) -> None:
    for (layer, name), weight in zip(slots, weights, strict=True):
        setattr(layer, name, weight)


def _unpin(pinned: dict[Slot, Tensor]) -> None:
    while pinned:
        comfy.model_management.unpin_memory(pinned.popitem()[1])


class Offloader:
    """Make it before the LoRAs are added: it takes every matrix in `blocks` for frozen."""

    def __init__(self, model: nn.Module, blocks: Sequence[nn.Module], device: torch.device) -> None:
        self.model, self.device, self.share = model, device, 0.0
        self.slots = {block: _matrices(block) for block in blocks}
        self.sizes = {block: sum(weight.nbytes for weight in _read(slots)) for block, slots in self.slots.items()}
        self.block_bytes = sum(self.sizes.values())
        self.away: list[nn.Module] = []
        self._ahead: dict[nn.Module, list[nn.Parameter]] = {}
        self._pinned: dict[nn.Module, dict[Slot, Tensor]] = {block: {} for block in blocks}
        for pinned in self._pinned.values():
            # Memory that is freed while pinned breaks a later transfer from the same address.
            weakref.finalize(self, _unpin, pinned).atexit = False

    def least_share(self, beside: int) -> float:
        """The least with which the weights, and `beside` more bytes, fit in what is free. Ask before any has moved."""
        if self.device.type not in ("cuda", "xpu") or not self.block_bytes:
            return 0.0
        free = comfy.model_management.get_free_memory(self.device) - comfy.model_management.minimum_inference_memory()
        excess = sum(weight.nbytes for weight in self.model.parameters()) + beside - free
        if excess <= 0:
            return 0.0
        return min(1.0, (excess + BLOCKS_IN_FLIGHT * max(self.sizes.values())) / self.block_bytes)

    def place(self, share: float) -> None:
        """Sends `share` of the blocks' bytes away, and then brings the rest of the model to the device."""
        self._ahead.clear()
        if self.away and self._stream is not None:
            # A transfer may still be reading memory that is about to be freed.
            self._stream.synchronize()
        self.share, self.away = share, self._spread(share)
        for block in self.away:
            self._send_away(block)
        for block in self.slots.keys() - self.away:
            _unpin(self._pinned[block])
        waiting = {slot for block in self.away for slot in self.slots[block]}
        for layer in self.model.modules():
            for name, weight in list(layer.named_parameters(recurse=False)):
                if (layer, name) not in waiting and weight.device.type != self.device.type:
                    setattr(layer, name, _frozen(weight.to(self.device)))
            for name, buffer in list(layer.named_buffers(recurse=False)):
                setattr(layer, name, buffer.to(self.device))

    @contextmanager
    def fetched(self, block: nn.Module, backwards: bool) -> Iterator[None]:
        """Lends `block` its weights on the device. Those of the next one arrive while it runs."""
        if block not in self._ahead:
            self._ahead.clear()
            self._prefetch(block)
        self._await_transfers()
        slots, weights = self.slots[block], self._ahead.pop(block)
        self._prefetch(self.away[(self.away.index(block) + (-1 if backwards else 1)) % len(self.away)])
        waiting = _read(slots)
        _write(slots, weights)
        try:
            yield
        finally:
            _write(slots, waiting)

    def _spread(self, share: float) -> list[nn.Module]:
        """Evenly along the model, so that the blocks between them hide the transfers."""
        chosen, owed = [], 0.0
        for block, size in self.sizes.items():
            owed += share * size
            if owed > 0:
                chosen.append(block)
                owed -= size
        return chosen

    def _send_away(self, block: nn.Module) -> None:
        for slot, weight in zip(self.slots[block], _read(self.slots[block]), strict=True):
            if slot not in self._pinned[block] and not weight.is_meta:
                home = _frozen(weight.to("cpu"))
                setattr(*slot, home)
                # In place: torch's own pinning would copy it, and round its size up to a power of two.
                if self.device.type == "cuda" and comfy.model_management.pin_memory(home):
                    self._pinned[block][slot] = home

    @cached_property
    def _stream(self) -> Any:
        return torch.get_device_module(self.device).Stream() if self.device.type in ("cuda", "xpu") else None

    def _prefetch(self, block: nn.Module) -> None:
        waiting = _read(self.slots[block])
        if self._stream is None:
            self._ahead[block] = [_frozen(weight.to(self.device, copy=True)) for weight in waiting]
            return
        streams = torch.get_device_module(self.device)
        # The copies may reuse the memory of earlier ones, which kernels that are still queued read.
        self._stream.wait_stream(streams.current_stream())
        with streams.stream(self._stream):
            self._ahead[block] = [_frozen(weight.to(self.device, non_blocking=True)) for weight in waiting]

    def _await_transfers(self) -> None:
        if self._stream is not None:
            torch.get_device_module(self.device).current_stream().wait_stream(self._stream)
