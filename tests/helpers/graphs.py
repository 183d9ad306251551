"""Small graphs for a teacher, and what ComfyUI's own sampler and the trainer each make of one."""

import json

import torch
from fewstep.host.capture.packs import load_nodes
from fewstep.host.capture.runner import Runner
from harness import Node
from PIL import Image
from PIL.PngImagePlugin import PngInfo
from support import stock_noise


def text(clip, words):
    return Node("CLIPTextEncode", clip=clip, text=words)


def ksampler(model, clip, side=64, negative="blurry", **changes):
    inputs = {
        "positive": text(clip, "bag"),
        "negative": text(clip, negative) if isinstance(negative, str) else negative,
    }
    inputs["latent_image"] = Node("EmptyLatentImage", width=side, height=side, batch_size=1)
    inputs |= {"seed": 0, "steps": 3, "cfg": 2.5, "sampler_name": "euler", "scheduler": "simple", "denoise": 1.0}
    return Node("KSampler", model=model, **inputs | changes)


def saving(sampler, vae, prefix="liked"):
    return Node("SaveImage", images=Node("VAEDecode", samples=sampler, vae=vae), filename_prefix=prefix)


def on_demo(model=None, **changes):
    loader = Node("FewStepDemoLoader")
    return saving(ksampler(model or loader, loader[1], **{"side": 112, "negative": ""} | changes), loader[2])


def saved_png(folder, graph, name="liked_00001_.png"):
    notes = PngInfo()
    notes.add_text("prompt", json.dumps(graph if isinstance(graph, dict) else graph.graph()))
    Image.new("RGB", (8, 8)).save(folder / name, pnginfo=notes)
    return str(folder / name)


def stock_result(sampler):
    """The latent of a sampler node that really samples, on models of its own."""
    graph = sampler.graph()
    load_nodes({node["class_type"] for node in graph.values()})
    runner = Runner("fp32")
    runner._inspect = lambda *_: None  # It is no teacher, and may hold an adapter.
    return runner.value(graph, [str(len(graph) - 1), 0])["samples"]


@torch.no_grad()
def teachers_result(training, item=1):
    """The end of the trainer's rollout, on the sampler's noise."""
    batch, net = training.collate([item]), training.net
    noise, steps = stock_noise(batch.shape).to(net.device), len(net.path.levels) - 1
    levels, states, _ = net.roll_out(noise, batch.conditions, float(training.plan.usual_guidance), steps)
    x = states[-1]
    sigma = net.schedule.to_sigma(levels[-1])
    x = net.model.model_sampling.inverse_noise_scaling(sigma, x * net.schedule.input_scale(levels[-1]))
    return net.samples(x, batch.conditions[0])
