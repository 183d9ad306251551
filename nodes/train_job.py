"""Turns the train node's inputs into a config that stays inside ComfyUI's folders. A shared workflow is untrusted."""

import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import comfy.model_management
import folder_paths
from safetensors import SafetensorError, safe_open

from ..errors import FewStepError
from ..training.config import Config
from ..training.config_file import build_config, parse_settings
from .train_data import data_path, files_around
from .train_folder import RunFolder

NONE = "none"
PATH_KEYS = {"model", "data", "output", "cache", "text_encoder", "vae", "control", "clip_model"}
LORA_KEY = re.compile(r"lora[._]|lokr_|hada_")
DEMO_PREVIEW_EVERY = 50
PREVIEWS_OF_A_SHORT_RUN = 4
MIN_PREVIEW_EVERY = 10


@dataclass(frozen=True, kw_only=True)
class Inputs:
    """The node's inputs, by their names in its schema."""

    model: str
    method: str
    data: str
    output_name: str
    steps: int
    batch_size: int
    resolution: int
    task: str = "text"
    text_encoder: str = NONE
    text_encoder_2: str = NONE
    text_encoder_3: str = NONE
    vae: str = NONE
    control: str = NONE
    config: str = ""
    check_only: bool = False


def model_names(*kinds: str) -> list[str]:
    return list(dict.fromkeys(name for kind in kinds for name in folder_paths.get_filename_list(kind)))


def job_settings(inputs: Inputs, run: RunFolder) -> dict[str, Any]:
    box, widgets = _box_settings(inputs.config), _widget_settings(inputs)
    if twice := sorted(key for key in widgets.keys() & box.keys() if str(widgets[key]) != box[key]):
        raise FewStepError(f"Both the config box and the node's inputs set {', '.join(twice)}. Keep one.")
    settings = box | widgets | _teacher_settings(inputs)
    settings |= {"data": str(data_path(inputs.data)), "output": str(run.path)}
    return _node_defaults(inputs, build_config(settings), run) | settings


def source_files(settings: dict[str, Any]) -> list[Path]:
    """The files and folders that a job reads."""
    named = [settings[key] for key in sorted(settings.keys() & PATH_KEYS - {"output"})]
    names = [name for value in named for name in (value if isinstance(value, list) else [value]) if name != "demo"]
    return [*map(Path, names), *files_around(Path(settings["data"]))]


def _box_settings(text: str) -> dict[str, Any]:
    settings = parse_settings(text, "The config box")
    if paths := sorted(PATH_KEYS & settings.keys()):
        raise FewStepError(f"The config box may not set {', '.join(paths)}. Choose files with the node's own inputs.")
    return {key: value for key, value in settings.items() if value is not None}


def _widget_settings(inputs: Inputs) -> dict[str, Any]:
    """A widget at 0, and the task `text`, leave the choice to the model's family."""
    numbers = {"steps": inputs.steps, "batch_size": inputs.batch_size, "resolution": inputs.resolution}
    task = {} if inputs.task == "text" else {"task": inputs.task}
    return {"method": inputs.method} | {key: value for key, value in numbers.items() if value} | task


def _teacher_settings(inputs: Inputs) -> dict[str, Any]:
    settings: dict[str, Any] = {"model": inputs.model if inputs.model == "demo" else _teacher_file(inputs.model)}
    encoders = (inputs.text_encoder, inputs.text_encoder_2, inputs.text_encoder_3)
    if found := [_model_file(name, "text_encoders") for name in encoders if name != NONE]:
        settings["text_encoder"] = found
    for key, name, kind in (("vae", inputs.vae, "vae"), ("control", inputs.control, "controlnet")):
        if name != NONE:
            settings[key] = _model_file(name, kind)
    return settings


def _teacher_file(name: str) -> str:
    path = _model_file(name, "checkpoints", "diffusion_models")
    try:
        with safe_open(path, "pt") as file:
            keys = file.keys()
    except (OSError, SafetensorError):
        return path  # The trainer says what is wrong with it.
    if sum(bool(LORA_KEY.search(key)) for key in keys) > len(keys) / 2:
        raise FewStepError(f"model: {name} is a LoRA, not a whole model. Choose the checkpoint that it was made for.")
    return path


def _model_file(name: str, *kinds: str) -> str:
    for kind in kinds:
        if name in folder_paths.get_filename_list(kind):
            return folder_paths.get_full_path_or_raise(kind, name)
    raise FewStepError(f"There is no {name} in ComfyUI's models/{' or models/'.join(kinds)}.")


def _node_defaults(inputs: Inputs, config: Config, run: RunFolder) -> dict[str, Any]:
    """Where the node departs from the script, unless the config box says otherwise."""
    every = DEMO_PREVIEW_EVERY if inputs.model == "demo" else config.preview_every
    defaults: dict[str, Any] = {
        "preview_every": min(every, max(MIN_PREVIEW_EVERY, config.steps // PREVIEWS_OF_A_SHORT_RUN))
    }
    if inputs.batch_size:
        # The widget counts images per update. A saved run keeps the accumulation that it began with.
        defaults["accumulation"] = run.saved_run().get("accumulation", 1)
    if comfy.model_management.get_torch_device().type == "cpu":
        defaults["device"] = "cpu"
    return defaults
