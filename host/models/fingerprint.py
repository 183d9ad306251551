"""Tells whether a model is the one that an adapter was trained on, whatever its precision."""

from typing import Any

import comfy.utils
import torch
from torch import Tensor

from .storage import true_weight

TENSORS = 12
VALUES = 64
# Fine-tunes and fp8 copies stay close to 1, and separately trained weights are near 0.
LEAST_SIMILARITY = 0.9


def _values(patcher: Any, key: str) -> Tensor:
    # Clones share their weights, and a LoRA may be merged into them just now. `backup` is ComfyUI's internal record
    # of the originals.
    weight = patcher.backup[key].weight if key in patcher.backup else comfy.utils.get_attr(patcher.model, key)
    flat = true_weight(comfy.utils.get_attr(patcher.model, key.rpartition(".")[0]), weight).detach().flatten()
    places = torch.linspace(0, len(flat) - 1, VALUES, dtype=torch.float64).long()
    return torch.stack([flat[place].cpu().float() for place in places.tolist()])


def take_fingerprint(patcher: Any) -> dict[str, list[float]]:
    keys = [
        name
        for name, weight in patcher.model.named_parameters()
        if name.startswith("diffusion_model.") and len(weight.shape) == 2 and weight.shape.numel() >= VALUES
    ]
    chosen = keys[:: max(1, len(keys) // TENSORS)]
    return {key: [float(f"{value:.3g}") for value in _values(patcher, key).tolist()] for key in chosen}


def matches(patcher: Any, fingerprint: dict[str, list[float]]) -> bool:
    try:
        pairs = [(_values(patcher, key), torch.tensor(values)) for key, values in fingerprint.items()]
    except AttributeError:
        return False
    similarities = [torch.cosine_similarity(ours, theirs, dim=0) for ours, theirs in pairs if theirs.any()]
    return not similarities or bool(torch.stack(similarities).median() >= LEAST_SIMILARITY)
