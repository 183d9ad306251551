"""Runs a network's repeated blocks: fetched if they are offloaded, compiled, and recomputed in the backward pass."""

from collections.abc import Callable
from contextlib import nullcontext
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from ..models.families import Family
from .compiling import Compiler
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
        compiler: Compiler | None,
        checkpointing: bool,
    ) -> None:
        self.family, self.roles, self.offloader, self.compiler = family, roles, offloader, compiler
        self.checkpointing = checkpointing
        for block in blocks_of(network, family):
            block.forward = partial(self._run, block, block.forward)

    def _run(self, block: nn.Module, forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        role, is_away = self.roles.active, block in self.offloader.away
        # What an offloaded block saved for the backward pass would keep its weights on the card.
        is_recomputed = torch.is_grad_enabled() and (self.checkpointing or is_away)
        own = self._own if is_recomputed else lambda value: value
        chosen: Callable[..., Any] | None = None

        def compute() -> Any:
            nonlocal chosen
            self.roles.switch_to(role)
            with self.offloader.fetched(block, backwards=chosen is not None) if is_away else nullcontext():
                # Once only: the recomputation must save the same tensors.
                if chosen is None:
                    chosen = self.compiler.choose(block, forward, role, args, kwargs) if self.compiler else forward
                return chosen(*map(own, args), **{name: own(value) for name, value in kwargs.items()})

        # No block draws random numbers.
        return checkpoint(compute, use_reentrant=False, preserve_rng_state=False) if is_recomputed else compute()

    def _own(self, value: Any) -> Any:
        """A copy, or a block that adds in place would be recomputed from its own output."""
        return value.clone() if self.family.adds_in_place and isinstance(value, Tensor) else value
