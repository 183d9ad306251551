"""The train node. ComfyUI runs nodes in inference mode on shared weights, so training happens in a child process."""

import asyncio
from collections.abc import Iterable
from typing import Any, get_args

import numpy as np
import torch
from comfy_api.latest import io
from comfy_execution.graph_utils import ExecutionBlocker
from PIL import Image

from ...host.capture.choice import LOADER_NODES
from ...host.sampling.adapters import adapter_names
from ...host.sampling.export import KeyStyle
from ...training.config import Task
from ..common import NONE, Node, running_server
from .data import DEFAULT_DATA
from .job import ENCODERS, Job, picker_choices
from .runs import NamedRun
from .status import describe
from .turn import Turn


def _text(name: str, tooltip: str, default: str = "", optional: bool = True, multiline: bool = False) -> io.Input:
    return io.String.Input(name, default=default, multiline=multiline, optional=optional, tooltip=tooltip)


def _count(name: str, most: int, tooltip: str, step: int = 1) -> io.Input:
    return io.Int.Input(name, default=0, min=0, max=most, step=step, tooltip=f"{tooltip} 0 lets the trainer choose.")


def _choice(name: str, options: Iterable[str], tooltip: str, optional: bool = True) -> io.Input:
    return io.Combo.Input(name, options=list(options), optional=optional, tooltip=tooltip)


class FewStepTrain(Node):
    description = "Distils a model into a few-step adapter. It trains last, and gives way to all that you queue."
    outputs = (
        io.Custom("COMBO").Output(display_name="adapter", tooltip="Its name, for a FewStep loader."),
        io.Image.Output(display_name="comparison", tooltip="Teacher and student on the same seeds."),
    )
    hidden_inputs = (io.Hidden.unique_id, io.Hidden.prompt, io.Hidden.extra_pnginfo)
    is_output_node = True

    @classmethod
    def inputs(cls) -> list[io.Input]:
        """Saved workflows hold their values by position, so new ones come last."""
        no_sampler = "Needed only in a graph with no sampler."
        hours = "How long it may train. 0 goes on until the verdict is good, or a round gains nothing."
        return [
            _choice("model", picker_choices("model"), "The teacher's file, unless teacher is wired.", optional=False),
            _choice("method", LOADER_NODES, "Shortcut has a guidance slider. Flash is a plain LoRA.", optional=False),
            _text("data", "Prompts or captioned pictures in the input folder. Empty for ours.", DEFAULT_DATA, False),
            _text("output_name", "Names the run, and its adapter in models/loras.", "my_adapter", False),
            _count("steps", 10_000_000, "Training updates."),
            _count("batch_size", 4096, "Images per update, times any accumulation in config."),
            _count("resolution", 4096, "Side in pixels.", step=16),
            _choice("task", get_args(Task), "What conditions the model beside text, in a graph with no sampler."),
            *(_choice(name, picker_choices(name), "For a model file that holds none.") for name in (*ENCODERS, "vae")),
            _choice("control", picker_choices("control"), "The ControlNet of a canny or depth task."),
            _text("config", "More settings as YAML, such as rank: 16.", multiline=True),
            io.Boolean.Input("check_only", default=False, optional=True, tooltip="Only says the time and memory."),
            io.Model.Input("teacher", optional=True, lazy=True, tooltip="The model as your sampler gets it."),
            io.Clip.Input("teacher_clip", optional=True, lazy=True, tooltip=no_sampler),
            io.Vae.Input("teacher_vae", optional=True, lazy=True, tooltip=no_sampler),
            _text("prompts", "One prompt a line. When filled, it replaces data.", multiline=True),
            _choice("init", [NONE, *adapter_names()], "An adapter to start from: yours, or a LoRA such as Lightning."),
            _text("validation_prompts", "One a line, for the previews and the scores. Not trained on.", multiline=True),
            _choice("export", [NONE, *get_args(KeyStyle)], "Also writes a Flash adapter for other programs."),
            _text("sampler", "The id or title of the sampler to learn from, if the graph has several."),
            _text("prompt_input", "Where training's prompts go, as node.input, if the graph leaves a choice."),
            _text("for_steps", "The step counts that you will sample with, such as 4 or 2, 4."),
            _text("prompt_template", "Words that every training prompt gets, such as: mychar, {prompt}"),
            io.Float.Input("hours", default=0, min=0, max=10_000, step=0.05, optional=True, tooltip=hours),
        ]

    @classmethod
    def fingerprint_inputs(cls, output_name: str | None = None, check_only: bool | None = False, **_: Any) -> Any:
        """ComfyUI may reuse only a finished result. NaN differs from all, and a linked name is not known yet."""
        record = NamedRun(output_name).recorded() if output_name and not check_only else None
        return record.stamp if record and record.is_fresh else float("nan")

    @classmethod
    def check_lazy_status(cls, **_: Any) -> list[str]:
        """Never asks for the teacher. The child loads it from the graph, so the server need not hold a copy."""
        return []

    @classmethod
    async def execute(cls, **values: Any) -> io.NodeOutput:
        # ComfyUI comes back to a waiting node once nothing else can run, so the graph's own pictures come first.
        await asyncio.sleep(0.1)
        node_id, graph = cls.hidden.unique_id, cls.hidden.prompt
        run, workflow = NamedRun(values["output_name"]), (cls.hidden.extra_pnginfo or {}).get("workflow") or {}
        if Job(graph, node_id).is_wired("output_name"):
            running_server().send_sync("fewstep.name", [workflow.get("id"), node_id, run.name])
        adapter = Turn(Job.of(graph, node_id, values), run, is_from_browser=bool(workflow)).take()
        comparison = ExecutionBlocker(None)
        if adapter and run.picture.exists():
            comparison = torch.from_numpy(np.array(Image.open(run.picture)))[None] / 255
        if run.held == "stopped" and not values.get("check_only"):
            adapter = run.keep_newest()
        return io.NodeOutput(adapter or ExecutionBlocker(None), comparison, ui={"fewstep": [describe(run)]})
