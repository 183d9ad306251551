"""Keeps a share of the frozen blocks in system memory, and brings each to the card just before it runs."""

import weakref
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import cached_property
from itertools import chain
from typing import Any

import comfy.model_management
import torch
from comfy.quant_ops import QuantizedTensor
from torch import Tensor, nn

Slot = tuple[nn.Module, str]
# The block that runs, and the one that is being fetched.
BLOCKS_IN_FLIGHT = 2
# CUDA copies less than this without waiting, pinned or not.
SMALLEST_PIN = 1 << 16


def _matrices(block: nn.Module) -> list[Slot]:
    """The weights that are offloaded. Biases, norms and scales are too small to be worth a transfer."""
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


def _parts(weight: Any) -> list[Tensor]:
    """The plain tensors inside a weight. Only those can be pinned, and copied without waiting."""
    if isinstance(weight, QuantizedTensor):
        return [getattr(weight, name) for name in weight.__tensor_flatten__()[0]]
    return [weight.as_subclass(Tensor)]


def _made_of(parts: list[Tensor], like: Any) -> Any:
    if isinstance(like, QuantizedTensor):
        names, rest = like.__tensor_flatten__()
        return _frozen(like.__tensor_unflatten__(dict(zip(names, parts, strict=True)), rest, like.shape, like.stride()))
    if type(like) is nn.Parameter:
        return _frozen(parts[0])
    weight = parts[0].as_subclass(type(like))
    vars(weight).update(vars(like))
    return weight


def _pin(part: Tensor) -> bool:
    """Pins it in place. Torch's own pinning would copy it, and round its size up to a power of two."""
    memory = comfy.model_management
    # Newer ComfyUI keeps to its cap only by unpinning its own models.
    room = memory.MAX_PINNED_MEMORY - memory.TOTAL_PINNED_MEMORY
    return SMALLEST_PIN <= part.nbytes <= room and memory.pin_memory(part)


def _unpin(pinned: list[Tensor]) -> None:
    while pinned:
        comfy.model_management.unpin_memory(pinned.pop())


class Offloader:
    """Make it before the LoRAs are added: it takes every matrix in `blocks` for frozen."""

    def __init__(self, model: nn.Module, blocks: Sequence[nn.Module], device: torch.device) -> None:
        self.model, self.device, self.share = model, device, 0.0
        self.slots = {block: _matrices(block) for block in blocks}
        self.sizes = {block: sum(weight.nbytes for weight in _read(slots)) for block, slots in self.slots.items()}
        self.block_bytes = sum(self.sizes.values())
        self.offloaded_blocks: list[nn.Module] = []
        self._ahead: dict[nn.Module, list[nn.Parameter]] = {}
        self._pinned: dict[nn.Module, list[Tensor]] = {block: [] for block in blocks}
        for pinned in self._pinned.values():
            # Memory that is freed while pinned breaks a later transfer from the same address.
            weakref.finalize(self, _unpin, pinned).atexit = False

    def least_share(self, beside: int) -> float:
        """The least share to offload so that the weights and `beside` more bytes fit. Call it before `place`."""
        if self.device.type not in ("cuda", "xpu") or not self.block_bytes:
            return 0.0
        free = comfy.model_management.get_free_memory(self.device) - comfy.model_management.minimum_inference_memory()
        excess = sum(weight.nbytes for weight in self.model.parameters()) + beside - free
        if excess <= 0:
            return 0.0
        return min(1.0, (excess + BLOCKS_IN_FLIGHT * max(self.sizes.values())) / self.block_bytes)

    def place(self, share: float) -> None:
        """Moves `share` of the blocks' bytes to the CPU, and then brings the rest of the model to the device."""
        if self.offloaded_blocks and self._stream is not None:
            # A transfer may still be using memory that is about to be freed.
            self._stream.synchronize()
        self._ahead.clear()
        self.share, self.offloaded_blocks = share, self._spread(share)
        for block in self.offloaded_blocks:
            self._move_to_cpu(block)
        for block in self.slots.keys() - self.offloaded_blocks:
            _unpin(self._pinned[block])
        waiting = {slot for block in self.offloaded_blocks for slot in self.slots[block]}
        for layer in self.model.modules():
            for name, weight in list(layer.named_parameters(recurse=False)):
                if (layer, name) not in waiting and weight.device.type != self.device.type:
                    setattr(layer, name, _frozen(weight.to(self.device)))
            for name, buffer in list(layer.named_buffers(recurse=False)):
                setattr(layer, name, buffer.to(self.device))

    @contextmanager
    def fetched(self, block: nn.Module, backwards: bool) -> Iterator[None]:
        """Puts the weights of `block` on the device for one call, and prefetches the next block's meanwhile."""
        if block not in self._ahead:
            self._await_transfers()
            self._ahead.clear()
            self._prefetch(block)
        self._await_transfers()
        slots, weights = self.slots[block], self._ahead.pop(block)
        following = self.offloaded_blocks.index(block) + (-1 if backwards else 1)
        self._prefetch(self.offloaded_blocks[following % len(self.offloaded_blocks)])
        waiting = _read(slots)
        _write(slots, weights)
        try:
            yield
        finally:
            _write(slots, waiting)

    def _spread(self, share: float) -> list[nn.Module]:
        """Chooses blocks evenly along the model, so that each is copied while the ones between them compute."""
        chosen, remaining_bytes = [], 0.0
        for block, size in self.sizes.items():
            remaining_bytes += share * size
            if remaining_bytes > 0:
                chosen.append(block)
                remaining_bytes -= size
        return chosen

    def _move_to_cpu(self, block: nn.Module) -> None:
        if self._pinned[block]:
            return
        for slot in self.slots[block]:
            if not (weight := getattr(*slot)).is_meta:
                # GGUF's weights are read-only pages of their file, which cannot be pinned.
                home, is_mapped = _frozen(weight.to("cpu")), weight.is_cpu and hasattr(weight, "tensor_type")
                parts = [part.clone() if is_mapped else part for part in _parts(home)]
                setattr(*slot, _made_of(parts, home))
                if self.device.type == "cuda":
                    self._pinned[block] += filter(_pin, map(_frozen, parts))

    @cached_property
    def _stream(self) -> Any:
        return torch.get_device_module(self.device).Stream() if self.device.type in ("cuda", "xpu") else None

    def _prefetch(self, block: nn.Module) -> None:
        waiting = _read(self.slots[block])
        sources = [_parts(weight) for weight in waiting]
        # Allocated on the stream that computes, so that no allocator frees them before the kernels that read them.
        copies = [[torch.empty_like(part, device=self.device) for part in parts] for parts in sources]
        with self._transferring():
            for copy, source in zip(chain(*copies), chain(*sources), strict=True):
                copy.copy_(source, non_blocking=self._stream is not None)
        self._ahead[block] = [_made_of(parts, weight) for parts, weight in zip(copies, waiting, strict=True)]

    def _transferring(self) -> AbstractContextManager[Any]:
        if self._stream is None:
            return nullcontext()
        streams = torch.get_device_module(self.device)
        # The copies may reuse memory that kernels which are still queued read.
        self._stream.wait_stream(streams.current_stream())
        return streams.stream(self._stream)

    def _await_transfers(self) -> None:
        if self._stream is not None:
            torch.get_device_module(self.device).current_stream().wait_stream(self._stream)
