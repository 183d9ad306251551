"""Models with no family row: ComfyUI's real architectures at toy size, in graphs of its stock nodes."""

import json
from unittest import mock

import comfy.ops
import comfy.quant_ops
import comfy.sample
import comfy.sd
import comfy.supported_models
import comfy.utils
import graphs
import pytest
import torch
from benchmark import census_loaders, census_models
from fewstep.adapter_file import read_adapter_info
from fewstep.host.capture.runner import Runner
from fewstep.host.sampling.adapters import apply_adapter
from fewstep.host.sampling.own_samplers import plan_for_adapter, run_sampler
from fewstep.run.setup import checks
from fewstep.samplers.schedule import euler_step
from fewstep.training.generate import generate
from fewstep.training.rollouts import guided_velocity
from graphs import saved_png, saving, text
from harness import Node
from support import close, gradients, jumble

SIZE = {"width": 96, "height": 64}
CLIP = Node("CLIPLoader", clip_name="text.safetensors", type="wan")
LTX_TEXTS = [text(Node("CLIPLoader", clip_name="text.safetensors", type="ltxv"), words) for words in ("bag", "blurry")]
PICTURE = Node("LoadImage", image="own.png")
BAG, BLURRY = text(CLIP, "bag"), text(CLIP, "blurry")
EMPTY = Node("EmptyLatentImage", **SIZE, batch_size=1)
STEPS = 12


def model_file(name):
    return Node("UNETLoader", unet_name=f"{name}.safetensors", weight_dtype="default")


def vae_file(name):
    return Node("VAELoader", vae_name=f"{name}.safetensors")


def outputs(node):
    return node, node[1], node[2]


def ltx_video(vae):
    empty = Node("EmptyLTXVLatentVideo", **SIZE, length=9, batch_size=1)
    return Node("LTXVImgToVideoInplace", vae=vae, image=PICTURE, latent=empty, strength=1.0, bypass=False)


def ltx_with_sound(vae):
    sound = Node("LTXVEmptyLatentAudio", frames_number=9, frame_rate=25, batch_size=1, audio_vae=vae_file("ltx_audio"))
    return *LTX_TEXTS, Node("LTXVConcatAVLatent", video_latent=ltx_video(vae), audio_latent=sound)


def minimax(vae):
    node = Node("MiniMaxH3ImageToVideo", clip=CLIP, vae=vae, prompt="bag", **SIZE, length=5, first_frame=PICTURE)
    return node, node, node[1]


def fill(vae):
    inputs = {"positive": BAG, "negative": BLURRY, "pixels": PICTURE, "mask": PICTURE[1], "noise_mask": False}
    return outputs(Node("InpaintModelConditioning", vae=vae, **inputs))


def from_frame(kind):
    inputs = {"positive": BAG, "negative": BLURRY, "length": 5, "batch_size": 1, "start_image": PICTURE}
    return lambda vae: outputs(Node(kind, vae=vae, **SIZE, **inputs))


# By the model's file: its VAE's, its cfg, and what gives the sampler's positive, negative and latent.
CASES = {
    "krea2": ("qwen", 2.5, lambda _: (BAG, BLURRY, EMPTY)),
    "ltx-video": ("ltx", 2.5, lambda vae: (*LTX_TEXTS, ltx_video(vae))),
    "ltx-2.3": ("ltx", 2.5, ltx_with_sound),
    "minimax_h3": ("minimax", 1.0, minimax),
    "minimax_h3_pruned": ("minimax", 1.0, minimax),
    "flux1-fill": ("ae", 1.0, fill),
    "hunyuanvideo1.5": ("hunyuanvideo15", 2.5, from_frame("HunyuanVideo15ImageToVideo")),
    "wan2.2_i2v_high": ("wan", 2.5, from_frame("WanImageToVideo")),
}
FAST = {("minimax_h3_pruned", "shortcut"), ("wan2.2_i2v_high", "flash")}
has_new_models = pytest.mark.skipif(not hasattr(comfy.supported_models, "MiniMaxH3"), reason="an older ComfyUI")


def marked(name, method):
    marks = [] if (name, method) in FAST else [pytest.mark.slow]
    return pytest.param(name, method, marks=marks if name.startswith(("wan", "flux")) else [*marks, has_new_models])


def sampler(name, model=None, first=0, last=STEPS, steps=STEPS, **changes):
    vae, cfg, build = CASES[name]
    inputs = dict(zip(("positive", "negative", "latent_image"), build(vae_file(vae)), strict=True))
    inputs |= {"noise_seed": 0, "cfg": cfg, "sampler_name": "euler", "scheduler": "simple", "steps": steps}
    inputs |= {"start_at_step": first, "end_at_step": last, "add_noise": "disable" if first else "enable"}
    inputs["return_with_leftover_noise"] = "enable" if last < steps else "disable"
    return Node("KSamplerAdvanced", model=model or model_file(name), **inputs | changes)


@pytest.fixture
def train_on(open_training, tmp_path, monkeypatch):
    """Random weights denoise nothing, so that check alone is left out."""
    monkeypatch.setattr(checks, "denoising_problem", lambda *_: None)
    (tmp_path / "bag.txt").write_text("bag")
    (tmp_path / "loras").mkdir()

    def train(node, name, **keys):
        graph = saving(node, vae_file(CASES[name][0])).graph()
        census_loaders.write_files(graph, tmp_path)
        usual = {"workflow": saved_png(tmp_path, graph), "data": str(tmp_path / "bag.txt"), "check_teacher": True}
        return open_training(**usual | {"batch_size": 1, "gradient_checkpointing": True} | keys)

    with census_loaders.standing_in(tmp_path):
        yield train


def stock_result(node):
    """Without the checks for a teacher, which refuse an adapter."""
    with mock.patch.object(Runner, "_inspect"):
        return graphs.stock_result(node)


def packed(latent):
    return comfy.utils.pack_latents(latent.unbind())[0] if latent.is_nested else latent


def samplers_noise(row):
    return packed(comfy.sample.prepare_noise(row.example.latent, 0))


def finished(training, x):
    return packed(training.net.samples(x, training.collate([1]).conditions[0]))


def with_adapter(training, model, path):
    jumble(training)
    training.write_adapter(path)
    loader = "FewStepFlashLoader" if training.plan.config.method == "flash" else "FewStepShortcutPatch"
    return Node(loader, model=model, adapter=path.name, strength=1.0)


def students_result(training, steps):
    rows, method = training.collate([1]).conditions, training.plan.config.method
    corrections = training.trainer.corrections if method == "shortcut" else None
    return generate(
        training.net, method, samplers_noise(rows[0]), rows, steps, training.plan.usual_guidance, 0, corrections
    )


@pytest.mark.parametrize(("name", "method"), [marked(name, setup) for name in CASES for setup in ("shortcut", "flash")])
def test_it_is_taught_by_its_sampler_has_true_gradients_and_samples_as_it_trained(name, method, train_on, tmp_path):
    training = train_on(sampler(name), name, method=method, for_steps=2)
    net, batch, teachers = training.net, training.collate([1]), packed(stock_result(sampler(name)))
    with torch.no_grad():
        x, guidance = samplers_noise(batch.conditions[0]), torch.tensor([float(training.plan.usual_guidance)])
        x = net.start(x, batch.conditions)
        for level, below in zip(net.path.levels[:-1, None], net.path.levels[1:, None], strict=True):
            x = euler_step(x, guided_velocity(net, x, level, batch.conditions, guidance), level - below)
    assert close(finished(training, x), teachers, 1e-3)

    found, point = [], (samplers_noise(batch.conditions[0]), torch.tensor([0.6]))
    for checkpointing in (True, False):
        net.blocks.checkpointing = checkpointing
        found.append(gradients(training))
        assert checks.gradient_problem(net, batch, *point) is None
    assert close(*found, 1e-4)

    model = with_adapter(training, model_file(name), tmp_path / "loras/adapter.safetensors")
    inputs = {key: sampler(name).inputs[key] for key in ("positive", "latent_image")}
    node = Node(f"FewStep{method.title()}Sampler", model=model, **inputs, seed=0, steps=2, denoise=1.0)
    ours = finished(training, students_result(training, 2))
    assert close(packed(stock_result(node)), ours, 1e-3)
    assert not close(packed(stock_result(sampler(name, steps=2))), ours, 3e-2)
    assert training.trainer.update()["student_gradient_norm"] > 0


@has_new_models
@pytest.mark.parametrize("name", ["minimax_h3_pruned", pytest.param("ltx-2.3", marks=pytest.mark.slow)])
@torch.no_grad()
def test_every_block_and_stream_hears_the_step(name, train_on):
    with torch.enable_grad():
        training = train_on(sampler(name), name)
    jumble(training)
    net, batch, heard = training.net, training.collate([1]), {}
    for key, module in net.model.diffusion_model.named_modules():
        if "adaln" in key and key.endswith(".linear") and "prompt" not in key:
            module.register_forward_hook(lambda _, __, output, key=key: heard.setdefault(key, []).append(output))
    for jump in (0.0, 0.5):
        net.velocity(
            "student", torch.ones(batch.shape), torch.tensor([0.6]), batch.conditions, jump=torch.tensor([jump])
        )
    assert len(heard) >= 3
    assert not [key for key, both in heard.items() if torch.equal(*both)]


@pytest.mark.parametrize("method", ["shortcut", pytest.param("flash", marks=pytest.mark.slow)])
def test_two_experts_each_get_an_adapter_and_two_stock_samplers_run_them(method, train_on, tmp_path):
    name, high, low = "wan2.2_i2v_high", model_file("wan2.2_i2v_high"), model_file("wan2.2_i2v_low")
    both = sampler(name, low, first=STEPS // 2, latent_image=sampler(name, high, last=STEPS // 2))
    second = [key for key, node in saving(both, vae_file("wan")).graph().items() if "Sampler" in node["class_type"]][1]
    # `lcm` draws other noise than the trainer, so a Flash expert takes one step.
    each = 1 if method == "flash" else 2
    runs = [train_on(both, name, method=method, for_steps=each, **keys) for keys in ({}, {"sampler": second})]
    paths = [tmp_path / f"loras/{which}.safetensors" for which in ("high", "low")]
    high, low = map(with_adapter, runs, (high, low), paths)
    upper, lower = (read_adapter_info(path).span for path in paths)
    assert upper[0] == 1 > upper[1] == lower[0] > lower[1] == 0

    settings = {"steps": 2 * each, "cfg": 1.0, "sampler_name": "lcm" if method == "flash" else "euler"}
    first = sampler(name, high, last=each, **settings)
    net, rows, middle = runs[1].net, runs[1].collate([1]).conditions, torch.tensor([upper[1]])
    handed = net.model.process_latent_in(stock_result(first)) * (1 - middle)
    if method == "shortcut":
        assert close(handed, students_result(runs[0], each), 1e-3)
    net.start = lambda *_: handed
    result = stock_result(sampler(name, low, first=each, latent_image=first, **settings))
    assert close(result, net.samples(students_result(runs[1], each), rows[0]), 1e-3)


def in_int8(patcher):
    """Its blocks' linear layers, loaded as ComfyUI loads such a file."""
    config, network = patcher.model.model_config, patcher.model.diffusion_model
    weights, marker = network.state_dict(), torch.tensor(list(json.dumps({"format": "int8_tensorwise"}).encode()))
    for name, layer in network.blocks.named_modules(prefix="blocks"):
        if isinstance(layer, torch.nn.Linear) and "adaln" not in name:
            packed_weight = comfy.quant_ops.QuantizedTensor.from_float(layer.weight.data, "TensorWiseINT8Layout")
            weights |= packed_weight.state_dict(f"{name}.weight") | {f"{name}.comfy_quant": marker.byte()}
    config.quant_config = {"mixed_ops": True}
    config.set_inference_dtype(torch.float32, torch.float32)
    model = config.get_model({})
    model.diffusion_model.load_state_dict(weights, strict=False)
    return census_models.patcher_of(model)


@has_new_models
@pytest.mark.slow
def test_an_int8_mlp_that_skips_its_last_layers_call_trains_and_keeps_its_adapter(train_on, tmp_path, monkeypatch):
    name, path = "minimax_h3_pruned", tmp_path / "loras/adapter.safetensors"
    monkeypatch.setattr(census_loaders, "build", lambda _: in_int8(census_models.build(name)))
    training = train_on(sampler(name), name, method="flash", for_steps=1)
    example = training.collate([1]).conditions[0].example
    [cond] = example.guider.original_conds["positive"]

    @torch.no_grad()
    def drawn(size):
        """By the sampler and by the trainer, with an adapter on those layers alone."""
        jumble(training)
        for key, weight in training.net.trainable("student").items():
            if "lora_B" in key:
                weight *= size * ("mlp.fc2" in key)
        training.write_adapter(path)
        model, latent = apply_adapter(in_int8(census_models.build(name)), path, 1, "flash"), {"samples": example.latent}
        result = run_sampler(model, plan_for_adapter(model, 1), [[cond["cross_attn"], cond]], latent, 0)
        return torch.stack([packed(result["samples"]), finished(training, students_result(training, 1))])

    plain = drawn(0)
    assert close(*plain, 0.02)
    assert close(*drawn(4) - plain, 0.1)
    assert training.trainer.update()["student_gradient_norm"] > 0
