"""Finds a network's blocks, its timestep embedding and its hidden states by watching it run."""

import math
from collections.abc import Callable
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from itertools import islice
from typing import Any

import torch
from einops import rearrange
from torch import Tensor, nn

DEPTHS = 5
# Of the blocks, the share before the deepest hidden state that is read. In a UNet it ends at the middle block.
TAPPED_SHARE = 0.45
PATCH_SIZES = (1, 2, 4, 8, 16, 32)


def _size(module: nn.Module) -> int:
    return sum(weight.shape.numel() for weight in module.parameters())


def _is_container(module: nn.Module) -> bool:
    """Whether a module only holds others, as a ModuleList does, and is not called as one block."""
    return type(module).forward in (nn.Module.forward, nn.ModuleList.forward) or (
        isinstance(module, nn.Sequential) and type(module).forward is not nn.Sequential.forward
    )


def blocks_of(module: nn.Module, is_listed: bool = False) -> list[nn.Module]:
    """A network's transformer or UNet blocks: the outermost members of its lists, unless mostly lists themselves."""
    inner = [block for child in module.children() for block in blocks_of(child, _is_container(module))]
    if not is_listed or _is_container(module) or not any(module.children()):
        return inner
    stacks = [child for child in module.children() if isinstance(child, nn.ModuleList) and blocks_of(child)]
    return inner if sum(map(_size, stacks)) > _size(module) / 2 else [module]


def _tensors(output: Any) -> list[Tensor]:
    if isinstance(output, dict):
        output = list(output.values())
    if isinstance(output, list | tuple):
        return [tensor for part in output for tensor in _tensors(part)]
    return [output] if isinstance(output, Tensor) and output.is_floating_point() else []


@dataclass(frozen=True)
class Output:
    """A summary of a module's first output in a forward pass."""

    total: Tensor
    shape: torch.Size
    is_one_tensor: bool


@torch.no_grad()
def watch(network: nn.Module, run: Callable[[], object]) -> dict[nn.Module, Output]:
    """The modules that `run` calls, in the order in which they finish."""
    seen: dict[nn.Module, Output] = {}

    def note(module: nn.Module, _inputs: Any, output: Any) -> None:
        if module not in seen and (tensors := _tensors(output)):
            total = sum(torch.linalg.vector_norm(tensor, 1, dtype=torch.float32) for tensor in tensors)
            seen[module] = Output(torch.as_tensor(total), tensors[0].shape, isinstance(output, Tensor))

    with ExitStack() as hooks:
        for module in network.modules():
            hooks.enter_context(module.register_forward_hook(note))
        run()
    return seen


def _embedders(network: nn.Module, timed: dict[str, Output], blocks: set[nn.Module]) -> dict[str, int]:
    """The timestep embedders' widths by name. `timed` are the modules that depend on the timestep alone, in order."""
    name = next(iter(timed), "")
    first = network.get_submodule(name)
    if not timed or any(first in block.modules() for block in blocks):
        # No weights lie between the time and the blocks, so their embedding comes from a table.
        tables = (each for each in network.named_buffers() if each[1].shape[1:] == (getattr(first, "in_features", 0),))
        return {name: table.shape[1] for name, table in islice(tables, 1)}
    whole = min((each for each in timed if f"{name}.".startswith(f"{each}.") and timed[each].is_one_tensor), key=len)
    # A second stream, such as sound, may have an embedder of its own.
    return {each: seen.shape[-1] for each, seen in timed.items() if f"_{each}".endswith(f"_{whole}")}


@dataclass(frozen=True)
class Survey:
    """What training needs to know of a network's structure."""

    embedder: str | None
    """What gives the timestep embedding, as `adding_to_timestep` takes it."""
    width: int
    taps: list[nn.Module]
    """The blocks whose outputs the perceptual and adversarial losses read, spread over the first half."""

    @classmethod
    def of(cls, network: nn.Module, forward: Callable[[bool, bool], object], embedder: str | None) -> "Survey":
        """`forward(late, noisy)` runs the model at one of two levels, on zeros or on noise."""
        plain = watch(network, lambda: forward(False, False))
        later, noisy = watch(network, lambda: forward(True, False)), watch(network, lambda: forward(False, True))

        def moved(other: dict[nn.Module, Output]) -> list[nn.Module]:
            return [module for module in plain if module in other and plain[module].total != other[module].total]

        names, by_picture = {module: name for name, module in network.named_modules()}, set(moved(noisy))
        timed = {names[module]: plain[module] for module in moved(later) if module not in by_picture and _size(module)}
        listed = set(blocks_of(network))
        if embedder:
            widths = {embedder: plain[network.get_submodule(embedder)].shape[-1]}
        else:
            widths = _embedders(network, timed, listed)
        blocks = [module for module in plain if module in listed and module in by_picture]
        if blocks and len(plain[blocks[0]].shape) == 4:
            blocks = [block for block in blocks if type(block) is type(blocks[0])]
        blocks = blocks[: math.ceil(TAPPED_SHARE * len(blocks))]
        stride = max(1, math.ceil(len(blocks) / DEPTHS))
        return cls(" ".join(widths) or None, max(widths.values(), default=0), blocks[::-stride][::-1])

    def hidden_states(self, shape: torch.Size, forward: Callable[[], Tensor]) -> list[Tensor]:
        """What `forward`, a pass over latents of this shape, gives at each tap. The pass ends at the last."""
        found: dict[nn.Module, Tensor] = {}

        def keep(block: nn.Module, _inputs: Any, output: Any) -> None:
            # A copy, because a later block may add to it in place.
            found.setdefault(block, _as_grid(_tensors(output), shape).to(torch.float32, copy=True))
            if block is self.taps[-1]:
                raise _TapReachedError

        with ExitStack() as hooks, suppress(_TapReachedError):
            for block in self.taps:
                hooks.enter_context(block.register_forward_hook(keep))
            # Reached if there are no taps, as where a model calls its blocks by other names. Its output then serves.
            return [_as_grid([forward().flatten(2).mT], shape).float()]
        return list(found.values())


class _TapReachedError(Exception):
    pass


def _as_grid(streams: list[Tensor], shape: torch.Size) -> Tensor:
    """Reshapes to (rows, channels, frames, height, width). Tokens that fit no picture grid become one row."""
    if streams[0].ndim == 4:
        return streams[0][:, :, None]
    if streams[0].ndim == 5:
        return rearrange(streams[0], "b t h w c -> b c t h w")
    tokens = [stream.reshape(shape[0], -1, stream.shape[-1]) for stream in streams]
    for patch in PATCH_SIZES:
        height, width = (math.ceil(side / patch) for side in shape[-2:])
        for stream in reversed(tokens):
            if stream.shape[1] == math.prod(shape[2:-2]) * height * width > PATCH_SIZES[-1]:
                return rearrange(stream, "b (t h w) c -> b c t h w", h=height, w=width)
    return rearrange(max(tokens, key=lambda stream: stream.shape[1]), "b n c -> b c 1 1 n")
