"""The released Flash adapters are diffusers and PEFT files, so diffusers judges how we read and sample them."""

import json

import comfy.sd
import comfy.utils
import diffusers
import folder_paths
import peft
import pytest
import tiny
import torch
from fewstep.adapter_file import AdapterInfo, read_adapter_info, write_adapter
from fewstep.cli.main import _export, build_parser
from fewstep.errors import FewStepError
from fewstep.host.models.families import family_of
from fewstep.host.sampling import passes
from fewstep.host.sampling.adapters import apply_adapter, loaded_adapter
from fewstep.host.sampling.elsewhere import plain_lora_steps
from fewstep.host.sampling.export import export_adapter
from fewstep.host.sampling.own_samplers import plan_for, run_sampler
from fewstep.samplers.noise import Stream
from fewstep.training.generate import generate
from harness import COMFYUI
from random_adapters import LOWERED
from safetensors.torch import load_file, save_file
from support import close, exported, jumble, prompt, stock_noise, through_nodes

ATTENTION = ["to_k", "to_q", "to_v", "to_out.0"]
DIT_TARGETS = [*ATTENTION, "proj_in", "proj_out", "ff.net.0.proj", "ff.net.2", "proj", "linear", "linear_1", "linear_2"]
UNET = {
    "block_out_channels": (32, 64),
    "layers_per_block": 1,
    "cross_attention_dim": tiny.TEXT,
    "attention_head_dim": 2,
}
CROSS_DOWN, CROSS_UP = "CrossAttnDownBlock2D", "CrossAttnUpBlock2D"


def twins(name):
    """A diffusers model, and a ComfyUI model with the same weights."""
    ours = tiny.build(name)
    config = ours.model.model_config.unet_config
    if name == "sd15":
        theirs = diffusers.UNet2DConditionModel(
            **UNET, down_block_types=[CROSS_DOWN] * 2, up_block_types=[CROSS_UP] * 2
        )
        names = comfy.utils.unet_to_diffusers(config)
    elif name == "sdxl":
        theirs = diffusers.UNet2DConditionModel(
            **UNET, down_block_types=["DownBlock2D", CROSS_DOWN], up_block_types=[CROSS_UP, "UpBlock2D"],
            transformer_layers_per_block=(1, 2), use_linear_projection=True, addition_embed_type="text_time",
            addition_time_embed_dim=256, projection_class_embeddings_input_dim=config["adm_in_channels"],
        )  # fmt: skip
        names = comfy.utils.unet_to_diffusers(config)
    elif name == "sd3":
        ours = tiny.build(name, depth=2, context_embedder_config={
            "target": "torch.nn.Linear", "params": {"in_features": tiny.TEXT, "out_features": 128}
        })  # fmt: skip
        theirs = diffusers.SD3Transformer2DModel(
            num_layers=2, num_attention_heads=2, joint_attention_dim=tiny.TEXT, caption_projection_dim=128,
            pooled_projection_dim=tiny.TEXT, pos_embed_max_size=16,
        )  # fmt: skip
        names = comfy.utils.mmdit_to_diffusers(ours.model.model_config.unet_config)
    elif name == "flux":
        ours = tiny.build(name, mlp_ratio=4.0)
        theirs = diffusers.FluxTransformer2DModel(
            num_layers=2, num_single_layers=2, attention_head_dim=16, num_attention_heads=2, guidance_embeds=True,
            joint_attention_dim=tiny.TEXT, pooled_projection_dim=tiny.TEXT, axes_dims_rope=(4, 6, 6),
        )  # fmt: skip
        names = comfy.utils.flux_to_diffusers(config)
    else:
        theirs = diffusers.PixArtTransformer2DModel(
            num_attention_heads=2, attention_head_dim=24, num_layers=2, cross_attention_dim=48, sample_size=64,
            caption_channels=tiny.TEXT, use_additional_conditions=True,
        )  # fmt: skip
        names = comfy.utils.pixart_to_diffusers(config)
    weights = ours.model.diffusion_model.state_dict()
    for key, weight in theirs.state_dict().items():
        source, window, *reorder = (names[key], None) if isinstance(names[key], str) else names[key]
        value = weights[source].narrow(*window) if window else weights[source]
        weight.copy_(reorder[0](value) if reorder else value)
    return ours, theirs.eval()


def with_lora(theirs, name, folder):
    """Saved as the release was: by diffusers for the UNets, and by PEFT with alpha 8 at rank 64 for the DiTs."""
    is_unet = name in ("sd15", "sdxl")
    config = peft.LoraConfig(
        r=64, lora_alpha=64 if is_unet else 8, target_modules=ATTENTION if is_unet else DIT_TARGETS
    )
    torch.manual_seed(0)
    wrapped = peft.get_peft_model(theirs, config)
    for key, weight in wrapped.named_parameters():
        if "lora_B" in key:
            weight.data = Stream(key).normal_like(weight) * (0.03 if is_unet else 0.2)
    if not is_unet:
        wrapped.save_pretrained(folder)
        return folder / "adapter_model.safetensors"
    tensors = diffusers.utils.convert_state_dict_to_diffusers(peft.get_peft_model_state_dict(theirs))
    diffusers.StableDiffusionPipeline.save_lora_weights(folder, unet_lora_layers=tensors)
    return folder / "pytorch_lora_weights.safetensors"


@torch.no_grad()
def their_output(theirs, name, x, timestep):
    [(text, extras)] = prompt()
    pooled, t, side = extras["pooled_output"], torch.tensor([float(timestep)]), 8.0 * x.shape[-1]
    if name == "sd3":
        return theirs(x, text, pooled, t).sample
    if name == "flux":
        pack, cells = diffusers.FluxPipeline, x.shape[-1]
        places = pack._prepare_latent_image_ids(1, cells // 2, cells // 2, "cpu", x.dtype)
        tokens, guidance = pack._pack_latents(x, *x.shape), torch.tensor([3.5])
        tokens = theirs(tokens, text, pooled, t / 1000, places, torch.zeros(text.shape[1], 3), guidance).sample
        return pack._unpack_latents(tokens, side, side, 8)
    if name == "pixart_alpha":
        sizes = {"resolution": torch.tensor([[side, side]]), "aspect_ratio": torch.ones(1, 1)}
        return theirs(x, text, t, sizes).sample[:, :4]
    sizes = {"text_embeds": pooled, "time_ids": torch.tensor([[side, side, 0, 0, side, side]])}
    return theirs(x, t, text, added_cond_kwargs=sizes if name == "sdxl" else None).sample


def our_output(model, x):
    """The network's raw output at the top of the schedule, worked back from a one-step sample."""
    base = model.model
    data = base.process_latent_in(through_nodes(model, x.shape, 1))
    sigma = base.model_sampling.sigma_max.cpu()
    return (base.model_sampling.noise_scaling(sigma, x, 0 * x, max_denoise=True) - data) / sigma


@pytest.mark.parametrize("name", ["sd15", "sdxl", "pixart_alpha", "sd3"])
def test_our_loader_gives_diffusers_output(name, tmp_path):
    ours, theirs = twins(name)
    side = 64 if name == "pixart_alpha" else 8
    x, timestep = stock_noise((1, ours.model.latent_format.latent_channels, side, side)), 1000 if name == "sd3" else 999
    plain = their_output(theirs, name, x, timestep)
    patched = apply_adapter(ours, with_lora(theirs, name, tmp_path), 1, "flash")
    expected = their_output(theirs, name, x, timestep)
    assert not close(plain, expected, 0.05)
    assert close(our_output(patched, x), expected, 2e-4)
    assert loaded_adapter(patched).modules == sum(isinstance(m, peft.tuners.lora.LoraLayer) for m in theirs.modules())


@pytest.mark.parametrize("steps", [1, 2, 3, 4, 8])
@pytest.mark.parametrize("prediction", ["epsilon", "v_prediction"])
def test_our_sampler_follows_the_lcm_scheduler(steps, prediction, tmp_path, monkeypatch):
    ours, theirs = twins("sd15")
    kind = comfy.model_base.ModelType.EPS if prediction == "epsilon" else comfy.model_base.ModelType.V_PREDICTION
    ours.model.model_sampling = comfy.model_base.model_sampling(ours.model.model_config, kind)
    patched = apply_adapter(ours, with_lora(theirs, "sd15", tmp_path), 1, "flash")
    scheduler = diffusers.LCMScheduler(prediction_type=prediction)
    scheduler.set_timesteps(steps)
    x, generator = stock_noise((1, 4, 8, 8)), torch.Generator().manual_seed(5)
    for timestep in scheduler.timesteps:
        x = scheduler.step(their_output(theirs, "sd15", x, timestep), timestep, x, generator).prev_sample

    generator.manual_seed(5)
    monkeypatch.setattr(
        passes, "ImageNoise", lambda *_: lambda like: torch.randn(like.shape, generator=generator).to(like)
    )
    plan = plan_for("flash", patched, steps, spacing="diffusers")
    result = run_sampler(patched, plan, prompt(), {"samples": 0 * x}, 0)["samples"]
    assert close(ours.model.process_latent_in(result), x, 1e-4)


def test_the_published_schedules(tmp_path):
    sd15, sd3 = (
        comfy.sd.load_lora_for_models(m, None, tiny.style_lora(m), 1, 0)[0] for m in map(tiny.build, ("sd15", "sd3"))
    )
    for spacing, timesteps in (("adapter", [999, 749, 499, 249]), ("diffusers", [999, 759, 499, 259])):
        sigmas = plan_for("flash", sd15, 4, spacing=spacing)[1]
        assert sd15.model.model_sampling.timestep(sigmas[:-1]).tolist() == timesteps
    authors = plan_for("flash", sd3, 4, spacing="authors_sd3")[1]
    assert authors.tolist() == pytest.approx([1, 0.8577, 0.6022, 0.0089, 0], abs=1e-4)


def respell(key, style):
    module, half = key.removeprefix("unet.").removesuffix(".weight").split(".lora.")
    letter = {"down": "A", "up": "B"}[half]
    if style == "old diffusers":
        block, projection = module.removesuffix(".0").rsplit(".", 1)
        return f"{block}.processor.{projection}_lora.{half}.weight"
    ours = comfy.utils.unet_to_diffusers(tiny.UNET)[f"{module}.weight"].removesuffix(".weight")
    return {
        "kohya": f"lora_unet_{module.replace('.', '_')}.lora_{half}.weight",
        "kohya on ComfyUI's names": f"lora_unet_{ours.replace('.', '_')}.lora_{half}.weight",
        "new diffusers": f"unet.{module}.lora_{letter}.weight",
        "peft": f"base_model.model.{module}.lora_{letter}.default.weight",
        "peft on ComfyUI's names": f"base_model.model.{ours}.lora_{letter}.weight",
        "comfyui": f"diffusion_model.{ours}.lora_{letter}.weight",
    }[style]


@pytest.fixture
def released(tmp_path):
    ours, theirs = twins("sd15")
    return ours, load_file(with_lora(theirs, "sd15", tmp_path))


def sample_with(base, tensors, path, strength=1, metadata=None):
    save_file(tensors, path, metadata)
    return through_nodes(apply_adapter(base, path, strength, "flash"), (1, 4, 8, 8), 1)


def test_every_key_style_gives_the_same_model(released, tmp_path):
    base, tensors = released
    (tmp_path / "adapter_config.json").write_text('{"r": 64, "lora_alpha": 64}')
    expected = sample_with(base, tensors, tmp_path / "a.safetensors")
    styles = (
        "old diffusers",
        "kohya",
        "kohya on ComfyUI's names",
        "new diffusers",
        "peft",
        "peft on ComfyUI's names",
        "comfyui",
    )
    for style in styles:
        respelled = {respell(key, style): value for key, value in tensors.items()}
        assert torch.equal(sample_with(base, respelled, tmp_path / "b.safetensors"), expected), style


def test_the_scale_is_read_and_never_guessed(released, tmp_path):
    base, tensors = released
    path, side_file = tmp_path / "b.safetensors", tmp_path / "adapter_config.json"
    an_eighth = sample_with(base, tensors, tmp_path / "a.safetensors", strength=0.125)
    embedded = {"lora_adapter_metadata": json.dumps({"unet.r": 64, "unet.lora_alpha": 8})}
    assert close(sample_with(base, tensors, path, metadata=embedded), an_eighth, 1e-6)
    tensors = {respell(key, "peft"): value for key, value in tensors.items()}
    with pytest.raises(FewStepError, match="its scale is in the adapter_config.json"):
        sample_with(base, tensors, path)
    for config in ('{"r": 64, "lora_alpha": 8}', '{"r": 64, "lora_alpha": 1, "use_rslora": true}'):
        side_file.write_text(config, encoding="utf-16")
        assert close(sample_with(base, tensors, path), an_eighth, 1e-6)
    side_file.write_text('{"r": 16, "lora_alpha": 8}')
    with pytest.raises(FewStepError, match="belongs to another adapter"):
        sample_with(base, tensors, path)


def test_a_partial_or_empty_match_stops_with_the_cause(released, tmp_path):
    base, tensors = released
    first, count = next(iter(tensors)), len(tensors) // 2
    cases = {
        f"Only {count} of {count + 1} modules.*no such layer": tensors | {"unet.x.lora.up.weight": torch.ones(1, 1)},
        f"Only {count - 1} of {count} modules.*does not make": tensors | {first: torch.ones(64, 7)},
        "half of the pair is missing": {key: value for key, value in tensors.items() if key != first},
        "Only 0 of 1 modules.*not a plain LoRA weight": {"encoder.weight": torch.ones(1)},
        "NaN or infinite": tensors | {first: tensors[first] * torch.nan},
    }
    for message, broken in cases.items():
        with pytest.raises(FewStepError, match=message):
            sample_with(base, broken, tmp_path / "a.safetensors")


@pytest.mark.parametrize("name", ["sd15", "sd3", "flux"])
def test_our_flash_adapter_is_the_same_in_the_stock_loader_and_the_trainer(name, make_training, tmp_path):
    training = make_training(name, method="flash")
    jumble(training)
    path, batch = exported(training, tmp_path), training.collate([2])
    stock = comfy.sd.load_lora_for_models(tiny.build(name), None, load_file(path), 1, 0)[0]
    loaded = apply_adapter(tiny.build(name), path, 1, "flash")
    result = through_nodes(loaded, batch.shape)
    plan = plan_for("flash", loaded, 4, denoise=0.5)
    latent = {"samples": stock_noise(batch.shape, 1)}
    assert close(*(run_sampler(m, plan, prompt(), latent, 0)["samples"] for m in (stock, loaded)), 1e-5)
    inside = generate(
        training.net,
        "flash",
        stock_noise(batch.shape).to(training.net.device),
        batch.conditions,
        4,
        training.plan.usual_guidance,
    )
    assert close(result, training.net.model.process_latent_out(inside), 1e-3)


PIPELINES = {
    "sd15": diffusers.StableDiffusionPipeline,
    "sdxl": diffusers.StableDiffusionXLPipeline,
    "sd3": diffusers.StableDiffusion3Pipeline,
    "flux": diffusers.FluxPipeline,
}


def flash_adapter(model, path, layers="", placed=False):
    """As the trainer writes one, on the layers whose names hold `layers`."""
    tensors = {}
    for name, layer in model.model.named_modules():
        if isinstance(layer, torch.nn.Linear | torch.nn.Conv2d) and layers in name:
            out, *rest = layer.weight.shape
            down, up = (
                Stream(name, *shape).normal(shape, torch.device("cpu"))
                for shape in ((2, *rest), (out, 2, *[1] * len(rest[1:])))
            )
            tensors[f"{name}.lora_A.weight"], tensors[f"{name}.lora_B.weight"] = (
                down * down[0].numel() ** -0.5,
                0.05 * up,
            )
            tensors[f"{name}.alpha"] = torch.tensor(4.0)
    info = AdapterInfo(
        method="flash", family=family_of(model).name, fingerprint={}, shift=None, guidance=(2, 5), default_guidance=3.5,
        negative_prompt="my secret", task="text", private=False,
        **{"placement": LOWERED["flash"]} if placed else {},
    )  # fmt: skip
    write_adapter(path, tensors, info)
    return path


def load_in_pipeline(name, network, path):
    parts = dict.fromkeys(PIPELINES[name]._get_signature_keys(PIPELINES[name])[0])
    pipeline = PIPELINES[name](**parts | {"unet" if "unet" in parts else "transformer": network})
    pipeline.load_lora_weights(path.parent, weight_name=path.name)


@pytest.mark.parametrize("layers", ["", "attn"], ids=["all", "attention"])
@pytest.mark.parametrize("name", PIPELINES)
def test_an_export_gives_our_output_in_diffusers_and_in_the_stock_loader(name, layers, tmp_path, monkeypatch):
    ours, theirs = twins(name)
    path = flash_adapter(ours, tmp_path / "adapter.safetensors", layers)
    x, timestep = stock_noise((1, ours.model.latent_format.latent_channels, 8, 8)), 999 + (name in ("sd3", "flux"))
    expected = our_output(apply_adapter(ours, path, 1, "flash"), x)
    assert not close(their_output(theirs, name, x, timestep), expected, 0.005)
    files = {style: tmp_path / f"{style}.safetensors" for style in ("diffusers", "kohya")}
    for style, file in files.items():
        export_adapter(path, style, file)
        assert close(our_output(apply_adapter(ours, file, 1, "flash"), x), expected, 2e-4)
    assert all(key.startswith("lora_unet_") for key in load_file(files["kohya"]))
    stock = comfy.sd.load_lora_for_models(ours, None, load_file(files["kohya"]), 1, 0)[0]
    # With the adapter and both exports in models/loras, none is taken for a second adapter unless it is loaded too.
    monkeypatch.setitem(folder_paths.folder_names_and_paths, "loras", ([str(tmp_path)], {".safetensors"}))
    monkeypatch.setattr(folder_paths, "filename_list_cache", {})
    with pytest.raises(FewStepError, match="in this model twice|do not stack"):
        apply_adapter(stock, files["diffusers"], 1, "flash")
    plan = plan_for("flash", stock, 1)
    result = run_sampler(stock, plan, prompt(), {"samples": 0 * x}, 0)["samples"]
    assert close(result, through_nodes(apply_adapter(ours, path, 1, "flash"), x.shape, 1), 1e-5)
    load_in_pipeline(name, theirs, files["diffusers"])
    assert close(their_output(theirs, name, x, timestep), expected, 2e-4)


@pytest.mark.parametrize("steps", [1, 2, 4])
def test_the_settings_for_other_programs_give_our_picture(steps, tmp_path, monkeypatch):
    ours, theirs = twins("sd15")
    path = flash_adapter(ours, tmp_path / "adapter.safetensors", placed=True)
    (listed, timesteps), generator = plain_lora_steps(read_adapter_info(path), steps), torch.Generator()
    export_adapter(path, "diffusers", tmp_path / "out.safetensors")
    load_in_pipeline("sd15", theirs, tmp_path / "out.safetensors")
    monkeypatch.setattr(passes, "ImageNoise", lambda *_: lambda like: torch.randn(like.shape, generator=generator))
    x = stock_noise((1, 4, 8, 8))
    generator.manual_seed(5)
    expected = through_nodes(apply_adapter(ours, path, 1, "flash"), x.shape, steps)

    scheduler = diffusers.LCMScheduler()
    scheduler.set_timesteps(timesteps=timesteps.tolist())
    generator.manual_seed(5)
    for timestep in scheduler.timesteps:
        x = scheduler.step(their_output(theirs, "sd15", x, timestep), timestep, x, generator).prev_sample
    assert close(x, ours.model.process_latent_in(expected), 0.02)

    # ComfyUI starts from noise of size sigma, where the student expects the root of 1 + sigma squared.
    stock = comfy.sd.load_lora_for_models(ours, None, load_file(path), 1, 0)[0]
    sampler, usual = plan_for("flash", stock, steps)
    errors = []
    for sigmas in (listed, usual):
        generator.manual_seed(5)
        result = run_sampler(stock, (sampler, sigmas), prompt(), {"samples": 0 * x}, 0)["samples"]
        errors.append((result - expected).norm() / expected.norm())
    assert errors[0] < 0.1 < errors[1]


def test_the_export_command_loses_nothing_and_says_what_the_file_reveals(tmp_path, caplog):
    path, output = (
        flash_adapter(tiny.build("sdxl"), tmp_path / "adapter.safetensors", placed=True),
        tmp_path / "o.safetensors",
    )
    parser = build_parser()

    def run(adapter, file, *more):
        arguments = parser.parse_args(
            map(str, ["export", adapter, "--format", "kohya", "--output", file, "--comfyui", COMFYUI, *more])
        )
        _export(arguments)

    run(path, output)
    assert "my secret" in caplog.text
    metadata = comfy.utils.load_torch_file(str(output), return_metadata=True)[1]
    assert metadata["modelspec.architecture"] == "stable-diffusion-xl-v1-base/lora"
    assert (metadata["ss_base_model_version"], metadata["ss_network_dim"]) == ("sdxl_base_v1-0", "2")
    assert str(plain_lora_steps(read_adapter_info(path), 4)[1].tolist()) in metadata["modelspec.usage_hint"]
    run(path, tmp_path / "private.safetensors", "--private")
    assert b"my secret" not in (tmp_path / "private.safetensors").read_bytes()
    cases = {
        "already exists": (path, path),
        "must end in .safetensors": (path, tmp_path),
        "already an export": (output, tmp_path / "again.safetensors"),
        "Only a Flash adapter": ("demo_shortcut.safetensors", tmp_path / "again.safetensors"),
        "There is no": (tmp_path / "absent.safetensors", tmp_path / "again.safetensors"),
    }
    for message, arguments in cases.items():
        with pytest.raises(FewStepError, match=message):
            run(*arguments)
