"""Checks each family's tiny model on a card against the CPU: the student's output, and its gradient."""

import sys
import tempfile
from contextlib import closing
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

import comfy.supported_models
import torch
from fewstep.host.training.assembly import Training
from fewstep.samplers.noise import Stream
from pack import ROOT
from torch import Tensor

from .update_parts import ITEM, training_on

sys.path.append(str(ROOT / "tests"))
import quantised_files
import tiny

ARCHITECTURES = ["sd15", "sdxl", "pixart_sigma", "sd35", "auraflow", "flux", "flux2", "chroma", "lumina2", "z_image"]
ARCHITECTURES += ["qwen", "wan", "anima"]
FAMILIES = [name for name in ARCHITECTURES if hasattr(comfy.supported_models, tiny.MODELS[name][0])]
# Past 256 positions, bf16 would round a rotary embedding.
PROMPTS = "bag\n" + " ".join(["boot"] * 510)
# Flux embeds a thousand times this, which bf16 holds exactly.
GUIDANCE = 4.0
SMALL_RUN = {"rank": 4, "batch_size": 2, "accumulation": 1, "teacher_steps": 2, "dmd": 6}
# The relative error that each explains. CUDA's fp32 convolutions keep only as many bits as fp16.
LIMITS = {torch.float32: 0.02, torch.float16: 0.03, torch.bfloat16: 0.15}


class Variant(NamedTuple):
    precision: str = "auto"
    storage: str = "plain"
    offload: float = 0
    compile: bool = False


VARIANTS = {
    **{precision: Variant(precision) for precision in ("fp32", "bf16", "fp16")},
    "fp8, offloaded": Variant(storage="fp8", offload=1),
    "scaled fp8, offloaded": Variant("fp32", "scaled fp8", offload=1),
}
COMPILED = Variant(compile=True)


class ScaledFiles(tiny.Files):
    def load_model(self, dtype: torch.dtype) -> Any:
        return quantised_files.build_scaled_fp8(self.name)


class Outcome(NamedTuple):
    output: Tensor
    gradient: Tensor
    dtype: torch.dtype


def _probe(training: Training) -> Outcome:
    net, batch, level = training.net, training.collate([ITEM, ITEM + 1]), torch.tensor([0.8, 0.4])
    with torch.no_grad():
        # An adapter starts at zero, where half of its weights have no gradient.
        for name, weight in net.trainable("student").items():
            weight.copy_(0.02 * Stream(name).normal_like(weight))
    x, direction = (Stream(purpose).normal(batch.shape, net.device) for purpose in ("latent", "direction"))
    output = training.split_net.velocity("student", x, level, batch.conditions, torch.full((2,), GUIDANCE), level / 2)
    output.backward(direction)
    return Outcome(output.detach().cpu(), training.trainer.gradients["student"].to("cpu", copy=True), net.dtype)


@cache
def _outcome(name: str, device: torch.device, variant: Variant) -> Outcome:
    """In 16 bits it also makes one whole update, as a run would."""
    files = (ScaledFiles if variant.storage == "scaled fp8" else tiny.Files)(name)
    settings = SMALL_RUN | {"resolution": tiny.side(name), "frames": 5 if name == "wan" else 1}
    chosen = {"precision": variant.precision, "offload": variant.offload, "compile": variant.compile}
    with tempfile.TemporaryDirectory() as scratch:
        training = training_on(
            device, files, Path(scratch), PROMPTS, fp8_base=variant.storage == "fp8", **settings, **chosen
        )
        with closing(training.dataset):
            outcome = _probe(training)
            # Each form of call would be compiled anew.
            if outcome.dtype != torch.float32 and not variant.compile and not training.trainer.update():
                raise ArithmeticError("A whole update's loss was not finite.")
    return outcome


def disagreement(name: str, device: torch.device, variant: Variant) -> str:
    """The relative errors. Raises if either is beyond what the precision explains."""
    if variant.precision == "fp16" and not tiny.Files(name).peek_family(for_training=True).runs_in_fp16:
        return "not used"
    exact, found = (
        _outcome(name, torch.device("cpu"), Variant("fp32", variant.storage)),
        _outcome(name, device, variant),
    )
    pairs = (found.output, exact.output), (found.gradient, exact.gradient)
    errors = [float((ours - wanted).norm() / wanted.norm()) for ours, wanted in pairs]
    shown = " / ".join(f"{error:.0e}" for error in errors)
    if not all(error <= LIMITS[found.dtype] for error in errors):
        raise ArithmeticError(f"{shown} is beyond {LIMITS[found.dtype]:g}.")
    return shown
