"""Chooses the sampler of the teacher's rollouts: the user's own, unless its fresh noise leaves no path to follow."""

import copy
import inspect
from typing import Any, NamedTuple

import comfy.samplers

from ..models.example import Example, is_stochastic

OTHER_PICTURES = (
    "The graph's sampler adds fresh noise at each step, which no adapter can repeat. It learns the same look, and "
    "a seed will draw another picture. To keep your seeds, use a sampler such as euler or dpmpp_2m."
)


class RolloutSampler(NamedTuple):
    """The sampler with which the teacher draws the training targets."""

    sampler: Any
    adds_noise: bool = False
    keeps_seeds: bool = True
    """Whether it ends at the picture that the graph draws from the same noise."""


def _without_eta(sampler: Any) -> Any:
    """At an eta of zero, ancestral and SDE samplers are deterministic."""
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
