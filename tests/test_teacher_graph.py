"""The trainer's teacher against KSampler on the same graph, from files and through ComfyUI's own nodes."""

import json
import math
import shutil
from pathlib import Path

import comfy.model_sampling
import folder_paths
import numpy as np
import pytest
import small_files
import tiny
import torch
from comfy_extras.nodes_lumina2 import CLIPTextEncodeLumina2
from data_folders import write_pair
from fewstep.adapter_file import read_adapter_info
from fewstep.cli.main import build_parser
from fewstep.cli.sample import sample
from fewstep.errors import FewStepError
from fewstep.files import read_tensors
from fewstep.host.models import demo
from fewstep.host.models.families import family_named, family_of_file
from fewstep.host.models.loading import ModelFiles
from fewstep.host.models.prompts import encode_prompt
from fewstep.host.models.teacher import STOCK_NODES
from fewstep.host.sampling.adapters import apply_adapter
from fewstep.host.training import run
from fewstep.host.training.assembly import assemble
from fewstep.host.training.base import load_base
from fewstep.host.training.batches import open_dataset
from fewstep.host.training.plan import plan_run
from fewstep.host.training.teacher_check import require_denoises
from fewstep.samplers.schedule import data_to_velocity, per_row
from fewstep.training.config_file import build_config
from fewstep.training.contract import Batch
from fewstep.training.generate import generate
from harness import Node
from PIL import Image
from PIL.PngImagePlugin import PngInfo
from quick_runs import QUICK
from safetensors.torch import save_file
from support import close, stock_noise

import nodes as stock

FOLDERS = ("checkpoints", "diffusion_models", "text_encoders", "vae", "loras", "embeddings", "controlnet")


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    root = tmp_path_factory.mktemp("models")
    with pytest.MonkeyPatch.context() as patch:
        for kind in FOLDERS:
            (root / kind).mkdir()
            patch.setitem(folder_paths.folder_names_and_paths, kind, ([str(root / kind)], {".safetensors"}))
        save_file(tiny.style_lora(demo.load_demo()), root / "loras/demo_style.safetensors")
        yield root
    shutil.rmtree(root)


@pytest.fixture(scope="module")
def sd15(models):
    """A checkpoint, its parts as files of their own, two LoRAs that also change CLIP, and an embedding."""
    weights = read_tensors(tiny.write_sd15_checkpoint(models / "checkpoints/sd15.safetensors"))
    parts = {"diffusion_models": "model.diffusion_model.", "text_encoders": "cond_stage_model.transformer."}
    for kind, prefix in (parts | {"vae": "first_stage_model."}).items():
        part = {name.removeprefix(prefix): value for name, value in weights.items() if name.startswith(prefix)}
        save_file(part, models / kind / "part.safetensors")
    model, generator = stock.UNETLoader().load_unet("part.safetensors", "default")[0], torch.Generator().manual_seed(0)
    for seed, name in enumerate("ab"):
        layer = "lora_te_text_model_encoder_layers_0_mlp_fc1"
        on_clip = {f"{layer}.lora_down.weight": (2, 768), f"{layer}.lora_up.weight": (3072, 2)}
        lora = {key: 0.3 * value for key, value in tiny.style_lora(model, seed).items()}
        lora |= {key: 0.3 * torch.randn(shape, generator=generator) for key, shape in on_clip.items()}
        save_file(lora, models / f"loras/{name}.safetensors")
    save_file({"emb_params": torch.randn(2, 768, generator=generator)}, models / "embeddings/ugly.safetensors")


def pipeline(model, clip, vae, cfg=2.5, side=32, negative="embedding:ugly, blurry", **sampling):
    prompts = {"positive": Node("CLIPTextEncode", clip=clip, text="bag")}
    prompts["negative"] = Node("CLIPTextEncode", clip=clip, text=negative)
    latent = Node("EmptyLatentImage", width=side, height=side, batch_size=1)
    usual = {"seed": 0, "steps": 2, "sampler_name": "euler", "scheduler": "simple", "denoise": 1.0}
    sampler = Node("KSampler", model=model, cfg=cfg, **usual | prompts | {"latent_image": latent} | sampling)
    return Node("VAEDecode", samples=sampler, vae=vae)


def on_demo(model=None, **settings):
    loader = Node("FewStepDemoLoader")
    return pipeline(model or loader, loader[1], loader[2], **{"side": 112, "negative": ""} | settings)


def execute(value):
    """With ComfyUI's own node classes."""
    if not isinstance(value, Node | tuple):
        return value
    node, output = value if isinstance(value, tuple) else (value, 0)
    if not hasattr(node, "outputs"):
        instance = (STOCK_NODES | stock.NODE_CLASS_MAPPINGS)[node.class_type]()
        node.outputs = getattr(instance, instance.FUNCTION)(**{name: execute(x) for name, x in node.inputs.items()})
    return node.outputs[output]


def saved_png(folder, graph):
    notes = PngInfo()
    notes.add_text("prompt", json.dumps(graph if isinstance(graph, dict) else graph.graph()))
    Image.new("RGB", (8, 8)).save(folder / "liked.png", pnginfo=notes)
    return str(folder / "liked.png")


def config(folder, **keys):
    (folder / "prompts.txt").write_text("bag")
    usual = {"method": "shortcut", "data": str(folder / "prompts.txt"), "output": str(folder / "run"), "rank": 1}
    return build_config(usual | {"precision": "fp32", "adversarial": 0, "dmd": 0, "batch_size": 1} | keys)


def training_of(folder, **keys):
    accelerator, plan = run.make_accelerator(), plan_run(config(folder, **keys))
    base = load_base(plan, accelerator.device)
    dataset = open_dataset(plan.config, base, folder / "cache.sqlite")
    dataset.encode(base.encoder)
    return assemble(plan, base, dataset, accelerator)


def teachers_latent(training):
    batch = training.collate([1])
    noise = stock_noise(batch.shape).to(training.base.device)
    latent = generate(training.net, "teacher", noise, batch.conditions, 2, training.plan.usual_guidance)
    return training.base.model.process_latent_out(latent)


def with_loras(model, clip):
    for name, strength in (("a", 0.8), ("b", -0.5)):
        strengths = {"strength_model": strength, "strength_clip": strength}
        model = Node("LoraLoader", model=model, clip=clip, lora_name=f"{name}.safetensors", **strengths)
        clip = model[1]
    return model, Node("CLIPSetLastLayer", clip=clip, stop_at_clip_layer=-2)


@torch.no_grad()
def test_a_picture_and_the_keys_give_ksamplers_teacher_with_loras_clip_skip_and_an_embedding(sd15, tmp_path):
    loader = Node("CheckpointLoaderSimple", ckpt_name="sd15.safetensors")
    graph = pipeline(*with_loras(loader, loader[1]), loader[2])
    expected = execute(graph.inputs["samples"])["samples"]
    from_picture = training_of(tmp_path, workflow=saved_png(tmp_path, graph))
    assert close(teachers_latent(from_picture), expected, 1e-3)

    keys = dict.fromkeys(("model", "text_encoder", "vae"), "part.safetensors")
    keys |= {"loras": {"a.safetensors": 0.8, "b.safetensors": -0.5}, "clip_skip": 2, "sizes": "32x32"}
    from_keys = training_of(tmp_path, **keys, guidance=2.5, negative_prompt="embedding:ugly, blurry")
    assert close(teachers_latent(from_keys), expected, 1e-3)
    assert from_picture.plan.files.loras == from_keys.plan.files.loras == keys["loras"]


@torch.no_grad()
def test_separate_loaders_a_merge_and_a_v_prediction_node(sd15, tmp_path):
    unet = Node("UNETLoader", unet_name="part.safetensors", weight_dtype="default")
    other = Node("LoraLoaderModelOnly", model=unet, lora_name="a.safetensors", strength_model=2.0)
    merged = Node("ModelMergeSimple", model1=unet, model2=other, ratio=0.3)
    model = Node("ModelSamplingDiscrete", model=merged, sampling="v_prediction", zsnr=True)
    clip = Node("CLIPLoader", clip_name="part.safetensors", type="stable_diffusion")
    graph = pipeline(model, clip, Node("VAELoader", vae_name="part.safetensors"))
    training = training_of(tmp_path, workflow=saved_png(tmp_path, graph))
    assert close(teachers_latent(training), execute(graph.inputs["samples"])["samples"], 1e-3)
    assert read_adapter_info(training.export(tmp_path)).prediction == "v with zero terminal SNR"


@torch.no_grad()
def test_a_controlnet_file(sd15, models, tmp_path):
    unet = tiny.UNET | {"model_channels": 320, "context_dim": 768, "num_heads": 8, "channel_mult": [1]}
    unet |= {"num_res_blocks": [1], "transformer_depth": [1], "transformer_depth_output": [1, 1]}
    save_file(tiny.control_net(unet).control_model.state_dict(), models / "controlnet/depth.safetensors")
    files = write_pair(tmp_path / "data", [".control"])
    keys = {"task": "depth", "control": "depth.safetensors", "data": str(tmp_path / "data"), "resolution": 64}
    training = training_of(tmp_path, model="sd15.safetensors", guidance=1, **keys)
    loader = Node("CheckpointLoaderSimple", ckpt_name="sd15.safetensors")
    sampler = pipeline(loader, loader[1], loader[2], cfg=1.0, side=64).inputs["samples"]
    sampler.inputs["positive"] = Node(
        "ControlNetApply", conditioning=sampler.inputs["positive"], image=files["control"], strength=1.0,
        control_net=Node("ControlNetLoader", control_net_name="depth.safetensors"),
    )  # fmt: skip
    assert close(teachers_latent(training), execute(sampler)["samples"], 1e-3)


def stand_in(kind, output, folder, **inputs):
    """A loader whose file would be gigabytes."""
    save_file({"unread": torch.zeros(1)}, folder / "unread.safetensors")
    node = Node(kind, **inputs)
    node.outputs = [output]
    return node


def assert_teacher_is_ksamplers(name, loader, clip, models, folder, monkeypatch):
    """With a LoRA from a file, which must make a difference. Rounding reaches 1e-4 at zero terminal SNR."""
    monkeypatch.setattr(ModelFiles, "load_vae", lambda _: tiny.Vae(name))
    vae = stand_in("VAELoader", None, models / "vae", vae_name="unread.safetensors")
    save_file(tiny.style_lora(execute(loader)), models / "loras/family.safetensors")
    styled = Node("LoraLoaderModelOnly", model=loader, lora_name="family.safetensors", strength_model=0.2)
    embeds = execute(loader).model.model_config.unet_config.get("guidance_embed")
    settings = {"cfg": 1.0 if embeds else 2.5, "side": tiny.side(name), "negative": "blurry"}
    graph = pipeline(styled, clip, vae, **settings)
    training = training_of(folder, workflow=saved_png(folder, graph), fp8_base=False, frames=1)
    assert type(training.base.model.model_config).__name__ == tiny.MODELS[name][0]
    latent = {"samples": torch.zeros(training.collate([1]).shape)}
    samplers = (pipeline(model, clip, vae, latent_image=latent, **settings) for model in (loader, styled))
    plain, expected = (execute(each.inputs["samples"])["samples"] for each in samplers)
    assert close(teachers_latent(training), expected, 1e-3)
    assert not close(plain, expected, 1e-2)


@pytest.mark.parametrize("name", small_files.SMALL)
@torch.no_grad()
def test_each_family_that_the_loaders_take_small_is_ksamplers_from_its_file(name, models, tmp_path, monkeypatch):
    if name in small_files.NEED_NEW_COMFYUI and not small_files.HEADS_ARE_DETECTED:
        pytest.skip("This ComfyUI builds Flux at its full width")
    if name == "sdxl_v":
        small_files.write(name, models / "checkpoints/family.safetensors")
        loader = Node("CheckpointLoaderSimple", ckpt_name="family.safetensors")
    else:
        small_files.write(name, models / "diffusion_models/family.safetensors")
        loader = Node("UNETLoader", unet_name="family.safetensors", weight_dtype="default")
    encoder = small_files.clip(name)
    monkeypatch.setattr(ModelFiles, "load_clip", lambda *_: encoder)
    clip = stand_in("CLIPLoader", encoder, models / "text_encoders", clip_name="unread.safetensors", type="sd3")
    assert_teacher_is_ksamplers(name, loader, clip, models, tmp_path, monkeypatch)
    assert isinstance(execute(loader).model.model_sampling, comfy.model_sampling.V_PREDICTION) == (name == "sdxl_v")


@torch.no_grad()
def test_two_text_encoder_files(sd15, models, tmp_path, monkeypatch):
    """Both are CLIP-L, the only small one, so the second shows whether they are read in the node's order."""
    weights = read_tensors(models / "text_encoders/part.safetensors")
    weights["text_model.final_layer_norm.weight"] *= -1
    save_file(weights, models / "text_encoders/other.safetensors")
    small_files.write("sd3", models / "diffusion_models/sd3.safetensors")
    loader = Node("UNETLoader", unet_name="sd3.safetensors", weight_dtype="default")
    clip = Node("DualCLIPLoader", clip_name1="part.safetensors", clip_name2="other.safetensors", type="sd3")
    assert_teacher_is_ksamplers("sd3", loader, clip, models, tmp_path, monkeypatch)


def small_sd3(path, without=(), **more):
    weights = tiny.build("sd3", num_blocks=1).model.diffusion_model.state_dict()
    save_file({f"model.diffusion_model.{k}": value for k, value in weights.items() if k not in without} | more, path)
    return str(path)


def test_an_incomplete_file_is_refused_and_a_quantised_text_encoder_is_not(tmp_path):
    with pytest.raises(FewStepError, match="is incomplete: it is one shard"):
        ModelFiles.find(small_sd3(tmp_path / "model-00001-of-00009.safetensors"))
    with pytest.raises(FewStepError, match="is incomplete: it lacks 1 weights, such as t_embedder.mlp.2.weight"):
        ModelFiles.find(small_sd3(tmp_path / "a.safetensors", ["t_embedder.mlp.2.weight"])).load_model()
    bundled = small_sd3(tmp_path / "b.safetensors", **{"text_encoders.t5xxl.transformer.scaled_fp8": torch.zeros(0)})
    assert ModelFiles.find(bundled).peek_family(for_training=True).name == "SD3"


@pytest.mark.parametrize(
    ("name", "node", "shift"),
    [("sd3", "ModelSamplingSD3", 3.1), ("qwen", "ModelSamplingAuraFlow", 3.1), ("chroma", "ModelSamplingAuraFlow", 1)],
)
def test_the_adapter_brings_the_schedule_of_a_shift_node_or_the_key(name, node, shift, tmp_path, monkeypatch):
    monkeypatch.setattr(ModelFiles, "find", lambda *_: tiny.Files(name))
    graph = on_demo(Node(node, model=Node("FewStepDemoLoader"), shift=shift), side=64)
    for keys in ({"workflow": saved_png(tmp_path, graph)}, {"model": "a", "shift": shift, "resolution": 64}):
        training = training_of(tmp_path, **keys)
        patched = apply_adapter(tiny.build(name), training.export(tmp_path), 1, "shortcut")
        for sampling in (training.base.model.model_sampling, patched.get_model_object("model_sampling")):
            assert sampling.percent_to_sigma(0.25) == pytest.approx(shift * 0.75 / (0.25 + shift * 0.75))


def test_flux_takes_its_guidance_and_size_from_a_custom_sampler(tmp_path, monkeypatch):
    monkeypatch.setattr(ModelFiles, "find", lambda *_: tiny.Files("flux"))
    loader = Node("FewStepDemoLoader")
    guided = Node("FluxGuidance", conditioning=Node("CLIPTextEncode", clip=loader[1], text="a"), guidance=6.5)
    latent = Node("EmptySD3LatentImage", width=Node("PrimitiveInt", value=832), height=1216)
    guider = Node("BasicGuider", model=loader, conditioning=guided)
    picture = saved_png(tmp_path, Node("SamplerCustomAdvanced", guider=guider, latent_image=latent))
    plan = plan_run(config(tmp_path, workflow=picture))
    assert (plan.usual_guidance, plan.config.guidance, plan.config.sizes) == (6.5, (2, 6.5), ((832, 1216),))
    with pytest.raises(FewStepError, match="negative_prompt: has no effect on Flux dev"):
        plan_run(config(tmp_path, workflow=picture, negative_prompt="ugly"))


def styled(name, strength=1.0):
    return Node("LoraLoaderModelOnly", model=Node("FewStepDemoLoader"), lora_name=name, strength_model=strength)


def test_power_lora_loader(models, tmp_path):
    rows = {"lora_1": {"on": True, "lora": "demo_style.safetensors", "strength": 0.5}}
    rows["lora_2"] = {"on": False, "lora": "absent.safetensors", "strength": 1}
    graph = on_demo(Node("Power Lora Loader (rgthree)", model=Node("FewStepDemoLoader"), **rows))
    assert plan_run(config(tmp_path, workflow=saved_png(tmp_path, graph))).files.loras == {
        "demo_style.safetensors": 0.5
    }


LOOP = on_demo(styled("demo_style.safetensors")).graph()
LOOP["1"]["inputs"]["model"] = ["1", 0]
UNFIT = {
    r"FreeU \(node 1\) cannot be part of a teacher": on_demo(Node("FreeU", model=Node("FewStepDemoLoader"))),
    "ModelSave .* cannot be part": on_demo(Node("ModelSave", model=Node("FewStepDemoLoader"))),
    "UnetLoaderGGUF .* absent.gguf is not in": on_demo(Node("UnetLoaderGGUF", unet_name="absent.gguf")),
    "ControlNetApply .* changes the prompt": on_demo(positive=Node("ControlNetApply")),
    "ModelSamplingSD3 .* needs a shift above 0": on_demo(Node("ModelSamplingSD3", model=styled("a"), shift=0)),
    "Random .* computes the cfg": on_demo(cfg=Node("Random")),
    "KSampler .* has no valid cfg": on_demo(cfg=math.nan),
    "samples with FancySampler": Node("FancySampler", model=Node("FewStepDemoLoader")),
    "samples another model": Node("Both", a=on_demo(), b=on_demo(styled("demo_style.safetensors"))),
    "is in a loop": LOOP,
    "holds no graph that ComfyUI ran": {"nodes": []},
    "is not in ComfyUI's models/loras": on_demo(styled(str(demo.WEIGHTS))),
    r"\.\./vae/x.safetensors is not in": on_demo(styled("../vae/x.safetensors")),
}


@pytest.mark.parametrize("message", UNFIT)
def test_a_graph_that_cannot_be_honoured_is_refused_by_name(message, models, tmp_path):
    shutil.copy(models / "loras/demo_style.safetensors", models / "vae/x.safetensors")
    with pytest.raises(FewStepError, match=message):
        plan_run(config(tmp_path, workflow=saved_png(tmp_path, UNFIT[message])))


def test_a_lora_of_another_family_is_refused(models, tmp_path):
    save_file(tiny.style_lora(tiny.build("sd15")), tmp_path / "sd15.safetensors")
    with pytest.raises(FewStepError, match="sd15.safetensors fits no layer"):
        training_of(tmp_path, model="demo", loras=str(tmp_path / "sd15.safetensors"))


def test_a_style_lora_shows_in_the_students_pictures(models, tmp_path, caplog):
    # Raises one row of pixels in each pair and lowers the other, which draws stripes.
    style = {"diffusion_model.final_layer.linear.diff_b": torch.tensor([-1.0, -1, 1, 1]).repeat(4)}
    save_file(style, models / "loras/stripes.safetensors")
    keys = {"steps": 20, "batch_size": 8, "teacher_steps": 8, "adversarial": 0, "dmd": 0, "save_every": 20}
    keys |= {"output": str(tmp_path / "run"), "loras": {"stripes.safetensors": 0.5}, "preview_every": 100}
    assert run.train(build_config(QUICK | keys | {"guidance": 2}))
    assert "prediction type flow; shift 1; LoRAs: stripes.safetensors at 0.5" in caplog.text
    assert [path.name for path in (tmp_path / "run/previews").iterdir()] == ["0000000.png"]

    def stripes(name, *options):
        common = ["sample", "--prompt", "bag", "--count", "4", "--output", str(tmp_path / name)]
        sample(build_parser().parse_args([*common, *options]))
        pixels = np.stack([Image.open(path) for path in (tmp_path / name).iterdir()]).astype(float)
        return (pixels[:, ::8] - pixels[:, 4::8]).mean()

    lora, adapter = ("--lora", "stripes.safetensors=0.5"), str(tmp_path / "run/adapter.safetensors")
    student, plain, own = stripes("a", *lora, "--adapter", adapter), stripes("b"), stripes("c", *lora)
    assert own > abs(plain) + 15
    assert student == pytest.approx(own, rel=0.3)
    saved = json.loads(Image.open(tmp_path / "a/00003.png").info["fewstep"])
    wanted = {"loras": {"stripes.safetensors": 0.5}, "prompt": "bag", "steps": 4, "batch_index": 3, "seed": 0}
    assert saved.items() >= wanted.items() and str(tmp_path) not in str(saved)


class GaussianTeacher:
    """The exact network for data of a given spread, with its output read as the right or the wrong type."""

    device = torch.device("cpu")

    def __init__(self, spread, trained, read):
        self.spread, self.trained, self.read = spread, trained, read

    def velocity(self, role, x, level, conditions):
        sigma = per_row(level / (1 - level), x)
        scaled = x * (1 + sigma)
        data = scaled * self.spread**2 / (self.spread**2 + sigma**2)
        skip = {"eps": (1, sigma), "v": (1 / (1 + sigma**2), sigma / (1 + sigma**2) ** 0.5)}
        output = (skip[self.trained][0] * scaled - data) / skip[self.trained][1]
        return data_to_velocity(x, skip[self.read][0] * scaled - skip[self.read][1] * output, level)


@pytest.mark.parametrize("spread", [0.1, 0.5])
def test_the_check_tells_a_misread_prediction_type(spread):
    batch = Batch([None], (1, 4, 16, 16), None)
    for kind, other in (("eps", "v"), ("v", "eps")):
        require_denoises(GaussianTeacher(spread, kind, kind), batch, kind)
        with pytest.raises(FewStepError, match=f"does not denoise.* prediction type {other}"):
            require_denoises(GaussianTeacher(spread, kind, other), batch, other)


def test_the_real_teacher_passes_the_check_unless_it_is_misread(tmp_path):
    try:
        ModelFiles.find("cifar10")
    except FewStepError as error:
        pytest.skip(str(error))
    training = training_of(tmp_path, model="cifar10", data=None)
    run.check_teacher(training)
    own = training.base.model.model_sampling
    own.__class__ = type("Misread", (comfy.model_sampling.V_PREDICTION, type(own)), {})
    with pytest.raises(FewStepError, match="does not denoise"):
        run.check_teacher(training)


@pytest.mark.parametrize("name", ["sd15", "flux", "wan"])
def test_random_weights_fail_the_check(name, make_training):
    with pytest.raises(FewStepError, match="does not denoise"):
        run.check_teacher(make_training(name))


def test_a_wrecked_teacher_stops_the_run_before_step_1(models, tmp_path):
    with pytest.raises(FewStepError, match="does not denoise"):
        run.train(config(tmp_path, model="demo", loras={"demo_style.safetensors": 30}))
    assert not (tmp_path / "run/state.safetensors").exists()


def test_lumina_reads_the_system_prompt_of_its_own_node():
    class Echo:
        tokenize = encode_from_tokens_scheduled = staticmethod(str)

    expected = CLIPTextEncodeLumina2.execute(Echo, "a fox", "superior")[0]
    assert encode_prompt(Echo, family_named("Lumina2"), "a fox") == expected
    assert encode_prompt(Echo, family_named("Lumina2"), expected) == expected
    assert encode_prompt(Echo, family_named("ZImage"), "a fox") == "a fox"


@pytest.mark.parametrize(
    ("kind", "name", "guidance", "task"),
    [
        ("ZImage", "z_image_bf16", 4, None),
        ("ZImage", "z_image_Turbo_bf16", 1, None),
        ("Flux2", "flux-2-klein-4b", 1, None),
        ("Flux2", "flux-2-klein-base-4b", 4, None),
        ("QwenImage", "qwen_image_edit_2509_bf16", 3, "edit"),
        ("Flux", "flux1-kontext-dev", 2.5, "edit"),
    ],
)
def test_releases_of_one_shape_are_told_by_name(kind, name, guidance, task):
    family = family_of_file(
        type(kind, (), {"unet_config": {}, "supported_inference_dtypes": []})(), f"{name}.safetensors"
    )
    assert (family.usual_guidance, family.defaults.get("task")) == (guidance, task)


def test_wan_models_that_are_not_whole_text_to_video_ones_are_refused(make_training, monkeypatch):
    with pytest.raises(FewStepError, match="takes 36 channels, so it is an image-to-video"):
        make_training("wan_i2v")
    monkeypatch.setattr(tiny.Files, "model", Path("wan2.2_t2v_high_noise_14B_fp16.safetensors"))
    with pytest.raises(FewStepError, match="one expert of two"):
        make_training("wan")


@pytest.mark.parametrize(
    ("name", "keys", "saved"),
    [
        ("z_image", {}, {"guidance": [1.0, 1.0]}),
        ("qwen_edit_2509", {"shift": 3.1}, {"task": "text", "shift": 3.1}),
        ("flux", {"negative_prompt": "ugly"}, {"negative_prompt": "ugly"}),
    ],
)
def test_a_saved_run_keeps_the_meaning_that_its_keys_had(name, keys, saved, make_training, tmp_path):
    header = json.dumps({"format_version": 1, "identity": saved | {"steps": 2}})
    save_file({"step": torch.tensor(1)}, tmp_path / "state.safetensors", {"fewstep_run": header})
    training = make_training(name, **keys)
    assert (training.plan.config.flat() | run.identity_of(training.base)).items() >= saved.items()


def test_a_negative_prompt_at_guidance_1_is_refused(make_training):
    with pytest.raises(FewStepError, match="negative_prompt: has no effect at guidance 1"):
        make_training("sd3", guidance=1, negative_prompt="ugly")


def test_only_what_the_run_reads_is_encoded(tmp_path, monkeypatch):
    monkeypatch.setattr(ModelFiles, "find", lambda *_: tiny.Files("sd3"))
    (tmp_path / "many.txt").write_text("\n".join(f"prompt {number}" for number in range(500)))
    encoded, encode = [], tiny.Clip.encode_from_tokens
    monkeypatch.setattr(tiny.Clip, "encode_from_tokens", lambda *args: encoded.append(args) or encode(*args))
    keys = {"steps": 3, "accumulation": 2, "report_samples": 0, "teacher_steps": 2, "sizes": ["32x48", "48x32"]}
    assert run.train(config(tmp_path, model="a", data=str(tmp_path / "many.txt"), check_teacher=False, **keys))
    assert len(encoded) <= 3 * 2 + 4 + 1
