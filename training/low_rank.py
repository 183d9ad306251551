"""Copies trained weights into a network whose LoRA may have another rank."""

from collections.abc import Mapping

import torch
from torch import Tensor

DOWN, UP = ".lora_A.weight", ".lora_B.weight"


def _at_rank(down: Tensor, up: Tensor, fresh_down: Tensor) -> tuple[Tensor, Tensor]:
    """The pair of `fresh_down`'s rank whose product is nearest to `up @ down`."""
    rank = len(fresh_down)
    if len(down) > rank:
        (left, first), (right, second) = torch.linalg.qr(up), torch.linalg.qr(down.T)
        u, values, v = torch.linalg.svd(first @ second.T, full_matrices=False)
        # Rows as long as a new LoRA's, so that the learning rate means what it usually does.
        length = 3**-0.5
        down, up = (v @ right.T)[:rank] * length, (left @ u * values)[:, :rank] / length
    # Spare rows start as in a new LoRA. With both halves at zero they would never learn.
    return torch.cat([down, fresh_down[len(down) :]]), torch.cat([up, up.new_zeros(len(up), rank - len(down))], 1)


@torch.no_grad()
def load_weights(weights: Mapping[str, Tensor], values: Mapping[str, Tensor]) -> None:
    """Sets each of `weights` that `values` has."""
    values = dict(values)
    for name, weight in weights.items():
        if name.endswith(DOWN) and name in values and len(values[name]) != len(weight):
            partner = name.removesuffix(DOWN) + UP
            matrices = (part.flatten(1).float().cpu() for part in (values[name], values[partner], weight))
            values[name], values[partner] = _at_rank(*matrices)
    for name, weight in weights.items():
        if name in values:
            weight.copy_(values[name].reshape(weight.shape))
