"""What ComfyUI hands to a sampler for one prompt or picture."""

import copy
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any

import comfy.model_patcher
import comfy.sample
import comfy.samplers
import torch
from torch import Tensor

from ...samplers.schedule import Schedule
from .model_schedule import schedule_of
from .step_hook import takes_guidance

# Where nodes such as CFGNorm, PAG and RescaleCFG change how the prompt and the negative are combined.
GUIDER_PATCHES = (
    "sampler_cfg_function",
    "sampler_pre_cfg_function",
    "sampler_post_cfg_function",
    "sampler_calc_cond_batch_function",
)


@dataclass(frozen=True)
class Example:
    """The arguments of `CFGGuider.sample`, for one picture, without the noise."""

    guider: Any
    """Holds the model, the conditioning and any cfg."""
    latent: Any
    """A batch of one. Video with sound is one of ComfyUI's nested tensors."""
    mask: Any
    sampler: Any
    sigmas: Tensor
    adds_noise: bool = True
    """False for a pass that goes on from another's unfinished latent."""

    @property
    def sampling(self) -> Any:
        return self.guider.model_patcher.get_model_object("model_sampling")

    @property
    def schedule(self) -> Schedule:
        return schedule_of(self.sampling)

    @property
    def levels(self) -> Tensor:
        """The noise levels of its sampler's steps."""
        schedule = self.schedule
        return schedule.path_of(self.sigmas).clamp(max=schedule.levels[-1])

    @property
    def span(self) -> list[float]:
        """Where on the schedule sampling starts and stops: 1 is the top, and 0 the finished picture."""
        return self.schedule.position(self.levels[[0, -1]]).tolist()

    @property
    def embedded_guidance(self) -> float | None:
        """For a model such as Flux dev, which takes its guidance as an input."""
        if not takes_guidance(self.guider.model_patcher.model):
            return None
        return self.guider.original_conds["positive"][0].get("guidance", 3.5)

    @property
    def has_one_scale(self) -> bool:
        return type(self.guider).set_cfg is comfy.samplers.CFGGuider.set_cfg

    @property
    def cfg(self) -> float:
        """The highest, for a guider that has one for each step."""
        return max(self.guider.cfg) if isinstance(self.guider.cfg, list | tuple) else self.guider.cfg

    @property
    def guidance(self) -> float:
        """What a student's slider stands for. 1 if the guider has several scales, which then stay as they are."""
        return self.embedded_guidance or (self.guider.cfg if self.has_one_scale else 1.0)

    def noise(self, seed: int) -> Any:
        return comfy.sample.prepare_noise(self.latent, seed) * self.adds_noise

    @torch.no_grad()
    def sample(self, noise: Any, seed: int) -> Any:
        """The finished latent, by ComfyUI's own sampling. Some samplers write to their sigmas."""
        return self.guider.sample(noise, self.latent, self.sampler, self.sigmas.clone(), self.mask, None, True, seed)

    def at_guidance(self, guidance: float) -> "Example":
        guider = copy.copy(self.guider)
        if self.embedded_guidance is not None:
            conds = guider.original_conds.items()
            guider.original_conds = {name: [cond | {"guidance": guidance} for cond in own] for name, own in conds}
        elif self.has_one_scale and "negative" in guider.original_conds:
            guider.cfg = guidance
        return replace(self, guider=guider)

    def on(self, patcher: Any) -> "Example":
        """The same guider around a clone of its model that has other patches."""
        guider = copy.copy(self.guider)
        guider.model_patcher, guider.model_options = patcher, patcher.model_options
        return replace(self, guider=guider)

    def unguided(self, patcher: Any) -> "Example":
        """The inputs for a student: no negative prompt, cfg or guidance patches, since it has learnt those."""
        patcher = patcher.clone()
        patcher.model_options = comfy.model_patcher.create_model_options_clone(self.guider.model_options)
        for name in (*GUIDER_PATCHES, "disable_cfg1_optimization"):
            patcher.model_options.pop(name, None)
        guider = comfy.samplers.CFGGuider(patcher)
        guider.original_conds = {"positive": self.guider.original_conds["positive"]}
        return replace(self, guider=guider)


def state_resetter(guider: Any) -> Callable[[], None]:
    """Returns a function that makes the patches forget earlier calls: APG its momentum, and a KV cache its keys."""
    values = [guider.model_options.get(name) for name in GUIDER_PATCHES]
    patches = [patch for value in values for patch in (value if isinstance(value, list) else [value])]
    saved = []
    for cell in (cell for patch in patches for cell in getattr(patch, "__closure__", None) or ()):
        with suppress(ValueError):  # The variable was never assigned.
            saved.append((cell, cell.cell_contents))

    def reset() -> None:
        for cell, value in saved:
            cell.cell_contents = value
        # As newer ComfyUI versions do after each sampling.
        if clean_up := getattr(guider.model_patcher, "model_patches_call_function", None):
            clean_up("cleanup")

    return reset


def picture_part(latent: Any) -> Tensor:
    """Of a video with sound, the video."""
    return latent.unbind()[0] if latent.is_nested else latent


def controls_of(conds: Iterable[dict[str, Any]]) -> Iterator[Any]:
    for cond in conds:
        control = cond.get("control")
        while control is not None:
            yield control
            control = control.previous_controlnet


@torch.no_grad()
def decoded(vae: Any, samples: Any) -> Tensor:
    """What a sampler returned, in 8 bits, as (rows, frames, height, width, 3)."""
    pictures = vae.decode(picture_part(samples).float())[..., :3]
    frames = pictures if pictures.ndim == 5 else pictures[:, None]
    return (frames.float().cpu().clamp(0, 1) * 255).round().byte()


def is_stochastic(sampler: Any, example: Example) -> bool:
    """Runs it with two seeds on a linear stand-in for the model, which needs no weights."""
    guider = comfy.samplers.CFGGuider(example.guider.model_patcher)
    guider.inner_model, guider.conds = example.guider.model_patcher.model, {}
    latent = torch.zeros_like(picture_part(example.latent))
    noise = torch.randn(latent.shape, generator=torch.Generator().manual_seed(0))

    def halve(call: dict[str, Any]) -> list[torch.Tensor]:
        return [call["input"] / 2 for _ in call["conds"]]

    def sample(seed: int) -> torch.Tensor:
        options = {"sampler_calc_cond_batch_function": halve, "transformer_options": {"sample_sigmas": example.sigmas}}
        arguments = {"model_options": options, "seed": seed}
        return sampler.sample(guider, example.sigmas.clone(), arguments, None, noise, latent, None, True)

    with torch.random.fork_rng([]):
        return not torch.allclose(sample(1), sample(2), equal_nan=True)
