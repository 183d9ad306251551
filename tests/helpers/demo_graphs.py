"""Graphs that sample the demo model."""

import numpy as np
from harness import Node

DEMO = Node("FewStepDemoLoader")
VAE = DEMO[2]
SHORTCUT = Node("FewStepShortcutPatch", model=DEMO, adapter="demo_shortcut.safetensors", strength=1.0)
FLASH = Node("FewStepFlashLoader", model=DEMO, adapter="demo_flash.safetensors", strength=1.0)
SAMPLERS = {
    "FewStepFlashSampler": {"model": FLASH},
    "FewStepShortcutSampler": {"model": SHORTCUT},
    "FewStepGuidedShortcutSampler": {"model": SHORTCUT, "guidance": 2.0},
}


def text(prompt):
    return Node("CLIPTextEncode", clip=DEMO[1], text=prompt)


def empty(count=1, side=112):
    return Node("EmptyLatentImage", width=side, height=side, batch_size=count)


def sampler(kind="FewStepShortcutSampler", **inputs):
    usual = {"positive": text("sneaker"), "latent_image": empty(), "seed": 3, "steps": 4, "denoise": 1.0}
    return Node(kind, **usual | SAMPLERS.get(kind, {}) | inputs)


def ksampler(**inputs):
    usual = {"model": DEMO, "negative": text(""), "cfg": 1.0, "sampler_name": "euler", "scheduler": "simple"}
    return sampler("KSampler", **usual | inputs)


def distance(first, second):
    return np.abs(first - second).mean()
