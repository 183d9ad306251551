"""A model with a few-step adapter: a wrapper around each sampling, whichever node starts it, and around each call."""

from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import dataclass, field
from typing import Any, Literal

import torch
from comfy.patcher_extension import WrapperExecutor, WrappersMP
from comfy_api.torch_helpers.torch_compile import COMPILE_KEY
from torch import Tensor

from ...adapter_file import AdapterInfo
from ...errors import FewStepError
from ...samplers.corrections import Corrections, corrected
from ...samplers.placement import Placement, lowered_call
from ...samplers.schedule import Schedule
from ..models.step_hook import STUDENT_KEY, adding_to_timestep, takes_guidance
from . import rules, unmerged
from .passes import Pass
from .teacher_match import require_same_prediction

AFTER_CFG = "sampler_post_cfg_function"


@dataclass(frozen=True)
class SamplingInputs:
    """What the calls of one sampling need, with a row for each step."""

    schedule: Schedule
    sigmas: Tensor
    stock_sigmas: Tensor
    jumps: Tensor
    offsets: Tensor | None
    guidance: float | None
    pairs: dict[str, unmerged.Pair]


@dataclass(frozen=True, kw_only=True)
class Student:
    """Travels with a patched model and its clones."""

    name: str
    method: Literal["flash", "shortcut"]
    info: AdapterInfo | None
    """None for another trainer's LoRA, whose rules we do not know."""
    strength: float = 1.0
    modules: int = 0
    was_merged: bool = False
    is_built_in: bool = False
    """The model's own step input, which an adapter replaces."""
    embedding: Callable[[Tensor, Tensor], Tensor] | None = None
    """From jumps and guidance to offsets of the timestep embedding. It stays outside the model, which clones share."""
    guidance: float | None = None
    pairs: dict[str, unmerged.Pair] = field(default_factory=dict)
    """The layers of its LoRA that are not merged."""
    require_alone: Callable[[Any], None] = lambda _patcher: None

    @property
    def placement(self) -> Placement:
        return self.info.placement if self.info else Placement()

    def attach_to(self, clone: Any) -> None:
        clone.set_attachments(STUDENT_KEY, self)
        for kind, wrapper in ((WrappersMP.SAMPLER_SAMPLE, self.sample), (WrappersMP.APPLY_MODEL, self.call_model)):
            clone.remove_wrappers_with_key(kind, STUDENT_KEY)
            clone.add_wrapper_with_key(kind, STUDENT_KEY, wrapper)

    def sample(
        self, executor: Any, guider: Any, sigmas: Tensor, extra_args: dict[str, Any], callback: Any, noise: Tensor,
        latent: Tensor, *rest: Any,
    ) -> Tensor:  # fmt: skip
        sampler, options = executor.class_obj, extra_args["model_options"]
        self.require_alone(guider.model_patcher)
        callback = rules.watching_the_negative(options, callback)
        if self.info is None or not self._applies(self.info, guider, sampler, sigmas, latent):
            return executor(guider, sigmas, extra_args, callback, noise, latent, *rest)

        rules.leave_out_distilled(options, self.info)
        rules.leave_out_cfg_override(guider)
        this = Pass(guider.inner_model.model_sampling, self.placement, sampler, sigmas, noise, latent, extra_args)
        if self.strength and (problem := rules.too_few_steps(self.info, this.schedule, this.stock_sigmas)):
            raise FewStepError(f"{self.name} {problem}")
        this.move_windows(guider.conds)
        if self.info.corrections != Corrections():
            options[AFTER_CFG] = [self._correcting(self.info.corrections, this), *options.get(AFTER_CFG, ())]
        options["transformer_options"] |= {
            STUDENT_KEY: self._steps(self.info, guider, this),
            "sample_sigmas": this.sigmas,
        }
        if self.embedding or self.pairs:
            # A graph that was compiled for the teacher would be reused, without our hooks.
            options["transformer_options"]["wrappers"][WrappersMP.APPLY_MODEL].pop(COMPILE_KEY, None)
        inner = WrapperExecutor.new_class_executor(
            this.sampler.sample, this.sampler, executor.wrappers[executor.idx + 1 :]
        )
        result = inner.execute(guider, this.sigmas, extra_args, this.watching(callback), noise, this.latent, *rest)
        if not result.isfinite().all():
            raise FewStepError(
                f"Sampling with {self.name} gave NaN, which would be a black picture. Lower its strength, remove other "
                "patches, or load the model in a higher precision."
            )
        return this.hand_over(result)

    def _applies(self, info: AdapterInfo, guider: Any, sampler: Any, sigmas: Tensor, latent: Tensor) -> bool:
        """Stops on settings that would give a wrong picture. At strength 0 a Flash model is its base under those."""
        require_same_prediction(guider.model_patcher, self.name, info.prediction)
        problem = rules.problem_with(info, guider, sampler, sigmas, latent)
        if problem and (self.strength or self.was_merged or self.embedding):
            raise FewStepError(f"{self.name} {problem}")
        return not problem

    def _correcting(self, corrections: Corrections, this: Pass) -> Callable[[dict[str, Any]], Tensor]:
        values = corrections.of_steps(this.schedule, this.schedule.path_of(this.sigmas))
        values = (self.strength * values).to(this.sigmas.device)
        return lambda call: corrected(call["denoised"], this.prediction, values[min(this.steps_done, len(values) - 1)])

    def _steps(self, info: AdapterInfo, guider: Any, this: Pass) -> SamplingInputs:
        levels = this.schedule.path_of(this.sigmas)
        jumps, offsets, guidance = levels[:-1].float(), None, None
        if self.embedding:
            jumps = this.schedule.jumps(levels).float()
            guidance = rules.guidance_for(info, getattr(this.sampler, "guidance", None) or self.guidance, guider)
            with torch.no_grad():
                offsets = self.strength * self.embedding(jumps, torch.full_like(jumps, guidance))
            offsets = offsets.to(this.sigmas.device)
        device, model = this.sigmas.device, guider.inner_model
        pairs = unmerged.on_device(self.pairs, device, model.manual_cast_dtype or model.get_dtype())
        return SamplingInputs(this.schedule, this.sigmas, this.stock_sigmas, jumps.to(device), offsets, guidance, pairs)

    def call_model(self, executor: Any, x: Tensor, sigma: Tensor, *args: Any, **inputs: Any) -> Tensor:
        model, (*conditions, options) = executor.class_obj, args
        steps: SamplingInputs | None = options.get(STUDENT_KEY)
        if steps is None:
            return executor(x, sigma, *args, **inputs)
        step = (steps.sigmas[:-1] - sigma[:, None].to(steps.sigmas.device)).abs().argmin(1)
        if steps.stock_sigmas is not steps.sigmas:
            # Patches inside the model, such as IPAdapter, read their windows from these.
            stock = steps.stock_sigmas[step[: len(options.get("sigmas", sigma))]].to(sigma)
            options = options | {"sigmas": stock, "sample_sigmas": steps.stock_sigmas}
        if self.placement.max_sigma is not None:
            level = steps.schedule.to_level(sigma)
            lower = self.placement.call_level(level, steps.jumps[step].to(sigma))
            x, sigma = lowered_call(steps.schedule, x, level, lower)
        hook: Any = nullcontext()
        if steps.offsets is not None and self.info and self.info.embedder:
            hook = adding_to_timestep(model.diffusion_model, self.info.embedder, steps.offsets[step])
        if steps.guidance is not None and takes_guidance(model):
            inputs["guidance"] = torch.full_like(sigma, steps.guidance)
        with hook, unmerged.applied(model, steps.pairs):
            return executor(x, sigma, *conditions, options, **inputs)


def loaded_adapter(patcher: Any) -> Student | None:
    return patcher.get_attachment(STUDENT_KEY)
