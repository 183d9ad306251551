"""The train node. ComfyUI runs nodes in inference mode on shared weights, so training happens in a child process."""

from pathlib import Path
from typing import Any, get_args

import comfy.model_management
import comfy.utils
import folder_paths
import numpy as np
import torch
from comfy_api.latest import io
from PIL import Image

from ..files import ADAPTER_NAME, PICTURE_NAME
from ..training.config import Task
from .child import run_child
from .common import CATEGORY, show_text
from .train_job import NONE, input_folder, install_adapter, job_settings, model_names

PREVIEW_SIDE = 1024


def _file_input(name: str, kind: str, tooltip: str) -> io.Input:
    return io.Combo.Input(name, options=[NONE, *model_names(kind)], default=NONE, optional=True, tooltip=tooltip)


class FewStepTrain(io.ComfyNode):
    @classmethod
    def define_schema(cls) -> io.Schema:
        usual = "0 takes the default for the model's family."
        encoder = "A text encoder file, if the model file holds none."
        return io.Schema(
            node_id="FewStepTrain",
            display_name="FewStep Train",
            category=CATEGORY,
            description="Distils a model into a few-step adapter. Cancel saves, and queueing again resumes.",
            is_output_node=True,
            inputs=[
                io.Combo.Input(
                    "model",
                    options=["demo", *model_names("checkpoints", "diffusion_models")],
                    tooltip="The teacher: a checkpoint, or a diffusion model file.",
                ),
                io.Combo.Input(
                    "method",
                    options=["shortcut", "flash"],
                    tooltip="Shortcut has any step count and a guidance slider. Flash is a plain LoRA.",
                ),
                io.String.Input(
                    "data",
                    default="demo",
                    tooltip="In ComfyUI's input folder: captioned images, tar shards, or a .txt file of prompts.",
                ),
                io.String.Input(
                    "output_name",
                    default="my_adapter",
                    tooltip="Names the run in output/fewstep and the adapter in models/loras. The same name resumes.",
                ),
                io.Int.Input("steps", default=0, min=0, max=10_000_000, tooltip=f"Training updates. {usual}"),
                io.Int.Input("batch_size", default=0, min=0, max=4096, tooltip=f"Images per update. {usual}"),
                io.Int.Input("resolution", default=0, min=0, max=4096, step=16, tooltip=f"Side in pixels. {usual}"),
                io.Combo.Input(
                    "task",
                    options=list(get_args(Task)),
                    optional=True,
                    tooltip="What conditions the model beside text.",
                ),
                _file_input("text_encoder", "text_encoders", encoder),
                _file_input("text_encoder_2", "text_encoders", encoder),
                _file_input("text_encoder_3", "text_encoders", encoder),
                _file_input("vae", "vae", "The VAE file, if the model file holds none."),
                _file_input("control", "controlnet", "The ControlNet or T2I-Adapter of a canny or depth task."),
                io.String.Input(
                    "config",
                    default="",
                    multiline=True,
                    optional=True,
                    tooltip="More settings as YAML, such as lr: 1e-4.",
                ),
            ],
            outputs=[
                io.Custom("COMBO").Output(
                    display_name="adapter", tooltip="Its name in models/loras, for a FewStep loader."
                ),
                io.Image.Output(display_name="comparison", tooltip="Teacher and student on the same seeds."),
            ],
            hidden=[io.Hidden.unique_id],
        )

    @classmethod
    def execute(
        cls, model: str, method: str, data: str, output_name: str, steps: int, batch_size: int, resolution: int,
        task: str = "text", text_encoder: str = NONE, text_encoder_2: str = NONE, text_encoder_3: str = NONE,
        vae: str = NONE, control: str = NONE, config: str = "",
    ) -> io.NodeOutput:  # fmt: skip
        files = {"text_encoder": [text_encoder, text_encoder_2, text_encoder_3], "vae": [vae], "control": [control]}
        widgets = {
            "method": method,
            "steps": steps or None,
            "batch_size": batch_size or None,
            "resolution": resolution or None,
            "task": None if task == "text" else task,
        }
        settings = job_settings(model, data, output_name, files, widgets, config)
        if comfy.model_management.get_torch_device().type == "cpu":
            settings.setdefault("device", "cpu")
        comfy.model_management.unload_all_models()
        comfy.model_management.soft_empty_cache()
        bar, folder = comfy.utils.ProgressBar(1), Path(settings["output"])

        def show(event: dict[str, Any]) -> None:
            if "text" in event:
                show_text(cls, event["text"])
            if "step" in event:
                # An event names no file, so only this run's own previews can reach the client.
                path = folder / "previews" / f"{int(event['step']):07}.png"
                preview = ("JPEG", Image.open(path).convert("RGB"), PREVIEW_SIDE) if "preview" in event else None
                bar.update_absolute(event["step"], event["steps"], preview)

        comfyui = Path(folder_paths.__file__).resolve().parent
        run_child(
            settings, comfyui, input_folder(), show, comfy.model_management.throw_exception_if_processing_interrupted
        )
        name = install_adapter(folder / ADAPTER_NAME, output_name)
        show_text(cls, f"Saved as loras/{name}")
        return io.NodeOutput(name, torch.from_numpy(np.array(Image.open(folder / PICTURE_NAME)))[None] / 255)
