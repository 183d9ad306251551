"""Makes ComfyUI importable in a process that is not its server."""

import os
import sys
from pathlib import Path
from typing import Any

import torch

from ..errors import FewStepError

PACK = Path(__file__).resolve().parent.parent


def find_comfyui(given: Path | None) -> Path:
    """The given folder, or else the ComfyUI that holds the pack, or else the one that scripts/dev.py set up."""
    for folder in [given] if given else [PACK.parent.parent, PACK / ".comfyui"]:
        if (folder / "comfy" / "model_base.py").is_file():
            return folder.resolve()
    place = f"in {given}" if given else "around this pack"
    raise FewStepError(f"There is no ComfyUI {place}. Pass --comfyui with the folder that holds its main.py.")


def choose_device(wanted: str) -> str:
    """In ComfyUI's own order."""
    present: dict[str, Any] = {
        "mps": torch.backends.mps.is_available,
        "xpu": torch.xpu.is_available,
        "cuda": torch.cuda.is_available,
    }
    if wanted == "auto":
        return next((kind for kind, is_available in present.items() if is_available()), "cpu")
    if wanted != "cpu" and not present[wanted]():
        raise FewStepError(
            f"device: {wanted} was asked for, but torch sees no GPU. Check the driver, or use device: cpu."
        )
    return wanted


def start_comfyui(given: Path | None, device: str = "auto", model_folders: dict[str, list[str]] | None = None) -> None:
    """Call before any other host module is imported: ComfyUI picks its device on import.

    `model_folders` are a running server's, which its command line may have moved.
    """
    root = find_comfyui(given)
    chosen = choose_device(device)
    if chosen in ("cuda", "xpu"):
        torch.get_device_module(chosen).set_device(int(os.environ.get("LOCAL_RANK", 0)))
    sys.path.insert(0, str(root))
    from comfy.cli_args import args

    args.cpu = chosen == "cpu"
    # PyTorch's fused attention has a backward pass on every device; ComfyUI's other kinds may not.
    args.use_pytorch_cross_attention = args.disable_xformers = True
    if (root / "extra_model_paths.yaml").is_file():
        from utils.extra_config import load_extra_path_config

        load_extra_path_config(str(root / "extra_model_paths.yaml"))
    import folder_paths

    for kind, folders in (model_folders or {}).items():
        folder_paths.folder_names_and_paths[kind][0][:] = folders
