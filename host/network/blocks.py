"""Runs a network's blocks: fetched if they are offloaded, and recomputed in the backward pass."""

import copy
from collections.abc import Callable, Sequence
from contextlib import nullcontext
from functools import partial
from itertools import count
from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd.graph import saved_tensors_hooks

from .offload import Offloader
from .roles import LoraRoles, WholeModel


class Kept:
    """A tensor saved for the backward pass. It is copied, since many models then overwrite it in place."""

    def __init__(self, tensor: Tensor, copies: bool = True) -> None:
        self.value = tensor.detach().clone() if copies and tensor.requires_grad else tensor.detach()
        # A private name: how often it has been written to. Torch itself does not check what hooks save.
        self.version = self.value._version

    def tensor(self) -> Tensor:
        if self.value._version != self.version:
            raise RuntimeError("A tensor that the backward pass needs was overwritten.")
        return self.value


def _snapshot(value: Any, copies: Callable[[Tensor], bool]) -> Any:
    """Copies dicts and lists, which later blocks write to, and the tensors that `copies` picks."""
    if type(value) is dict:
        return {name: _snapshot(part, copies) for name, part in value.items()}
    if type(value) in (list, tuple):
        return type(value)(_snapshot(part, copies) for part in value)
    return value.clone() if isinstance(value, Tensor) and value.is_floating_point() and copies(value) else value


def _own_caches(args: Sequence[Any], kwargs: dict[str, Any]) -> tuple[list[Any], dict[str, Any]]:
    """Copies any cache object among a block's arguments, or its recomputation would find the first pass's results."""

    def own(value: Any) -> Any:
        if isinstance(value, Tensor | nn.Module) or dict not in map(type, getattr(value, "__dict__", {}).values()):
            return value
        vars(copied := copy.copy(value)).update(_snapshot(vars(value), lambda _: False))
        return copied

    return list(map(own, args)), {name: own(value) for name, value in kwargs.items()}


def recomputed(compute: Callable[[], Any], copies: bool) -> Any:
    """Gradient checkpointing. Torch's own gives wrong gradients when a block overwrites a tensor that it saved."""
    kept: dict[int, Kept] = {}
    numbers = count()

    def keep(tensor: Tensor) -> None:
        kept[len(kept)] = Kept(tensor, copies)

    def unpack(number: int) -> Tensor:
        if number not in kept:
            kept.clear()
            # This second graph is never differentiated, so it needs nothing unpacked.
            with torch.enable_grad(), saved_tensors_hooks(keep, lambda nothing: nothing):
                compute()
            if len(kept) != saved:
                raise RuntimeError("A block did something else when it was recomputed.")
        return kept.pop(number).tensor()

    with saved_tensors_hooks(lambda _: next(numbers), unpack):
        result = compute()
    saved = next(numbers)
    return result


class BlockRunner:
    """Wraps each block's `forward` methods. Hooks on a block stay outside, so a recomputation does not fire them."""

    def __init__(
        self, blocks: Sequence[nn.Module], roles: LoraRoles | WholeModel, offloader: Offloader, copies: bool
    ) -> None:
        self.roles, self.offloader, self.copies, self.checkpointing = roles, offloader, copies, True
        self.before_recomputing: Callable[[], None] = lambda: None
        self._forwards: dict[tuple[nn.Module, str], Callable[..., Any]] = {}
        for block in blocks:
            for name in dir(type(block)):
                if name.startswith("forward"):
                    self._forwards[block, name] = getattr(block, name)
                    setattr(block, name, partial(self._run, block, name))

    def compile(self) -> None:
        """With static shapes, so that a recomputation runs the same compiled graph as its forward pass."""
        self._forwards = {key: torch.compile(forward, dynamic=False) for key, forward in self._forwards.items()}

    def _run(self, block: nn.Module, name: str, /, *args: Any, **kwargs: Any) -> Any:
        role, is_offloaded, passes = self.roles.active, block in self.offloader.offloaded_blocks, count()
        # What an offloaded block saved for the backward pass would keep its weights on the card.
        is_recomputed = torch.is_grad_enabled() and (self.checkpointing or is_offloaded)
        # An input may be added to after the block has run, as a ControlNet does to a UNet's skip connections.
        given = _snapshot((args, kwargs), lambda tensor: is_recomputed and self.copies and tensor.requires_grad)
        as_found, device = _own_caches(*given), self.offloader.device.type
        autocast = device != "meta" and torch.is_autocast_enabled(device) and torch.get_autocast_dtype(device)

        def compute() -> Any:
            if is_again := next(passes) > 0:
                self.before_recomputing()
            own = _own_caches(*as_found) if is_again else given
            own_args, own_kwargs = _snapshot(own, lambda _: self.copies) if is_recomputed else (args, kwargs)
            self.roles.switch_to(role)
            with (
                self.offloader.fetched(block, backwards=is_again) if is_offloaded else nullcontext(),
                torch.autocast(device, autocast) if autocast else nullcontext(),
            ):
                return self._forwards[block, name](*own_args, **own_kwargs)

        return recomputed(compute, self.copies) if is_recomputed else compute()
