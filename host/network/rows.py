"""An Example as ComfyUI prepares it for sampling, and the model calls that are made on it."""

import copy
from collections.abc import Hashable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial
from types import SimpleNamespace
from typing import Any

import comfy.conds
import comfy.model_patcher
import comfy.samplers
import torch
from comfy.patcher_extension import WrappersMP, add_wrapper
from torch import Tensor

from ..models.example import Example, controls_of

Conds = list[dict[str, Any]]
# With any of these, a conditioning covers only part of the picture or of the schedule, or brings another network.
UNUSUAL = {"control", "gligen", "hooks", "area", "mask", "strength", "start_percent", "end_percent"}


def is_plain(example: Example) -> bool:
    """Whether the graph uses plain CFG, with one prompt for each side and no model patches."""
    guider, patcher = example.guider, example.guider.model_patcher
    conds = [cond for own in guider.original_conds.values() for cond in own]
    return (
        type(guider).predict_noise is comfy.samplers.CFGGuider.predict_noise
        and (example.embedded_guidance is None or guider.cfg == 1)
        and all(len(own) == 1 for own in guider.original_conds.values())
        and not any(cond.keys() & UNUSUAL for cond in conds)
        and guider.model_options == {"transformer_options": {}}
        and not any(patcher.wrappers.values())
        and patcher.object_patches.keys() <= {"model_sampling"}
    )


def other_models(guider: Any) -> dict[str, Any]:
    """The further models that a guider holds, such as one for the negative prompt, by their attribute names."""
    held = {name: value for name, value in vars(guider).items() if isinstance(value, comfy.model_patcher.ModelPatcher)}
    return {name: patcher for name, patcher in held.items() if patcher.model is not guider.model_patcher.model}


@dataclass(frozen=True)
class Row:
    """One image's inputs. The guider is ready to be called, as it is inside a sampler."""

    example: Example
    guider: Any
    options: dict[str, Any]
    latent: Tensor
    """The starting latent, in the model's own scale. Video and sound are packed into one tensor."""
    mask: Tensor | None
    sigmas: Tensor
    shapes: Any
    shares_passes: bool
    side: str = "positive"

    @classmethod
    def of(cls, example: Example, shares_passes: bool) -> "Row":
        """Has ComfyUI prepare the example, but load no weights, since the trainer has placed them."""
        found: list[Any] = []
        guider = copy.copy(example.guider)
        guider.model_options = options = comfy.model_patcher.create_model_options_clone(guider.model_options)
        guider.original_conds = _with_own_controls(guider.original_conds)
        others = {name: patcher.clone() for name, patcher in other_models(guider).items()}
        vars(guider).update(others)
        for each in (options, *(patcher.model_options for patcher in others.values())):
            add_wrapper(WrappersMP.PREPARE_SAMPLING, _load_nothing, each, is_model_options=True)

        def keep(prepared: Any, sigmas: Tensor, extra_args: Any, *rest: Any) -> Tensor:
            _callback, _noise, latent, mask, *_ = rest
            shapes = getattr(prepared.inner_model, "latent_shapes", None)
            found.extend((copy.copy(prepared), extra_args["model_options"], latent, mask, sigmas, shapes))
            return latent

        # This sampler takes no step, and only keeps what ComfyUI has prepared for it.
        replace(example, guider=guider, sampler=SimpleNamespace(sample=keep)).sample(example.noise(0), 0)
        return cls(example, *found, shares_passes and example.mask is None)  # type: ignore[call-arg]

    @cached_property
    def negative(self) -> "Row":
        return replace(self, side="negative")

    @cached_property
    def signature(self) -> Hashable:
        """Equal for rows that can share a pass. Padding prompts to one length would change the result."""
        if not self.shares_passes:
            return None
        return self._shapes_of(self.side)

    @cached_property
    def guided_signature(self) -> Hashable:
        """Equal for rows that can share a sampling, which also reads the negative prompt."""
        return tuple(map(self._shapes_of, self.guider.conds)) if self.shares_passes else None

    def _shapes_of(self, side: str) -> Hashable:
        [cond] = self.guider.conds[side]
        return tuple((name, _shape_of(value.cond)) for name, value in cond["model_conds"].items())

    def guided(self, guidance: float, others: Sequence["Row"] = ()) -> Any:
        """The user's guider with its one scale at `guidance`, for this row and any `others` that share its passes."""
        guider = copy.copy(self.guider)
        guider.conds = {side: _batched_conds([self, *others], side) for side in guider.conds}
        for patcher in other_models(guider).values():
            patcher.model.current_patcher = patcher
        if self.example.embedded_guidance is not None:
            guider.conds = {side: _at_guidance(own, torch.tensor([guidance])) for side, own in guider.conds.items()}
        else:
            guider.cfg = self.example.at_guidance(guidance).guider.cfg
        return guider

    def masked(self, denoise: Any, x: Tensor, sigma: Tensor, noise: Tensor | None, options: dict[str, Any]) -> Tensor:
        """Calls `denoise` as ComfyUI's samplers do, which keep the latent outside any mask."""
        inpaint = comfy.samplers.KSamplerX0Inpaint(denoise, self.sigmas)
        inpaint.latent_image, inpaint.noise = self.latent, noise
        return inpaint(x, sigma, self.mask, options, 0)


class Unguided:
    """One model call on a batch of rows, with ControlNets and attention patches, but no cfg or guidance patches."""

    def __init__(self, rows: Sequence[Row], guidance: Tensor | None) -> None:
        first = rows[0]
        self.inner_model, self.conds = first.guider.inner_model, _batched_conds(rows)
        if guidance is not None and first.example.embedded_guidance is not None:
            self.conds = _at_guidance(self.conds, guidance)

    def __call__(self, x: Tensor, sigma: Tensor, model_options: dict[str, Any], seed: int) -> Tensor:
        return comfy.samplers.calc_cond_batch(self.inner_model, [self.conds], x, sigma, model_options)[0]


def _batched_conds(rows: Sequence[Row], side: str | None = None) -> Conds:
    """One conditioning with a row for each: its own side's, unless `side` is given."""
    first, *others = (row.guider.conds[side or row.side] for row in rows)
    if not others:
        return first
    joined = {
        name: cond._copy_with(cond.concat([other[0]["model_conds"][name] for other in others]))
        for name, cond in first[0]["model_conds"].items()
    }
    return [first[0] | {"model_conds": joined}]


def _load_nothing(_executor: Any, patcher: Any, _shape: Any, conds: Any, **_: Any) -> tuple[Any, Any, list[Any]]:
    return patcher.model, conds, []


def _at_guidance(conds: Conds, guidance: Tensor) -> Conds:
    return [
        cond | {"model_conds": cond["model_conds"] | {"guidance": comfy.conds.CONDRegular(guidance)}} for cond in conds
    ]


def _with_own_controls(conds: dict[str, Conds]) -> dict[str, Conds]:
    """A ControlNet keeps the first hint that it sees, so each row gets a copy, which is never set up or cleared."""
    copies: dict[Any, Any] = {None: None}
    for control in reversed([control for own in conds.values() for control in controls_of(own)]):
        if control not in copies:
            copies[control] = own = copy.copy(control)
            own.previous_controlnet = copies[control.previous_controlnet]
            own.pre_run = own.cleanup = lambda *_: None
            own.get_control = partial(_control_signal, own.get_control)
            own.control_merge = partial(_merge_copies, own.control_merge)
    return {
        side: [cond | {"control": copies[cond["control"]]} if "control" in cond else cond for cond in own]
        for side, own in conds.items()
    }


def _control_signal(get_control: Any, x: Tensor, *args: Any, **kwargs: Any) -> Any:
    """A ControlNet passes no gradient to the picture. One that shares the model's layers passes one to those."""
    with torch.set_grad_enabled(torch.is_grad_enabled() and not x.requires_grad):
        return get_control(x, *args, **kwargs)


def _merge_copies(merge: Any, signals: dict[str, Any], *rest: Any, **options: Any) -> Any:
    """ComfyUI scales them in place, which autograd forbids on some views."""
    copies = {name: [part if part is None else part.clone() for part in own] for name, own in signals.items()}
    return merge(copies, *rest, **options)


def _shape_of(value: Any) -> Hashable:
    if isinstance(value, list | tuple):
        return tuple(map(_shape_of, value))
    return value.shape if isinstance(value, Tensor) else value if isinstance(value, Hashable) else id(value)
