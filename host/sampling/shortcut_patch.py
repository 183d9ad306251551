"""Tells a patched model the size of each jump and the guidance scale, under any Euler sampler."""

import math
from dataclasses import dataclass
from typing import Any

import comfy.k_diffusion.sampling
import torch
from comfy.patcher_extension import WrappersMP
from torch import Tensor

from ...adapter_file import AdapterInfo
from ...errors import FewStepError
from ...samplers.embedding import StepEmbedding
from ...samplers.schedule import FINEST_STEPS, embedded_jump
from ..models.families import Family
from ..models.model_schedule import schedule_of
from ..models.step_hook import adding_to_timestep, embedding_width, takes_guidance
from .reach import limit_reach

KEY = "fewstep_shortcut"


def require_trained_guidance(info: AdapterInfo, guidance: float) -> None:
    low, high = info.guidance
    if not low - 1e-6 <= guidance <= high + 1e-6:
        trained = f"only at {low:g}" if low == high else f"from {low:g} to {high:g}"
        raise FewStepError(
            f"guidance {guidance:g} is outside the trained range: this adapter was trained {trained}. "
            "Stay within that, or train one with a wider guidance range."
        )


@dataclass(frozen=True)
class Jumps:
    """The steps of one sampling: where each starts, its size, and its embedding."""

    sigmas: Tensor
    sizes: Tensor
    offsets: Tensor
    guidance: float

    def step_at(self, sigma: Tensor) -> Tensor:
        return (self.sigmas - sigma[:, None].to(self.sigmas.device)).abs().argmin(1)


def _jump_at(sigma: Tensor, options: dict[str, Any]) -> Tensor:
    return options[KEY].sizes[options[KEY].step_at(sigma)].to(sigma) if KEY in options else torch.zeros_like(sigma)


class ShortcutPatch:
    """Two wrappers on one clone. The embedding stays outside the model, which all clones share."""

    def __init__(
        self, model: Any, family: Family, info: AdapterInfo, weights: dict[str, Tensor], strength: float
    ) -> None:
        self.family, self.info, self.strength = family, info, strength
        with torch.device("meta"):
            self.embedding = StepEmbedding(embedding_width(model.diffusion_model, family))
        try:
            self.embedding.load_state_dict({name: weight.float() for name, weight in weights.items()}, assign=True)
        except RuntimeError as error:
            raise FewStepError(
                f"The adapter's step embedding does not fit this model. Load its own base. {error}"
            ) from None

    def attach_to(self, clone: Any) -> None:
        clone.add_wrapper_with_key(WrappersMP.SAMPLER_SAMPLE, KEY, self.plan_jumps)
        clone.add_wrapper_with_key(WrappersMP.APPLY_MODEL, KEY, self.call_model)
        limit_reach(clone, self.info.placement, _jump_at)

    def plan_jumps(self, executor: Any, guider: Any, sigmas: Tensor, extra_args: dict[str, Any], *rest: Any) -> Tensor:
        """Runs once per sampling, and embeds every step's jump."""
        sampler, model = executor.class_obj, guider.inner_model
        schedule = schedule_of(model.model_sampling)
        levels = schedule.to_level(sigmas.cpu().double())
        jumps = embedded_jump(schedule, levels[:-1], levels[1:]).float()
        uses_cfg = any(not math.isclose(getattr(guider, name, 1), 1) for name in ("cfg", "cfg1", "cfg2"))
        if jumps.any() and getattr(sampler, "sampler_function", None) is not comfy.k_diffusion.sampling.sample_euler:
            raise FewStepError(
                "A Shortcut model takes plain jumps. Choose the euler sampler, or a FewStep sampler node."
            )
        if jumps.any() and uses_cfg:
            raise FewStepError(
                f"cfg works on a Shortcut model only at the finest step size ({FINEST_STEPS} steps); in fewer steps "
                "the guidance is built in. Set cfg to 1, and use FewStep Guided Shortcut Sampler to vary it."
            )
        guidance = self._guidance(getattr(sampler, "guidance", None), guider, uses_cfg)
        with torch.no_grad():
            offsets = self.strength * self.embedding(jumps, torch.full_like(jumps, guidance))
        extra_args["model_options"]["transformer_options"][KEY] = Jumps(
            sigmas[:-1], jumps.to(sigmas.device), offsets.to(sigmas.device), guidance
        )
        return executor(guider, sigmas, extra_args, *rest)

    def _guidance(self, chosen: float | None, guider: Any, uses_cfg: bool) -> float:
        if takes_guidance(guider.inner_model):
            if chosen is None:
                chosen = guider.conds.get("positive", [{}])[0].get("guidance")
        elif uses_cfg and chosen is None:
            return 1.0
        guidance = self.info.default_guidance if chosen is None else chosen
        require_trained_guidance(self.info, guidance)
        return guidance

    def call_model(self, executor: Any, x: Tensor, sigma: Tensor, *args: Any, **inputs: Any) -> Tensor:
        model, options = executor.class_obj, args[3]
        if KEY not in options:
            return executor(x, sigma, *args, **inputs)
        jumps: Jumps = options[KEY]
        offset = jumps.offsets[jumps.step_at(sigma)]
        if takes_guidance(model):
            inputs["guidance"] = torch.full_like(sigma, jumps.guidance)
        with adding_to_timestep(model.diffusion_model, self.family, offset):
            return executor(x, sigma, *args, **inputs)
