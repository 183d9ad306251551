"""Keeps in a run's folder all that another machine needs to go on with it, but the large files, which it lists."""

import json
import os
from collections.abc import Callable
from pathlib import Path, PureWindowsPath
from typing import Any

from ...errors import FewStepError
from ...graph_file import read_graph
from ...training.config import KEYS
from .folder import RunFolder

MODEL_KEYS = ("model", "text_encoder", "vae", "control", "loras", "init")
DATA_KEYS = ("data", "validation")
MAX_COPIED_BYTES = 64 << 20


def _renamed(settings: dict[str, Any], keys: tuple[str, ...], rename: Callable[[str], str]) -> dict[str, Any]:
    def each(value: Any) -> Any:
        if isinstance(value, dict):
            return {rename(name): strength for name, strength in value.items()}
        return list(map(rename, value)) if isinstance(value, list) else rename(value)

    return settings | {key: each(settings[key]) for key in keys if settings.get(key)}


def _places_for_data(settings: dict[str, Any], folder: RunFolder) -> dict[str, Path]:
    """Where the run's folder holds what each key names. Two lists in different folders may have one name."""
    places = {key: folder.inputs / PureWindowsPath(settings[key]).name for key in DATA_KEYS if settings.get(key)}
    if len({place.name.casefold() for place in places.values()}) < len(places):
        places["validation"] = folder.inputs / f"validation_{places['validation'].name}"
    return places


def record_needs(folder: RunFolder, user_settings: dict[str, Any], files: dict[str, Path], packs: list[str]) -> None:
    """`files` and `packs` are the teacher's, and are listed for the user to read."""
    settings = {
        key: value for key, value in user_settings.items() if key not in ("output", "device", "cache", "workflow")
    }
    settings = _renamed(settings, MODEL_KEYS, lambda name: os.path.abspath(name) if os.path.isfile(name) else name)
    settings = _renamed(settings, DATA_KEYS, lambda name: os.path.abspath(os.path.expanduser(name)))
    for key, copy in _places_for_data(settings, folder).items():
        path = Path(settings[key])
        if path.is_file() and path.stat().st_size <= MAX_COPIED_BYTES and path != copy.absolute():
            folder.copy(path, copy)
    if user_settings.get("workflow"):
        with folder.writing(graph := folder.graph) as scratch:
            scratch.write_text(json.dumps(read_graph(Path(user_settings["workflow"]).expanduser())))
        settings["workflow"] = graph.name
    sizes = {name: path.stat().st_size for name, path in files.items()}
    with folder.writing(folder.needs) as scratch:
        scratch.write_text(json.dumps({"files": sizes, "custom_nodes": packs, "settings": settings}, indent=2))


def recorded_settings(path: Path) -> dict[str, Any]:
    """A model that is no longer where it was is looked for in ComfyUI's folders, and data in the run's own."""
    folder = RunFolder(path)

    def model_here(name: str) -> str:
        path = PureWindowsPath(name)  # Reads either system's paths.
        return path.name if path.anchor and not os.path.exists(name) else name

    try:
        recorded = json.loads(folder.needs.read_bytes())["settings"]
        # The release that began the run may have had keys that this one lacks.
        settings = {key: value for key, value in recorded.items() if key in KEYS} | {"output": str(path)}
        settings = _renamed(settings, ("workflow",), lambda name: str(path / name))
        for key, copy in _places_for_data(settings, folder).items():
            if not os.path.exists(settings[key]):
                settings[key] = str(copy)
        return _renamed(settings, MODEL_KEYS, model_here)
    except (OSError, ValueError, LookupError, TypeError) as error:
        raise FewStepError(f"{path} holds no run that has started with this version. Name a config file.") from error
