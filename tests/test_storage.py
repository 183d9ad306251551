"""However the base is stored, placed or compiled, a run has the plain run's gradients."""

from functools import partial
from pathlib import Path

import comfy.model_management
import comfy.ops
import comfy.quant_ops
import comfy.sd
import folder_paths
import pytest
import quantised_files
import tiny
import torch
from fewstep.errors import FewStepError
from fewstep.host.bootstrap import choose_device
from fewstep.host.models import gguf, storage
from fewstep.host.models.demo import StandInClip
from fewstep.host.models.families import family_named
from fewstep.host.models.loading import ModelFiles
from fewstep.host.sampling.adapters import apply_adapter, loaded_adapter
from fewstep.host.training import compiling
from fewstep.host.training.base import compute_dtype
from fewstep.host.training.blocks import blocks_of
from fewstep.host.training.denoiser import ComfyDenoiser
from fewstep.host.training.offload import Offloader
from fewstep.training.config_file import build_config
from safetensors.torch import save_file
from support import close, each_family, gradients, stock_noise, stock_sample, through_nodes
from torch.nn.attention import SDPBackend

import nodes as stock

CARD = torch.device("cuda")
HAS_GGUF = any((Path(root) / "ComfyUI-GGUF").is_dir() for root in folder_paths.get_folder_paths("custom_nodes"))
# Each format, and how far its rounding may move a gradient.
FORMATS = {"scaled_fp8": 0.1, "float8_e4m3fn": 0.1, "mxfp8": 0.1, "int8_tensorwise": 0.05, "nvfp4": 0.35}
FORMATS |= {"Q8_0": 0.03, "Q4_0": 0.35}


@each_family
def test_offloaded_quantised_and_fp16_runs_have_the_plain_gradients(name, make_training, monkeypatch):
    training = make_training(name, gradient_checkpointing=False)
    plain = gradients(training)
    for share, checkpointing in ((0.5, False), (1, True)):
        training.net.set_offload(share)
        training.net.set_checkpointing(checkpointing)
        assert close(gradients(training), plain.cpu(), 1e-5)
    if training.base.family.runs_in_fp16:
        assert close(gradients(make_training(name, precision="fp16")), plain.cpu(), 0.05)
    else:
        with pytest.raises(FewStepError, match="overflows in fp16"):
            make_training(name, precision="fp16")
    monkeypatch.setattr(tiny.Files, "load_model", lambda *_: quantised_files.build_scaled_fp8(name))
    assert close(gradients(make_training(name, offload=0.5)), plain.cpu(), 0.3)


@pytest.mark.parametrize("checkpointing", [False, True])
def test_offloaded_blocks_stay_off_the_device_and_arrive_ahead_of_need(checkpointing, make_training, monkeypatch):
    training = make_training("flux", on="meta", offload=1, gradient_checkpointing=checkpointing)
    offloader, events = training.net.offloader, []
    layers, prefetch = [offloader.slots[block][0][0] for block in offloader.away], offloader._prefetch
    monkeypatch.setattr(
        offloader, "_prefetch", lambda b: [events.append(f"fetch{offloader.away.index(b)}"), prefetch(b)]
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
    assert sum(weight.nbytes for weight in training.base.model.parameters() if weight.is_cpu) == offloader.block_bytes
    training.net.set_offload(0)
    assert all(weight.is_meta for weight in training.base.model.parameters())


class ClipForLoras(tiny.Clip, StandInClip):
    def __init__(self):
        tiny.Clip.__init__(self)
        StandInClip.__init__(self)


@pytest.fixture
def on_file(tmp_path, make_training, monkeypatch):
    """Trains a small SD3 from a file, which ComfyUI's or ComfyUI-GGUF's own loader opens."""
    monkeypatch.setitem(tiny.MODELS, "sd3", ("SD3", tiny.SD3 | {"num_blocks": 1}))
    monkeypatch.setattr(tiny.Files, "load_clip", lambda *_: ClipForLoras())

    def make(kind, **settings):
        path = quantised_files.write(tmp_path / f"{kind}.safetensors", tiny.build("sd3").model.diffusion_model, kind)
        files = ModelFiles.find(str(path))
        monkeypatch.setattr(tiny.Files, "peek_family", files.peek_family)
        monkeypatch.setattr(tiny.Files, "load_model", files.load_model)
        return make_training("sd3", **settings), files

    return make


@pytest.mark.parametrize("kind", FORMATS)
def test_a_quantised_file_trains_with_its_teachers_lora_and_samples(kind, on_file, tmp_path):
    if not (HAS_GGUF if kind.startswith("Q") else kind in (*comfy.quant_ops.QUANT_ALGOS, "scaled_fp8")):
        pytest.skip(f"this ComfyUI does not read {kind}")
    base, shape, tolerance = tiny.build("sd3"), (1, 16, 8, 8), FORMATS[kind]
    save_file({key: 2 * half for key, half in tiny.style_lora(base).items()}, tmp_path / "style.safetensors")
    styled = {"loras": str(tmp_path / "style.safetensors")}
    plain, with_style = gradients(on_file("plain")[0]).cpu(), gradients(on_file("plain", **styled)[0]).cpu()
    training, files = on_file(kind)
    found = gradients(training)
    assert close(found, plain, tolerance)
    assert training.net.block_bytes < 0.3 * on_file("plain")[0].net.block_bytes
    training.net.set_offload(1)
    assert close(gradients(training), found.cpu(), 1e-5)
    found = gradients(on_file(kind, **styled)[0]).cpu()
    assert (found - with_style).norm() < 0.6 * (found - plain).norm()
    with pytest.raises(FewStepError, match="fp8_base: this model's file is quantised already"):
        on_file(kind, fp8_base=True)

    path, model = training.export(tmp_path), files.load_model()
    expected = through_nodes(apply_adapter(base, path, 1, "shortcut"), shape, 1)
    effect = (stock_sample(base, shape, 1) - expected).norm()
    # The second time, the first one's patches are still on the weights.
    for _ in range(2):
        patched = apply_adapter(model, path, 1, "shortcut")
        assert not loaded_adapter(patched).was_merged
        assert (through_nodes(patched, shape, 1) - expected).norm() < max(0.5, 2.5 * tolerance) * effect


def test_gguf_without_its_pack_names_the_pack(tmp_path, monkeypatch):
    monkeypatch.setitem(folder_paths.folder_names_and_paths, "custom_nodes", ([str(tmp_path)], set()))
    monkeypatch.setattr(gguf, "BESIDE_THIS_PACK", tmp_path)
    monkeypatch.delitem(stock.NODE_CLASS_MAPPINGS, "UnetLoaderGGUF", raising=False)
    (tmp_path / "a.gguf").write_bytes(b"GGUF")
    with pytest.raises(FewStepError, match="needs city96's ComfyUI-GGUF"):
        ModelFiles.find(str(tmp_path / "a.gguf")).peek_family(for_training=True)


@pytest.mark.parametrize("name", ["flux", "z_image", "lumina2", "qwen"])
def test_with_512_tokens_training_computes_what_sampling_does(name, make_training):
    """In bf16, which holds only every second position past 256."""
    training = make_training(name, precision="bf16")
    net, sampled = training.net, tiny.build(name, torch.bfloat16).model.to(training.net.device)
    batch, level = training.collate([1]), torch.tensor([0.5])
    [row], x = batch.conditions, stock_noise(batch.shape).to(net.device)
    row.inputs["c_crossattn"] = stock_noise((1, 512, tiny.TEXT), 1)
    row.inputs |= {"num_tokens": 512} if "num_tokens" in row.inputs else {}
    inputs = {key: value.to(net.device) if torch.is_tensor(value) else value for key, value in row.inputs.items()}
    with torch.no_grad():
        data = sampled.apply_model(x, level.to(net.device), transformer_options=net._options(x), **inputs)
    assert close(net.velocity("teacher", x, level, [row]), ((x - data) / 0.5).cpu(), 1e-5)


@pytest.mark.parametrize("name", ["flux", "z_image", "qwen", "wan"])
def test_from_scratch_rotary_positions_are_computed_outside_autocast(name, make_training, monkeypatch):
    training, einsum, under_autocast = make_training(name), torch.einsum, []
    config = build_config({"method": "flow", "model": "demo", "output": "run", "from_scratch": True})
    net = ComfyDenoiser(tiny.build(name).model, training.base.family, config, training.net.device, torch.bfloat16)

    def watched(equation, *operands):
        if equation == "...n,d->...nd":
            under_autocast.append(torch.is_autocast_enabled(net.device.type))
        return einsum(equation, *operands)

    monkeypatch.setattr(torch, "einsum", watched)
    batch = training.collate([1])
    net.velocity("student", stock_noise(batch.shape).to(net.device), torch.ones(1), batch.conditions)
    assert set(under_autocast) == {False}


def test_a_card_without_bf16_gets_fp16_unless_the_model_overflows(monkeypatch):
    config = build_config({"method": "flash", "model": "demo", "output": "run"})
    sdxl, qwen = (tiny.Files(name).peek_family(for_training=True) for name in ("sdxl", "qwen"))
    monkeypatch.setattr(comfy.model_management, "should_use_fp16", lambda _: True)
    for has_bf16, expected in ((True, [torch.bfloat16] * 2), (False, [torch.float16, torch.float32])):
        monkeypatch.setattr(comfy.model_management, "should_use_bf16", lambda _, has_bf16=has_bf16: has_bf16)
        assert [compute_dtype(config, family, CARD) for family in (sdxl, qwen)] == expected


def test_auto_starts_with_the_least_offload_that_fits(monkeypatch):
    model = tiny.build("wan").model
    offloader = Offloader(model, blocks_of(model, family_named("WAN21_T2V")), CARD)
    needed = sum(weight.nbytes for weight in model.parameters()) + comfy.model_management.minimum_inference_memory()
    monkeypatch.setattr(comfy.model_management, "get_free_memory", lambda _: needed)
    # Of two blocks, one runs while the other arrives, so sending one away would save nothing.
    assert [offloader.least_share(beside) for beside in (0, 1)] == [0, 1]


def test_fp8_is_the_default_only_where_the_weights_would_not_fit(tmp_path, monkeypatch):
    network = tiny.build("sd3", num_blocks=1).model.diffusion_model
    files = ModelFiles.find(str(quantised_files.write(tmp_path / "a.safetensors", network, "plain")))
    size = 2 * sum(weight.numel() for weight in network.state_dict().values())
    monkeypatch.setattr(comfy.model_management, "get_torch_device", lambda: CARD)
    for least, memory, expected in ((1, size, True), (1, 2 * size, False), (size, size, False)):
        monkeypatch.setattr(storage, "LEAST_PARAMETERS_FOR_FP8", least)
        monkeypatch.setattr(comfy.model_management, "get_total_memory", lambda _, memory=memory: memory)
        assert files.peek_family(for_training=True).defaults["fp8_base"] is expected


@pytest.mark.parametrize(("kind", "module"), [("mps", torch.backends.mps), ("xpu", torch.xpu)])
def test_apple_and_intel_gpus_are_used(kind, module, monkeypatch):
    monkeypatch.setattr(module, "is_available", lambda: False)
    with pytest.raises(FewStepError, match=f"device: {kind} was asked for"):
        choose_device(kind)
    monkeypatch.setattr(module, "is_available", lambda: True)
    assert [choose_device(wanted) for wanted in ("auto", kind, "cpu")] == [kind, kind, "cpu"]


def test_on_windows_training_avoids_cudnns_attention(make_training, monkeypatch):
    preferred = [SDPBackend.CUDNN_ATTENTION, SDPBackend.EFFICIENT_ATTENTION]
    monkeypatch.setattr(comfy.ops, "SDPA_BACKEND_PRIORITY", preferred, raising=False)
    monkeypatch.setattr(comfy.model_management, "WINDOWS", True)
    make_training("sd3")
    assert preferred == [SDPBackend.EFFICIENT_ATTENTION]
    assert not torch.backends.cuda.cudnn_sdp_enabled()
    torch.backends.cuda.enable_cudnn_sdp(True)


def test_compiled_blocks_keep_roles_hooks_and_taps(make_training, monkeypatch):
    """Traced and differentiated as on a card. Only the making of kernels, which takes minutes on a CPU, is left out."""
    monkeypatch.setattr(torch, "compile", partial(torch.compile, backend="aot_eager"))
    plain, training = gradients(make_training("wan")), make_training("wan", compile=True, offload=0.5)
    assert close(gradients(training), plain.cpu(), 1e-4)
    assert {form[1] for form in training.net.blocks.compiler.trusted} == {"student", "teacher"}


def test_compile_that_fails_is_refused_if_asked_for_and_dropped_if_not(make_training, monkeypatch):
    def without_a_compiler(*_):
        raise RuntimeError("no C compiler")

    monkeypatch.setattr(torch, "compile", partial(torch.compile, backend=without_a_compiler))
    with pytest.raises(FewStepError, match="compile: torch.compile fails on this model here"):
        gradients(make_training("wan", compile=True))
    assert compiling.calls_before_compiling("auto", torch.device("cpu")) is None
    plain, training = gradients(make_training("wan", compile=False)), make_training("wan", compile=True)
    training.net.blocks.compiler.wait = 1
    assert all(close(gradients(training), plain.cpu(), 1e-6) for _ in range(2))
    assert training.net.blocks.compiler.has_failed
