"""One suite for every row of the family table, on tiny real architectures."""

from functools import partial

import comfy.model_management
import comfy.samplers
import comfy.sd
import comfy.supported_models
import pytest
import tiny
import torch
from comfy_extras.nodes_model_advanced import ModelSamplingAuraFlow
from fewstep.errors import FewStepError
from fewstep.host.models.families import FAMILIES, family_of
from fewstep.host.models.model_schedule import shifted
from fewstep.host.sampling import samplers
from fewstep.host.sampling.adapters import apply_adapter
from fewstep.training.generate import generate
from support import close, each_family, jumble, stock_noise, stock_sample, through_nodes

each_method = pytest.mark.parametrize("method", ["shortcut", "flash"])
WHOLE_METHOD = {"adversarial": 0.5, "dmd": 0.5}


def test_the_suite_covers_the_table():
    tested = {config for config, _ in tiny.MODELS.values()}
    assert [family.name for family in FAMILIES if not tested & set(family.configs)] == ["cifar10", "demo", "demo UNet"]


def test_another_family_is_refused_by_name():
    with pytest.raises(FewStepError, match="does not support SD20 models. It supports: SD1.5"):
        family_of(tiny.build("sd20"))


@each_family
def test_untrained_patch_is_the_base_and_a_trained_one_leaves_the_parent_alone(name, make_training, tmp_path):
    training = make_training(name, placement="even")
    shape, base = training.collate([1]).shape, tiny.build(name)
    sample = partial(stock_sample, shape=shape, **({"guidance": 4.0} if name == "flux2" else {}))
    before = sample(base)
    assert torch.equal(sample(apply_adapter(base, training.export(tmp_path), 1, "shortcut")), before)
    jumble(training)
    assert not close(sample(apply_adapter(base, training.export(tmp_path), 1, "shortcut")), before, 0.01)
    assert torch.equal(sample(base), before)


@each_family
@pytest.mark.parametrize("checkpointing", [False, True])
def test_gradients_match_finite_differences(name, checkpointing, make_training):
    training = make_training(name, gradient_checkpointing=checkpointing)
    jumble(training)
    batch, net = training.collate([1, 2]), training.net
    x, probe = (stock_noise(batch.shape, seed).to(net.device) for seed in (1, 2))
    level, guidance, jump = (
        net.schedule.level(torch.tensor([0.7, 0.4])),
        torch.tensor([2.0, 3.0]),
        torch.tensor([0.3, 0.1]),
    )

    def loss():
        # The student's output then passes through the teacher, as in the adversarial term.
        velocity = net.velocity("student", x, level, batch.conditions, guidance, jump)
        features = net.features(x - 0.3 * velocity, level, batch.conditions)
        return (velocity * probe).double().mean() + sum(part.double().tanh().mean() for part in features)

    loss().backward()
    weights = list(net.trainable("student").values())
    for half in (weights[: len(weights) // 2], weights[len(weights) // 2 :]):
        # Along the gradient's signs, where every weight counts alike and rounding matters least.
        slope, step = sum(weight.grad.abs().sum() for weight in half).item(), 2e-5
        values = []
        with torch.no_grad():
            for move in (step, -2 * step, step):
                for weight in half:
                    weight += move * weight.grad.sign()
                values.append(loss().item())
        assert (values[0] - values[1]) / (2 * step) == pytest.approx(slope, rel=5e-3)


@each_family
def test_the_trainers_teacher_is_comfyuis(name, make_training):
    base = tiny.build(name)
    is_flow = isinstance(base.model.model_sampling, comfy.model_sampling.CONST)
    embeds = name in ("flux", "flux2")
    settings = ({} if embeds else {"negative_prompt": "a blurry photo"}) | ({"shift": 2.0} if is_flow else {})
    training = make_training(name, guidance=2.5, **settings)
    jumble(training)
    if name in ("qwen", "chroma"):
        [base] = ModelSamplingAuraFlow().patch_aura(base, 2.0)
    elif is_flow:
        base.add_object_patch("model_sampling", shifted(base.model.model_sampling, 2.0))
    batch = training.collate([2])
    ours = generate(
        training.net, "teacher", stock_noise(batch.shape).to(training.base.device), batch.conditions, 4, 2.5
    )
    scale = {"guidance": 2.5} if embeds else {"cfg": 2.5}
    assert close(training.base.model.process_latent_out(ours), stock_sample(base, batch.shape, 4, **scale), 1e-4)


@each_family
@each_method
def test_training_lowers_the_loss_and_the_nodes_reproduce_the_student(name, method, make_training, tmp_path):
    training = make_training(name, method=method, steps=8, lr=1e-3, batch_size=4, gradient_checkpointing=False)
    errors = []
    for _ in range(8):
        errors.append(training.trainer.update()["distil"])
        training.trainer.step = 0
    assert errors[-1] < errors[0]

    jumble(training)
    patched = apply_adapter(tiny.build(name), training.export(tmp_path), 1, method)
    batch = training.collate([2])
    noise = stock_noise(batch.shape).to(training.base.device)
    # Without FluxGuidance, a Flash adapter gets ComfyUI's 3.5.
    guidance = 3.5 if (name, method) == ("flux2", "flash") else training.plan.usual_guidance
    inside = generate(training.net, method, noise, batch.conditions, 4, guidance)
    assert close(through_nodes(patched, batch.shape), training.base.model.process_latent_out(inside), 1e-3)


@each_family
@pytest.mark.parametrize(
    "settings",
    [{"method": "shortcut", "precision": "bf16"}, {"method": "flash", "precision": "bf16", "fp8_base": True}],
    ids=["shortcut-bf16", "flash-fp8"],
)
def test_every_term_trains_in_low_precision(name, settings, make_training):
    training = make_training(name, **settings, **WHOLE_METHOD, batch_size=6)
    losses = training.trainer.update()
    assert all(losses[f"{network}_gradient_norm"] > 0 for network in ("student", "discriminator", "critic"))
    assert {weight.dtype for weight in training.net.trainable("student").values()} == {torch.float32}
    stored = {layer.base_layer.weight.dtype for layer in training.net.roles.layers.values()}
    assert (torch.float8_e4m3fn if settings.get("fp8_base") else torch.bfloat16) in stored


@each_family
def test_an_adapter_works_however_the_base_is_loaded_or_styled(name, make_training, tmp_path, monkeypatch):
    training = make_training(name)
    jumble(training)
    path, shape, base = training.export(tmp_path), training.collate([1]).shape, tiny.build(name)

    # Flux embeds 1000 times its guidance, which bf16 holds exactly at 4 but not at 3.5.
    guidance = 4.0 if name.startswith("flux") else None

    def sample(model):
        return through_nodes(apply_adapter(model, path, 1, "shortcut"), shape, steps=1, guidance=guidance)

    expected = sample(base)
    effect = (expected - stock_sample(base, shape, 1)).norm()
    assert (sample(tiny.build(name, torch.bfloat16)) - expected).norm() < 0.2 * effect
    assert (sample(tiny.build(name, torch.float8_e4m3fn)) - expected).norm() < 0.6 * effect

    style = tiny.style_lora(base)
    styled_first = sample(comfy.sd.load_lora_for_models(base, None, style, 1, 0)[0])
    styled_last = comfy.sd.load_lora_for_models(apply_adapter(base, path, 1, "shortcut"), None, style, 1, 0)[0]
    assert close(through_nodes(styled_last, shape, steps=1, guidance=guidance), styled_first, 1e-4)
    assert not close(styled_first, expected, 0.01)

    starved = tiny.build(name)
    load = comfy.model_management.LoadedModel.model_load
    monkeypatch.setattr(comfy.model_management.LoadedModel, "model_load", lambda self, *_, **__: load(self, 1))
    assert close(sample(starved), expected, 1e-4)
    assert starved.model.model_lowvram


@pytest.mark.parametrize(("name", "method"), [("sd15", "flash"), ("flux", "shortcut"), ("wan", "shortcut")])
def test_the_denoiser_reads_no_value_back_from_the_device(name, method, make_training):
    """Meta tensors hold no values, so any wait for the device, or any stray CPU tensor, raises."""
    training = make_training(name, on="meta", method=method, **WHOLE_METHOD, batch_size=6)
    losses = training.trainer.objective.backward(0, 0.9)
    assert all(losses[term].is_meta for term in ("distil", "discriminator", "critic"))


@each_family
def test_the_rows_patch_size_is_the_networks(name, make_training):
    training = make_training(name)
    network, family = training.base.model.diffusion_model, training.base.family
    assert (
        torch.tensor(getattr(network, "patch_size", getattr(network, "patch_spatial", 1))).flatten()[-1]
        == family.patch_size
    )


def test_frames_must_suit_the_family(make_training):
    with pytest.raises(FewStepError, match=r"frames: must be 1, 5, 9, ... \(4n \+ 1\), not 6"):
        make_training("wan", frames=6)
    with pytest.raises(FewStepError, match="frames: SD3 is not a video model"):
        make_training("sd3", frames=5)


def test_flux_guidance_comes_from_the_slider_or_else_the_conditioning(make_training, tmp_path):
    training = make_training("flux")
    jumble(training)
    patched, shape = apply_adapter(tiny.build("flux"), training.export(tmp_path), 1, "shortcut"), (1, 16, 8, 8)
    by_node = stock_sample(patched, shape, guidance=4.5)
    assert close(through_nodes(patched, shape, guidance=4.5), by_node, 1e-5)
    assert not close(through_nodes(patched, shape), by_node, 1e-3)
    with pytest.raises(FewStepError, match="guidance 9 is outside the trained range"):
        stock_sample(patched, shape, guidance=9)


@each_method
def test_the_adapter_brings_its_shift_unless_the_user_sets_one(method, make_training, tmp_path):
    training = make_training("sd3", method=method, shift=1.5)
    base, path = tiny.build("sd3"), training.export(tmp_path)
    assert samplers.plan_for_adapter(apply_adapter(base, path, 1, method), 2)[1].tolist() == pytest.approx([1, 0.6, 0])
    base.add_object_patch("model_sampling", shifted(base.model.model_sampling, 4))
    assert samplers.plan_for_adapter(apply_adapter(base, path, 1, method), 2)[1].tolist() == pytest.approx([1, 0.8, 0])


def test_an_adapter_refuses_other_bases_and_takes_a_fine_tune(make_training, tmp_path):
    path = make_training("sd3").export(tmp_path)
    with pytest.raises(FewStepError, match="another base: SD3, and this model is Flux dev"):
        apply_adapter(tiny.build("flux"), path, 1, "shortcut")
    with pytest.raises(FewStepError, match="another base: a SD3 model with different weights"):
        apply_adapter(tiny.build("sd3", seed=1), path, 1, "shortcut")
    tuned = tiny.build("sd3")
    for weight in tuned.model.diffusion_model.parameters():
        weight.data += 0.1 * weight.data.std() * stock_noise(weight.shape)
    assert apply_adapter(tuned, path, 1, "shortcut").patches
