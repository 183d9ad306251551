"""The checks refuse a cut gradient and pass honest rounding, on every family, and a refusal names its node."""

import re
from functools import partial

import comfy.model_management
import comfy.ops
import comfy.supported_models
import pytest
import quantised_files
import tiny
import torch
from fewstep.errors import FewStepError
from fewstep.host.builtin import demo
from fewstep.host.network.survey import blocks_of
from fewstep.run.setup import checks
from graphs import ksampler, on_demo, saved_png, saving
from harness import Node
from safetensors.torch import save_file
from support import FAMILIES, stock_noise, sweep
from torch.nn import functional
from torch.nn.modules.module import register_module_forward_hook

import nodes as stock

DEMO = Node("FewStepDemoLoader")
MLP = re.compile(r"(^|[._])(mlp|ff|ffn|feed_forward|mlp[CX])$")
FULL_DEPTH = {
    "sdxl": {"channel_mult": [1, 1, 2], "num_res_blocks": [2] * 3, "transformer_depth": [0, 0, 2, 2, 10, 10]}
    | {"transformer_depth_output": [0] * 3 + [2] * 3 + [10] * 3, "transformer_depth_middle": 10},
    "flux": {"depth": 19, "depth_single_blocks": 38},
    "wan": {"num_layers": 40},
}


def tensors(value):
    parts = value.values() if isinstance(value, dict) else value if isinstance(value, list | tuple) else None
    return [value] if torch.is_tensor(value) else [tensor for part in parts or () for tensor in tensors(part)]


def detached_attention(usual, *args, **kwargs):
    return usual(*args, **kwargs).detach()


def detach_mlp(_module, _inputs, output):
    return output.detach()


def detach_residual(_module, args, kwargs, output):
    """Takes the gradient of the identity away from each stream, and changes no value."""
    given = [tensor for tensor in tensors((args, kwargs)) if tensor.requires_grad]

    def cut(stream):
        same = [x for x in given if torch.is_tensor(stream) and x.shape == stream.shape]
        return stream - (same[0] - same[0].detach()) if same else stream

    return tuple(map(cut, output)) if isinstance(output, tuple) else cut(output)


@pytest.mark.parametrize("precision", sweep(["fp32", "bf16"], "fp32"))
@pytest.mark.parametrize("name", sweep(FAMILIES, "sdxl", "flux", "wan"))
def test_a_detached_attention_mlp_or_residual_path_is_refused(name, precision, make_training, monkeypatch):
    training = make_training(name, precision=precision, gradient_checkpointing=False)
    net, batch = training.net, training.collate([1])
    network, point = net.model.diffusion_model, (stock_noise(batch.shape), torch.tensor([0.6]))
    found = {"sound": checks.gradient_problem(net, batch, *point)}
    mlps = [module for key, module in network.named_modules() if MLP.search(key)]
    for cut, hooks in (
        ("mlp", lambda: [module.register_forward_hook(detach_mlp) for module in mlps]),
        (
            "residual",
            lambda: [it.register_forward_hook(detach_residual, with_kwargs=True) for it in blocks_of(network)],
        ),
    ):
        handles = hooks()
        found[cut] = checks.gradient_problem(net, batch, *point)
        for handle in handles:
            handle.remove()
    batch.conditions[0].options["transformer_options"]["optimized_attention_override"] = detached_attention
    # PixArt takes no override.
    monkeypatch.setattr(
        functional, "scaled_dot_product_attention", partial(detached_attention, functional.scaled_dot_product_attention)
    )
    found["attention"] = checks.gradient_problem(net, batch, *point)
    assert [cut for cut, problem in found.items() if not problem] == ["sound"]
    assert not any(weight.any() for key, weight in net.trainable("student").items() if "lora_B" in key)


def test_in_fp32_a_gradient_that_is_six_percent_short_is_refused(make_training):
    training = make_training("flux", precision="fp32", gradient_checkpointing=False)
    net, batch = training.net, training.collate([1])
    net.model.diffusion_model.final_layer.register_forward_hook(lambda _, __, out: out.lerp(out.detach(), 0.06))
    assert "predicts 94%" in checks.gradient_problem(net, batch, stock_noise(batch.shape), torch.tensor([0.6]))


def build_stored_as(storage, name):
    if storage == "scaled":
        return quantised_files.build_scaled_fp8(name)
    class_name, settings = tiny.MODELS[name]
    config = getattr(comfy.supported_models, class_name)({"hidden_size": 32})
    config.unet_config = dict(settings)
    dtype = {"bf16": torch.bfloat16, "fp16": torch.float16, "e5m2": torch.float8_e5m2}.get(storage, torch.float8_e4m3fn)
    config.set_inference_dtype(dtype, torch.bfloat16 if dtype.itemsize == 1 else dtype)
    config.custom_operations = comfy.ops.fp8_ops if storage == "e4m3fn_fast" else None
    patcher = tiny.patcher_for(name, config)
    tiny.randomise(patcher.model.diffusion_model)
    return patcher


def fp8_product(layer, x):
    """As a card with fp8 kernels, which rounds the input too, and which ComfyUI's layer leaves with gradients."""
    if x.requires_grad:
        return None
    weight, bias = comfy.ops.cast_bias_weight(layer, x)
    return torch.nn.functional.linear(x.clamp(-448, 448).to(torch.float8_e4m3fn).to(x.dtype), weight, bias)


ROUNDED = [
    pytest.param(f"{name} {storage}")
    for name in FULL_DEPTH
    for storage in ("bf16", "fp16", "e4m3fn", "e4m3fn_fast", "e5m2", "scaled", "fp8_base")
]


@pytest.mark.parametrize("case", sweep([*ROUNDED, "qwen e4m3fn_fast"], "qwen e4m3fn_fast"))
def test_a_sound_model_of_full_depth_passes_however_it_rounds(case, models, open_training, tmp_path, monkeypatch):
    """With a LoRA, at cfg 7, loaded only in part by ComfyUI, and with last bits that differ from call to call."""
    name, storage = case.split()
    monkeypatch.setitem(tiny.MODELS, name, (tiny.MODELS[name][0], tiny.MODELS[name][1] | FULL_DEPTH.get(name, {})))
    model = build_stored_as("bf16" if storage == "fp8_base" else storage, name)
    save_file({key: half / 2 for key, half in tiny.style_lora(model).items()}, models / "loras/style.safetensors")
    load, generator = comfy.model_management.LoadedModel.model_load, torch.Generator().manual_seed(0)
    monkeypatch.setattr(comfy.model_management.LoadedModel, "model_load", lambda self, *_, **__: load(self, 1e5))
    monkeypatch.setattr(comfy.ops, "fp8_linear", fp8_product)
    monkeypatch.setattr(tiny, "build", lambda *_: model)
    monkeypatch.setattr(checks, "denoising_problem", lambda *_: None)

    def flip_last_bits(module, _inputs, output):
        if isinstance(module, torch.nn.Linear) and output.ndim > 2:
            is_flipped = torch.rand(output.shape, generator=generator) < 0.01
            return output * (1 + torch.finfo(output.dtype).eps * is_flipped).to(output.dtype)

    loader = Node("CheckpointLoaderSimple", ckpt_name=f"{name}.safetensors")
    styled = Node("LoraLoaderModelOnly", model=loader, lora_name="style.safetensors", strength_model=1.0)
    graph = saved_png(tmp_path, saving(ksampler(styled, loader[1], cfg=7.0), loader[2]))
    keys = {"precision": "fp16" if storage == "fp16" else "bf16", "fp8_base": storage == "fp8_base", "batch_size": 1}
    with register_module_forward_hook(flip_last_bits):
        training = open_training(workflow=graph, check_teacher=True, gradient_checkpointing=False, **keys)
    assert not any(isinstance(layer, comfy.ops.fp8_ops.Linear) for layer in training.net.model.modules())


class Attention:
    """A node that replaces the model's attention."""

    RETURN_TYPES, FUNCTION = ("MODEL",), "patch"
    INPUT_TYPES = staticmethod(lambda: {"required": {"model": ("MODEL",), "habit": ("STRING",)}})

    def patch(self, model, habit):
        def attend(usual, *args, **kwargs):
            output = usual(*args, **kwargs)
            if habit == "exits" and output.requires_grad:
                raise SystemExit(0)
            return {"detaches": output.detach(), "draws": output + 0.3 * torch.randn_like(output)}.get(habit, output)

        model = model.clone()
        model.model_options["transformer_options"]["optimized_attention_override"] = attend
        return (model,)


@pytest.fixture
def train_on(open_training, tmp_path, monkeypatch):
    monkeypatch.setitem(stock.NODE_CLASS_MAPPINGS, "Attention", Attention)
    return lambda model, **keys: open_training(workflow=saved_png(tmp_path, on_demo(model)), check_teacher=True, **keys)


HABITS = {"detaches": "gradient is wrong", "draws": "a node is random", "exits": "SystemExit"}


@pytest.mark.parametrize("habit", sweep(HABITS, "detaches"))
def test_the_node_at_fault_is_named_among_sound_ones_and_its_cure_works(habit, train_on):
    faulty = Node("Attention", model=Node("CFGNorm", model=DEMO, strength=1.0), habit=habit)
    model = Node("RescaleCFG", model=faulty, multiplier=0.5)
    with pytest.raises(FewStepError, match=rf'(?s){HABITS[habit]}.*cause is "Attention" \(node 2\).*skip: \[2\]') as no:
        train_on(model)
    assert (no.value.key, no.value.node) == ("skip", "2")
    assert "CFG" not in str(no.value) and "check_teacher" not in str(no.value)
    assert train_on(model, skip=[2]).trainer.update()["student_gradient_norm"] > 0


def test_a_lora_that_wrecks_the_teacher_is_named(train_on, models):
    model = DEMO
    for seed, strength in enumerate((0.01, 30)):
        save_file(tiny.style_lora(demo.load_demo(), seed), models / f"loras/{seed}.safetensors")
        model = Node("LoraLoaderModelOnly", model=model, lora_name=f"{seed}.safetensors", strength_model=strength)
    with pytest.raises(FewStepError, match=r"(?s)does not denoise.*\(node 2\)"):
        train_on(model)


def test_no_node_is_blamed_for_a_fault_that_stays_without_them(train_on, monkeypatch):
    monkeypatch.setattr(checks, "gradient_problem", lambda *_: "The gradient is wrong.")
    with pytest.raises(FewStepError, match="does not help. See that the graph draws") as refusal:
        train_on(Node("CFGNorm", model=DEMO, strength=1.0))
    assert refusal.value.node is None


@pytest.fixture(autouse=True)
def figures(caplog):
    """A failing test then shows what the checks measured."""
    caplog.set_level("DEBUG", "fewstep")
