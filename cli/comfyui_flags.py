"""The flags by which every command finds ComfyUI and its models."""

import argparse
import os
import re
from pathlib import Path
from typing import Any


def add_comfyui_flags(command: argparse.ArgumentParser) -> None:
    group = command.add_argument_group("ComfyUI", "By default, as the ComfyUI that holds this pack was last started.")
    group.add_argument("--comfyui", type=Path, metavar="FOLDER", help="the folder that holds ComfyUI's main.py")
    group.add_argument("--base-directory", type=Path, metavar="FOLDER", help="holds models, custom_nodes and input")
    group.add_argument(
        "--extra-model-paths-config",
        type=Path,
        nargs="+",
        action="extend",
        default=[],
        metavar="YAML",
        help="more models",
    )


def set_environment() -> None:
    """Call before torch is imported, so that a command and the train node's child use the card alike."""
    # As ComfyUI's main.py does. Without it, many Radeons have no fused attention.
    os.environ.setdefault("TORCH_ROCM_AOTRITON_ENABLE_EXPERIMENTAL", "1")
    # The server passes its allocator on, but a run is fitted to the card by the limits and peaks of torch's own.
    if allocator := os.environ.get("PYTORCH_CUDA_ALLOC_CONF"):
        os.environ["PYTORCH_CUDA_ALLOC_CONF"] = re.sub(",?backend:cudaMallocAsync", "", allocator).strip(",")


def start_comfyui_by(flags: argparse.Namespace, device: str = "auto", server: dict[str, Any] | None = None) -> None:
    from ..host.bootstrap import start_comfyui  # Imports torch, which --help should not wait for.

    start_comfyui(flags.comfyui, device, server, flags.base_directory, flags.extra_model_paths_config)
    from ..host.patches import require_known_comfyui

    require_known_comfyui()
