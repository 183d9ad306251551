"""Runs one of ComfyUI's samplers and records the path that it takes."""

from collections.abc import Callable
from typing import Any

import comfy.model_patcher
import torch
from torch import Tensor

from ...training.contract import Trajectory, interpolate
from .rows import Row


def resampled_sigmas(sigmas: Tensor, steps: int) -> Tensor:
    """The same curve of sigmas in another number of steps."""
    return torch.nn.functional.interpolate(sigmas[None, None], steps + 1, mode="linear", align_corners=True)[0, 0]


@torch.no_grad()
def record_sampling(
    row: Row, guider: Any, sampler: Any, sigmas: Tensor, noise: Tensor, latent: Tensor, seed: int,
    before_call: Callable[[], None],
) -> Trajectory:  # fmt: skip
    """The path is read from the model's calls, since samplers differ in what they tell their callback."""
    calls: list[tuple[Tensor, Tensor, Tensor]] = []
    predict, schedule = guider.outer_predict_noise, row.example.schedule

    def note(sigma: Tensor, x: Tensor, prediction: Tensor) -> None:
        level = schedule.path_of(sigma)
        # Second-order and adaptive samplers make trial calls. A later call at that level or above replaces them.
        while len(calls) > 1 and calls[-1][0] <= level:
            calls.pop()
        if not calls or level < calls[-1][0]:
            calls.append((level, x.float().cpu() / schedule.input_scale(level), prediction.float().cpu()))

    def predict_and_note(x: Tensor, sigma: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        before_call()
        prediction = predict(x, sigma, *args, **kwargs)
        note(sigma[0] if calls else sigmas[0], x, prediction)
        return prediction

    guider.outer_predict_noise = predict_and_note
    options = comfy.model_patcher.create_model_options_clone(row.options)
    options["transformer_options"]["sample_sigmas"] = sigmas
    # Some samplers draw from the global generator, and some write to their sigmas.
    with torch.random.fork_rng([]):
        torch.manual_seed(seed)
        arguments = {"model_options": options, "seed": seed}
        result = sampler.sample(guider, sigmas.clone(), arguments, None, noise, latent, row.mask, True)
    end = guider.inner_model.model_sampling.noise_scaling(sigmas[-1], torch.zeros_like(result), result)
    note(sigmas[-1], end, end)
    called, states, predictions = (torch.stack(part) for part in zip(*calls, strict=True))
    levels = schedule.path_of(sigmas).float()
    at_levels = (torch.stack([interpolate(called, part, level) for level in levels]) for part in (states, predictions))
    return Trajectory(levels, *at_levels)
