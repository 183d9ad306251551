"""ComfyUI's own samplers as rivals: the untrained ones worth trying, and those that other accelerators ask for."""

import copy
import re
from typing import Any, NamedTuple

import comfy.model_sampling
import comfy.samplers
from torch import Tensor

from ..models.model_schedule import schedule_of

# Each makes one guided call a step, and adds no noise.
SAMPLERS = ("euler", "ipndm", "dpmpp_2m", "uni_pc")
# An epsilon model's first steps from its own top sigma decide almost nothing, so a short solver does better from here.
FIRST_SIGMA = 8.0


class Solver(NamedTuple):
    sampler: str
    scheduler: str
    first_sigma: float | None = None

    def __str__(self) -> str:
        return f"{self.sampler}, {self.scheduler}" + (f" from sigma {self.first_sigma:g}" if self.first_sigma else "")

    def plan(self, patcher: Any, steps: int) -> tuple[Any, tuple[Any, Tensor]]:
        """The model to sample, with the sampler and sigmas that KSampler would use."""
        if self.first_sigma:
            # With the schedule itself cut, sampling starts from noise of unit variance, as it does at the true top.
            patcher, sampling = patcher.clone(), copy.deepcopy(patcher.get_model_object("model_sampling"))
            sampling.set_sigmas(sampling.sigmas[sampling.sigmas <= self.first_sigma])
            patcher.add_object_patch("model_sampling", sampling)
        sigmas = comfy.samplers.KSampler(patcher, steps, "cpu", self.sampler, self.scheduler).sigmas
        return patcher, (comfy.samplers.sampler_object(self.sampler), sigmas)


# By a word in the LoRA's name. Any other is sampled as Flash, which is how LCM and DMD2 are.
OWN_SOLVERS = {
    "lightning|lightx2v|turbo|pcm": Solver("euler", "sgm_uniform"),
    "hyper|tcd": Solver("ddim", "sgm_uniform"),
}


def own_solver(name: str) -> Solver | None:
    """What another trainer's accelerator LoRA is meant to be sampled with."""
    return next((solver for words, solver in OWN_SOLVERS.items() if re.search(words, name, re.IGNORECASE)), None)


def untrained_solvers(patcher: Any) -> list[Solver]:
    sampling = patcher.get_model_object("model_sampling")
    if schedule_of(sampling).is_flow:
        return [Solver(sampler, "simple") for sampler in SAMPLERS]
    starts = [None, FIRST_SIGMA] if isinstance(sampling, comfy.model_sampling.ModelSamplingDiscrete) else [None]
    return [Solver(sampler, "sgm_uniform", start) for start in starts for sampler in SAMPLERS]
