"""Tiny models in ComfyUI's quantised formats and in GGUF."""

import json

import comfy.ops
import comfy.quant_ops
import comfy.utils
import tiny
import torch
from safetensors.torch import save_file

IS_OLD = hasattr(comfy.ops, "scaled_fp8_ops")
FP8 = torch.float8_e4m3fn


def linear_names(network):
    return [name for name, layer in network.named_modules() if isinstance(layer, torch.nn.Linear)]


def scaled_fp8(network):
    """The weights of a scaled-fp8 release."""
    weights = network.state_dict() | {"scaled_fp8": torch.zeros(0, dtype=FP8)}
    for name in linear_names(network):
        weights[f"{name}.scale_weight"] = scale = weights[f"{name}.weight"].abs().max() / 400
        weights[f"{name}.weight"] = (weights[f"{name}.weight"] / scale).to(FP8)
    return weights


def build_scaled_fp8(name):
    """As the stock loader makes it, at widths that the loader does not detect."""
    plain = tiny.build(name)
    config, weights = plain.model.model_config, scaled_fp8(plain.model.diffusion_model)
    if IS_OLD:
        config.scaled_fp8 = FP8
    else:
        weights, _ = comfy.utils.convert_old_quants(weights, "", {})
        config.quant_config = {"mixed_ops": True}
    config.set_inference_dtype(torch.float32, torch.float32)
    patcher = tiny.patcher_for(name, config)
    patcher.model.diffusion_model.load_state_dict(weights, strict=False)
    return patcher


def write(path, network, kind):
    """`kind` is plain, scaled_fp8, one of ComfyUI's QUANT_ALGOS, or a GGUF type such as Q8_0."""
    weights, layers = network.state_dict(), [name for name in linear_names(network) if "blocks" in name]
    if kind.startswith("Q"):
        return _write_gguf(path.with_suffix(".gguf"), weights, layers, kind)
    metadata = None
    if kind == "scaled_fp8":
        weights = scaled_fp8(network)
    elif kind != "plain":
        metadata = {"_quantization_metadata": json.dumps({"layers": {name: {"format": kind} for name in layers}})}
        for name in layers:
            weights |= _packed(weights[f"{name}.weight"], f"{name}.weight", kind)
    save_file({name: weight.contiguous() for name, weight in weights.items()}, path, metadata)
    return path


def _packed(weight, key, kind):
    if kind == "float8_e4m3fn":
        scale = weight.abs().max() / 400
        return {key: (weight / scale).to(FP8), f"{key}_scale": scale}
    layout = comfy.quant_ops.QUANT_ALGOS[kind]["comfy_tensor_layout"]
    return comfy.quant_ops.QuantizedTensor.from_float(weight.bfloat16(), layout).state_dict(key)


def _write_gguf(path, weights, layers, kind):
    import gguf

    writer, packing = gguf.GGUFWriter(path, "sd3"), gguf.GGMLQuantizationType[kind]
    for name, weight in weights.items():
        if name.removesuffix(".weight") in layers:
            writer.add_tensor(name, gguf.quants.quantize(weight.numpy(), packing), raw_dtype=packing)
        else:
            writer.add_tensor(name, weight.numpy())
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path
