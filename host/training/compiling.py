"""The key `compile`: torch.compile on the repeated blocks, each form of call checked before it is trusted."""

import importlib.util
import logging
from collections import Counter
from collections.abc import Callable, Hashable, Sequence
from typing import Any, Literal

import torch
from torch import Tensor, nn

from ...errors import FewStepError
from ...training.torch_internals import allow_compiled_forms

log = logging.getLogger("fewstep")

Forward = Callable[..., Any]
# Compiling takes some 20 s and saves about a millisecond a call, so `auto` waits until a form of call is common.
CALLS_BEFORE_COMPILING = 10_000
MOST_FORMS = 64
# Fused kernels round at other places, which in bf16 moves a gradient by a few percent.
TOLERANCE = 0.1
# Only patches read these, and each value would be compiled apart.
BLOCK_NUMBERS = ("block", "block_index", "transformer_index")


def calls_before_compiling(setting: Literal["auto"] | bool, device: torch.device) -> int | None:
    """None for never."""
    if setting != "auto":
        return 0 if setting else None
    return CALLS_BEFORE_COMPILING if device.type == "cuda" and importlib.util.find_spec("triton") else None


def _kind(block: nn.Module) -> object:
    return type(block), tuple(weight.shape for weight in block.parameters())


def _described(value: Any) -> Hashable:
    return (value.shape, value.dtype, value.requires_grad) if isinstance(value, Tensor) else None


class Compiler:
    def __init__(self, blocks: Sequence[nn.Module], wait: int) -> None:
        kinds = [_kind(block) for block in blocks]
        self.kinds = {
            block: kinds.index(kind) for block, kind in zip(blocks, kinds, strict=True) if kinds.count(kind) > 1
        }
        self.wait = wait
        self.calls: Counter[Hashable] = Counter()
        self.trusted: set[Hashable] = set()
        self.has_failed = False
        self._compiled: dict[nn.Module, Forward] = {}

    def choose(self, block: nn.Module, forward: Forward, role: Hashable, args: Any, kwargs: dict[str, Any]) -> Forward:
        """`forward` or its compiled form. The block's weights must be on the device."""
        if block not in self.kinds:
            return forward
        form = self.kinds[block], role, torch.is_grad_enabled(), *map(_described, (*args, *kwargs.values()))
        if form not in self.trusted:
            self.calls[form] += 1
            if self.calls[form] <= self.wait or self.has_failed or len(self.trusted) >= MOST_FORMS:
                return forward
            if not self._works(block, forward, args, kwargs):
                return forward
            self.trusted.add(form)
        return self._compiled_form(block, forward)

    def _compiled_form(self, block: nn.Module, forward: Forward) -> Forward:
        if block not in self._compiled:
            allow_compiled_forms(2 * MOST_FORMS)
            # Fixed shapes, or a recomputation could meet another graph than its forward pass did.
            compiled = torch.compile(forward, dynamic=False)
            self._compiled[block] = lambda *args, **kwargs: compiled(*args, **_without_block_numbers(kwargs))
        return self._compiled[block]

    def _works(self, block: nn.Module, forward: Forward, args: Any, kwargs: dict[str, Any]) -> bool:
        try:
            # Outside any checkpoint's record of what the block saves.
            with torch.autograd.graph.saved_tensors_hooks(Tensor.detach, lambda saved: saved):
                expected = _trial(block, forward, args, kwargs)
                found = _trial(block, self._compiled_form(block, forward), args, kwargs)
            if all(
                (ours - plain).norm() <= TOLERANCE * plain.norm() for ours, plain in zip(found, expected, strict=True)
            ):
                return True
            reason = "its results differ"
        except torch.OutOfMemoryError:
            raise
        except Exception as error:
            reason = f"{type(error).__name__}: {str(error).strip().partition(chr(10))[0]}"
        if not self.wait:
            raise FewStepError(f"compile: torch.compile fails on this model here ({reason}). Set compile: false.")
        log.info("torch.compile fails on this model here (%s), so training goes on without it.", reason)
        self.has_failed = True
        return False


def _without_block_numbers(kwargs: dict[str, Any]) -> dict[str, Any]:
    if options := kwargs.get("transformer_options"):
        return kwargs | {"transformer_options": {key: options[key] for key in options if key not in BLOCK_NUMBERS}}
    return kwargs


def _trial(block: nn.Module, forward: Forward, args: Any, kwargs: dict[str, Any]) -> list[Tensor]:
    """A block's outputs and gradients, on copies of its inputs. Nothing accumulates."""
    sources: list[Tensor] = [weight for weight in block.parameters() if weight.requires_grad]

    def copied(value: Any) -> Any:
        if not isinstance(value, Tensor):
            return value
        if value.requires_grad:
            sources.append(value := value.detach().requires_grad_())
        return value.clone()

    result = forward(*map(copied, args), **{name: copied(value) for name, value in kwargs.items()})
    outputs = [part for part in (result if isinstance(result, tuple) else (result,)) if isinstance(part, Tensor)]
    groups = [outputs]
    if ends := [output for output in outputs if output.requires_grad]:
        # Small, since sums over all tokens must stay within fp16.
        directions = [
            (0.01 * torch.arange(end.numel(), device=end.device).sin()).view(end.shape).to(end) for end in ends
        ]
        # Compiled with the graph retained, the backward pass serves callers of both kinds.
        groups.append(list(torch.autograd.grad(ends, sources, directions, retain_graph=True, materialize_grads=True)))
    return [torch.cat([part.detach().float().flatten() for part in group]) for group in groups]
