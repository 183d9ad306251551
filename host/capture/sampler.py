"""Chooses the sampler of the teacher's rollouts: the user's own, unless its fresh noise leaves no path to follow."""

import copy
import inspect
from typing import Any, NamedTuple

import comfy.samplers
import torch

from ..models.example import Example, picture_part

OTHER_PICTURES = (
    "The graph's sampler adds fresh noise at each step, which no adapter can repeat. It learns the same look, and "
    "a seed will draw another picture. To keep your seeds, use a sampler such as euler or dpmpp_2m."
)


class RolloutSampler(NamedTuple):
    sampler: Any
    adds_noise: bool = False
    keeps_seeds: bool = True
    """Whether it ends at the picture that the graph draws from the same noise."""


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


def _without_eta(sampler: Any) -> Any:
    """At an eta of zero, ancestral and SDE samplers are their deterministic twins."""
    function = getattr(sampler, "sampler_function", None)
    if function is None or "eta" not in inspect.signature(function).parameters:
        return sampler
    sampler = copy.copy(sampler)
    sampler.extra_options = sampler.extra_options | {"eta": 0.0}
    return sampler


def choose_rollout_sampler(example: Example, is_distilled: bool, can_learn_noise: bool) -> RolloutSampler:
    """A distilled model works only under its own kind of sampler, so it never gets another."""
    if not is_stochastic(example.sampler, example):
        return RolloutSampler(example.sampler)
    twin = _without_eta(example.sampler)
    has_twin = twin is not example.sampler and not is_stochastic(twin, example)
    if is_distilled and (can_learn_noise or not has_twin):
        return RolloutSampler(example.sampler, adds_noise=True, keeps_seeds=False)
    return RolloutSampler(twin if has_twin else comfy.samplers.sampler_object("dpmpp_2m"), keeps_seeds=False)
