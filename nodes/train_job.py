"""Turns the train node's inputs into a config that stays inside ComfyUI's folders. A shared workflow is untrusted."""

import filecmp
import re
import shutil
from itertools import count
from pathlib import Path
from typing import Any

import folder_paths

from ..errors import FewStepError
from ..files import replacing
from ..host.models import demo
from ..training.config_file import build_config, parse_settings

NONE = "none"
PATH_KEYS = {"model", "data", "output", "cache", "text_encoder", "vae", "control", "clip_model"}
SAFE_NAME = re.compile(r"\w[\w -]{0,63}(?<! )")


def model_names(*kinds: str) -> list[str]:
    return list(dict.fromkeys(name for kind in kinds for name in folder_paths.get_filename_list(kind)))


def input_folder() -> Path:
    return Path(folder_paths.get_input_directory()).resolve()


def _model_file(name: str, *kinds: str) -> str:
    for kind in kinds:
        if name in folder_paths.get_filename_list(kind):
            return folder_paths.get_full_path_or_raise(kind, name)
    raise FewStepError(f"There is no {name} in ComfyUI's models/{' or models/'.join(kinds)}.")


def _data_path(data: str) -> str:
    if data == "demo":
        return str(demo.FOLDER / "prompts.txt")
    path = (input_folder() / data.strip().strip('"').replace("\\", "/")).resolve()
    if input_folder() not in path.parents:
        raise FewStepError(
            f"data must name a folder or file inside ComfyUI's input folder, not {data!r}. "
            "Move it there, or use train.py, which reads any path."
        )
    return str(path)


def job_settings(
    model: str, data: str, output_name: str, files: dict[str, list[str]], widgets: dict[str, Any], config: str
) -> dict[str, Any]:
    """`files` holds the chosen text encoders, VAE and control model. A widget at None takes the default."""
    if not SAFE_NAME.fullmatch(output_name):
        raise FewStepError(f"output_name may hold letters, digits, spaces, - and _ only, not {output_name!r}.")
    settings = parse_settings(config, "The config box")
    chosen = {key: value for key, value in widgets.items() if value is not None}
    if paths := sorted(PATH_KEYS & settings.keys()):
        raise FewStepError(f"The config box may not set {', '.join(paths)}. Choose files with the node's own inputs.")
    if twice := sorted(key for key in chosen.keys() & settings.keys() if str(chosen[key]) != settings[key]):
        raise FewStepError(f"Both the config box and the node's inputs set {', '.join(twice)}. Keep one.")
    settings |= chosen | {
        "model": model if model == "demo" else _model_file(model, "checkpoints", "diffusion_models"),
        "data": _data_path(data),
        "output": str(Path(folder_paths.get_output_directory()).resolve() / "fewstep" / output_name),
    }
    for key, kind in (("text_encoder", "text_encoders"), ("vae", "vae"), ("control", "controlnet")):
        if found := [_model_file(name, kind) for name in files[key] if name != NONE]:
            settings[key] = found if key == "text_encoder" else found[0]
    build_config(settings)
    return settings


def install_adapter(adapter: Path, name: str) -> str:
    """Copies it into loras/ under the first name that is free, or that already holds the same file."""
    folder = Path(folder_paths.get_folder_paths("loras")[0])
    folder.mkdir(parents=True, exist_ok=True)
    for number in count(1):
        candidate = f"{name}.safetensors" if number == 1 else f"{name}_{number}.safetensors"
        existing = folder_paths.get_full_path("loras", candidate)
        if existing is None and not (demo.FOLDER / candidate).exists():
            with replacing(folder / candidate) as scratch:
                shutil.copyfile(adapter, scratch)
            return candidate
        if existing and filecmp.cmp(existing, adapter, shallow=False):
            return candidate
    raise AssertionError
