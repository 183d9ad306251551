"""The model families. Supporting another means adding a row."""

import re
from dataclasses import dataclass, field, replace
from typing import Any

import torch

from ...errors import FewStepError


@dataclass(frozen=True)
class Tap:
    """Where the discriminator reads the teacher: a module, or a share of the way along a list of blocks."""

    path: str
    depth: float | None = None
    output: int | None = None
    """Which of a block's outputs holds the image tokens, if it has several."""


@dataclass(frozen=True, kw_only=True)
class Family:
    name: str
    configs: tuple[str, ...]
    """Class names in comfy.supported_models. Subclasses do not count: they are other architectures."""
    clip_type: str
    takes_prompts: bool = True
    own_prompts: str | None = None
    """A file in the demo's folder, for a model that knows no other prompts."""

    system_prompt: str | None = None
    """The choice on Lumina2's text node, whose words go before each prompt."""
    takes_references: bool = False
    edit_node: str | None = None
    """The text node that shows the reference pictures to the text encoder too."""

    resolution: int = 1024
    fixed_resolution: bool = False
    latent_scale: int
    """Pixels per latent cell, along each side."""
    time_scale: int = 1
    """Frames per latent frame, after the first. Above 1 for a video model."""
    patch_size: int
    """Latent cells per token, along each side. 1 for a UNet."""
    token_multiple: str | None = None
    """The network's attribute that holds the multiple to which it pads its image tokens."""

    input_channels: str | None = None
    """The config's key for them, where models that take more than the latent pass for this family."""
    embedder: str
    """The module whose output is the timestep embedding."""
    blocks: tuple[str, ...]
    """Class names of the modules that are recomputed, offloaded and compiled."""
    tap: Tap
    attention_layers: str = "attn|attention"
    """A pattern for the layers of `lora_layers: attention`."""
    frozen_layers: str | None = None
    """A pattern for layers that get no LoRA, since ComfyUI runs them outside the model's call."""
    zero_init_layers: str = "adaLN_modulation|final_layer|proj_out"
    """A pattern for the layers that start at zero when training from scratch."""
    adds_in_place: bool = False
    """Whether its blocks add to their inputs in place, which the backward pass must be protected from."""
    skip_readers: tuple[str, ...] = ()
    """Class names of the modules that read a skip connection, to which a ControlNet later adds in place."""

    linear_shift: bool = False
    """Whether its templates shift it with ModelSamplingAuraFlow, though its own schedule keeps a logarithm."""
    embeds_guidance: bool = False
    """Read from the file: the model takes its guidance as an input, and needs no negative prompt."""
    runs_in_fp16: bool = True
    """Read from the file: whether ComfyUI ever does. The others overflow in it."""
    is_quantised: bool = False
    """Read from the file: scaled fp8, GGUF or another packed format, which stays as it is."""
    guidance: tuple[float, float]
    """The default range of a Shortcut adapter's slider."""
    usual_guidance: float
    defaults: dict[str, Any] = field(default_factory=dict)
    """Config keys whose default differs for this family."""
    variants: dict[str, dict[str, Any]] = field(default_factory=dict)
    """Changes to this row, by a pattern in the file's name, for releases whose weights have the same shapes."""
    experts: str | None = None
    """A pattern for the names of files that each know only part of the schedule."""

    @property
    def is_video(self) -> bool:
        return self.time_scale > 1


_UNGUIDED: dict[str, Any] = {"guidance": (1, 1), "usual_guidance": 1}
_LARGE: dict[str, Any] = {"fp8_base": True, "rank": 16}
_EDITING: dict[str, Any] = {"defaults": _LARGE | {"task": "edit"}}

_SD15 = Family(
    name="SD1.5",
    configs=("SD15", "SD15_instructpix2pix"),
    clip_type="STABLE_DIFFUSION",
    resolution=512,
    latent_scale=8,
    patch_size=1,
    embedder="time_embed",
    blocks=("ResBlock", "BasicTransformerBlock"),
    tap=Tap("middle_block"),
    zero_init_layers=r"^out\.2|out_layers\.3|proj_out",
    skip_readers=("ResBlock", "Downsample"),
    guidance=(3, 9),
    usual_guidance=6,
    defaults={"batch_size": 4, "accumulation": 1, "rank": 24},
)
_PIXART = Family(
    name="PixArt-alpha",
    configs=("PixArtAlpha",),
    clip_type="PIXART",
    latent_scale=8,
    patch_size=2,
    embedder="t_embedder",
    blocks=("PixArtMSBlock",),
    tap=Tap("blocks", depth=0.5),
    guidance=(2, 7),
    usual_guidance=4.5,
)
_SD3 = Family(
    name="SD3",
    configs=("SD3",),
    clip_type="SD3",
    latent_scale=8,
    patch_size=2,
    embedder="t_embedder",
    blocks=("JointBlock",),
    tap=Tap("joint_blocks", depth=0.5, output=1),
    guidance=(2, 7),
    usual_guidance=4.5,
)
_AURAFLOW = Family(
    name="AuraFlow",
    configs=("AuraFlow",),
    clip_type="STABLE_DIFFUSION",
    latent_scale=8,
    patch_size=2,
    embedder="t_embedder",
    blocks=("MMDiTBlock", "DiTBlock"),
    tap=Tap("single_layers", depth=0.4),
    guidance=(2, 5),
    usual_guidance=3.5,
)
_FLUX = Family(
    name="Flux dev",
    configs=("Flux",),
    clip_type="FLUX",
    latent_scale=8,
    patch_size=2,
    input_channels="in_channels",
    embedder="time_in",
    blocks=("DoubleStreamBlock", "SingleStreamBlock"),
    tap=Tap("double_blocks", depth=1, output=0),
    attention_layers="attn|linear1|linear2",
    adds_in_place=True,
    guidance=(2, 5),
    usual_guidance=3.5,
    defaults=_LARGE,
    takes_references=True,
    variants={"kontext": _EDITING | {"usual_guidance": 2.5}},
)
_LUMINA = Family(
    name="Lumina2",
    configs=("Lumina2",),
    clip_type="LUMINA2",
    system_prompt="superior",
    latent_scale=8,
    patch_size=2,
    token_multiple="pad_tokens_multiple",
    embedder="t_embedder",
    blocks=("JointTransformerBlock",),
    tap=Tap("layers", depth=0.5),
    guidance=(2, 6),
    usual_guidance=4,
)
_QWEN_IMAGE = Family(
    name="Qwen-Image",
    configs=("QwenImage",),
    clip_type="QWEN_IMAGE",
    latent_scale=8,
    patch_size=2,
    embedder="time_text_embed",
    blocks=("QwenImageTransformerBlock",),
    tap=Tap("transformer_blocks", depth=0.5, output=1),
    adds_in_place=True,
    guidance=(2, 5),
    usual_guidance=3,
    linear_shift=True,
    defaults=_LARGE,
    takes_references=True,
    edit_node="TextEncodeQwenImageEdit",
    variants={"edit": _EDITING, r"edit.*2[5-9][01]\d": {"edit_node": "TextEncodeQwenImageEditPlus"}},
)
_WAN = Family(
    name="Wan",
    configs=("WAN21_T2V",),
    clip_type="WAN",
    resolution=624,
    latent_scale=8,
    time_scale=4,
    patch_size=2,
    input_channels="in_dim",
    embedder="time_embedding",
    blocks=("WanAttentionBlock",),
    tap=Tap("blocks", depth=0.5),
    guidance=(3, 7),
    usual_guidance=6,
    defaults={"frames": 33, "report_samples": 0},
    experts="(high|low).?noise",
)
_ANIMA = Family(
    name="Anima",
    configs=("Anima",),
    clip_type="STABLE_DIFFUSION",
    latent_scale=8,
    patch_size=2,
    embedder="t_embedding_norm",
    blocks=("Block",),
    tap=Tap("blocks", depth=0.5),
    frozen_layers="llm_adapter",
    guidance=(3, 6),
    usual_guidance=4,
)
_DEMO: dict[str, Any] = {
    "resolution": 112,
    "fixed_resolution": True,
    "own_prompts": "prompts.txt",
    "guidance": (1, 4),
    "usual_guidance": 2,
    "defaults": {
        "aspect_buckets": False,
        "batch_size": 32,
        "accumulation": 1,
        "rollout_reuse": 16,
        "steps": 600,
        "lr": 4e-3,
        "saturation": 1,
        "gradient_checkpointing": False,
        "save_every": 200,
        "preview_every": 0,
        "report_samples": 200,
    },
}

FAMILIES = (
    _SD15,
    replace(_SD15, name="SD x4 upscaler", configs=("SD_X4Upscaler",), latent_scale=4, defaults={"task": "upscale"}),
    replace(_SD15, name="SDXL", configs=("SDXL", "SDXL_instructpix2pix"), resolution=1024, defaults={}),
    _PIXART,
    replace(_PIXART, name="PixArt-Sigma", configs=("PixArtSigma",)),
    _SD3,
    _AURAFLOW,
    _FLUX,
    replace(_FLUX, name="Flux schnell", configs=("FluxSchnell",), takes_references=False, variants={}, **_UNGUIDED),
    replace(
        _FLUX,
        name="Flux.2",
        configs=("Flux2",),
        clip_type="FLUX2",
        latent_scale=16,
        patch_size=1,
        usual_guidance=4,
        variants={"^(?!.*base).*klein": _UNGUIDED},
    ),
    replace(
        _FLUX,
        name="Chroma",
        configs=("Chroma",),
        clip_type="CHROMA",
        input_channels=None,
        embedder="distilled_guidance_layer",
        linear_shift=True,
        takes_references=False,
        variants={"flash": _UNGUIDED},
    ),
    _LUMINA,
    replace(
        _LUMINA,
        name="Z-Image",
        configs=("ZImage",),
        system_prompt=None,
        guidance=(3, 5),
        variants={"turbo|zit|distil": _UNGUIDED},
    ),
    _QWEN_IMAGE,
    _ANIMA,
    _WAN,
    replace(_WAN, name="Wan 2.2 5B", configs=("WAN22_T2V",), resolution=960, latent_scale=16, usual_guidance=5),
    replace(
        _SD15,
        name="cifar10",
        configs=("Cifar10",),
        resolution=256,
        fixed_resolution=True,
        embedder="temb.dense.1",
        blocks=("ResnetBlock", "AttnBlock"),
        tap=Tap("mid.block_2"),
        zero_init_layers="conv2|conv_out|proj_out",
        skip_readers=(),
        guidance=(1, 1),
        usual_guidance=1,
        takes_prompts=False,
    ),
    replace(_SD3, name="demo", configs=("DemoDiT",), **_DEMO),
    replace(_SD15, name="demo UNet", configs=("DemoUNet",), **_DEMO),
)


def family_of(patcher: Any) -> Family:
    return family_named(type(patcher.model.model_config).__name__)


def family_of_file(config: Any, file_name: str) -> Family:
    family = family_named(type(config).__name__)
    for pattern, changes in family.variants.items():
        if re.search(pattern, file_name, re.IGNORECASE):
            family = replace(family, **changes)
    embeds_guidance = bool(config.unet_config.get("guidance_embed"))
    return replace(
        family, embeds_guidance=embeds_guidance, runs_in_fp16=torch.float16 in config.supported_inference_dtypes
    )


def family_named(config: str) -> Family:
    for family in FAMILIES:
        if config in family.configs:
            return family
    names = ", ".join(family.name for family in FAMILIES)
    raise FewStepError(f"FewStep does not support {config} models. It supports: {names}.")
