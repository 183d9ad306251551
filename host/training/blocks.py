"""Runs a network's repeated blocks: fetched if they are offloaded, and recomputed in the backward pass."""

from collections.abc import Callable
from contextlib import nullcontext
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from ..models.families import Family
from .offload import Offloader
from .roles import LoraRoles, WholeModel


def blocks_of(network: nn.Module, family: Family) -> list[nn.Module]:
    return [module for module in network.modules() if type(module).__name__ in family.blocks]


class BlockRunner:
    """Takes over each block's `forward`. Hooks on a block stay outside, and fire once."""

    def __init__(
        self,
        network: nn.Module,
        family: Family,
        roles: LoraRoles | WholeModel,
        offloader: Offloader,
        checkpointing: bool,
    ) -> None:
        self.family, self.roles, self.offloader, self.checkpointing = family, roles, offloader, checkpointing
        for block in blocks_of(network, family):
            block.forward = partial(self._run, block, block.forward)

    def _run(self, block: nn.Module, forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        is_away = block in self.offloader.away
        # What an offloaded block saved for the backward pass would keep its weights on the card.
        if not (torch.is_grad_enabled() and (self.checkpointing or is_away)):
            with self.offloader.fetched(block, backwards=False) if is_away else nullcontext():
                return forward(*args, **kwargs)
        role, has_run = self.roles.active, False

        def compute() -> Any:
            nonlocal has_run
            backwards, has_run = has_run, True
            self.roles.switch_to(role)
            with self.offloader.fetched(block, backwards) if is_away else nullcontext():
                return forward(*map(self._own, args), **{name: self._own(value) for name, value in kwargs.items()})

        # No block draws random numbers.
        return checkpoint(compute, use_reentrant=False, preserve_rng_state=False)

    def _own(self, value: Any) -> Any:
        """A copy, or a block that adds in place would be recomputed from its own output."""
        return value.clone() if self.family.adds_in_place and isinstance(value, Tensor) else value
