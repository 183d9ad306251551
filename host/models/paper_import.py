"""Turns a checkpoint of the Shortcut paper (arXiv 2410.12557), a pickle of Flax's weights, into safetensors."""

from collections.abc import Callable
from functools import reduce
from operator import getitem
from pathlib import Path
from pickle import UnpicklingError

import torch
from torch import Tensor
from torch.nn import functional

from ...errors import FewStepError
from ...files import require_new_safetensors, write_tensors
from ...samplers.schedule import FINEST_STEPS
from .plain_pickle import float_array, read_pickle

HEADS_KEY = "fewstep_paper_heads"
STEP_OFFSETS = "step_offsets"
# A checkpoint does not say how many heads it has. These are DiT-B's and DiT-XL's, by their widths.
HEADS = {768: 12, 1152: 16}
# Flax numbers a block's layers as they are made.
BLOCK_LAYERS = {
    "Dense_0": "adaLN_modulation",
    "Dense_1": "attn.k",
    "Dense_2": "attn.q",
    "Dense_3": "attn.v",
    "Dense_4": "attn.out",
    "MlpBlock_0/Dense_0": "mlp.0",
    "MlpBlock_0/Dense_1": "mlp.2",
}
OTHER_LAYERS = {
    "TimestepEmbedder_0/Dense_0": "t_embedder.0",
    "TimestepEmbedder_0/Dense_1": "t_embedder.2",
    "FinalLayer_0/Dense_0": "final_modulation",
    "FinalLayer_0/Dense_1": "final_layer",
}
FREQUENCIES = 128


def angles(values: Tensor, count: int) -> Tensor:
    return values.float()[:, None] * 10_000 ** -(torch.arange(count, device=values.device) / count)


def sinusoid(values: Tensor) -> Tensor:
    phases = angles(values, FREQUENCIES)
    return torch.cat([phases.cos(), phases.sin()], dim=1)


def _converted(read: Callable[[str, int], Tensor], depth: int) -> dict[str, Tensor]:
    """`read` takes a weight's path and its number of axes."""

    def dense(path: str) -> tuple[Tensor, Tensor]:
        return read(f"{path}/kernel", 2).T, read(f"{path}/bias", 1)

    names = OTHER_LAYERS | {
        f"DiTBlock_{block}/{theirs}": f"blocks.{block}.{ours}"
        for block in range(depth)
        for theirs, ours in BLOCK_LAYERS.items()
    }
    layers = {ours: dense(theirs) for theirs, ours in names.items()}
    patches = read("PatchEmbed_0/Conv_0/kernel", 4).permute(3, 2, 0, 1)
    layers["x_embedder"] = patches, read("PatchEmbed_0/Conv_0/bias", 1)
    # The last label is "none". As the bias, it is what a zero conditioning gives.
    labels = read("LabelEmbedder_0/Embed_0/embedding", 2)
    layers["y_embedder"] = (labels[:-1] - labels[-1]).T, labels[-1].clone()
    # The step input is log2(steps). With the finest built in, the network alone is the plain flow model.
    counts = sinusoid(torch.arange(FINEST_STEPS.bit_length()))
    hidden = functional.silu(functional.linear(counts, *dense("TimestepEmbedder_1/Dense_0")))
    steps = functional.linear(hidden, *dense("TimestepEmbedder_1/Dense_1"))
    layers["t_embedder.2"][1].add_(steps[-1])
    weights = {
        f"{name}.{part}": pair[index] for name, pair in layers.items() for index, part in enumerate(("weight", "bias"))
    }
    return weights | {STEP_OFFSETS: steps - steps[-1]}


def _read_checkpoint(checkpoint: Path, which: str) -> dict[str, Tensor]:
    tree = read_pickle(checkpoint)["train_state"][which]

    def read(path: str, axes: int) -> Tensor:
        weight = torch.from_numpy(float_array(reduce(getitem, path.split("/"), tree)))
        if not weight.isfinite().all():
            raise ValueError(f"{path} has NaN or infinite values")
        # A run on one machine saves every weight with an extra first axis.
        return weight.view(weight.shape[-axes:])

    return _converted(read, sum(name.startswith("DiTBlock_") for name in tree))


def import_checkpoint(checkpoint: Path, output: Path, heads: int | None = None, use_ema: bool = True) -> None:
    require_new_safetensors(output)
    if checkpoint.is_dir():
        # What the authors' code leaves when it saves to a local disk.
        checkpoint /= f"{checkpoint.name}.tmp"
    try:
        weights = _read_checkpoint(checkpoint, "params_ema" if use_ema else "params")
    except OSError as error:
        raise FewStepError(f"Could not read {checkpoint}: {error.strerror}.") from error
    except Exception as error:  # Unpickling a damaged file can raise anything.
        cause = str(error) if isinstance(error, ValueError) else f"it lacks the model's weights ({error})"
        if isinstance(error, EOFError | UnpicklingError) or not checkpoint.stat().st_size:
            cause = "it is truncated, or claims more data than it holds"
        raise FewStepError(
            f"{checkpoint.name} is not a whole checkpoint of the Shortcut paper: {cause[:200]}. Download it again from "
            "the link in github.com/kvfrans/shortcut-models."
        ) from None
    width = weights[STEP_OFFSETS].shape[1]
    heads = heads or HEADS.get(width)
    if not heads or heads < 1 or width % heads:
        raise FewStepError(
            f"This model is {width} wide. Give its number of attention heads, a divisor of that, as --heads."
        )
    write_tensors(output, weights, {HEADS_KEY: str(heads)})
