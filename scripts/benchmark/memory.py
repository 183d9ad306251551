"""The system memory of a whole run, beside ComfyUI's for sampling the same graph."""

import json
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import comfy.supported_models
import folder_paths
import psutil
import torch
from comfy.ldm.models.autoencoder import AutoencoderKL
from comfy.sd1_clip import SDClipModel
from comfy_server import ComfyServer, server_command
from fewstep.host.models import full_size
from fewstep.run.storage.folder import RunFolder
from pack import ROOT
from safetensors.torch import save_file

from .common import Options, table
from .counts import SD15

COMFYUI = Path(folder_paths.__file__).parent
# Small, because on a CPU the activations take system memory that a card would hold.
SIDE, STEPS = 64, 4
RUN = {"method": "shortcut", "steps": 2, "report_samples": 4, "preview_every": 0, "teacher_steps": 4}


def peak_memory(process: int, is_running: Callable[[], bool]) -> tuple[int, int]:
    """All that was resident, and the part of it that is no mapped file, which the system cannot drop."""
    resident, own = 0, 0
    while is_running():
        memory = psutil.Process(process).memory_info()
        resident, own = max(resident, memory.rss), max(own, memory.rss - getattr(memory, "shared", 0))
        time.sleep(0.02)
    return resident, own


def trainer_memory(folder: Path, settings: dict[str, object]) -> list[tuple[int, int]]:
    """The peaks until the adapter is written, and after that."""
    (config := folder / "run.yaml").write_text(json.dumps(settings | {"device": "cpu", "output": str(folder / "run")}))
    command = [sys.executable, ROOT / "train.py", config, "--comfyui", COMFYUI, "--base-directory", folder]
    with subprocess.Popen(list(map(str, command)), stderr=subprocess.DEVNULL) as trainer:
        adapter = RunFolder(folder / "run").adapter
        peaks = [peak_memory(trainer.pid, lambda: trainer.poll() is None and not adapter.exists())]
        peaks += [peak_memory(trainer.pid, lambda: trainer.poll() is None)]
    if trainer.returncode:
        raise RuntimeError(f"The trainer failed on {settings}.")
    return peaks


def _write_checkpoint(path: Path) -> None:
    """A whole SD1.5 in fp32, with random weights."""
    config = comfy.supported_models.SD15(comfy.supported_models.SD15.unet_config | SD15)
    config.set_inference_dtype(torch.float32, None)
    parts = {
        "model.diffusion_model.": config.get_model({}).diffusion_model,
        "cond_stage_model.transformer.": SDClipModel(dtype=torch.float32).transformer,
        "first_stage_model.": AutoencoderKL(ddconfig=full_size.VAE | {"z_channels": 4}, embed_dim=4),
    }
    for part in parts.values():
        full_size.randomise(part)
    path.parent.mkdir(parents=True)
    save_file({start + key: value for start, part in parts.items() for key, value in part.state_dict().items()}, path)


def memory(_: Options) -> str:
    graph = full_size.full_size_graph("sdxl")
    graph["model"] = {"class_type": "CheckpointLoaderSimple", "inputs": {"ckpt_name": "random.safetensors"}}
    graph["saved"] = {"class_type": "SaveImage", "inputs": {"images": ["decoder", 0], "filename_prefix": "liked"}}
    graph["latent_image"]["inputs"].update(width=SIDE, height=SIDE)
    graph["sampler"]["inputs"]["steps"] = STEPS
    with tempfile.TemporaryDirectory() as scratch, ThreadPoolExecutor() as threads:
        base = Path(scratch)
        _write_checkpoint(checkpoint := base / "models/checkpoints/random.safetensors")
        with ComfyServer(server_command(sys.executable, COMFYUI, base, has_gpu=False), base) as server:
            drawing = threads.submit(server.run, graph)
            theirs = peak_memory(server.process.pid, lambda: not drawing.done())
        picture = {"workflow": str(drawing.result()[0]), "precision": "fp32", "check_teacher": False}
        ours, size = trainer_memory(base, RUN | picture), checkpoint.stat().st_size
    rows = [
        [label, f"{sampling / 1e9:.2f}", *(f"{peak / 1e9:.2f} ({peak / sampling:.2f} times)" for peak in phases)]
        for label, sampling, *phases in zip(("Resident", "Without mapped files"), theirs, *ours, strict=True)
    ]
    return table([f"Peak GB, on a file of {size / 1e9:.1f} GB", "ComfyUI samples", "A run trains", "Its report"], rows)


SECTIONS = {"memory": memory}
