"""Turns the train node's inputs into a config that stays inside ComfyUI's folders. A shared workflow is untrusted."""

import json
import os
import re
from collections.abc import Collection
from dataclasses import dataclass, fields
from pathlib import Path, PureWindowsPath
from typing import Any

import comfy.model_management
import folder_paths
import yaml
from comfy_execution.graph_utils import is_link

from ...errors import FewStepError
from ...graph_file import Graph
from ...host.capture.choice import LOADER_NODES, TRAIN_NODE, choose_sampler
from ...host.capture.graph import named, upstream
from ...host.sampling.adapters import adapter_names, adapter_path
from ...run.storage.folder import free_path
from ...training.config_file import build_config, parse_settings
from .data import data_path, files_around
from .runs import NamedRun, runs_folder

NONE = "none"
SOCKETS = ("teacher", "teacher_clip", "teacher_vae")
PATH_KEYS = {"model", "data", "output", "cache", "text_encoder", "vae", "control", "clip_model", "workflow", "loras"}
PATH_KEYS |= {"init", "validation"}
# The keys whose input has another name. Any key with no input goes in the config box.
INPUT_OF_KEY = {"output": "output_name", "validation": "validation_prompts", "workflow": "teacher", "loras": "teacher"}
DEMO_PREVIEW_EVERY = 50
PREVIEWS_OF_A_SHORT_RUN = 4
MIN_PREVIEW_EVERY = 10


@dataclass(frozen=True, kw_only=True)
class Job:
    """The node's place in its graph, and its inputs by their names in its schema."""

    graph: Graph
    node_id: str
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
    sampler: str = ""
    prompt_input: str = ""
    for_steps: str = ""

    @classmethod
    def of(cls, graph: Graph, node_id: str, values: dict[str, Any] | None = None) -> "Job":
        """Without `values`, from those that are typed into the node. One that is linked is then empty."""
        typed = values or {name: "" if is_link(value) else value for name, value in graph[node_id]["inputs"].items()}
        return cls(graph=graph, node_id=node_id, **{name: typed[name] for name in typed.keys() & INPUTS})

    def is_wired(self, socket: str) -> bool:
        return is_link(self.graph.get(self.node_id, {}).get("inputs", {}).get(socket))

    def unused_inputs(self) -> list[str]:
        """A sentence for each input that was filled in, and that another replaces."""
        replaced = {
            "model is not used, because teacher is wired.": self.is_wired("teacher") and self.model != "demo",
            "data is not used, because prompts is filled in.": self.prompts.strip() and self.data not in ("", "demo"),
            "text_encoder is not used, because teacher_clip is wired.": self.is_wired("teacher_clip")
            and self._encoders,
            "vae is not used, because teacher_vae is wired.": self.is_wired("teacher_vae") and self.vae != NONE,
        }
        return [sentence for sentence, applies in replaced.items() if applies]

    def settings(self, scratch: Path) -> dict[str, Any]:
        """The graph and the boxes of prompts become files in `scratch`, as the script would be given them."""
        box, widgets = _box_settings(self.config), self._widget_settings()
        if twice := sorted(key for key in widgets.keys() & box.keys() if str(widgets[key]) != box[key]):
            raise FewStepError(f"Both the config box and the node's inputs set {', '.join(twice)}. Keep one.")
        settings = box | widgets | self._teacher_settings(scratch) | {"output": str(NamedRun(self.output_name).path)}
        for key, name in (("data", "prompts"), ("validation", "validation_prompts")):
            if getattr(self, name).strip():
                (scratch / f"{name}.txt").write_text(getattr(self, name), "utf-8", "replace")
                settings[key] = str(scratch / f"{name}.txt")
        if "data" not in settings and (found := data_path(self.data)):
            settings["data"] = str(found)
        if self.init != NONE:
            if self.init not in adapter_names():
                raise FewStepError(f"init: there is no {self.init} in ComfyUI's models/loras.")
            settings["init"] = str(adapter_path(self.init))
        if self.export != NONE and self.method != "flash":
            cure = "Set method to flash, or export to none."
            raise FewStepError(f"export: other programs can run only a Flash adapter. {cure}")
        self._require_loaders_fit()
        return self._defaults(settings) | settings

    def _require_loaders_fit(self) -> None:
        """The loader would refuse the adapter too, but only after the training."""
        fed = {node["class_type"] for node in self.graph.values() if node["inputs"].get("adapter") == [self.node_id, 0]}
        for other, loader in LOADER_NODES.items():
            if other != self.method and loader in fed:
                raise FewStepError(
                    f"method is {self.method}, but the adapter is wired to the loader for {other}. "
                    f"Set method to {other}, or use the loader and the sampler for {self.method}."
                )

    def taught(self, learnt: Collection[str]) -> tuple[str | None, list[str]]:
        """The teacher's sampler, if any, and the nodes before it that are `learnt` or were skipped."""
        if not self.is_wired("teacher") or not (sampler := choose_sampler(self._own_graph, self._sampler or None)):
            return None, []
        skip = _box_settings(self.config).get("skip", [])
        names = {*learnt, *([skip] if isinstance(skip, str) else skip)}
        found = {key for name in names for key in named(self.graph, name)}
        loras = {key: PureWindowsPath(str(node["inputs"].get("lora_name"))).name for key, node in self.graph.items()}
        return sampler, [key for key in upstream(self.graph, [sampler]) if key in found or loras[key] in names]

    @property
    def _own_graph(self) -> Graph:
        return {
            key: node for key, node in self.graph.items() if key == self.node_id or node["class_type"] != TRAIN_NODE
        }

    @property
    def _sampler(self) -> str:
        """Inside a subgraph, ids are paths such as 12:3, of which the user sees the end."""
        sibling = f"{self.node_id.rpartition(':')[0]}:{self.sampler.strip()}"
        return sibling if sibling in self.graph else self.sampler.strip()

    @property
    def _encoders(self) -> list[str]:
        return [name for name in (self.text_encoder, self.text_encoder_2, self.text_encoder_3) if name != NONE]

    def _widget_settings(self) -> dict[str, Any]:
        """A widget that is empty or 0, and the task `text`, leave the choice to the trainer."""
        values: dict[str, Any] = {key: getattr(self, key) for key in ("method", "steps", "batch_size", "resolution")}
        values["task"] = self.task != "text" and self.task
        values["for_steps"] = re.findall(r"[^\s,\[\]]+", str(self.for_steps))
        values["prompt_input"] = self.prompt_input.strip()
        values["sampler"] = self._sampler
        return {key: value for key, value in values.items() if value}

    def _teacher_settings(self, scratch: Path) -> dict[str, Any]:
        """A wired socket replaces its file pickers."""
        settings: dict[str, Any] = {}
        if self.is_wired("teacher"):
            (scratch / "workflow.json").write_text(json.dumps(self._own_graph))
            settings["workflow"] = str(scratch / "workflow.json")
        elif wired := [socket for socket in SOCKETS if self.is_wired(socket)]:
            raise FewStepError(f"{wired[0]} is wired, but teacher is not. Wire the MODEL too.")
        else:
            is_demo = self.model == "demo"
            settings["model"] = self.model if is_demo else _model_file(self.model, "checkpoints", "diffusion_models")
        if self._encoders and not self.is_wired("teacher_clip"):
            settings["text_encoder"] = [_model_file(name, "text_encoders") for name in self._encoders]
        if self.vae != NONE and not self.is_wired("teacher_vae"):
            settings["vae"] = _model_file(self.vae, "vae")
        if self.control != NONE:
            settings["control"] = _model_file(self.control, "controlnet")
        return settings

    def _defaults(self, settings: dict[str, Any]) -> dict[str, Any]:
        """Where the node departs from the script, unless the config box says otherwise."""
        config, classes = build_config(settings), {node["class_type"] for node in self.graph.values()}
        every = DEMO_PREVIEW_EVERY if config.model == "demo" or "FewStepDemoLoader" in classes else config.preview_every
        defaults: dict[str, Any] = {
            "preview_every": min(every, max(MIN_PREVIEW_EVERY, config.steps // PREVIEWS_OF_A_SHORT_RUN))
        }
        if self.batch_size:
            # The widget counts images per update. A saved run of that size keeps the accumulation that it began with.
            saved = NamedRun(self.output_name).state().settings
            defaults["accumulation"] = saved.get("accumulation", 1) if saved.get("batch_size") == self.batch_size else 1
        if comfy.model_management.get_torch_device().type == "cpu":
            defaults["device"] = "cpu"
        return defaults


INPUTS = {each.name for each in fields(Job)} - {"graph", "node_id"}


def place_of(key: str) -> str:
    """Where the node's user sets a config key."""
    name = INPUT_OF_KEY.get(key, key)
    return (
        f"On this node, that is {name}."
        if name in {*INPUTS, *SOCKETS}
        else f"On this node, {key} goes in the config box."
    )


def source_files(settings: dict[str, Any], scratch: Path) -> list[Path]:
    """The files and folders that the settings name. Those in `scratch` are inputs, which ComfyUI watches itself."""
    named = [settings[key] for key in sorted(settings.keys() & PATH_KEYS - {"output"})]
    names = [name for value in named for name in (value if isinstance(value, list) else [value]) if name != "demo"]
    paths = [*map(Path, names), *(files_around(Path(settings["data"])) if "data" in settings else [])]
    return [path for path in paths if not path.is_relative_to(scratch)]


def save_job(job: Job) -> str:
    """Writes a new folder with a config for train.py, to be run from inside it. Returns the config's place."""
    if linked := sorted(filter(job.is_wired, INPUTS)):
        raise FewStepError(f"{linked[0]} comes from another node. Type its value into this one, to save a config.")
    folder = free_path(runs_folder().with_name("fewstep_configs") / NamedRun(job.output_name).name)
    folder.mkdir(parents=True)
    settings = {key: value for key, value in job.settings(folder).items() if key != "device"} | {"output": "run"}
    for key in settings.keys() & PATH_KEYS - {"text_encoder"}:
        settings[key] = settings[key].removeprefix(f"{folder}{os.sep}")
    (folder / "config.yaml").write_text(yaml.safe_dump(settings, allow_unicode=True), "utf-8")
    return f"output/{folder.parent.name}/{folder.name}/config.yaml"


def model_names(*kinds: str) -> list[str]:
    return list(dict.fromkeys(name for kind in kinds for name in folder_paths.get_filename_list(kind)))


def _model_file(name: str, *kinds: str) -> str:
    for kind in kinds:
        if name in folder_paths.get_filename_list(kind):
            return folder_paths.get_full_path_or_raise(kind, name)
    raise FewStepError(f"There is no {name} in ComfyUI's models/{' or models/'.join(kinds)}.")


def _box_settings(text: str) -> dict[str, Any]:
    settings = parse_settings(text, "The config box")
    if paths := sorted(PATH_KEYS & settings.keys()):
        cure = "Wire Load LoRA into teacher" if "loras" in paths else "Choose files with the node's own inputs"
        raise FewStepError(f"The config box may not set {', '.join(paths)}. {cure}.")
    return {key: value for key, value in settings.items() if value is not None}
