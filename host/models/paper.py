"""The Shortcut paper's models: a DiT on 256-pixel latents of sd-vae-ft-mse, with a class for its prompt."""

from dataclasses import replace
from difflib import get_close_matches
from functools import partial
from pathlib import Path
from typing import Any

import comfy.latent_formats
import comfy.model_base
import comfy.model_management
import comfy.model_patcher
import comfy.sampler_helpers
import comfy.samplers
import comfy.supported_models_base
import torch
from comfy.ldm.modules.attention import optimized_attention
from comfy.patcher_extension import WrappersMP
from einops import rearrange
from torch import Tensor, nn
from torch.nn import functional
from torchvision.models import ResNet18_Weights

from ...errors import FewStepError
from ...files import read_metadata, read_tensors
from ...samplers.schedule import FINEST_STEPS
from ..builtin.stand_ins import StandInClip, require_size
from .example import Example
from .paper_import import FREQUENCIES, HEADS_KEY, STEP_OFFSETS, angles, sinusoid
from .step_hook import STUDENT_KEY

NAME = "Shortcut paper"
PIXELS = 256
GUIDANCE = 1.5
EMBEDDER = "t_embedder"
IMAGENET_CLASSES: list[str] = ResNet18_Weights.IMAGENET1K_V1.meta["categories"]
# A multiple of 128, so that stock schedulers give the authors' times exactly.
TIMESTEPS = 1024


def _modulated(x: Tensor, shift: Tensor, scale: Tensor) -> Tensor:
    return functional.layer_norm(x, x.shape[-1:], eps=1e-6) * (1 + scale) + shift


class PaperBlock(nn.Module):
    def __init__(self, width: int, hidden: int, heads: int, linear: Any) -> None:
        super().__init__()
        self.heads, self.adaLN_modulation = heads, linear(width, 6 * width)
        self.attn = nn.ModuleDict({name: linear(width, width) for name in ("q", "k", "v", "out")})
        self.mlp = nn.Sequential(linear(width, hidden), nn.GELU("tanh"), linear(hidden, width))

    def forward(self, x: Tensor, condition: Tensor) -> Tensor:
        shift, scale, gate, mlp_shift, mlp_scale, mlp_gate = self.adaLN_modulation(condition).chunk(6, dim=-1)
        normed = _modulated(x, shift, scale)
        q, k, v = (self.attn[name](normed) for name in "qkv")
        # The authors divide by the head's width, and attention itself only by its root.
        x = x + gate * self.attn["out"](optimized_attention(q * (self.heads / x.shape[-1]) ** 0.5, k, v, self.heads))
        return x + mlp_gate * self.mlp(_modulated(x, mlp_shift, mlp_scale))


class PaperDiT(nn.Module):
    def __init__(
        self, width: int, hidden: int, heads: int, depth: int, patch: int, classes: int, dtype: torch.dtype,
        device: Any, operations: Any,
    ) -> None:  # fmt: skip
        super().__init__()
        self.dtype, self.patch, stored = dtype, patch, {"dtype": dtype, "device": device}
        linear = partial(operations.Linear, **stored)
        self.x_embedder = operations.Conv2d(4, width, patch, patch, **stored)
        self.t_embedder = nn.Sequential(linear(2 * FREQUENCIES, width), nn.SiLU(), linear(width, width))
        self.y_embedder = linear(classes, width)
        self.blocks = nn.ModuleList(PaperBlock(width, hidden, heads, linear) for _ in range(depth))
        self.final_modulation, self.final_layer = linear(width, 2 * width), linear(width, 4 * patch**2)

    def forward(self, x: Tensor, sigma: Tensor, context: Tensor, **_: Any) -> Tensor:
        """The authors' time runs from noise at 0 to data at 1, so their velocity has the other sign."""
        require_size(NAME, PIXELS, x)
        if context.shape[-1] != self.y_embedder.in_features:
            raise FewStepError(f"The {NAME} model takes its prompt from the CLIP of its own FewStep Paper Loader.")
        tokens = self.x_embedder(x).flatten(2).mT
        side = x.shape[-1] // self.patch
        phases = angles(torch.arange(side, device=x.device), tokens.shape[-1] // 4)
        waves = torch.cat([phases.sin(), phases.cos()], dim=1)
        tokens = tokens + torch.cat([waves.repeat(side, 1), waves.repeat_interleave(side, 0)], dim=1).to(tokens)
        condition = self.t_embedder(sinusoid(1 - sigma).to(x)) + self.y_embedder(context.mean(1))
        condition = functional.silu(condition)[:, None]
        for block in self.blocks:
            tokens = block(tokens, condition)
        tokens = self.final_layer(_modulated(tokens, *self.final_modulation(condition).chunk(2, dim=-1)))
        return -rearrange(tokens, "b (h w) (p q c) -> b c (h p) (w q)", h=side, p=self.patch, q=self.patch)


class ShortcutPaper(comfy.supported_models_base.BASE):
    latent_format = comfy.latent_formats.SD15
    unet_extra_config: dict[str, Any] = {}
    supported_inference_dtypes = [torch.bfloat16, torch.float32]


class ShortcutPaperFaces(ShortcutPaper):
    """Takes no class."""


class PaperModel(comfy.model_base.BaseModel):
    def process_timestep(self, timestep: Tensor, **_: Any) -> Tensor:
        return timestep / self.model_sampling.multiplier


class PaperClip(StandInClip):
    """Encodes a class as a one-hot vector, and the empty prompt as zeros. A model of one class takes no prompt."""

    def __init__(self, classes: int) -> None:
        super().__init__()
        self.classes = classes
        names = IMAGENET_CLASSES if classes == len(IMAGENET_CLASSES) else []
        self.labels = {str(label): label for label in range(classes if classes > 1 else 0)}
        self.labels |= {name.lower(): label for label, name in enumerate(names)}

    def clone(self, **_: Any) -> "PaperClip":
        return PaperClip(self.classes)

    def tokenize(self, text: str, **_: Any) -> int | None:
        name = " ".join(text.lower().split())
        if name and not self.labels:
            raise FewStepError(f"This model takes no prompt, but was given {text[:80]!r}. Leave it empty.")
        if name and name not in self.labels:
            near = [each for each in self.labels if name in each] or get_close_matches(name[:80], self.labels)
            raise FewStepError(
                f"This model has no class {text[:80]!r}. Give a class's number, from 0 to {self.classes - 1}"
                + (f", or its name, such as: {', '.join(near[:8])}." if near else ", or its name in ImageNet.")
            )
        return self.labels.get(name)

    def encode_from_tokens_scheduled(self, tokens: int | None, **_: Any) -> list[list[Any]]:
        return [[(torch.arange(self.classes) == (-1 if tokens is None else tokens)).float()[None, None], {}]]


def load_paper(path: Path) -> tuple[Any, PaperClip, Tensor]:
    """The flow model, its CLIP, and what 1, 2, 4, ... 128 steps add to its timestep embedding."""
    if path.suffix.lower() != ".safetensors" or HEADS_KEY not in (metadata := read_metadata(path)):
        raise FewStepError(f"{path.name} is not one of the paper's models. Make one with the `fewstep import` command.")
    weights, device = read_tensors(path), comfy.model_management.get_torch_device()
    try:
        offsets, (hidden, width) = weights.pop(STEP_OFFSETS), weights["blocks.0.mlp.0.weight"].shape
        sizes = {"width": width, "hidden": hidden, "heads": int(metadata[HEADS_KEY])}
        sizes |= {"depth": sum(name.endswith("attn.q.bias") for name in weights)}
        sizes |= {"patch": weights["x_embedder.weight"].shape[-1], "classes": weights["y_embedder.weight"].shape[1]}
        config = (ShortcutPaper if sizes["classes"] > 1 else ShortcutPaperFaces)(sizes)
        dtypes = config.supported_inference_dtypes
        dtype = comfy.model_management.unet_dtype(device, sum(map(torch.numel, weights.values())), dtypes)
        config.set_inference_dtype(dtype, comfy.model_management.unet_manual_cast(dtype, device, dtypes))
        model = PaperModel(config, comfy.model_base.ModelType.FLOW, unet_model=PaperDiT)
        model.diffusion_model.load_state_dict(weights)
    except (KeyError, ValueError, RuntimeError) as error:
        raise FewStepError(f"{path.name} is damaged ({str(error)[:200]}). Import the checkpoint again.") from error
    model.model_sampling.set_parameters(timesteps=TIMESTEPS, multiplier=1)
    patcher = comfy.model_patcher.ModelPatcher(model, device, comfy.model_management.unet_offload_device())
    return patcher, PaperClip(sizes["classes"]), offsets


def without_step_input(patcher: Any) -> Any:
    """One of these models as the plain flow model that it is at 128 steps. Any other model is left as it is."""
    if not isinstance(patcher.model, PaperModel):
        return patcher
    plain = patcher.clone()
    plain.remove_attachments(STUDENT_KEY)
    for kind in (WrappersMP.SAMPLER_SAMPLE, WrappersMP.APPLY_MODEL):
        plain.remove_wrappers_with_key(kind, STUDENT_KEY)
    return plain


def at_finest_steps(example: Example) -> Example:
    """The 128-step model is the teacher. A graph with fewer steps has the authors' guidance built into its jumps."""
    example, (first, last) = example.on(without_step_input(example.guider.model_patcher)), example.sigmas[[0, -1]]
    guider, sigmas = example.guider, torch.linspace(first, last, round(float(first - last) * FINEST_STEPS) + 1)
    if len(example.sigmas) < len(sigmas) and type(guider.model_patcher.model.model_config) is ShortcutPaper:
        no_class = torch.zeros_like(guider.original_conds["positive"][0]["cross_attn"])
        negative = comfy.sampler_helpers.convert_cond([[no_class, {}]])
        guider.original_conds, guider.cfg = guider.original_conds | {"negative": negative}, GUIDANCE
    return replace(example, sampler=comfy.samplers.sampler_object("euler"), sigmas=sigmas)
