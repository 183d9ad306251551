"""What merging an adapter into quantised weights loses, beside keeping it apart."""

import json
from typing import Any

import comfy.ops
import comfy.quant_ops
import comfy.utils
import torch
from fewstep.host.builtin import demo
from fewstep.host.sampling.adapters import apply_adapter
from fewstep.host.sampling.own_samplers import plan_for_adapter, run_sampler

from .common import Options, table

FP8 = torch.float8_e4m3fn
# v0.3.75 reads only the first two.
FORMATS = ("fp8", "scaled fp8", "mxfp8", "nvfp4", "int8_tensorwise")


def quantised_demo(kind: str) -> Any:
    """As the stock loader builds a model from such a file."""
    if kind == "fp8":
        return demo.load_demo(dtype=FP8)
    patcher = demo.load_demo()
    config, network = patcher.model.model_config, patcher.model.diffusion_model
    weights = network.state_dict()
    layers = [name for name, layer in network.named_modules() if isinstance(layer, torch.nn.Linear)]
    metadata = {}
    if kind == "scaled fp8":
        weights["scaled_fp8"] = torch.zeros(0, dtype=FP8)
        for name in layers:
            weights[f"{name}.scale_weight"] = scale = weights[f"{name}.weight"].abs().max() / torch.finfo(FP8).max
            weights[f"{name}.weight"] = (weights[f"{name}.weight"] / scale).to(FP8)
    else:
        layers, layout = [name for name in layers if "blocks" in name], comfy.quant_ops.QUANT_ALGOS[kind]
        metadata["_quantization_metadata"] = json.dumps({"layers": {name: {"format": kind} for name in layers}})
        for key in (f"{name}.weight" for name in layers):
            packed = comfy.quant_ops.QuantizedTensor.from_float(weights[key].bfloat16(), layout["comfy_tensor_layout"])
            weights |= packed.state_dict(key)
    if hasattr(comfy.ops, "scaled_fp8_ops"):
        config.scaled_fp8 = FP8
    else:
        weights, _ = comfy.utils.convert_old_quants(weights, "", metadata)
        config.quant_config = {"mixed_ops": True}
    config.set_inference_dtype(torch.float32, torch.float32)
    model = config.get_model({})
    model.diffusion_model.load_state_dict(weights, strict=False)
    return type(patcher)(model, patcher.load_device, patcher.offload_device)


def _grey_levels(base: Any, method: Any, each: int, always_merge: bool = False) -> torch.Tensor:
    student = apply_adapter(base, demo.FOLDER / f"demo_{method}.safetensors", 1, method, always_merge=always_merge)
    plan, latent = plan_for_adapter(student, 4), {"samples": torch.zeros(each, 4, 14, 14)}
    prompts = map(demo.DemoClip().encode_from_tokens_scheduled, range(len(demo.CLASSES)))
    samples = [run_sampler(student, plan, prompt, latent, seed)["samples"] for seed, prompt in enumerate(prompts)]
    return 255 * demo.DemoVae().decode(torch.cat(samples))


def merging(options: Options) -> str:
    each, methods, rows = 1 if options.quick else 8, ("shortcut", "flash"), []
    exact = {method: _grey_levels(demo.load_demo(), method, each) for method in methods}
    for kind in (*FORMATS[:2], *(kind for kind in FORMATS[2:] if kind in comfy.quant_ops.QUANT_ALGOS)):
        errors = [
            (_grey_levels(quantised_demo(kind), method, each, merge) - exact[method]).abs().mean()
            for method in methods
            for merge in (True, False)
        ]
        rows.append([kind, *(f"{error:.2f}" for error in errors)])
    return table(["Base", "Shortcut, merged", "By default", "Flash, merged", "By default"], rows)


SECTIONS = {"merging": merging}
