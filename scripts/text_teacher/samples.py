"""The pretrained model's own converged samples, which are all the pictures that the prompt path sees."""

from functools import cache
from pathlib import Path
from typing import Any

import comfy.sample
import comfy.samplers
import torch
from comfy.k_diffusion.sampling import get_sigmas_karras
from fewstep.host.builtin import cifar10
from fewstep.host.models.loading import compute_dtype
from safetensors.torch import load_file, save_file
from torch import Tensor

BATCHES, BATCH_SIZE = 96, 16
# With fewer steps the prompt path learns their blur, and guidance multiplies it.
SIGMAS = get_sigmas_karras(16, 0.02, 40.0)


@cache
def _model() -> Any:
    return cifar10.load_cifar10(cifar10.download(), compute_dtype("auto"))


@torch.no_grad()
def sample_batch(seed: int, folder: Path) -> Tensor:
    """In [-1, 1], as (rows, 3, 32, 32). Each batch is drawn once and kept in `folder`."""
    path = folder / f"samples_{seed:03}.safetensors"
    if not path.exists():
        latent, empty = torch.zeros(BATCH_SIZE, 3, 32, 32), [[torch.zeros(1, 1, 1), {}]]
        noise, sampler = comfy.sample.prepare_noise(latent, seed), comfy.samplers.sampler_object("dpmpp_2m")
        drawn = comfy.sample.sample_custom(_model(), noise, 1, sampler, SIGMAS, empty, empty, latent, disable_pbar=True)
        save_file({"samples": drawn.clamp(-1, 1)}, path)
    return load_file(path)["samples"]


def all_samples(folder: Path) -> Tensor:
    folder.mkdir(parents=True, exist_ok=True)
    return torch.cat([sample_batch(seed, folder) for seed in range(BATCHES)])
