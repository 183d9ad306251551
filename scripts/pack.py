"""Lets a script import this checkout as `fewstep`, with ComfyUI ready."""

import importlib.util
import sys
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent


def load_pack() -> None:
    # The checkout's nodes/ would hide ComfyUI's nodes.py, so it stays off the path.
    sys.path[:] = [entry for entry in sys.path if Path(entry).resolve() != ROOT]
    spec = importlib.util.spec_from_file_location("fewstep", ROOT / "__init__.py")
    assert spec
    sys.modules["fewstep"] = importlib.util.module_from_spec(spec)


def start(comfyui: Path | None, device: str = "auto") -> None:
    load_pack()
    from fewstep.host.bootstrap import start_comfyui

    start_comfyui(comfyui, device)
