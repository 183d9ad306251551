"""Defaults for the model families that we know. A model with no row trains and samples all the same."""

import re
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from ...graph import Graph, Link, add
from ..bootstrap import PACK
from ..builtin.catalog import FAMILY_ROWS
from .step_hook import takes_guidance

# The words by which other trainers' few-step LoRAs are known, and the sampler that each kind is meant for.
ACCELERATORS = {"lightning|lightx2v|turbo|pcm": "euler", "hyper|tcd": "ddim", r"lcm|dmd|distil|flash|\d.?step": "lcm"}


@dataclass(frozen=True, kw_only=True)
class Family:
    """The default settings for one architecture, such as SDXL or Flux."""

    name: str
    configs: tuple[str, ...] = ()
    """Class names in comfy.supported_models. Subclasses do not count: they are other architectures."""
    guidance: tuple[float, float] | None = None
    """The default range of a Shortcut adapter's slider. Without one, it lies around the graph's cfg."""
    usual_guidance: float = 4
    defaults: dict[str, Any] = field(default_factory=dict)
    """Config keys whose default differs for this family."""

    # What a graph would say, for a teacher that is given as files.
    clip_type: str | None = None
    resolution: int = 1024
    frames: int = 1
    steps: int = 32
    sampler: str = "euler"
    scheduler: str = "simple"
    task: str = "text"
    system_prompt: str | None = None
    """The choice on Lumina2's text node, whose words go before each prompt."""
    takes_references: bool = False
    edit_node: str | None = None
    """The text node that shows the reference pictures to the text encoder too."""
    linear_shift: bool = False
    """Whether users give its shift as ModelSamplingAuraFlow takes it, while its schedule stores the logarithm."""
    variants: dict[str, dict[str, Any]] = field(default_factory=dict)
    """Changes to this row, by a pattern in the file's name, for releases whose weights have the same shapes."""
    embeds_guidance: bool = False
    """Read from the model: it takes its guidance as an input, and needs no negative prompt."""

    # Where a model departs from the usual.
    takes_prompts: bool = True
    prompts: Path | None = None
    """Its default list of prompts, for a model that cannot draw the general ones."""
    takes_classes: bool = False
    """Whether a prompt is one of a fixed set of names, and no free text."""
    fixed_resolution: bool = False
    embedder: str | None = None
    """Where released adapters add their step embedding, if that is not where it would be found."""
    adds_in_place: bool = False
    """Whether its blocks may change what the backward pass needs. Guarding against that costs memory."""
    batches: bool = True
    """Whether images with different prompts and noise levels are known to share a pass correctly."""

    @property
    def two_prompts(self) -> list[str]:
        """Two prompts that the model can read, for finding which text of a graph is its prompt."""
        return self.prompts.read_text().splitlines()[:2] if self.prompts else ["a fox", "a boat"]

    def add_text_to_image(self, graph: Graph, model: Link, clip: Link, latent: Link, negative: str = "") -> str:
        """Adds the text nodes and the KSampler of this family's usual graph. Returns the sampler's id."""
        if self.system_prompt:
            positive = add(graph, "CLIPTextEncodeLumina2", clip=clip, system_prompt=self.system_prompt, user_prompt="")
        else:
            positive = add(graph, "CLIPTextEncode", clip=clip, text="")
        if self.embeds_guidance:
            positive = add(graph, "FluxGuidance", conditioning=positive, guidance=self.usual_guidance)
        prompts = {"positive": positive, "negative": add(graph, "CLIPTextEncode", clip=clip, text=negative)}
        cfg = 1.0 if self.embeds_guidance else self.usual_guidance
        settings = {"steps": self.steps, "cfg": cfg, "sampler_name": self.sampler, "scheduler": self.scheduler}
        return add(graph, "KSampler", model=model, latent_image=latent, seed=0, denoise=1.0, **prompts, **settings)[0]


def _row(name: str, configs: str, clip_type: str | None, slider: tuple[float, float, float], **more: Any) -> Family:
    """`slider` is the lowest, the usual and the highest guidance."""
    low, usual, high = slider
    settings: dict[str, Any] = {"clip_type": clip_type, "guidance": (low, high), "usual_guidance": usual} | more
    return Family(name=name, configs=tuple(configs.split()), **settings)


_FEW_STEP: dict[str, Any] = {"guidance": (1, 1), "usual_guidance": 1, "steps": 8}
_SMALL: dict[str, Any] = {"batch_size": 4, "accumulation": 1, "rank": 24}
_LARGE: dict[str, Any] = {"defaults": {"rank": 16}, "adds_in_place": True}
_EDITS: dict[str, Any] = _LARGE | {"takes_references": True}
_PAPER: dict[str, Any] = {"resolution": 256, "fixed_resolution": True, "embedder": "t_embedder", "defaults": _SMALL}
_IMAGENET: dict[str, Any] = {"prompts": PACK / "demo/imagenet_classes.txt", "takes_classes": True}
_KONTEXT = {"kontext": {"task": "edit", "usual_guidance": 2.5}}
_QWEN_EDIT = {"edit": {"task": "edit"}, r"edit.*2[5-9][01]\d": {"edit_node": "TextEncodeQwenImageEditPlus"}}
_QWEN: dict[str, Any] = _EDITS | {"linear_shift": True, "edit_node": "TextEncodeQwenImageEdit"}

FAMILIES = (
    _row("SD1.5", "SD15 SD15_instructpix2pix", None, (3, 6, 9), resolution=512, defaults=_SMALL),
    _row("SD x4 upscaler", "SD_X4Upscaler", None, (3, 6, 9), resolution=512, task="upscale"),
    _row("SDXL", "SDXL SDXL_instructpix2pix", "sdxl", (3, 6, 9)),
    _row("PixArt-alpha", "PixArtAlpha", "pixart", (2, 4.5, 7)),
    _row("PixArt-Sigma", "PixArtSigma", "pixart", (2, 4.5, 7)),
    _row("SD3", "SD3", "sd3", (2, 4.5, 7)),
    _row("AuraFlow", "AuraFlow", None, (2, 3.5, 5)),
    _row("Flux dev", "Flux", "flux", (2, 3.5, 5), **_EDITS, variants=_KONTEXT),
    _row("Flux schnell", "FluxSchnell", "flux", (1, 1, 1), **_LARGE, steps=8),
    _row("Flux.2", "Flux2", "flux2", (2, 4, 5), **_EDITS, variants={"^(?!.*base).*klein": _FEW_STEP}),
    _row("Chroma", "Chroma", "chroma", (2, 3.5, 5), **_LARGE, linear_shift=True, variants={"flash": _FEW_STEP}),
    _row("Lumina2", "Lumina2", "lumina2", (2, 4, 6), system_prompt="superior"),
    _row("Z-Image", "ZImage", "lumina2", (3, 4, 5), variants={"turbo|zit|distil": _FEW_STEP}),
    _row("Qwen-Image", "QwenImage", "qwen_image", (2, 3, 5), **_QWEN, variants=_QWEN_EDIT),
    _row("Anima", "Anima", None, (3, 4, 6), embedder="t_embedding_norm"),
    _row("Wan", "WAN21_T2V", "wan", (3, 6, 7), frames=33, resolution=624),
    _row("Wan 2.2 5B", "WAN22_T2V", "wan", (3, 5, 7), frames=33, resolution=960),
    _row("Shortcut paper", "ShortcutPaper", None, (1, 1.5, 2), **_PAPER, **_IMAGENET),
    _row("Shortcut paper faces", "ShortcutPaperFaces", None, (1, 1, 1), **_PAPER, takes_prompts=False),
    *(Family(**row) for row in FAMILY_ROWS),
)


def accelerator_sampler(file_name: str) -> str | None:
    """None unless the name is that of a few-step LoRA."""
    return next((name for words, name in ACCELERATORS.items() if re.search(words, file_name, re.IGNORECASE)), None)


def family_of(patcher: Any, file_name: str = "") -> Family:
    config = patcher.model.model_config
    name = type(config).__name__
    unknown = Family(name=name, clip_type=name.lower(), defaults={"rank": 16}, adds_in_place=True, batches=False)
    family = next((family for family in FAMILIES if name in family.configs), unknown)
    for pattern, changes in family.variants.items():
        if re.search(pattern, file_name, re.IGNORECASE):
            family = replace(family, **changes)
    return replace(family, embeds_guidance=takes_guidance(patcher.model))
