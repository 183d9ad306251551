"""Adds the step embedding to a model's timestep embedding, for one call at a time."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from operator import attrgetter
from typing import Any

import torch
from torch import Tensor, nn

# The key under which an adapter's attachment and wrappers are put on a model.
STUDENT_KEY = "fewstep"
# With reference pictures these embed timestep zero in extra rows, after the pictures' own.
REFERENCE_EMBEDDERS = ("time_in", "time_text_embed")
# Adapters of formats 1 and 2 do not record their embedder. It is the first of these that the model has.
USUAL_EMBEDDERS = ("t_embedder", "time_embed", "distilled_guidance_layer", "time_embedding", *REFERENCE_EMBEDDERS)


def usual_embedder(diffusion_model: nn.Module) -> str:
    return next((name for name in USUAL_EMBEDDERS if getattr(diffusion_model, name, None) is not None), "t_embedder")


def takes_guidance(model: Any) -> bool:
    return bool(model.model_config.unet_config.get("guidance_embed"))


@contextmanager
def adding_to_timestep(diffusion_model: nn.Module, embedder: str, offset: Tensor) -> Iterator[None]:
    """`embedder` names modules, or a table in which the model looks its timesteps up. `offset` has a row per image."""

    def add(_module: nn.Module, _inputs: Any, output: Tensor) -> Tensor:
        rows = offset[:, : output.shape[-1]].to(output)
        # Reference pictures are not denoised, so they get no offset.
        still = rows.new_zeros(max(0, len(output) - len(rows)), rows.shape[1])
        if embedder in REFERENCE_EMBEDDERS:
            rows = torch.cat([rows, still])
        elif type(diffusion_model).__name__.startswith("NextDiT"):
            rows = torch.cat([still, rows])
        else:
            # A video model may embed each frame's or token's timestep, or each distinct one.
            rows = rows[torch.arange(len(output), device=rows.device) * len(rows) // len(output)]
        # Some embedders give each image several vectors.
        return output + (rows[:, None] if output.ndim == 3 else rows)

    with ExitStack() as undo:
        for name in embedder.split():
            if isinstance(part := attrgetter(name)(diffusion_model), Tensor):
                # A pass holds one image in training and one step in sampling, so one offset serves.
                owner, _, table = name.rpartition(".")
                undo.callback(setattr, diffusion_model.get_submodule(owner), table, part)
                setattr(diffusion_model.get_submodule(owner), table, part + offset[0].to(part))
            else:
                # A hook, because wrapping the module would stop LoRAs on it from applying.
                undo.enter_context(part.register_forward_hook(add))
        yield
