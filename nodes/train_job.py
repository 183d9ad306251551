"""Turns the train node's inputs into a config that stays inside ComfyUI's folders. A shared workflow is untrusted."""

import json
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import comfy.model_management
import folder_paths
from safetensors import SafetensorError, safe_open

from ..errors import FewStepError
from ..host.models.graph import Graph, Node
from ..host.models.teacher import Teacher, files_under
from ..host.models.workflow import SOCKETS, TRAIN_NODE, open_workflow
from ..host.sampling.adapters import adapter_names, adapter_path
from ..training.config import Config
from ..training.config_file import build_config, parse_settings
from .train_data import data_path, files_around
from .train_folder import RunFolder
from .train_wording import PROMPTS_NAME

NONE = "none"
PATH_KEYS = {"model", "data", "output", "cache", "text_encoder", "vae", "control", "clip_model", "workflow", "loras"}
PATH_KEYS |= {"init", "validation"}
MODEL_FOLDERS = ("checkpoints", "diffusion_models", "text_encoders", "vae", "loras", "embeddings")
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
    prompts: str = ""
    init: str = NONE
    validation_prompts: str = ""
    export: str = NONE


def model_names(*kinds: str) -> list[str]:
    return list(dict.fromkeys(name for kind in kinds for name in folder_paths.get_filename_list(kind)))


def model_folders() -> dict[str, list[str]]:
    return {kind: folder_paths.get_folder_paths(kind) for kind in MODEL_FOLDERS}


def wired_teacher(node_id: str, graph: Graph) -> Graph | None:
    """The graph without any other train node, if this one's teacher is wired."""
    node = Node(graph, node_id)
    wired = [socket for socket in SOCKETS if node_id in graph and node.is_linked(socket)]
    if wired and "teacher" not in wired:
        raise FewStepError(f"{wired[0]} is wired, but teacher is not. Wire the MODEL too.")
    if not wired:
        return None
    return {key: entry for key, entry in graph.items() if key == node_id or entry["class_type"] != node.kind}


def job_settings(inputs: Inputs, run: RunFolder, scratch: Path, graph: Graph | None = None) -> dict[str, Any]:
    """The graph and the prompts box become files in `scratch`, as the script would be given them."""
    box, widgets = _box_settings(inputs.config), _widget_settings(inputs)
    if twice := sorted(key for key in widgets.keys() & box.keys() if str(widgets[key]) != box[key]):
        raise FewStepError(f"Both the config box and the node's inputs set {', '.join(twice)}. Keep one.")
    settings = box | widgets | _teacher_settings(inputs, graph, scratch) | {"output": str(run.path)}
    if inputs.prompts.strip():
        (data := scratch / PROMPTS_NAME).write_text(inputs.prompts, encoding="utf-8", errors="replace")
        settings["data"] = str(data)
    elif found := data_path(inputs.data):
        settings["data"] = str(found)
    if inputs.validation_prompts.strip():
        (held_out := scratch / "validation.txt").write_text(inputs.validation_prompts, "utf-8", "replace")
        settings["validation"] = str(held_out)
    if inputs.init != NONE:
        settings["init"] = str(_listed_adapter(inputs.init))
    if inputs.export != NONE and inputs.method != "flash":
        raise FewStepError(
            "export: other programs can run only a Flash adapter. Set method to flash, or export to none."
        )
    config = build_config(settings)
    # Also refuses at once a graph that cannot be honoured.
    is_demo = config.model == "demo" or (graph is not None and _teacher_of(settings).architecture is not None)
    return _node_defaults(inputs, config, run, is_demo) | settings


def source_files(settings: dict[str, Any], scratch: Path) -> list[Path]:
    """The files and folders that a job reads. Those in `scratch` are inputs, which ComfyUI watches itself."""
    named = [settings[key] for key in sorted(settings.keys() & PATH_KEYS - {"output"})]
    names = [name for value in named for name in (value if isinstance(value, list) else [value]) if name != "demo"]
    paths = [*map(Path, names), *(files_around(Path(settings["data"])) if "data" in settings else [])]
    if "workflow" in settings:
        teacher = _teacher_of(settings)
        paths += [path for part in (teacher.model, teacher.clip, teacher.vae) for path in files_under(part)]
    return [path for path in paths if not path.is_relative_to(scratch)]


def _teacher_of(settings: dict[str, Any]) -> Teacher:
    return open_workflow(None, settings["workflow"], (), None).teacher


def _box_settings(text: str) -> dict[str, Any]:
    settings = parse_settings(text, "The config box")
    if paths := sorted(PATH_KEYS & settings.keys()):
        cure = "Wire Load LoRA into teacher" if "loras" in paths else "Choose files with the node's own inputs"
        raise FewStepError(f"The config box may not set {', '.join(paths)}. {cure}.")
    return {key: value for key, value in settings.items() if value is not None}


def _widget_settings(inputs: Inputs) -> dict[str, Any]:
    """A widget at 0, and the task `text`, leave the choice to the model's family."""
    numbers = {"steps": inputs.steps, "batch_size": inputs.batch_size, "resolution": inputs.resolution}
    task = {} if inputs.task == "text" else {"task": inputs.task}
    return {"method": inputs.method} | {key: value for key, value in numbers.items() if value} | task


def _teacher_settings(inputs: Inputs, graph: Graph | None, scratch: Path) -> dict[str, Any]:
    """A wired socket replaces its file pickers."""
    settings: dict[str, Any] = {}
    if graph is None:
        wired = set()
        settings["model"] = inputs.model if inputs.model == "demo" else _teacher_file(inputs.model)
    else:
        [wired] = [set(entry["inputs"]) for entry in graph.values() if entry["class_type"] == TRAIN_NODE]
        (path := scratch / "teacher.json").write_text(json.dumps(graph))
        settings["workflow"] = str(path)
    encoders = () if "teacher_clip" in wired else (inputs.text_encoder, inputs.text_encoder_2, inputs.text_encoder_3)
    if found := [_model_file(name, "text_encoders") for name in encoders if name != NONE]:
        settings["text_encoder"] = found
    vae = NONE if "teacher_vae" in wired else inputs.vae
    for key, name, kind in (("vae", vae, "vae"), ("control", inputs.control, "controlnet")):
        if name != NONE:
            settings[key] = _model_file(name, kind)
    return settings


def _listed_adapter(name: str) -> Path:
    if name not in adapter_names():
        raise FewStepError(f"init: there is no {name} in ComfyUI's models/loras.")
    return adapter_path(name)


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


def _node_defaults(inputs: Inputs, config: Config, run: RunFolder, is_demo: bool) -> dict[str, Any]:
    """Where the node departs from the script, unless the config box says otherwise."""
    every = DEMO_PREVIEW_EVERY if is_demo else config.preview_every
    defaults: dict[str, Any] = {
        "preview_every": min(every, max(MIN_PREVIEW_EVERY, config.steps // PREVIEWS_OF_A_SHORT_RUN))
    }
    if inputs.batch_size:
        # The widget counts images per update. A saved run of that size keeps the accumulation that it began with.
        saved = run.saved_run()
        defaults["accumulation"] = saved.get("accumulation", 1) if saved.get("batch_size") == inputs.batch_size else 1
    if comfy.model_management.get_torch_device().type == "cpu":
        defaults["device"] = "cpu"
    return defaults
