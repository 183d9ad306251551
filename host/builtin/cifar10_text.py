"""The text-to-image teacher: the frozen CIFAR-10 model with a trained prompt path, on SDXL's noise schedule."""

from functools import cache
from pathlib import Path
from typing import Any

import comfy.ops
import torch
from comfy.ldm.modules.diffusionmodules.model import ResnetBlock
from torch import Tensor, nn
from torch.nn import functional

from ...files import read_tensors
from .cifar10 import Cifar10, Cifar10UNet, assemble, download, pretrained_weights
from .demo import FOLDER
from .stand_ins import StandInClip

NAME = "cifar10_text"
WEIGHTS = FOLDER / "cifar10_text.safetensors"
TEXT_ENCODER = "sentence-transformers/all-MiniLM-L6-v2"
TEXT_WIDTH, HIDDEN_WIDTH, PROMPT_WIDTH = 384, 256, 128
Linear = comfy.ops.disable_weight_init.Linear


class Cifar10Text(Cifar10):
    sampling_settings = {"beta_schedule": "linear", "linear_start": 0.00085, "linear_end": 0.012}


def _log_sigmas(betas: Tensor) -> Tensor:
    return (1 / (1 - betas).cumprod(0) - 1).log() / 2


def sdxl_log_sigmas() -> Tensor:
    return _log_sigmas(torch.linspace(0.00085**0.5, 0.012**0.5, 1000, dtype=torch.float64).square())


def pretrained_timesteps() -> Tensor:
    """For each of SDXL's timesteps, the fractional one at which the pretrained model saw that much noise."""
    own = _log_sigmas(torch.linspace(1e-4, 0.02, 1000, dtype=torch.float64))
    above = torch.searchsorted(own, wanted := sdxl_log_sigmas())
    return (above - (own[above] - wanted) / (own[above] - own[above - 1])).float()


class Cifar10TextUNet(Cifar10UNet):
    """The prompt is extra columns of the time embedding. No bias is on its way, so the empty prompt adds nothing."""

    def __init__(self, dtype: torch.dtype, **_: Any) -> None:
        super().__init__(dtype)
        self.prompt_in = Linear(TEXT_WIDTH, HIDDEN_WIDTH, bias=False)
        self.prompt_out = Linear(HIDDEN_WIDTH, PROMPT_WIDTH, bias=False)
        self.prompt_gate = Linear(self.temb_ch, PROMPT_WIDTH)
        for block in self.modules():
            if isinstance(block, ResnetBlock):
                block.temb_proj = Linear(self.temb_ch + PROMPT_WIDTH, block.out_channels)
        self.store_in(dtype)
        self.timesteps = pretrained_timesteps()

    def forward(self, x: Tensor, timesteps: Tensor, context: Tensor | None = None, **_: Any) -> Tensor:
        assert context is not None
        prompt = self.prompt_out(functional.silu(self.prompt_in(context.mean(1))))

        def append_prompt(_module: nn.Module, _inputs: Any, time: Tensor) -> Tensor:
            return torch.cat([time, prompt * (1 + self.prompt_gate(functional.silu(time)))], 1)

        with self.temb.dense[1].register_forward_hook(append_prompt):
            return super().forward(x, self.timesteps.to(x.device)[timesteps.long()])


@cache
def _text_encoder() -> tuple[Any, Any]:
    from transformers import BertModel, BertTokenizerFast

    files = ("config.json", "model.safetensors", "tokenizer.json", "tokenizer_config.json")
    [folder] = {download(TEXT_ENCODER, file).parent for file in files}
    return BertTokenizerFast.from_pretrained(folder), BertModel.from_pretrained(folder).eval()


@torch.no_grad()
def encode_prompts(prompts: list[str]) -> Tensor:
    """The sentence embedding of each, at unit length."""
    tokenizer, encoder = _text_encoder()
    tokens = tokenizer(prompts, padding=True, truncation=True, return_tensors="pt")
    return functional.normalize((encoder(**tokens).last_hidden_state * tokens.attention_mask[..., None]).sum(1))


class Cifar10TextClip(StandInClip):
    def tokenize(self, text: str, **_: Any) -> str:
        return text.strip()

    def encode_from_tokens_scheduled(self, tokens: str, **_: Any) -> list[list[Any]]:
        return [[encode_prompts([tokens])[None] if tokens else torch.zeros(1, 1, TEXT_WIDTH), {}]]


def with_prompt_path(pretrained: dict[str, Tensor], trained: dict[str, Tensor]) -> dict[str, Tensor]:
    """A trained weight whose name the pretrained model has too is extra columns of that one."""
    widened = {name: torch.cat([pretrained[name], trained[name]], 1) for name in trained.keys() & pretrained.keys()}
    return pretrained | trained | widened


def load_cifar10_text(path: Path, dtype: torch.dtype = torch.float32) -> Any:
    """`path` holds the pretrained weights."""
    weights = with_prompt_path(pretrained_weights(path), read_tensors(WEIGHTS))
    return assemble(Cifar10Text({}), Cifar10TextUNet, weights, dtype)
