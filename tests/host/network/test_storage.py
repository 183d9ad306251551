"""However the base is stored, placed or compiled, a run has the plain run's gradients."""

from functools import partial
from pathlib import Path

import comfy.model_management
import comfy.ops
import comfy.quant_ops
import folder_paths
import pytest
import quantised_files
import small_files
import tiny
import torch
from comfy.ldm.modules.attention import attention_basic
from data_folders import write_pair
from fewstep.adapter_file import read_adapter_info
from fewstep.errors import FewStepError
from fewstep.host.bootstrap import choose_device
from fewstep.host.capture.packs import load_nodes
from fewstep.host.capture.runner import Runner
from fewstep.host.models import storage
from fewstep.host.models.loading import compute_dtype
from fewstep.host.network.offload import Offloader
from fewstep.host.network.quantised import FP8, replace_quantised_layers
from fewstep.host.network.survey import blocks_of
from fewstep.host.sampling.adapters import apply_adapter, loaded_adapter
from fewstep.run.run import train
from fewstep.training.config_file import build_config
from graphs import ksampler, saved_png, saving
from harness import Node
from quick_runs import LIGHT
from safetensors.torch import save_file
from support import (
    close,
    exported,
    gradients,
    in_trainer,
    prompt,
    stock_noise,
    stock_sample,
    sweep,
    through_nodes,
    to_meta,
)
from torch.nn.attention import SDPBackend

import nodes as stock

CARD = torch.device("cuda")
HAS_GGUF = any((Path(root) / "ComfyUI-GGUF").is_dir() for root in folder_paths.get_folder_paths("custom_nodes"))
# Each format, and how far its rounding may move a gradient.
FORMATS = {"scaled_fp8": 0.1, "float8_e4m3fn": 0.1, "mxfp8": 0.1, "int8_tensorwise": 0.05, "nvfp4": 0.35}
FORMATS |= {"Q8_0": 0.03, "Q4_0": 0.35}


@pytest.mark.parametrize("checkpointing", [False, True])
def test_offloaded_blocks_stay_off_the_device_and_arrive_ahead_of_need(checkpointing, make_training, monkeypatch):
    training = to_meta(make_training("flux", gradient_checkpointing=checkpointing), monkeypatch, offload=1)
    offloader, events = training.net.offloader, []
    layers, prefetch = [offloader.slots[block][0][0] for block in offloader.offloaded_blocks], offloader._prefetch
    monkeypatch.setattr(
        offloader, "_prefetch", lambda b: [events.append(f"fetch{offloader.offloaded_blocks.index(b)}"), prefetch(b)]
    )
    for number, layer in enumerate(layers):
        layer.register_forward_pre_hook(
            lambda layer, _, number=number: events.append(f"run{number}" if layer.weight.is_meta else "away")
        )
    batch = training.collate([1])
    x = torch.empty(batch.shape, device="meta")
    training.net.velocity("student", x, torch.ones(1), batch.conditions).sum().backward()
    assert " ".join(events) == (
        "fetch0 fetch1 run0 fetch2 run1 fetch3 run2 fetch0 run3 fetch3 fetch2 run3 fetch1 run2 fetch0 run1 fetch3 run0"
    )
    assert sum(weight.nbytes for weight in training.net.model.parameters() if weight.is_cpu) == offloader.block_bytes
    training.net.offloader.place(0)
    assert all(weight.is_meta for weight in training.net.model.parameters())


@pytest.fixture
def on_file(models, make_training, monkeypatch):
    """Trains a small SD3 from a file, which ComfyUI's or ComfyUI-GGUF's own loader opens."""
    monkeypatch.setitem(tiny.MODELS, "sd3", ("SD3", tiny.SD3 | {"num_blocks": 1}))
    encoders = small_files.stand_in_encoders("sd3", models, monkeypatch)

    def make(kind, **settings):
        network = tiny.build("sd3").model.diffusion_model
        path = quantised_files.write(models / f"diffusion_models/{kind}.safetensors", network, kind)
        return make_training("sd3", **{"model": path.name, "for_steps": 1} | encoders | settings)

    return make


@pytest.mark.parametrize("kind", sweep(FORMATS, "scaled_fp8"))
def test_a_quantised_file_trains_with_its_teachers_lora_and_samples(kind, on_file, tmp_path):
    if not (HAS_GGUF if kind.startswith("Q") else kind in (*comfy.quant_ops.QUANT_ALGOS, "scaled_fp8")):
        pytest.skip(f"this ComfyUI does not read {kind}")
    base, shape, tolerance = tiny.build("sd3"), (1, 16, 8, 8), FORMATS[kind]
    save_file({key: 2 * half for key, half in tiny.style_lora(base).items()}, tmp_path / "style.safetensors")
    styled, unpacked = {"loras": str(tmp_path / "style.safetensors")}, on_file("plain")
    plain, with_style = gradients(unpacked).cpu(), gradients(on_file("plain", **styled)).cpu()
    training = on_file(kind)
    found = gradients(training)
    assert close(found, plain, tolerance)
    assert training.net.offloader.block_bytes < 0.3 * unpacked.net.offloader.block_bytes
    training.net.offloader.place(1)
    assert close(gradients(training), found.cpu(), 1e-5)
    styled_found = gradients(on_file(kind, **styled)).cpu()
    assert (styled_found - with_style).norm() < 0.6 * (styled_found - plain).norm()
    with pytest.raises(FewStepError, match="fp8_base: this model's file is quantised already"):
        on_file(kind, fp8_base=True)

    loader = Node("UNETLoader", unet_name=f"{kind}.safetensors", weight_dtype="default")
    loader = Node("UnetLoaderGGUF", unet_name=f"{kind}.gguf") if kind.startswith("Q") else loader
    encoders = Node("CheckpointLoaderSimple", ckpt_name="sd3.safetensors")
    picture = saved_png(tmp_path, saving(ksampler(loader, encoders[1]), encoders[2]))
    from_graph = on_file(kind, model=None, text_encoder=None, vae=None, workflow=picture)
    assert close(gradients(from_graph), found.cpu(), 1e-5)

    load_nodes([loader.class_type])
    path, model = exported(training, tmp_path), Runner("fp32").value(loader.graph(), ["0", 0])
    assert not read_adapter_info(path).base_format.startswith(("float", "bfloat"))
    expected = through_nodes(apply_adapter(base, path, 1, "shortcut"), shape, 1)
    effect = (stock_sample(base, shape, 1) - expected).norm()
    # The second time, the first one's patches are still on the weights.
    for _ in range(2):
        patched = apply_adapter(model, path, 1, "shortcut")
        assert not loaded_adapter(patched).was_merged
        assert (through_nodes(patched, shape, 1) - expected).norm() < max(0.5, 2.5 * tolerance) * effect


def test_gguf_without_its_pack_names_the_pack(tmp_path, monkeypatch, open_training):
    monkeypatch.setitem(folder_paths.folder_names_and_paths, "custom_nodes", ([str(tmp_path)], set()))
    monkeypatch.delitem(stock.NODE_CLASS_MAPPINGS, "UnetLoaderGGUF", raising=False)
    (tmp_path / "a.gguf").write_bytes(b"GGUF")
    with pytest.raises(FewStepError, match="Install city96's ComfyUI-GGUF"):
        open_training(model=str(tmp_path / "a.gguf"))


def test_a_loaders_weight_dtype_is_kept(on_file, tmp_path):
    loader = Node("UNETLoader", unet_name="plain.safetensors", weight_dtype="fp8_e4m3fn")
    encoders = Node("CheckpointLoaderSimple", ckpt_name="sd3.safetensors")
    picture = saved_png(tmp_path, saving(ksampler(loader, encoders[1]), encoders[2]))
    training = on_file("plain", model=None, text_encoder=None, vae=None, workflow=picture)
    assert read_adapter_info(exported(training, tmp_path)).base_format == "float8_e4m3fn"
    assert close(gradients(training), gradients(on_file("plain")).cpu(), 0.15)


@pytest.mark.parametrize(("size", "least_plain_error"), [(0.02, 0.03), (0.001, 0.4), (1e-4, 0.99)])
def test_fp8_base_keeps_the_small_weights_that_a_plain_cast_loses(size, least_plain_error):
    """Three bits of mantissa round by under 3% on average. A plain cast has nothing between 0 and 0.002."""
    block, weight = torch.nn.Sequential(torch.nn.Linear(256, 64, bias=False)), size * stock_noise((64, 256))
    block[0].weight.data = weight.clone()
    replace_quantised_layers(block, [block], torch.device("cpu"))
    assert block[0].weight.dtype == FP8
    assert close(block(torch.eye(256)).T, weight, 0.03)
    assert not close(weight.to(FP8).float(), weight, least_plain_error)


def test_fp8_base_has_the_plain_gradients_and_is_recorded(make_training, tmp_path):
    plain, rounded = make_training("qwen"), make_training("qwen", fp8_base=True, offload=0.5)
    assert close(gradients(rounded), gradients(plain).cpu(), 0.1)
    assert close(gradients(rounded), gradients(rounded).cpu(), 1e-6)
    assert rounded.net.offloader.block_bytes * 4 == plain.net.offloader.block_bytes
    formats = [read_adapter_info(exported(training, tmp_path)).base_format for training in (plain, rounded)]
    assert formats == ["float32", "scaled fp8"]


@pytest.mark.parametrize("name", sweep(["flux", "z_image", "lumina2", "qwen"], "flux"))
def test_with_512_tokens_training_computes_what_sampling_does(name, make_training, tmp_path):
    """In bf16, which holds only every second position past 256."""
    (tmp_path / "long.txt").write_text(words := " ".join(["bag"] * 510))
    training, sampled = (
        make_training(name, precision="bf16", data=str(tmp_path / "long.txt")),
        tiny.build(name, torch.bfloat16),
    )
    batch = training.collate([1])
    # As the trainer, which on a CPU takes this attention for small latents.
    sampled.model_options["transformer_options"]["optimized_attention_override"] = plain_attention
    expected = stock_sample(sampled, batch.shape, 1, positive=prompt(words))
    assert close(in_trainer(training, "teacher", 1, 3.5 if name == "flux" else 1), expected, 1e-5)


def plain_attention(_usual, *args, **kwargs):
    return attention_basic(*args, **kwargs)


@pytest.mark.parametrize("name", sweep(["flux", "z_image", "qwen", "wan"], "flux"))
def test_from_scratch_rotary_positions_are_computed_outside_autocast(name, make_training, monkeypatch, tmp_path):
    write_pair(tmp_path / "data", [])
    keys = {"method": "flow", "from_scratch": True, "data": str(tmp_path / "data"), "precision": "bf16", "frames": 1}
    training = make_training(name, **keys, **dict.fromkeys(("teacher_steps", "adversarial", "dmd")))
    net, einsum, under_autocast = training.net, torch.einsum, []

    def watched(equation, *operands):
        if equation == "...n,d->...nd":
            under_autocast.append(torch.is_autocast_enabled(net.device.type))
        return einsum(equation, *operands)

    monkeypatch.setattr(torch, "einsum", watched)
    batch = training.collate([1])
    net.velocity("student", stock_noise(batch.shape).to(net.device), torch.ones(1), batch.conditions)
    assert set(under_autocast) == {False}


def test_a_card_without_bf16_gets_fp16_unless_the_model_overflows(make_training, monkeypatch):
    """As ComfyUI chooses for such a card, with a CPU in its place."""
    monkeypatch.setattr(torch.cpu, "_is_avx512_bf16_supported", lambda: False)
    monkeypatch.setattr(comfy.model_management, "should_use_fp16", lambda *_, **__: True)
    monkeypatch.setattr(comfy.model_management, "should_use_bf16", lambda *_, **__: False)
    dtypes = [make_training(name, precision="auto").plan.dtype for name in ("sdxl", "qwen")]
    assert dtypes == [torch.float16, torch.float32]
    monkeypatch.setattr(comfy.model_management, "get_torch_device", lambda: CARD)
    monkeypatch.setattr(comfy.model_management, "should_use_bf16", lambda _: True)
    assert compute_dtype("auto", torch.float16) == torch.bfloat16


def test_auto_starts_with_the_least_offload_that_fits(monkeypatch):
    model = tiny.build("wan").model
    offloader = Offloader(model, blocks_of(model.diffusion_model), CARD)
    needed = sum(weight.nbytes for weight in model.parameters()) + comfy.model_management.minimum_inference_memory()
    monkeypatch.setattr(comfy.model_management, "get_free_memory", lambda _: needed)
    # Of two blocks, one runs while the other arrives, so sending one away would save nothing.
    assert [offloader.least_share(beside) for beside in (0, 1)] == [0, 1]


def test_fp8_is_the_default_only_where_the_weights_would_not_fit(monkeypatch):
    network = tiny.build("sd3", torch.bfloat16).model.diffusion_model
    size = sum(weight.nbytes for weight in network.parameters())
    for least, memory, expected in ((1, size, True), (1, 2 * size, False), (size, size, False)):
        monkeypatch.setattr(storage, "LEAST_PARAMETERS_FOR_FP8", least)
        monkeypatch.setattr(comfy.model_management, "get_total_memory", lambda _, memory=memory: memory)
        assert storage.needs_fp8(network, CARD) is expected
        assert not storage.needs_fp8(network, torch.device("mps"))


@pytest.mark.parametrize(("kind", "module"), [("mps", torch.backends.mps), ("xpu", torch.xpu)])
def test_apple_and_intel_gpus_are_used(kind, module, monkeypatch):
    monkeypatch.setattr(module, "is_available", lambda: False)
    with pytest.raises(FewStepError, match=f"device: {kind} was asked for"):
        choose_device(kind)
    monkeypatch.setattr(module, "is_available", lambda: True)
    assert [choose_device(wanted) for wanted in ("auto", kind, "cpu")] == [kind, kind, "cpu"]


def test_training_avoids_cudnns_attention(make_training, monkeypatch):
    preferred = [SDPBackend.CUDNN_ATTENTION, SDPBackend.EFFICIENT_ATTENTION]
    monkeypatch.setattr(comfy.ops, "SDPA_BACKEND_PRIORITY", preferred, raising=False)
    torch.backends.cuda.enable_cudnn_sdp(True)
    make_training("sd3")
    assert comfy.ops.SDPA_BACKEND_PRIORITY == [SDPBackend.EFFICIENT_ATTENTION]
    assert not torch.backends.cuda.cudnn_sdp_enabled()


@pytest.fixture
def compile_with(monkeypatch):
    torch.compiler.reset()
    return lambda backend: monkeypatch.setattr(torch, "compile", partial(torch.compile, backend=backend))


@pytest.mark.slow
def test_compiled_blocks_keep_roles_hooks_and_taps(make_training, compile_with):
    """Traced and differentiated as on a card. Only the making of kernels, which takes minutes on a CPU, is left out."""
    traced, aot_eager = [], torch._dynamo.lookup_backend("aot_eager")
    compile_with(lambda graph, inputs: traced.append(graph) or aot_eager(graph, inputs))
    plain = gradients(make_training("wan"))
    assert not traced
    assert close(gradients(make_training("wan", compile=True, offload=0.5)), plain.cpu(), 1e-4)
    assert traced


@pytest.mark.slow
@pytest.mark.parametrize("check_teacher", [False, True])
def test_compile_that_fails_names_its_key(check_teacher, tmp_path, compile_with):
    def without_a_compiler(*_):
        raise RuntimeError("no C compiler")

    compile_with(without_a_compiler)
    with pytest.raises(FewStepError, match="(?s)compile: torch.compile fails.*no C compiler"):
        train(build_config(LIGHT | {"output": str(tmp_path), "compile": True, "check_teacher": check_teacher}))
