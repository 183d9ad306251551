"""Stops a run whose teacher does not denoise, before hours are spent on copying it."""

import torch

from ...errors import FewStepError
from ...samplers.noise import Stream
from ...samplers.schedule import velocity_to_data
from ...training.contract import Batch, Denoiser

# Ratios of noise to signal. Not the very top, where a healthy epsilon model's small error swamps its prediction.
SIGMAS = (5.0, 1.5, 0.5)
# An epsilon model that is read as a v model passes -0.25 at sigma 1.5. A true denoiser never passes less than 0.
LEAST_PASSED = -0.12
# Latents are scaled to about 1. At this, a flow model with no useful output still fails at sigma 5, passing 1/6.
LARGEST_VARIANCE = 3.5


@torch.no_grad()
def noise_passed(net: Denoiser, batch: Batch, sigma: float) -> float:
    """The share of its input's noise that the teacher takes for the picture.

    By Tweedie's formula it is the posterior variance over sigma squared, which for latents of variance v is at
    most v / (v + sigma^2). A pair of opposite noises cancels whatever picture the teacher imagines.
    """
    level = torch.tensor([sigma / (1 + sigma)])
    noise = Stream("teacher check").normal((1, *batch.shape[1:]), net.device)
    up, down = (
        velocity_to_data(x, net.velocity("teacher", x, level, batch.conditions[:1]), level)
        for x in (noise * float(level), -noise * float(level))
    )
    return float(((up - down) * noise).mean() / (2 * sigma * noise.square().mean()))


def require_denoises(net: Denoiser, batch: Batch, prediction: str) -> None:
    for sigma in SIGMAS:
        passed = noise_passed(net, batch, sigma)
        if not LEAST_PASSED <= passed <= LARGEST_VARIANCE / (LARGEST_VARIANCE + sigma**2):
            raise FewStepError(
                f"The teacher does not denoise: at sigma {sigma:g} it takes {passed:.0%} of the noise for the picture. "
                f"It was loaded with the prediction type {prediction}. If that is wrong, put a ModelSamplingDiscrete "
                "node with the right one in the teacher's graph. Otherwise check the model file, the LoRAs' strengths "
                "and any ModelSampling node. If it does draw well in KSampler, set check_teacher: false."
            )
