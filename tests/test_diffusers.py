"""The released Flash adapters are diffusers and PEFT files, so diffusers judges how we read and sample them."""

import json

import comfy.sd
import comfy.utils
import diffusers
import peft
import pytest
import tiny
import torch
from fewstep.errors import FewStepError
from fewstep.host.sampling import samplers
from fewstep.host.sampling.adapters import apply_adapter, loaded_adapter
from fewstep.samplers.noise import Stream
from fewstep.training.generate import generate
from safetensors.torch import load_file, save_file
from support import close, jumble, prompt, stock_noise, through_nodes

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
        samplers, "ImageNoise", lambda *_: lambda like: torch.randn(like.shape, generator=generator).to(like)
    )
    plan = samplers.plan_flash(patched, steps, spacing="diffusers")
    result = samplers.run_sampler(patched, plan, prompt(), {"samples": 0 * x}, 0)["samples"]
    assert close(ours.model.process_latent_in(result), x, 1e-4)


def test_the_published_schedules(tmp_path):
    sd15, sd3 = (
        comfy.sd.load_lora_for_models(m, None, tiny.style_lora(m), 1, 0)[0] for m in map(tiny.build, ("sd15", "sd3"))
    )
    for spacing, timesteps in (("adapter", [999, 749, 499, 249]), ("diffusers", [999, 759, 499, 259])):
        sigmas = samplers.plan_flash(sd15, 4, spacing=spacing)[1]
        assert sd15.model.model_sampling.timestep(sigmas[:-1]).tolist() == timesteps
    authors = samplers.plan_flash(sd3, 4, spacing="authors_sd3")[1]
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
    path, batch = training.export(tmp_path), training.collate([2])
    stock = comfy.sd.load_lora_for_models(tiny.build(name), None, load_file(path), 1, 0)[0]
    result = samplers.run_sampler(
        stock, samplers.plan_flash(stock, 4), prompt(), {"samples": torch.zeros(batch.shape)}, 0
    )
    assert torch.equal(result["samples"], through_nodes(apply_adapter(tiny.build(name), path, 1, "flash"), batch.shape))
    inside = generate(
        training.net,
        "flash",
        stock_noise(batch.shape).to(training.base.device),
        batch.conditions,
        4,
        training.plan.usual_guidance,
    )
    assert close(result["samples"], training.base.model.process_latent_out(inside), 1e-3)
