"""ComfyUI's own samplers as rivals: the plain ones worth trying, and those that other accelerators ask for."""

import copy
from dataclasses import replace
from typing import NamedTuple

import comfy.model_sampling
import comfy.samplers
import torch

from ..models.example import Example, picture_part
from ..models.families import accelerator_sampler

# Each makes one guided call a step, and adds no noise.
SAMPLERS = ("euler", "ipndm", "dpmpp_2m", "uni_pc")
# An epsilon model's first steps from its own top sigma decide almost nothing, so a short solver does better from here.
FIRST_SIGMA = 8.0
FINE_STEPS = 1000


def denoise_of(example: Example) -> float:
    """KSampler's `denoise` for this example. From an empty latent it is 1, wherever the scheduler begins."""
    return min(1.0, round(example.span[0], 3)) if picture_part(example.latent).any() else 1.0


def is_whole(example: Example) -> bool:
    """Whether it goes from pure noise to the finished picture."""
    return denoise_of(example) == 1 and bool(example.sigmas[-1] == 0)


class Solver(NamedTuple):
    """A stock sampler and scheduler, with no adapter."""

    sampler: str
    scheduler: str
    first_sigma: float | None = None

    def __str__(self) -> str:
        return f"{self.sampler}, {self.scheduler}" + (f" from sigma {self.first_sigma:g}" if self.first_sigma else "")

    def applied(self, example: Example, steps: int) -> Example:
        """With the sampler and sigmas that KSampler would use, over the example's own part of the schedule."""
        patcher = example.guider.model_patcher
        if self.first_sigma:
            # With the schedule itself cut, sampling starts from noise of unit variance, as it does at the true top.
            patcher, sampling = patcher.clone(), copy.deepcopy(example.sampling)
            sampling.set_sigmas(sampling.sigmas[sampling.sigmas <= self.first_sigma])
            patcher.add_object_patch("model_sampling", sampling)
        if is_whole(example):
            sigmas = comfy.samplers.KSampler(patcher, steps, "cpu", self.sampler, self.scheduler).sigmas
        else:
            fine = comfy.samplers.calculate_sigmas(example.sampling, self.scheduler, FINE_STEPS)
            start, end = example.sigmas[:1].cpu(), example.sigmas[-1:].cpu()
            fine = torch.cat([start, fine[(fine < start) & (fine > end)], end])
            sigmas = fine[torch.linspace(0, len(fine) - 1, steps + 1).round().long()]
        return replace(example.on(patcher), sampler=comfy.samplers.sampler_object(self.sampler), sigmas=sigmas)


EULER = Solver("euler", "simple")


def own_solver(name: str) -> Solver:
    """What another trainer's accelerator LoRA is meant to be sampled with."""
    return Solver(accelerator_sampler(name) or "lcm", "sgm_uniform")


def plain_solvers(example: Example, steps: int) -> list[Solver]:
    # In one step they are all Euler, and uni_pc is made to end at the picture.
    samplers = SAMPLERS[:1] if steps == 1 else SAMPLERS if example.sigmas[-1] == 0 else SAMPLERS[:-1]
    if example.schedule.is_flow:
        return [Solver(sampler, "simple") for sampler in samplers]
    can_cut = isinstance(example.sampling, comfy.model_sampling.ModelSamplingDiscrete) and is_whole(example)
    starts = [None, FIRST_SIGMA] if can_cut else [None]
    return [Solver(sampler, "sgm_uniform", start) for start in starts for sampler in samplers]
