"""The server that the tests talk to, and a short way to write graphs for it."""

import subprocess
import sys
import time
from pathlib import Path

import folder_paths
import numpy as np
import torch
from comfy_server import ComfyServer, server_command
from PIL import Image

ROOT = Path(__file__).resolve().parents[2]
COMFYUI = Path(folder_paths.__file__).parent


class Server(ComfyServer):
    def __init__(self, base, environment=None, pack_name="comfyui-few.step"):
        command = server_command(sys.executable, COMFYUI, base, torch.cuda.is_available(), pack_name)
        for name in ("tiny_loaders.py", "pass_nodes.py"):
            (base / "custom_nodes" / name).symlink_to(ROOT / "tests/helpers" / name)
        super().__init__([*command, "--preview-method", "latent2rgb"], base, environment)

    def folder(self, name):
        (self.base / name).mkdir(parents=True, exist_ok=True)
        return self.base / name

    def images(self, latent, vae):
        """Decodes and saves `latent`, and reads the files back."""
        saved = Node("SaveImage", images=Node("VAEDecode", samples=latent, vae=vae), filename_prefix="test")
        return np.stack([np.asarray(Image.open(path)) for path in self.run(saved.graph())]).astype(int)


class Node:
    """`Node(...)[1]` is a node's second output, and the node itself its first."""

    def __init__(self, class_type, **inputs):
        self.class_type, self.inputs = class_type, inputs

    def __getitem__(self, output):
        return self, output

    def graph(self, first_id=0):
        graph = {}

        def add(node):
            links = {name: (value, 0) if isinstance(value, Node) else value for name, value in node.inputs.items()}
            inputs = {
                name: [add(value[0]), value[1]] if isinstance(value, tuple) else value for name, value in links.items()
            }
            entry = {"class_type": node.class_type, "inputs": inputs}
            key = next((key for key, known in graph.items() if known == entry), str(first_id + len(graph)))
            graph[key] = entry
            return key

        add(self)
        return graph


def trainer_command(config, *options):
    return [sys.executable, str(ROOT / "train.py"), str(config), "--comfyui", str(COMFYUI), *map(str, options)]


def run_trainer(config, *options):
    return subprocess.run(trainer_command(config, *options), capture_output=True, text=True, timeout=600, check=False)


def wait_until(condition, seconds=180):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline, "timed out"
        time.sleep(0.02)
