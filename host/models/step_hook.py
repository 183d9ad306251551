"""Adds the step embedding to a model's timestep embedding, for one call at a time."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from .families import Family


def embedding_width(diffusion_model: nn.Module, family: Family) -> int:
    embedder: Any = diffusion_model.get_submodule(family.embedder)
    widths = [layer.out_features for layer in embedder.modules() if hasattr(layer, "out_features")]
    # Without a linear layer it is a norm.
    return widths[-1] if widths else len(embedder.weight)


def takes_guidance(model: Any) -> bool:
    return bool(model.model_config.unet_config.get("guidance_embed"))


@contextmanager
def adding_to_timestep(diffusion_model: nn.Module, family: Family, offset: Tensor) -> Iterator[None]:
    """A hook, because wrapping the module would stop LoRAs on it from applying. `offset` has a row per image."""

    def add(_module: nn.Module, _inputs: Any, output: Tensor) -> Tensor:
        rows = offset.to(output)
        if family.is_video:
            rows = rows.repeat_interleave(len(output) // len(rows), dim=0)
        elif len(output) > len(rows):
            # The extra rows embed timestep zero for reference images, which do not move.
            rows = torch.cat([rows, torch.zeros_like(output[len(rows) :])])
        # Some embedders give each image several vectors.
        return output + (rows[:, None] if output.ndim == 3 else rows)

    handle = diffusion_model.get_submodule(family.embedder).register_forward_hook(add)
    try:
        yield
    finally:
        handle.remove()
