"""Stands before every sampling of a student, whichever node starts it: the right picture, or the whole cure."""

import math
from dataclasses import dataclass
from typing import Any, Literal

import comfy.k_diffusion.sampling
import comfy.samplers
import torch
from comfy.patcher_extension import WrappersMP
from torch import Tensor

from ...adapter_file import AdapterInfo
from ...errors import FewStepError
from ...samplers.placement import Placement
from ...samplers.schedule import FINEST_STEPS, Schedule, embedded_jump
from ..models.model_schedule import schedule_of
from .already_loaded import Probes
from .teacher_match import require_same_prediction

KEY = "fewstep"
STOCK_SAMPLERS = {"flash": "lcm", "shortcut": "euler"}
NEGATIVE_CURE = "For a negative prompt in few steps, add Normalized Attention Guidance to the model."
# An empty latent must start at this share of the highest noise level or above.
LEAST_START = 0.9


class OwnSampler(comfy.samplers.KSAMPLER):
    """The SAMPLER of a FewStep node, whose sigmas are already the adapter's."""


@dataclass(frozen=True)
class Loaded:
    """Travels with a patched model and its clones."""

    name: str
    method: Literal["flash", "shortcut"]
    info: AdapterInfo | None
    modules: int
    strength: float
    was_merged: bool
    probes: Probes

    @property
    def placement(self) -> Placement:
        return self.info.placement if self.info else Placement()

    def attach_to(self, clone: Any) -> None:
        """Before any wrapper that reads the sigmas, since this one may move them."""
        clone.set_attachments(KEY, self)
        clone.add_wrapper_with_key(WrappersMP.SAMPLER_SAMPLE, KEY, self.sample)

    def sample(
        self, executor: Any, guider: Any, sigmas: Tensor, extra_args: dict[str, Any], callback: Any, noise: Tensor,
        latent: Tensor, *rest: Any,
    ) -> Tensor:  # fmt: skip
        patcher, sampler = guider.model_patcher, executor.class_obj
        self._require_once(patcher)
        require_same_prediction(patcher, self.name, self.info.prediction if self.info else None)
        schedule = schedule_of(guider.inner_model.model_sampling)
        levels = schedule.to_level(sigmas.cpu().double())
        faults = self._faults(guider, sampler, schedule, levels, latent)
        if faults and (self.strength or self.method == "shortcut"):
            raise FewStepError(self._cure(faults))
        options = extra_args["model_options"]["transformer_options"]
        # At strength 0 a Flash model is its base to every sampler but its own.
        options[KEY] = not faults
        if not faults and not isinstance(sampler, OwnSampler):
            sigmas = options["sample_sigmas"] = self._placed(guider.inner_model.model_sampling, sigmas)
        result = executor(guider, sigmas, extra_args, callback, noise, latent, *rest)
        if not result.isfinite().all():
            raise FewStepError(
                f"Sampling with {self.name} gave NaN, which would be a black picture. Lower its strength, remove other "
                "patches, or load the model in a higher precision."
            )
        return result

    def _require_once(self, patcher: Any) -> None:
        has_others = any(len(patcher.patches.get(key, ())) > (not self.was_merged) for key in self.probes.changes)
        if has_others and self.probes.strength_in(patcher) > (0 if self.was_merged else self.strength) + 0.05:
            raise FewStepError(f"{self.name} is in this model twice. Remove the Load LoRA or merge node that adds it.")

    def _faults(self, guider: Any, sampler: Any, schedule: Schedule, levels: Tensor, latent: Tensor) -> list[str]:
        if self.method == "shortcut" and not embedded_jump(schedule, levels[:-1], levels[1:]).any():
            return []
        faults = ["at this cfg"] if uses_cfg(guider) else []
        if isinstance(sampler, OwnSampler):
            return faults
        # A single step to the end is the same in both.
        names = STOCK_SAMPLERS.values() if len(levels) == 2 and levels[1] == 0 else [STOCK_SAMPLERS[self.method]]
        allowed = [getattr(comfy.k_diffusion.sampling, f"sample_{name}") for name in names]
        if getattr(sampler, "sampler_function", None) not in allowed:
            faults.append("with this sampler")
        top = schedule.levels[-1]
        if self.method == "flash":
            top = self.placement.call_level(top, top)
        if levels[0] < LEAST_START * top and not latent.any():
            faults.append("from an empty latent unless it starts at full noise, with denoise 1")
        return faults

    def _cure(self, faults: list[str]) -> str:
        cure = (
            f"{self.name} gives a wrong picture {', or '.join(faults)}. Set cfg to 1, the sampler to "
            f"{STOCK_SAMPLERS[self.method]} and the scheduler to simple, with about 4 steps; or use FewStep "
            f"{self.method.title()} Sampler. Its guidance is built in"
        )
        if self.method == "shortcut":
            cure += f": set it on FewStep Shortcut Patch. cfg works only at {FINEST_STEPS} steps"
        return f"{cure}. {NEGATIVE_CURE}"

    def _placed(self, sampling: Any, sigmas: Tensor) -> Tensor:
        """The `simple` scheduler's even steps become the trained ones. Any other sigmas are the user's choice."""
        if self.placement.top == 1 or len(sigmas) < 2:
            return sigmas
        steps, schedule = len(sigmas) - 1, schedule_of(sampling)
        if not torch.allclose(sigmas.cpu().float(), comfy.samplers.simple_scheduler(sampling, steps)):
            return sigmas
        return schedule.to_sigma(schedule.level(self.placement.positions(steps))).to(sigmas)


def uses_cfg(guider: Any) -> bool:
    return any(not math.isclose(getattr(guider, name, 1), 1) for name in ("cfg", "cfg1", "cfg2"))


def flash_jump(sigma: Tensor, options: dict[str, Any]) -> Tensor | None:
    return None if options.get(KEY, True) else torch.zeros_like(sigma)
