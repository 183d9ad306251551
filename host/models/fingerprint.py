"""Tells whether a model is the one that an adapter was trained on, whatever its precision."""

from typing import Any

import comfy.utils
import torch
from torch import Tensor

from .storage import true_weight

TENSORS = 12
# Enough values to tell whether an adapter is merged into a model, despite fp8's rounding. Formats 1 and 2 took 64.
VALUES = 1024
LENGTHS = (64, VALUES)
# Fine-tunes and fp8 copies stay close to 1, and separately trained weights are near 0.
LEAST_SIMILARITY = 0.9


def sampled(weight: Tensor, count: int) -> Tensor:
    places = torch.linspace(0, weight.numel() - 1, count, dtype=torch.float64).long()
    return weight.detach().cpu().float().flatten()[places]


def sampled_weight(patcher: Any, key: str, count: int) -> list[float]:
    # Clones share their weights, and a LoRA may be merged into them just now. `backup` is ComfyUI's internal record
    # of the originals.
    weight = patcher.backup[key].weight if key in patcher.backup else comfy.utils.get_attr(patcher.model, key)
    values = sampled(true_weight(comfy.utils.get_attr(patcher.model, key.rpartition(".")[0]), weight), count)
    return [float(f"{value:.3g}") for value in values.tolist()]


def take_fingerprint(patcher: Any) -> dict[str, list[float]]:
    keys = [
        name
        for name, weight in patcher.model.named_parameters()
        if name.startswith("diffusion_model.") and len(weight.shape) == 2 and weight.shape.numel() >= VALUES
    ]
    return {key: sampled_weight(patcher, key, VALUES) for key in keys[:: max(1, len(keys) // TENSORS)]}


def matches(patcher: Any, fingerprint: dict[str, list[float]]) -> bool:
    try:
        pairs = [
            torch.tensor([sampled_weight(patcher, key, len(values)), values]) for key, values in fingerprint.items()
        ]
    except AttributeError:
        return False
    similarities = [torch.cosine_similarity(ours, theirs, dim=0) for ours, theirs in pairs if theirs.any()]
    return not similarities or bool(torch.stack(similarities).median() >= LEAST_SIMILARITY)
