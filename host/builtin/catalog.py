"""What the rest of the pack knows of the built-in models: their names, their defaults, and how to open them."""

from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import torch

from ...files import read_metadata
from . import cifar10, cifar10_text, demo

DEFAULT_MODEL = "demo"
NAMES = (*demo.ARCHITECTURES, cifar10.NAME, cifar10_text.NAME)
LOADER_CHOICES = ("fashion", cifar10.NAME, cifar10_text.NAME)
SHIPPED_ADAPTERS = {
    path.name: path for method in ("flash", "shortcut") for path in sorted(demo.FOLDER.glob(f"*_{method}.safetensors"))
}

_CIFAR10 = {
    "resolution": cifar10.PIXELS,
    "fixed_resolution": True,
    "embedder": "temb.dense.1",
    "defaults": {"batch_size": 4, "accumulation": 1, "rank": 24, "steps": 640, "gradient_checkpointing": False},
}
_CIFAR10_PLAIN = _CIFAR10 | {
    "guidance": (1, 1),
    "usual_guidance": 1,
    "takes_prompts": False,
    # Samplers of higher order blow bf16's rounding up into speckle, which a student would learn.
    "sampler": "dpmpp_2m",
    "scheduler": "beta",
    "steps": 20,
}
_CIFAR10_TEXT = _CIFAR10 | {
    "guidance": (3, 7),
    "usual_guidance": 5,
    "sampler": "dpmpp_2m",
    "scheduler": "karras",
    "steps": 20,
    "prompts": demo.FOLDER / "cifar10_text_prompts.txt",
}
_DEMO = {
    "guidance": (1, 4),
    "usual_guidance": 2,
    "resolution": demo.PIXELS,
    "fixed_resolution": True,
    "prompts": demo.FOLDER / "prompts.txt",
    "takes_classes": True,
    "defaults": {
        "aspect_buckets": False,
        "batch_size": 32,
        "accumulation": 1,
        "rollout_reuse": 16,
        "steps": 600,
        "for_steps": (1, 2, 4, 8),
        "saturation": 1,
        "gradient_checkpointing": False,
        "save_every": 200,
        "preview_every": 0,
        "report_samples": 64,
    },
}
# Each is the arguments of a row in the table of model families.
FAMILY_ROWS: tuple[dict[str, Any], ...] = (
    {"name": cifar10.NAME, "configs": ("Cifar10",), **_CIFAR10_PLAIN},
    {"name": cifar10_text.NAME, "configs": ("Cifar10Text",), **_CIFAR10_TEXT},
    {"name": "demo", "configs": ("DemoDiT",), **_DEMO},
    {"name": "demo UNet", "configs": ("DemoUNet",), **_DEMO},
)
# How the schedule of each family that predicts noise differs from ComfyUI's default, which is SDXL's.
SCHEDULES = {cifar10.NAME: cifar10.Cifar10.sampling_settings, cifar10_text.NAME: {}, "demo UNet": {}}


class BuiltIn(NamedTuple):
    """A model that no stock loader opens."""

    name: str
    path: Path | None
    load: Callable[[], tuple[Any, Any, Any]]
    """Gives its MODEL, CLIP and VAE."""


def by_name(name: str, dtype: torch.dtype, from_scratch: bool) -> BuiltIn | None:
    if name == cifar10.NAME:
        path, parts = cifar10.download(), (cifar10.Cifar10Clip(), cifar10.Cifar10Vae())
        return BuiltIn(name, path, lambda: (cifar10.load_cifar10(path, dtype), *parts))
    if name == cifar10_text.NAME:
        path, text_parts = cifar10.download(), (cifar10_text.Cifar10TextClip(), cifar10.Cifar10Vae())
        return BuiltIn(name, cifar10_text.WEIGHTS, lambda: (cifar10_text.load_cifar10_text(path, dtype), *text_parts))
    if from_scratch and name in demo.ARCHITECTURES:
        return BuiltIn(name, None, lambda: (demo.build_demo(name, dtype), demo.DemoClip(), demo.DemoVae()))
    return by_file(demo.WEIGHTS, dtype) if name == DEFAULT_MODEL else None


def by_file(path: Path, dtype: torch.dtype) -> BuiltIn | None:
    """For the file that training one of the demo's architectures from scratch wrote."""
    if demo.ARCHITECTURE_KEY not in read_metadata(path):
        return None
    return BuiltIn(str(path), path, lambda: (demo.load_demo(path, dtype), demo.DemoClip(), demo.DemoVae()))


def file_metadata(model_config: Any) -> dict[str, str]:
    """What `by_file` needs in the file of a whole model. Empty for a model that ComfyUI knows by its weights."""
    names = [name for name, kind in demo.ARCHITECTURES.items() if kind is type(model_config)]
    return {demo.ARCHITECTURE_KEY: names[0]} if names else {}


def chosen_on_loader(choice: Any) -> str:
    """The name of the model that the loader node's choice stands for."""
    return choice if choice in (cifar10.NAME, cifar10_text.NAME) else DEFAULT_MODEL


def opened_by(node: dict[str, Any]) -> str | None:
    """The name of the model that a graph's node opens, if no stock loader does."""
    return chosen_on_loader(node["inputs"].get("model")) if node["class_type"] == "FewStepDemoLoader" else None
