"""The model families. Supporting another means adding a row."""

from dataclasses import dataclass, field, replace
from typing import Any

from ...errors import FewStepError


@dataclass(frozen=True)
class Tap:
    """Where the discriminator reads the teacher: a module, or a share of the way along a list of blocks."""

    path: str
    depth: float | None = None
    output: int | None = None
    """Which of a block's outputs holds the image tokens, if it has several."""


@dataclass(frozen=True)
class Family:
    name: str
    configs: tuple[str, ...]
    """Class names in comfy.supported_models. Subclasses do not count: they are other architectures."""
    embedder: str
    blocks: tuple[str, ...]
    """Class names of the modules that gradient checkpointing recomputes."""
    tap: Tap
    clip_type: str
    guidance: tuple[float, float]
    """The default range of a Shortcut adapter's slider."""
    usual_guidance: float
    defaults: dict[str, Any] = field(default_factory=dict)
    adds_in_place: bool = False
    is_video: bool = False


_SD15 = Family(
    "SD1.5", ("SD15", "SD15_instructpix2pix"), "time_embed", ("ResBlock", "SpatialTransformer"), Tap("middle_block"),
    "STABLE_DIFFUSION", (3, 9), 6, {"resolution": 512, "batch_size": 2, "accumulation": 2},
)  # fmt: skip
_SD3 = Family(
    "SD3", ("SD3",), "t_embedder", ("JointBlock",), Tap("joint_blocks", 0.5, 1),
    "SD3", (2, 7), 4.5,
)  # fmt: skip
_PIXART = Family(
    "PixArt-alpha", ("PixArtAlpha",), "t_embedder", ("PixArtMSBlock",), Tap("blocks", 0.5),
    "PIXART", (2, 7), 4.5,
)  # fmt: skip
_FLUX = Family(
    "Flux dev", ("Flux",), "time_in", ("DoubleStreamBlock", "SingleStreamBlock"), Tap("double_blocks", 1, 0),
    "FLUX", (2, 5), 3.5, {"fp8_base": True, "rank": 16}, adds_in_place=True,
)  # fmt: skip
_LUMINA = Family(
    "Lumina2", ("Lumina2",), "t_embedder", ("JointTransformerBlock",), Tap("layers", 0.5),
    "LUMINA2", (2, 6), 4,
)  # fmt: skip
_DEMO = {
    "resolution": 112, "aspect_buckets": False, "batch_size": 32, "accumulation": 1, "rollout_reuse": 16,
    "steps": 600, "lr": 4e-3, "saturation": 1,
    "gradient_checkpointing": False, "save_every": 200, "preview_every": 0, "report_samples": 200,
}  # fmt: skip

FAMILIES = (
    _SD15,
    replace(_SD15, name="SD x4 upscaler", configs=("SD_X4Upscaler",), defaults={"resolution": 512, "task": "upscale"}),
    replace(_SD15, name="SDXL", configs=("SDXL", "SDXL_instructpix2pix"), defaults={}),
    _PIXART,
    replace(_PIXART, name="PixArt-Sigma", configs=("PixArtSigma",)),
    _SD3,
    Family(
        "AuraFlow", ("AuraFlow",), "t_embedder", ("MMDiTBlock", "DiTBlock"), Tap("single_layers", 0.4),
        "STABLE_DIFFUSION", (2, 5), 3.5,
    ),
    _FLUX,
    replace(_FLUX, name="Flux schnell", configs=("FluxSchnell",), guidance=(1, 1), usual_guidance=1),
    _LUMINA,
    replace(_LUMINA, name="Z-Image", configs=("ZImage",), guidance=(1, 1), usual_guidance=1),
    Family(
        "Qwen-Image", ("QwenImage",), "time_text_embed", ("QwenImageTransformerBlock",),
        Tap("transformer_blocks", 0.5, 1), "QWEN_IMAGE", (2, 5), 3, {"fp8_base": True, "rank": 16},
        adds_in_place=True,
    ),
    Family(
        "Wan", ("WAN21_T2V",), "time_embedding", ("WanAttentionBlock",), Tap("blocks", 0.5),
        "WAN", (3, 7), 6, {"resolution": 624, "frames": 33, "report_samples": 0}, is_video=True,
    ),
    replace(_SD3, name="demo", configs=("DemoDiT",), guidance=(1, 4), usual_guidance=2, defaults=_DEMO),
    replace(_SD15, name="demo UNet", configs=("DemoUNet",), guidance=(1, 4), usual_guidance=2, defaults=_DEMO),
)  # fmt: skip


def family_of(patcher: Any) -> Family:
    if "gguf" in type(patcher).__name__.lower():
        raise FewStepError("GGUF models are not supported. Load the model from a .safetensors file; fp8 ones work.")
    return family_named(type(patcher.model.model_config).__name__)


def family_named(config: str) -> Family:
    for family in FAMILIES:
        if config in family.configs:
            return family
    names = ", ".join(family.name for family in FAMILIES)
    raise FewStepError(f"FewStep does not support {config} models. It supports: {names}.")
