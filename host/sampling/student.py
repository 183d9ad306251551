"""A model with a few-step adapter: a wrapper around each sampling, whichever node starts it, and around each call."""

import logging
from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import dataclass, field
from typing import Any, Literal

import torch
from comfy.patcher_extension import WrappersMP
from comfy_api.torch_helpers.torch_compile import COMPILE_KEY
from torch import Tensor

from ...adapter_file import AdapterInfo
from ...errors import FewStepError
from ...samplers.corrections import corrected
from ...samplers.placement import lowered_call
from ...samplers.schedule import Schedule
from ..models.model_schedule import schedule_of
from ..models.side_lora import Pair, running_beside
from ..models.step_hook import STUDENT_KEY, adding_to_timestep, takes_guidance
from . import rules
from .passes import Pass, fresh_noise_seed, move_windows, plan_pass
from .teacher_match import require_same_prediction

AFTER_CFG = "sampler_post_cfg_function"


@dataclass(frozen=True)
class SamplingInputs:
    """What the calls of one sampling need, with a row for each step."""

    schedule: Schedule
    sigmas: Tensor
    even_sigmas: Tensor
    jumps: Tensor
    offsets: Tensor | None
    guidance: float | None
    pairs: dict[str, Pair]


@dataclass(frozen=True, kw_only=True)
class Student:
    """An adapter's part in sampling. It is attached to the patched model, and its clones inherit it."""

    name: str
    method: Literal["flash", "shortcut"]
    info: AdapterInfo | None
    """None for another trainer's LoRA, whose rules we do not know."""
    strength: float = 1.0
    modules: int = 0
    was_merged: bool = False
    is_built_in: bool = False
    """Whether the step input is the model's own, which an adapter may replace."""
    embedding: Callable[[Tensor, Tensor], Tensor] | None = None
    """From jumps and guidance to offsets of the timestep embedding. It stays outside the model, which clones share."""
    guidance: float | None = None
    pairs: dict[str, Pair] = field(default_factory=dict)
    """The layers of its LoRA that are not merged."""
    require_alone: Callable[[Any], None] = lambda _patcher: None
    show_notes: Callable[[list[str], bool], None] = lambda _notes, _ignores_negative: None
    """Tells the user of the settings that a pass does not follow."""

    def attach_to(self, clone: Any) -> None:
        clone.set_attachments(STUDENT_KEY, self)
        for kind, wrapper in ((WrappersMP.SAMPLER_SAMPLE, self.sample), (WrappersMP.APPLY_MODEL, self.call_model)):
            clone.remove_wrappers_with_key(kind, STUDENT_KEY)
            clone.add_wrapper_with_key(kind, STUDENT_KEY, wrapper)

    def sample(
        self, executor: Any, guider: Any, sigmas: Tensor, extra_args: dict[str, Any], callback: Any, noise: Tensor,
        latent: Tensor, *rest: Any,
    ) -> Tensor:  # fmt: skip
        sampler, options, info = executor.class_obj, extra_args["model_options"], self.info
        self.require_alone(guider.model_patcher)
        callback = rules.watching_the_negative(options, callback)
        is_off = not (self.strength or self.was_merged)
        if info is None or len(sigmas) < 2 or (is_off and self.method == "shortcut"):
            return executor(guider, sigmas, extra_args, callback, noise, latent, *rest)

        require_same_prediction(guider.model_patcher, self.name, info.prediction)
        schedule, is_empty = schedule_of(guider.inner_model.model_sampling), not latent.any()
        if problem := rules.problem_with(info, schedule, guider, sampler, sigmas, is_empty):
            # At strength 0 a Flash adapter may be merged into the checkpoint, so it still serves what it can.
            if is_off:
                return executor(guider, sigmas, extra_args, callback, noise, latent, *rest)
            raise FewStepError(f"{self.name} {problem}")
        this = plan_pass(info, schedule, sampler, sigmas, is_empty)
        if not is_off and (problem := rules.too_few_steps(info, schedule, this)):
            raise FewStepError(f"{self.name} {problem}")

        rules.leave_out_distilled(options, info)
        rules.leave_out_cfg_override(guider)
        move_windows(this, guider.conds)
        self._report(len(sigmas) - 1, len(this.sigmas) - 1, guider, options)
        if self.method == "flash":
            extra_args["seed"] = fresh_noise_seed(sampler, extra_args.get("seed") or 0, noise, sigmas)
        if (values := self.strength * info.corrections.of_steps(schedule, schedule.path_of(this.sigmas))).any():
            callback = _correcting(values.to(sigmas.device), options, callback)
        inputs = self._inputs(info, schedule, guider, sampler, this)
        options["transformer_options"] |= {STUDENT_KEY: inputs, "sample_sigmas": this.sigmas}
        if self.embedding or self.pairs:
            # A graph that was compiled for the teacher would be reused, without our hooks.
            options["transformer_options"]["wrappers"][WrappersMP.APPLY_MODEL].pop(COMPILE_KEY, None)
        result = executor(guider, this.sigmas, extra_args, callback, noise, latent, *rest)
        if not result.isfinite().all():
            raise FewStepError(
                f"{self.name} gave NaN: lower its strength, remove other patches, or load the model in more precision."
            )
        return result

    def _report(self, asked: int, taken: int, guider: Any, options: dict[str, Any]) -> None:
        notes = []
        if taken < asked:
            notes.append(f"Took {taken} steps, not {asked}: more would spoil this Flash adapter's picture.")
            logging.info("FewStep: %s", *notes)
        reads_negative = rules.uses_cfg(guider) or options.get(rules.READS_NEGATIVE)
        self.show_notes(notes, not (reads_negative or takes_guidance(guider.inner_model)))

    def _inputs(self, info: AdapterInfo, schedule: Schedule, guider: Any, sampler: Any, this: Pass) -> SamplingInputs:
        levels, device, model = schedule.path_of(this.sigmas), this.sigmas.device, guider.inner_model
        jumps, offsets, guidance = levels[:-1].float(), None, None
        if self.embedding:
            jumps = schedule.jumps(levels).float()
            guidance = rules.guidance_for(info, getattr(sampler, "guidance", None) or self.guidance, guider)
            with torch.no_grad():
                offsets = (self.strength * self.embedding(jumps, torch.full_like(jumps, guidance))).to(device)
        dtype = model.manual_cast_dtype or model.get_dtype()
        pairs = {name: Pair(down.to(device, dtype), up.to(device, dtype)) for name, (down, up) in self.pairs.items()}
        return SamplingInputs(schedule, this.sigmas, this.even_sigmas, jumps.to(device), offsets, guidance, pairs)

    def call_model(self, executor: Any, x: Tensor, sigma: Tensor, *args: Any, **inputs: Any) -> Tensor:
        model, (*conditions, options) = executor.class_obj, args
        steps: SamplingInputs | None = options.get(STUDENT_KEY)
        if steps is None or self.info is None:
            return executor(x, sigma, *args, **inputs)
        step = (steps.sigmas[:-1] - sigma[:, None].to(steps.sigmas.device)).abs().argmin(1)
        if steps.even_sigmas is not steps.sigmas:
            # Patches inside the model, such as IPAdapter, compare their start and end percents with these.
            even = steps.even_sigmas[step[: len(options.get("sigmas", sigma))]].to(sigma)
            options = options | {"sigmas": even, "sample_sigmas": steps.even_sigmas}
        if self.info.placement.max_sigma is not None:
            level = steps.schedule.to_level(sigma)
            lower = self.info.placement.call_level(level, steps.jumps[step].to(sigma))
            x, sigma = lowered_call(steps.schedule, x, level, lower)
        hook: Any = nullcontext()
        if steps.offsets is not None and self.info.embedder:
            hook = adding_to_timestep(model.diffusion_model, self.info.embedder, steps.offsets[step])
        if steps.guidance is not None and takes_guidance(model):
            inputs["guidance"] = torch.full_like(sigma, steps.guidance)
        with hook, running_beside(model, steps.pairs):
            return executor(x, sigma, *conditions, options, **inputs)


def _correcting(values: Tensor, options: dict[str, Any], callback: Callable[..., None] | None) -> Callable[..., None]:
    """Corrects each step's prediction ahead of other patches and of the mask. Returns the callback that it needs."""
    step, before = 0, None

    def correct(call: dict[str, Any]) -> Tensor:
        return corrected(call["denoised"], before, values[min(step, len(values) - 1)])

    def end_step(number: int, prediction: Tensor, *rest: Any) -> None:
        nonlocal step, before
        step, before = number + 1, prediction
        if callback:
            callback(number, prediction, *rest)

    options[AFTER_CFG] = [correct, *options.get(AFTER_CFG, ())]
    return end_step


def loaded_adapter(patcher: Any) -> Student | None:
    return patcher.get_attachment(STUDENT_KEY)
