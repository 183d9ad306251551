"""Tells a patched model the size of each jump and the guidance scale, under any Euler sampler."""

from dataclasses import dataclass
from typing import Any, NoReturn

import torch
from comfy.patcher_extension import WrappersMP
from comfy_api.torch_helpers.torch_compile import COMPILE_KEY
from torch import Tensor

from ...adapter_file import AdapterInfo
from ...errors import FewStepError
from ...samplers.embedding import StepEmbedding
from ...samplers.schedule import embedded_jump
from ..models.families import Family
from ..models.model_schedule import schedule_of
from ..models.step_hook import adding_to_timestep, embedding_width, takes_guidance
from .any_sampler import uses_cfg
from .reach import limit_reach

KEY = "fewstep_shortcut"


def require_trained_guidance(info: AdapterInfo, guidance: float) -> None:
    low, high = info.guidance
    if not low - 1e-6 <= guidance <= high + 1e-6:
        trained = f"only at {low:g}" if low == high else f"from {low:g} to {high:g}"
        raise FewStepError(
            f"guidance {guidance:g} is outside the trained range: this adapter was trained {trained}. "
            "Stay within that, or set 0 on a FewStep node for the trained value."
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


def _refuse_to_save(*_: Any) -> NoReturn:
    raise FewStepError(
        "A checkpoint cannot hold a Shortcut adapter's step embedding, and would give blurred pictures. Save the "
        "model from before FewStep Shortcut Patch, and keep the adapter as its own file."
    )


class ShortcutPatch:
    """Two wrappers on one clone. The embedding stays outside the model, which all clones share."""

    def __init__(
        self, model: Any, family: Family, info: AdapterInfo, weights: dict[str, Tensor], strength: float,
        guidance: float | None,
    ) -> None:  # fmt: skip
        self.family, self.info, self.strength, self.guidance = family, info, strength, guidance
        if guidance is not None:
            require_trained_guidance(info, guidance)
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
        # Every node that saves a model asks its config to name the weights.
        # copy.copy fails on it, since newer versions answer None for any missing attribute.
        original = clone.get_model_object("model_config")
        config = object.__new__(type(original))
        vars(config).update(vars(original), process_unet_state_dict_for_saving=_refuse_to_save)
        clone.add_object_patch("model_config", config)

    def plan_jumps(self, executor: Any, guider: Any, sigmas: Tensor, extra_args: dict[str, Any], *rest: Any) -> Tensor:
        """Runs once per sampling, and embeds every step's jump."""
        sampler, model = executor.class_obj, guider.inner_model
        schedule = schedule_of(model.model_sampling)
        levels = schedule.to_level(sigmas.cpu().double())
        jumps = embedded_jump(schedule, levels[:-1], levels[1:]).float()
        guidance = self._guidance(getattr(sampler, "guidance", None) or self.guidance, guider)
        with torch.no_grad():
            offsets = self.strength * self.embedding(jumps, torch.full_like(jumps, guidance))
        options = extra_args["model_options"]["transformer_options"]
        options[KEY] = Jumps(sigmas[:-1], jumps.to(sigmas.device), offsets.to(sigmas.device), guidance)
        # A graph that was compiled for the teacher would be reused, without the hook that adds the embedding.
        options["wrappers"][WrappersMP.APPLY_MODEL].pop(COMPILE_KEY, None)
        return executor(guider, sigmas, extra_args, *rest)

    def _guidance(self, chosen: float | None, guider: Any) -> float:
        if takes_guidance(guider.inner_model):
            if chosen is None:
                chosen = guider.conds.get("positive", [{}])[0].get("guidance")
        elif uses_cfg(guider) and chosen is None:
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
