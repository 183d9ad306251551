"""Turns the train node's inputs into a config that stays inside ComfyUI's folders. A shared workflow is untrusted."""

import json
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import comfy.model_management
import folder_paths

from ...errors import FewStepError
from ...graph import Graph, is_link
from ...host.builtin.catalog import DEFAULT_MODEL
from ...host.capture.choice import TRAIN_NODE
from ...host.sampling.adapters import adapter_path
from ...training.config_file import build_config, parse_settings
from ..common import NONE
from .data import data_path

SOCKETS = ("teacher", "teacher_clip", "teacher_vae")
ENCODERS = ("text_encoder", "text_encoder_2", "text_encoder_3")
# The inputs that pick a file, and ComfyUI's model folders that each one lists.
PICKERS = dict.fromkeys(ENCODERS, ["text_encoders"]) | {"vae": ["vae"], "control": ["controlnet"]}
PICKERS["model"] = ["checkpoints", "diffusion_models"]
# A wired socket replaces these pickers.
SOCKET_OF_PICKER = dict.fromkeys(ENCODERS, "teacher_clip") | {"model": "teacher", "vae": "teacher_vae"}
# The inputs that are config keys of the same name, and the value, if any, at which a list of choices is unset.
PLAIN_KEYS = ("method", "steps", "hours", "batch_size", "resolution", "task", "prompt_input", "prompt_template")
UNSET = dict.fromkeys((*ENCODERS, "vae", "control", "init", "export"), NONE) | {"task": "text"}
PATH_KEYS = {"model", "data", "output", "cache", "text_encoder", "vae", "control", "clip_model", "workflow", "loras"}
PATH_KEYS |= {"init", "validation"}
# The keys whose input has another name. Any key with no input goes in the config box.
INPUT_OF_KEY = {"output": "output_name", "validation": "validation_prompts", "workflow": "teacher", "loras": "teacher"}
PREVIEW_EVERY = 40


@dataclass(frozen=True)
class Job:
    """A train node, in the graph that it learns from."""

    graph: Graph
    node_id: str

    @classmethod
    def of(cls, queued: Graph, node_id: str, values: dict[str, Any] | None = None) -> "Job":
        """From a queued graph, and the values that ComfyUI gave the node.

        Under Fast, web/speed_up.js notes on each node what it was, or null if it added the node. The teacher is always
        the original graph.
        """
        graph = {}
        for key, node in queued.items():
            original = (node.get("_meta") or {}).get("fewstep_original", node)
            if original and (key == node_id or original["class_type"] != TRAIN_NODE):
                graph[key] = {name: original[name] for name in ("class_type", "inputs", "_meta") if name in original}
        return cls(graph, node_id).with_values(values or {})

    @property
    def values(self) -> dict[str, Any]:
        """The node's inputs, without its sockets."""
        return {name: value for name, value in self.graph[self.node_id]["inputs"].items() if name not in SOCKETS}

    @property
    def data(self) -> Path | None:
        """In the input folder. Typed prompts replace it."""
        return None if self.get("prompts") else data_path(self.get("data") or "")

    def with_values(self, values: dict[str, Any]) -> "Job":
        node = self.graph[self.node_id]
        inputs = node["inputs"] | {name: value for name, value in values.items() if name not in SOCKETS}
        return Job(self.graph | {self.node_id: node | {"inputs": inputs}}, self.node_id)

    def get(self, name: str) -> Any:
        """An input's value. None if it is empty, 0 or unset, which leaves the choice to the trainer."""
        value = self.values.get(name)
        return None if value == UNSET.get(name) or not str(value).strip() else value or None

    def is_wired(self, name: str) -> bool:
        return is_link(self.graph[self.node_id]["inputs"].get(name))

    def going_on_from(self, earlier: "Job", keeps_graph: bool) -> "Job":
        """This job for a run that `earlier` began. Unless it sets a length, the run keeps its own."""
        job = self
        if not (self.get("steps") or self.get("hours") or self.box().keys() & {"steps", "hours"}):
            job = self.with_values({key: earlier.get(key) for key in ("steps", "hours") if earlier.get(key)})
        if keeps_graph and self.is_wired("teacher") and self.get("sampler") == earlier.get("sampler"):
            return earlier.with_values(job.values) if earlier.is_wired("teacher") else job
        return job

    def settings(self, scratch: Path, output: Path) -> dict[str, Any]:
        """The graph and the boxes of prompts become files in `scratch`, as the script would be given them."""
        box, widgets = self.box(), {key: self.get(key) for key in PLAIN_KEYS}
        widgets["for_steps"] = re.findall(r"[^\s,\[\]]+", str(self.get("for_steps") or ""))
        widgets["sampler"] = self._sampler()
        widgets = {key: value for key, value in widgets.items() if value}
        if twice := sorted(key for key in widgets.keys() & box.keys() if str(widgets[key]) != box[key]):
            raise FewStepError(f"Both the config box and the node's inputs set {', '.join(twice)}. Keep one.")
        settings = box | widgets | self._teacher_settings(scratch) | {"output": str(output)}
        for key, name in (("data", "prompts"), ("validation", "validation_prompts")):
            if self.get(name):
                (scratch / f"{name}.txt").write_text(self.get(name), "utf-8", "replace")
                settings[key] = str(scratch / f"{name}.txt")
        if self.data:
            settings["data"] = str(self.data)
        if init := self.get("init"):
            settings["init"] = str(adapter_path(init))
        if self.get("export") and self.get("method") != "flash":
            cure = "Set method to flash, or export to none."
            raise FewStepError(f"export: other programs can run only a Flash adapter. {cure}")
        build_config(settings)  # Names a mistake now, without the wait for a trainer to start.
        return self._defaults() | settings

    def place_of(self, key: str) -> str:
        """Where the node's user sets a config key."""
        name = INPUT_OF_KEY.get(key, key)
        if name in {*self.values, *SOCKETS}:
            return f"On this node, that is {name}."
        return f"On this node, {key} goes in the config box."

    def box(self) -> dict[str, Any]:
        """The settings in the config box."""
        settings = parse_settings(self.get("config") or "", "The config box")
        if paths := sorted(PATH_KEYS & settings.keys()):
            cure = "Wire Load LoRA into teacher" if "loras" in paths else "Choose files with the node's own inputs"
            raise FewStepError(f"The config box may not set {', '.join(paths)}. {cure}.")
        return {key: value for key, value in settings.items() if value is not None}

    def _sampler(self) -> str:
        """Inside a subgraph, ids are paths such as 12:3, of which the user sees the end."""
        typed = (self.get("sampler") or "").strip()
        nested = [key for key in self.graph if key.endswith(f":{typed}")]
        candidates = [f"{self.node_id.rpartition(':')[0]}:{typed}", typed, *nested]
        return next((key for key in candidates if key in self.graph), typed)

    def _teacher_settings(self, scratch: Path) -> dict[str, Any]:
        picked = [name for name in PICKERS if self.get(name) and not self.is_wired(SOCKET_OF_PICKER.get(name, ""))]
        settings: dict[str, Any] = {name: self._picked(name) for name in picked}
        if encoders := [settings.pop(name) for name in ENCODERS if name in settings]:
            settings["text_encoder"] = encoders
        if self.is_wired("teacher"):
            (scratch / "workflow.json").write_text(json.dumps(self.graph))
            settings["workflow"] = str(scratch / "workflow.json")
        elif wired := [socket for socket in SOCKETS if self.is_wired(socket)]:
            raise FewStepError(f"{wired[0]} is wired, but teacher is not. Wire the MODEL too.")
        return settings

    def _picked(self, name: str) -> str:
        """The file that a picker names. ComfyUI does not check a choice that comes through a link."""
        choice, folders = self.get(name), PICKERS[name]
        if choice not in picker_choices(name):
            raise FewStepError(f"There is no {choice} in ComfyUI's models/{' or models/'.join(folders)}.")
        return next(filter(None, (folder_paths.get_full_path(folder, choice) for folder in folders)), choice)

    def _defaults(self) -> dict[str, Any]:
        """Where the node departs from the script, unless the config box says otherwise."""
        defaults: dict[str, Any] = {"preview_every": PREVIEW_EVERY}
        if self.get("batch_size"):
            defaults["accumulation"] = 1  # The widget counts images per update.
        if comfy.model_management.get_torch_device().type == "cpu":
            defaults["device"] = "cpu"
        return defaults


def picker_choices(name: str) -> list[str]:
    files = [file for folder in PICKERS[name] for file in folder_paths.get_filename_list(folder)]
    return list(dict.fromkeys([DEFAULT_MODEL if name == "model" else NONE, *files]))
