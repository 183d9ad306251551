"""The train node. ComfyUI runs nodes in inference mode on shared weights, so training happens in a child process."""

import tempfile
from functools import partial
from pathlib import Path
from typing import Any, get_args

import comfy.model_management
import comfy.utils
import folder_paths
import numpy as np
import torch
from comfy_api.latest import io
from comfy_execution.graph_utils import ExecutionBlocker
from PIL import Image

from ..errors import FewStepError
from ..files import SNAPSHOTS_NAME
from ..host.models.workflow import SOCKETS
from ..host.sampling.adapters import adapter_names
from ..host.sampling.export import KeyStyle, export_adapter
from ..training.config import Task
from . import train_cache
from .child import Crash, run_child
from .common import CATEGORY
from .train_data import input_folder
from .train_folder import RunFolder, install_adapter
from .train_job import NONE, Inputs, job_settings, model_folders, model_names, source_files, wired_teacher
from .train_status import Status
from .train_wording import reworded

LOADERS = {
    "flash": ("FewStepFlashLoader", "FewStep Flash Loader and FewStep Flash Sampler"),
    "shortcut": ("FewStepShortcutPatch", "FewStep Shortcut Patch and FewStep Shortcut Sampler"),
}
# The notes that a check is run for, and so shows first.
ESTIMATES = ("Estimated time", "Memory", "Disk")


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
                    tooltip="The teacher: a checkpoint, or a diffusion model file. Not used when teacher is wired.",
                ),
                io.Combo.Input(
                    "method",
                    options=["shortcut", "flash"],
                    tooltip="Shortcut has any step count and a guidance slider. Flash is a plain LoRA.",
                ),
                io.String.Input(
                    "data",
                    default="demo",
                    tooltip="In ComfyUI's input folder: captioned images, tar shards, or prompts. "
                    "Empty for the pack's own prompts.",
                ),
                io.String.Input(
                    "output_name",
                    default="my_adapter",
                    tooltip="Names the run in output/fewstep and the adapter in models/loras. The same name resumes.",
                ),
                io.Int.Input("steps", default=0, min=0, max=10_000_000, tooltip=f"Training updates. {usual}"),
                io.Int.Input(
                    "batch_size",
                    default=0,
                    min=0,
                    max=4096,
                    tooltip=f"Images per update, times any accumulation in config. {usual}",
                ),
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
                io.Boolean.Input(
                    "check_only",
                    default=False,
                    optional=True,
                    tooltip="Checks the model and the data, and measures time and memory. Trains nothing.",
                ),
                io.Model.Input(
                    "teacher",
                    optional=True,
                    lazy=True,
                    tooltip="The model as your sampler gets it, after any LoRAs, merges and ModelSampling nodes.",
                ),
                io.Clip.Input(
                    "teacher_clip",
                    optional=True,
                    lazy=True,
                    tooltip="The CLIP as your prompts get it. Without it, the text_encoder files or the checkpoint's.",
                ),
                io.Vae.Input(
                    "teacher_vae", optional=True, lazy=True, tooltip="Without it, the vae file or the checkpoint's."
                ),
                io.String.Input(
                    "prompts",
                    default="",
                    multiline=True,
                    optional=True,
                    tooltip="One prompt a line. When filled, it replaces data.",
                ),
                io.Combo.Input(
                    "init",
                    options=[NONE, *adapter_names()],
                    default=NONE,
                    optional=True,
                    tooltip="An adapter to start from: one of yours, or a LoRA such as DMD2, Lightning or LCM.",
                ),
                io.String.Input(
                    "validation_prompts",
                    default="",
                    multiline=True,
                    optional=True,
                    tooltip="One prompt a line, for the previews and the scores. They are not trained on.",
                ),
                io.Combo.Input(
                    "export",
                    options=[NONE, *get_args(KeyStyle)],
                    default=NONE,
                    optional=True,
                    tooltip="Also writes a Flash adapter for other programs: kohya is for Forge and A1111.",
                ),
            ],
            outputs=[
                io.Custom("COMBO").Output(
                    display_name="adapter", tooltip="Its name in models/loras, for a FewStep loader."
                ),
                io.Image.Output(display_name="comparison", tooltip="Teacher and student on the same seeds."),
            ],
            hidden=[io.Hidden.unique_id, io.Hidden.prompt, io.Hidden.extra_pnginfo],
        )

    @classmethod
    def fingerprint_inputs(cls, output_name: str | None = None, check_only: bool | None = False, **_: Any) -> float:
        return float("nan") if check_only else train_cache.changes(output_name)

    @classmethod
    def check_lazy_status(cls, **_: Any) -> list[str]:
        """Never asks for the teacher. The child loads it from the graph, so the server need not hold a copy."""
        return []

    @classmethod
    def execute(cls, **values: Any) -> io.NodeOutput:
        inputs, hidden = Inputs(**{name: value for name, value in values.items() if name not in SOCKETS}), cls.hidden
        status = Status(hidden.unique_id, ((hidden.extra_pnginfo or {}).get("workflow") or {}).get("id"))
        status.show("Starting the trainer")
        run = None
        try:
            run = RunFolder(inputs.output_name)
            _require_loaders_fit(inputs.method, hidden.unique_id, hidden.prompt or {})
            graph = wired_teacher(hidden.unique_id, hidden.prompt or {})
            with tempfile.TemporaryDirectory() as scratch:
                settings = job_settings(inputs, run, Path(scratch), graph)
                if inputs.check_only:
                    return _check(settings, run, status)
                return _train(settings, source_files(settings, Path(scratch)), run, status, inputs.export)
        except comfy.model_management.InterruptProcessingException:
            if run and not inputs.check_only:
                _offer_snapshot(run, status)
            status.show(f"Cancelled. {'' if inputs.check_only else _last_save(run)}", "stopped")
            raise
        except Exception as error:
            message = reworded(str(error))
            if isinstance(error, Crash) and not inputs.check_only:
                message += f"\n{_last_save(run)}"
            status.show(message, "failed")
            if isinstance(error, FewStepError):
                raise FewStepError(message) from None
            raise


def _require_loaders_fit(method: str, node_id: str, graph: dict[str, Any]) -> None:
    """The loader would refuse the adapter too, but only after the training."""
    fed = {node["class_type"] for node in graph.values() if node["inputs"].get("adapter") == [node_id, 0]}
    for other, (loader, _) in LOADERS.items():
        if other != method and loader in fed:
            raise FewStepError(
                f"method is {method}, but the adapter is wired to the loader for {other}. "
                f"Set method to {other}, or sample with {LOADERS[method][1]}."
            )


def _last_save(run: RunFolder | None) -> str:
    step = run and run.saved_run().get("step")
    return f"Saved at step {step}. Run again to resume." if step else "No step was saved yet."


def _offer_snapshot(run: RunFolder, status: Status) -> None:
    names = [name for name in adapter_names() if name.startswith(f"{SNAPSHOTS_NAME}/{run.name}/")]
    if names:
        status.adapter = max(names)
        status.notes.insert(0, f"The FewStep loaders list the adapter so far as {status.adapter}")


def _run_trainer(
    settings: dict[str, Any], options: list[str], log: Path | None, run: RunFolder, status: Status
) -> None:
    if "data" not in settings:
        status.notes.append("Using the pack's built-in prompts.")
    comfy.model_management.unload_all_models()
    comfy.model_management.soft_empty_cache()
    run_child(
        {"settings": settings, "inputs": str(input_folder()), "model_folders": model_folders()},
        ["--comfyui", str(Path(folder_paths.__file__).resolve().parent), *options],
        log,
        partial(status.follow, run, comfy.utils.ProgressBar(1)),
        comfy.model_management.throw_exception_if_processing_interrupted,
    )


def _check(settings: dict[str, Any], run: RunFolder, status: Status) -> io.NodeOutput:
    _run_trainer(settings, ["--dry-run"], None, run, status)
    status.notes.sort(key=lambda note: not note.startswith(ESTIMATES))
    status.show("The check passed. Turn check_only off to train.", "done")
    return io.NodeOutput(ExecutionBlocker(None), ExecutionBlocker(None), ui=status.as_ui())


def _train(settings: dict[str, Any], reads: list[Path], run: RunFolder, status: Status, export: Any) -> io.NodeOutput:
    sources, is_new = train_cache.stamps(reads), not run.path.exists()
    run.path.mkdir(parents=True, exist_ok=True)
    try:
        _run_trainer(settings, [], run.log, run, status)
    except (FewStepError, comfy.model_management.InterruptProcessingException) as error:
        # After a crash, the log is all that there is to go by.
        if is_new and not isinstance(error, Crash):
            run.remove_if_bare()
        raise
    adapter = install_adapter(run.adapter, run.name)
    made = [adapter, run.adapter, run.report]
    if export != NONE:
        made.append(_export(run, adapter, export, status))
    if run.is_scored():
        train_cache.remember(run.name, sources | train_cache.stamps(made))
    else:
        train_cache.forget(run.name)
    comparison = ExecutionBlocker(None)
    if run.comparison.exists():
        comparison = torch.from_numpy(np.array(Image.open(run.comparison)))[None] / 255
    status.adapter, status.report = adapter.name, run.name if run.report.exists() else None
    status.notes.sort(key=lambda note: not note.startswith("Verdict"))
    status.show(f"Saved as loras/{adapter.name}", "done")
    return io.NodeOutput(adapter.name, comparison, ui=status.as_ui())


def _export(run: RunFolder, adapter: Path, style: KeyStyle, status: Status) -> Path:
    """Named after the installed adapter, so a later one replaces no earlier export."""
    path = run.path / f"{adapter.stem}_{style}.safetensors"
    try:
        path.unlink(missing_ok=True)
        export_adapter(run.adapter, style, path)
        status.notes.insert(0, reworded(f"Exported as {path}"))
    except (FewStepError, OSError) as error:
        status.warnings.append(reworded(f"The adapter is saved, but its export failed. {error}"))
    return path
