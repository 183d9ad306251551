"""Reads the teacher's hidden states, and ends its pass at the last one that is wanted."""

import math
from collections.abc import Callable
from contextlib import ExitStack, suppress
from typing import Any

import torch
from einops import rearrange
from torch import Tensor, nn

from ..models.families import Family

DEPTHS = 5


class _TapReachedError(Exception):
    pass


def tapped_blocks(network: nn.Module, family: Family) -> list[nn.Module]:
    """Blocks at even depths from the input to the family's tap, which comes last."""
    tap: Any = network.get_submodule(family.tap.path)
    if family.tap.depth is not None:
        blocks = list(tap)[: round(family.tap.depth * (len(tap) - 1)) + 1]
    else:
        # A UNet calls its middle block's layers one by one, never the block itself.
        last = tap[-1] if isinstance(tap, nn.Sequential) else tap
        blocks = [module for module in network.modules() if type(module) is type(last)]
        blocks = blocks[: blocks.index(last) + 1]
    return blocks[:: -math.ceil(len(blocks) / DEPTHS)][::-1]


def hidden_states(network: nn.Module, family: Family, x: Tensor, forward: Callable[[], object]) -> list[Tensor]:
    """What `forward`, a pass over the latents `x`, gives at each tapped block."""
    blocks, found = tapped_blocks(network, family), []

    def keep(block: nn.Module, _inputs: Any, output: Any) -> None:
        hidden = output if family.tap.output is None else output[family.tap.output]
        # A copy, because a later block may add to it in place.
        found.append(_as_grid(hidden, x, network, family).to(torch.float32, copy=True))
        if block is blocks[-1]:
            raise _TapReachedError

    with ExitStack() as hooks, suppress(_TapReachedError):
        for block in blocks:
            hooks.enter_context(block.register_forward_hook(keep))
        forward()
    return found


def _as_grid(hidden: Tensor, x: Tensor, network: nn.Module, family: Family) -> Tensor:
    if hidden.ndim == 4:
        return rearrange(hidden, "b c h w -> b c 1 h w")
    if hidden.ndim == 5:
        return rearrange(hidden, "b t h w c -> b c t h w")
    frames = x.shape[2] if x.ndim == 5 else 1
    height, width = (math.ceil(side / family.patch_size) for side in x.shape[-2:])
    count = frames * height * width
    multiple = getattr(network, family.token_multiple, None) if family.token_multiple else None
    # Image tokens come after any text tokens, and before any padding. In a stream of their own, references follow.
    first = 0 if family.tap.output is not None else hidden.shape[1] - (-count % (multiple or 1)) - count
    return rearrange(hidden[:, first : first + count], "b (t h w) c -> b c t h w", h=height, w=width)
