"""The flags by which every command finds ComfyUI and its models."""

import argparse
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


def start_comfyui_by(flags: argparse.Namespace, device: str = "auto", server: dict[str, Any] | None = None) -> None:
    from ..host.bootstrap import start_comfyui  # Imports torch, which --help should not wait for.

    start_comfyui(flags.comfyui, device, server, flags.base_directory, flags.extra_model_paths_config)
