"""The trainer's teacher against KSampler, from real files through ComfyUI's own loaders, as a graph and as keys."""

import json
from types import SimpleNamespace

import comfy.controlnet
import comfy.sd
import folder_paths
import pytest
import small_files
import tiny
import torch
from comfy_api.latest import InputImpl, io, ui
from comfy_api.util import VideoComponents
from comfy_extras.nodes_lumina2 import CLIPTextEncodeLumina2
from data_folders import write_pair
from fewstep.adapter_file import read_adapter_info
from fewstep.errors import FewStepError
from fewstep.files import read_tensors
from fewstep.host.sampling.adapters import apply_adapter
from fewstep.run.setup.plan import plan_run
from fewstep.training.config_file import build_config
from graphs import ksampler, saved_png, saving, stock_result, teachers_result, text
from harness import Node
from safetensors.torch import save_file
from support import close, exported, in_trainer, sweep

import nodes as stock

NEGATIVE = "embedding:ugly, blurry"
PARTS = dict.fromkeys(("model", "text_encoder", "vae"), "part.safetensors")
STYLE = {"loras": {"a.safetensors": 0.8, "b.safetensors": -0.5}, "clip_skip": 2}


@pytest.fixture(scope="module")
def real_sd15(models):
    """A checkpoint, its parts as files of their own, two LoRAs that also change CLIP, and an embedding."""
    weights = read_tensors(tiny.write_sd15_checkpoint(models / "checkpoints/real.safetensors"))
    parts = {"diffusion_models": "model.diffusion_model.", "text_encoders": "cond_stage_model.transformer."}
    for kind, prefix in (parts | {"vae": "first_stage_model."}).items():
        part = {name.removeprefix(prefix): value for name, value in weights.items() if name.startswith(prefix)}
        save_file(part, models / kind / "part.safetensors")
    model = comfy.sd.load_diffusion_model(str(models / "diffusion_models/part.safetensors"))
    generator = torch.Generator().manual_seed(0)
    for seed, name in enumerate("ab"):
        layer = "lora_te_text_model_encoder_layers_0_mlp_fc1"
        on_clip = {f"{layer}.lora_down.weight": (2, 768), f"{layer}.lora_up.weight": (3072, 2)}
        lora = {key: 0.3 * value for key, value in tiny.style_lora(model, seed).items()}
        lora |= {key: 0.3 * torch.randn(shape, generator=generator) for key, shape in on_clip.items()}
        save_file(lora, models / f"loras/{name}.safetensors")
    save_file({"emb_params": torch.randn(2, 768, generator=generator)}, models / "embeddings/ugly.safetensors")
    return checkpoint("real")


@pytest.fixture
def train_on(models, open_training, tmp_path):
    """On a sampler and its VAE as `workflow`, or on keys alone."""
    (tmp_path / "bag.txt").write_text("bag")

    def train(*graph, **keys):
        usual = {"workflow": saved_png(tmp_path, saving(*graph))} if graph else {}
        return open_training(**usual | {"data": str(tmp_path / "bag.txt"), "rank": 1} | keys)

    return train


def checkpoint(name):
    return Node("CheckpointLoaderSimple", ckpt_name=f"{name}.safetensors")


def unet(name):
    return Node("UNETLoader", unet_name=f"{name}.safetensors", weight_dtype="default")


def styled_sampler(loader):
    model, clip = loader, loader[1]
    for name, strength in STYLE["loras"].items():
        model = Node(
            "LoraLoader", model=model, clip=clip, lora_name=name, strength_model=strength, strength_clip=strength
        )
        clip = model[1]
    return ksampler(model, Node("CLIPSetLastLayer", clip=clip, stop_at_clip_layer=-2), 32, NEGATIVE, steps=2)


@pytest.fixture(scope="module")
def styled_result(real_sd15):
    return stock_result(styled_sampler(real_sd15))


@pytest.mark.slow
@pytest.mark.parametrize("given", ["keys", "a picture", "keys beside a picture"])
def test_loras_clip_skip_and_an_embedding_give_ksamplers_teacher(given, real_sd15, styled_result, train_on):
    if given == "keys":
        training = train_on(**PARTS, **STYLE, sizes="32x32", guidance=2.5, negative_prompt=NEGATIVE)
    elif given == "a picture":
        training = train_on(styled_sampler(real_sd15), real_sd15[2])
    else:
        # These two files are not on this machine, and the keys take their place.
        clip, vae = (
            Node("CLIPLoader", clip_name="gone.sft", type="stable_diffusion"),
            Node("VAELoader", vae_name="gone.sft"),
        )
        training = train_on(ksampler(real_sd15, clip, 32, NEGATIVE), vae, **PARTS | STYLE | {"model": None})
    assert close(in_trainer(training, "teacher", 2, 2.5), styled_result, 1e-3)
    assert training.plan.teacher.loras == STYLE["loras"]


@pytest.mark.slow
def test_separate_loaders_a_merge_and_a_v_prediction_node(real_sd15, train_on, tmp_path):
    other = Node("LoraLoaderModelOnly", model=unet("part"), lora_name="a.safetensors", strength_model=2.0)
    merged = Node("ModelMergeSimple", model1=unet("part"), model2=other, ratio=0.3)
    model = Node("ModelSamplingDiscrete", model=merged, sampling="v_prediction", zsnr=True)
    sampler = ksampler(model, Node("CLIPLoader", clip_name="part.safetensors", type="stable_diffusion"), 32, steps=2)
    training = train_on(sampler, Node("VAELoader", vae_name="part.safetensors"))
    assert close(teachers_result(training), stock_result(sampler), 1e-3)
    assert read_adapter_info(exported(training, tmp_path)).prediction == "v with zero terminal SNR"


@pytest.mark.slow
def test_a_controlnet_file(real_sd15, train_on, models, tmp_path, monkeypatch):
    settings = tiny.UNET | {"model_channels": 320, "context_dim": 768, "num_heads": 8, "channel_mult": [1]}
    settings |= {"num_res_blocks": [1], "transformer_depth": [1], "transformer_depth_output": [1, 1]}
    save_file(tiny.control_net(settings).control_model.state_dict(), models / "controlnet/depth.safetensors")
    write_pair(tmp_path / "data", [".control"])
    keys = {"task": "depth", "control": "depth.safetensors", "data": str(tmp_path / "data"), "resolution": 64}
    training = train_on(model="real.safetensors", guidance=1, **keys)
    monkeypatch.setattr(folder_paths, "input_directory", str(tmp_path / "data"))
    positive = Node(
        "ControlNetApply", conditioning=text(real_sd15[1], "bag"), image=Node("LoadImage", image="a.control.png"),
        control_net=Node("ControlNetLoader", control_net_name="depth.safetensors"), strength=1.0,
    )  # fmt: skip
    expected = stock_result(ksampler(real_sd15, real_sd15[1], positive=positive, cfg=1.0, steps=2))
    assert close(in_trainer(training, "teacher", 2, 1), expected, 1e-3)


@pytest.mark.parametrize("name", sweep(small_files.SMALL, "sd3", "wan"))
def test_each_family_that_the_loaders_take_small_is_ksamplers_from_its_file(
    name, train_on, models, tmp_path, monkeypatch
):
    """With a LoRA from a file, which must make a difference. Rounding reaches 1e-4 at zero terminal SNR."""
    if name in small_files.NEED_NEW_COMFYUI and not small_files.HEADS_ARE_DETECTED:
        pytest.skip("This ComfyUI builds Flux at its full width")
    model = small_files.write(name, models / "checkpoints/family.safetensors")
    save_file(tiny.style_lora(model), models / "loras/family.safetensors")
    keys = small_files.stand_in_encoders(name, models, monkeypatch, small_files.SMALL[name][1:])
    keys |= {"model": "family.safetensors", "loras": {"family.safetensors": 0.2}, "frames": 1}
    embeds = name in ("flux", "flux2")
    training = train_on(**keys, resolution=tiny.side(name), guidance=3.5, negative_prompt=None if embeds else "blurry")
    assert type(training.net.model.model_config).__name__ == tiny.MODELS[name][0]
    assert read_adapter_info(exported(training, tmp_path)).prediction.startswith("v with") == (name == "sdxl_v")
    ours = in_trainer(training, "teacher", 1, 3.5)

    clip = Node("CLIPLoader", clip_name=keys["text_encoder"], type="sd3")
    monkeypatch.setattr(stock.EmptyLatentImage, "generate", lambda *_, **__: ({"samples": 0 * ours},))
    styled = Node("LoraLoaderModelOnly", model=checkpoint("family"), lora_name="family.safetensors", strength_model=0.2)
    for model, is_teacher in ((styled, True), (checkpoint("family"), False)):
        expected = stock_result(ksampler(model, clip, cfg=1.0 if embeds else 3.5, steps=1))
        assert close(ours, expected, 1e-3 if is_teacher else 1e-2) == is_teacher


@pytest.mark.slow
def test_two_text_encoder_files(real_sd15, train_on, models, monkeypatch):
    """Both are CLIP-L, the only small one, so the second shows whether they are read in the node's order."""
    weights = read_tensors(models / "text_encoders/part.safetensors")
    weights["text_model.final_layer_norm.weight"] *= -1
    save_file(weights, models / "text_encoders/other.safetensors")
    small_files.write("sd3", models / "diffusion_models/small.safetensors")
    monkeypatch.setattr(stock.VAELoader, "load_vae", lambda *_, **__: (tiny.Vae("sd3"),))
    names = ["part.safetensors", "other.safetensors"]
    training = train_on(model="small.safetensors", text_encoder=names, vae="part.safetensors", resolution=64)
    clip = Node("DualCLIPLoader", clip_name1=names[0], clip_name2=names[1], type="sd3")
    expected = stock_result(ksampler(unet("small"), clip, negative="", steps=2))
    assert close(in_trainer(training, "teacher", 2, 2.5), expected, 1e-3)


def small_sd3(path, without=(), **more):
    weights = tiny.build("sd3", num_blocks=1).model.diffusion_model.state_dict()
    save_file({key: value for key, value in weights.items() if key not in without} | more, path)
    return str(path)


def test_a_file_that_is_not_a_whole_model_is_refused(train_on, models, tmp_path, monkeypatch):
    keys = small_files.stand_in_encoders("sd3", models, monkeypatch) | {"resolution": 64}
    save_file(tiny.style_lora(tiny.build("sd3")), tmp_path / "lora.safetensors")
    (tmp_path / "a.ckpt").write_bytes(b"never unpickled")
    lacking = small_sd3(models / "diffusion_models/lacking.safetensors", ["t_embedder.mlp.2.weight"])
    for message, path in {
        "is incomplete: it is one shard": small_sd3(tmp_path / "model-00001-of-00009.safetensors"),
        "lacks 1 weights, such as t_embedder.mlp.2.weight": lacking,
        "is a LoRA. Choose the checkpoint": tmp_path / "lora.safetensors",
        "Pickled formats are never opened": tmp_path / "a.ckpt",
        "is not a file, nor in ComfyUI's models/checkpoints": "absent.safetensors",
    }.items():
        with pytest.raises(FewStepError, match=message):
            train_on(model=str(path), **keys)
    with pytest.raises(FewStepError, match='"UNETLoader".*lacks 1 weights'):
        train_on(ksampler(unet("lacking"), checkpoint("sd3")[1]), checkpoint("sd3")[2])
    whole = small_sd3(tmp_path / "whole.safetensors")
    for key in ("text_encoder", "vae"):
        with pytest.raises(FewStepError, match=f"{key}: .*none"):
            train_on(model=whole, **keys | {key: None})
    assert train_on(model=whole, **keys).plan.teacher.family.name == "SD3"


def test_a_checkpoints_quantised_text_encoder_does_not_make_its_model_quantised(
    train_on, models, tmp_path, monkeypatch
):
    weights = tiny.build("sd3", num_blocks=1).model.diffusion_model.state_dict()
    weights = {f"model.diffusion_model.{key}": value for key, value in weights.items()}
    save_file(weights | {"text_encoders.t5xxl.transformer.scaled_fp8": torch.zeros(0)}, tmp_path / "all.safetensors")
    keys = small_files.stand_in_encoders("sd3", models, monkeypatch) | {"resolution": 64}
    training = train_on(model=str(tmp_path / "all.safetensors"), **keys)
    assert read_adapter_info(exported(training, tmp_path)).base_format == "float32"


@pytest.mark.parametrize(
    ("name", "node", "shift"),
    [("sd3", "ModelSamplingSD3", 3.1), ("qwen", "ModelSamplingAuraFlow", 3.1), ("chroma", "ModelSamplingAuraFlow", 1)],
)
def test_the_adapter_brings_the_schedule_of_a_shift_node_or_the_key(name, node, shift, train_on, tmp_path):
    loader = checkpoint(name)
    for training in (
        train_on(ksampler(Node(node, model=loader, shift=shift), loader[1]), loader[2]),
        train_on(ksampler(Node(node, model=loader, shift=7), loader[1]), loader[2], shift=shift),
        train_on(model=f"{name}.safetensors", shift=shift, resolution=64),
    ):
        patched = apply_adapter(tiny.build(name), exported(training, tmp_path), 1, "shortcut")
        for sampling in (training.net.model.model_sampling, patched.get_model_object("model_sampling")):
            assert sampling.percent_to_sigma(0.25) == pytest.approx(shift * 0.75 / (0.25 + shift * 0.75))


def test_flux_takes_its_guidance_and_size_from_a_custom_sampler(train_on):
    loader = checkpoint("flux")
    guided = Node("FluxGuidance", conditioning=text(loader[1], "bag"), guidance=6.5)
    sampler = Node(
        "SamplerCustomAdvanced", noise=Node("RandomNoise", noise_seed=0),
        guider=Node("BasicGuider", model=loader, conditioning=guided),
        sampler=Node("KSamplerSelect", sampler_name="euler"),
        sigmas=Node("BasicScheduler", model=loader, scheduler="simple", steps=12, denoise=1.0),
        latent_image=Node("EmptySD3LatentImage", width=Node("PrimitiveInt", value=48), height=80, batch_size=1),
    )  # fmt: skip
    training = train_on(sampler, loader[2])
    plan = training.plan
    assert (plan.usual_guidance, plan.config.guidance, plan.config.sizes) == (6.5, (2, 6.5), ((48, 80),))
    assert close(teachers_result(training), stock_result(sampler), 1e-3)
    with pytest.raises(FewStepError, match="negative_prompt: this graph reads none"):
        train_on(sampler, loader[2], negative_prompt="ugly")
    with pytest.raises(FewStepError, match="negative_prompt: has no effect on Flux dev"):
        train_on(model="flux.safetensors", negative_prompt="ugly", resolution=64)


@pytest.mark.parametrize(
    ("name", "task"), [("sd15", "canny"), ("sd3", "inpaint"), ("inpaint", "inpaint"), ("flux", "edit")]
)
def test_a_task_beside_a_text_to_image_graph_is_that_task_on_its_files(name, task, train_on, tmp_path, monkeypatch):
    write_pair(tmp_path / "data", [".mask"])
    monkeypatch.setattr(comfy.controlnet, "load_controlnet", lambda *_: tiny.control_net())
    keys = {"task": task, "data": str(tmp_path / "data"), "guidance": 2.5}
    keys |= {"control": str(tiny.write_stand_in("sd20", tmp_path))} if task == "canny" else {}
    loader = checkpoint(name)
    beside = train_on(ksampler(loader, loader[1], negative="", cfg=1.0 if name == "flux" else 2.5), loader[2], **keys)
    alone = train_on(model=f"{name}.safetensors", resolution=64, **keys)
    assert close(*(in_trainer(training, "teacher", 2, 2.5) for training in (beside, alone)), 1e-5)
    assert read_adapter_info(exported(beside, tmp_path)).task == task


def test_task_text_beside_an_edit_graph_keeps_its_own_picture_unless_that_is_skipped(train_on, tmp_path, monkeypatch):
    write_pair(tmp_path / "input", [])
    monkeypatch.setattr(folder_paths, "input_directory", str(tmp_path / "input"))
    loader = checkpoint("flux")

    def edit(picture):
        latent = Node("VAEEncode", pixels=Node("LoadImage", image=picture), vae=loader[2])
        positive = Node("ReferenceLatent", conditioning=text(loader[1], "bag"), latent=latent)
        return ksampler(loader, loader[1], positive=positive, cfg=1.0)

    assert close(teachers_result(train_on(edit("a.png"), loader[2], task="text")), stock_result(edit("a.png")), 1e-3)
    with pytest.raises(FewStepError, match="task: with text, the graph needs its own picture"):
        train_on(edit("gone.png"), loader[2], task="text")
    plain = train_on(edit("gone.png"), loader[2], task="text", skip="ReferenceLatent")
    assert close(teachers_result(plain), stock_result(ksampler(loader, loader[1], cfg=1.0)), 1e-3)
    with pytest.raises(FewStepError, match="control: this graph has no wire"):
        train_on(edit("a.png"), loader[2], task="canny", control=str(tiny.write_stand_in("sd20", tmp_path)))


def test_frames_beside_a_graph_replace_its_length(train_on):
    loader = checkpoint("wan")
    video = Node("EmptyHunyuanLatentVideo", width=32, height=32, length=9, batch_size=1)
    graph = ksampler(loader, loader[1], latent_image=video), loader[2]
    assert [train_on(*graph, frames=frames).collate([1]).shape[2] for frames in (None, 5, 1)] == [3, 2, 1]
    picture = ksampler(loader, loader[1], side=32), loader[2]
    assert [train_on(*picture, frames=frames).collate([1]).shape[2] for frames in (None, 5)] == [1, 2]
    with pytest.raises(FewStepError, match="frames: this is not a video model"):
        train_on(ksampler(checkpoint("sd3"), checkpoint("sd3")[1]), checkpoint("sd3")[2], frames=5)


def test_a_lora_key_of_another_family_is_refused(train_on, tmp_path):
    save_file(tiny.style_lora(tiny.build("sd15")), tmp_path / "sd15.safetensors")
    with pytest.raises(FewStepError, match="sd15.safetensors fits no layer"):
        train_on(model="demo", loras=str(tmp_path / "sd15.safetensors"))


def test_lumina_reads_the_system_prompt_of_its_own_node(train_on, monkeypatch):
    read, tokenize = [], tiny.Clip.tokenize
    monkeypatch.setattr(tiny.Clip, "tokenize", lambda clip, words: read.append(words) or tokenize(clip, words))
    CLIPTextEncodeLumina2.execute(tiny.Clip(), "bag", "superior")
    expected = read.pop()
    for name, words in (("lumina2", expected), ("z_image", "bag")):
        train_on(model=f"{name}.safetensors", resolution=64)
        assert [each for each in read if "bag" in each] == [words]
        read.clear()


@pytest.mark.parametrize(
    ("name", "file", "guidance", "task"),
    [
        ("z_image", "z_image_bf16", 4, "text"),
        ("z_image", "z_image_Turbo_bf16", 1, "text"),
        ("klein", "flux-2-klein-4b", 1, "text"),
        ("klein", "flux-2-klein-base-4b", 4, "text"),
        ("qwen", "qwen_image_edit_2509_bf16", 3, "edit"),
        ("flux", "flux1-kontext-dev", 2.5, "edit"),
    ],
)
def test_releases_of_one_shape_are_told_by_name(name, file, guidance, task, open_training, tmp_path):
    path = tiny.write_stand_in(name, tmp_path).rename(tmp_path / f"{file}.safetensors")
    plan = plan_run(build_config({"method": "shortcut", "model": str(path), "output": str(tmp_path), "resolution": 64}))
    assert (plan.usual_guidance, plan.config.task) == (guidance, task)


def test_a_model_that_files_alone_do_not_describe_asks_for_its_graph(make_training, train_on, tmp_path):
    with pytest.raises(FewStepError, match="it starts from a picture.* Give workflow"):
        make_training("wan_i2v")
    path = tiny.write_stand_in("wan", tmp_path).rename(tmp_path / "wan2.2_t2v_high_noise_14B_fp16.safetensors")
    with pytest.raises(FewStepError, match="one expert of two.* Give workflow"):
        train_on(model=str(path), resolution=64)


@pytest.mark.parametrize(
    ("name", "keys", "saved"),
    [
        ("z_image", {}, {"guidance": [1.0, 1.0]}),
        ("qwen_edit_2509", {"shift": 3.1}, {"task": "text", "shift": 3.1}),
        ("flux", {"negative_prompt": "ugly"}, {"negative_prompt": "ugly"}),
    ],
)
def test_a_saved_run_keeps_the_meaning_that_its_keys_had(name, keys, saved, open_training, tmp_path):
    header = json.dumps({"format_version": 1, "identity": saved | {"steps": 2}})
    save_file({"step": torch.tensor(1)}, tmp_path / "state.safetensors", {"fewstep_run": header})
    usual = {"method": "shortcut", "model": str(tiny.write_stand_in(name, tmp_path)), "output": str(tmp_path)}
    plan = plan_run(build_config(usual | {"resolution": 64} | keys))
    assert (plan.config.flat() | plan.identity).items() >= saved.items()


def test_a_negative_prompt_at_guidance_1_is_refused(make_training):
    with pytest.raises(FewStepError, match="negative_prompt: has no effect at guidance 1"):
        make_training("sd3", guidance=1, negative_prompt="ugly")


@pytest.mark.parametrize("kind", ["webp", "mp4"])
def test_comfyuis_animations_are_workflows_too(kind, open_training, models, tmp_path, monkeypatch):
    sampler = ksampler(checkpoint("sd3"), checkpoint("sd3")[1], cfg=3.0)
    graph, frames = saving(sampler, checkpoint("sd3")[2]).graph(), torch.rand(3, 32, 32, 3)
    monkeypatch.setattr(folder_paths, "output_directory", str(tmp_path))
    if kind == "webp":
        node = SimpleNamespace(hidden=SimpleNamespace(prompt=graph, extra_pnginfo=None))
        ui.ImageSaveHelper.save_animated_webp(frames, "a", io.FolderType.output, node, 6, False, 80, 0)
    else:
        video = InputImpl.VideoFromComponents(VideoComponents(images=frames, frame_rate=8))
        video.save_to(str(tmp_path / "a.mp4"), metadata={"prompt": graph})
    training = open_training(workflow=str(next(tmp_path.glob(f"*.{kind}"))))
    assert close(teachers_result(training, item=2), stock_result(sampler), 1e-3)
