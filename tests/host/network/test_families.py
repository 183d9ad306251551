"""One suite for every row of the family table, on tiny real architectures."""

from functools import partial

import comfy.model_management
import comfy.model_sampling
import comfy.sd
import pytest
import quantised_files
import tiny
import torch
from comfy_extras.nodes_model_advanced import ModelSamplingAuraFlow
from fewstep.errors import FewStepError
from fewstep.host.models.families import FAMILIES as TABLE
from fewstep.host.models.model_schedule import shifted
from fewstep.host.sampling.adapters import apply_adapter
from fewstep.host.sampling.own_samplers import plan_for_adapter
from support import (
    FAMILIES,
    close,
    exported,
    gradients,
    in_trainer,
    jumble,
    stock_noise,
    stock_sample,
    sweep,
    through_nodes,
    to_meta,
)

each_method = pytest.mark.parametrize("method", ["shortcut", "flash"])
WHOLE_METHOD = {"adversarial": 0.5, "dmd": 0.5}
ONE_TERM = {"lr": 1e-3, "perceptual": 0, "colour": 0}
EMBED_GUIDANCE = ("flux", "flux2")


def each_family(*always):
    return pytest.mark.parametrize("name", sweep(FAMILIES, *always))


def test_the_suite_covers_the_table():
    tested = {config for config, _ in tiny.MODELS.values()}
    stock = [family for family in TABLE if not family.fixed_resolution]
    assert len(stock) > 15 and all(tested & set(family.configs) for family in stock)


def test_a_family_with_no_row_trains_and_samples(make_training, tmp_path):
    training = make_training("sd20", gradient_checkpointing=False)
    assert training.plan.teacher.family.name == "SD20"
    assert training.trainer.descend()["student_gradient_norm"] > 0
    assert_nodes_reproduce_the_student("sd20", training, tmp_path)


@each_family("sd15", "flux", "wan")
def test_a_shortcut_run_is_right_from_its_teacher_to_its_adapter(name, make_training, tmp_path, monkeypatch):
    """One run serves every check, since opening it costs more than most of them."""
    is_flow = isinstance(tiny.build(name).model.model_sampling, comfy.model_sampling.CONST)
    settings = {} if name in EMBED_GUIDANCE else {"negative_prompt": "a blurry photo"}
    # Flux embeds 1000 times its guidance, which bf16 holds exactly at 4 but not at 3.5.
    training = make_training(
        name, guidance=4, **ONE_TERM, for_steps=[1, 4], **settings | ({"shift": 2.0} if is_flow else {})
    )
    training.net.blocks.checkpointing = False
    assert_loss_falls(training)
    jumble(training)
    assert_teacher_is_comfyuis(name, training, is_flow)
    assert_gradients_match_finite_differences(training)
    assert_nodes_reproduce_the_student(name, training, tmp_path)
    assert_adapter_works_however_the_base_is_loaded(name, training, tmp_path, monkeypatch)


@each_family("sd3")
def test_a_flash_run_lowers_its_loss_and_the_nodes_reproduce_it(name, make_training, tmp_path):
    training = make_training(name, method="flash", **ONE_TERM, gradient_checkpointing=False)
    assert_loss_falls(training)
    assert_nodes_reproduce_the_student(name, training, tmp_path)


@each_family("qwen")
def test_an_untrained_patch_is_the_base_and_every_precision_has_its_gradients(
    name, make_training, tmp_path, monkeypatch
):
    make = partial(make_training, name, placement="even", for_steps=2, gradient_checkpointing=False)
    training, base = make(), tiny.build(name)
    sample = partial(stock_sample, shape=training.collate([1]).shape, steps=2)
    sample = partial(sample, guidance=4.0) if name == "flux2" else sample
    before = sample(base)
    assert torch.equal(sample(apply_adapter(base, exported(training, tmp_path), 1, "shortcut")), before)
    plain = gradients(training).cpu()
    assert not close(sample(apply_adapter(base, exported(training, tmp_path), 1, "shortcut")), before, 0.01)
    assert torch.equal(sample(base), before)

    if torch.float16 in base.model.model_config.supported_inference_dtypes:
        assert close(gradients(make(precision="fp16")), plain, 0.05)
    else:
        with pytest.raises(FewStepError, match="overflows in fp16"):
            make(precision="fp16")
    packed = quantised_files.build_scaled_fp8(name)
    monkeypatch.setattr(tiny, "build", lambda *_: packed)
    assert close(gradients(make(offload=0.5)), plain, 0.3)


@each_family("wan")
def test_every_term_trains_in_bf16_on_an_fp8_base(name, make_training):
    method = "flash" if name in ("sd15", "sdxl", "pixart_alpha", "sd3", "schnell", "klein", "wan22") else "shortcut"
    # A teacher that is already distilled is no score for a critic.
    terms = WHOLE_METHOD | ({"dmd": 0} if name in ("schnell", "klein") else {})
    training = make_training(
        name, method=method, precision="bf16", fp8_base=True, teacher_steps=2, **terms, batch_size=6
    )
    losses = training.trainer.descend()
    networks = ["student", "discriminator"] + ["critic"] * bool(terms["dmd"])
    assert all(losses[f"{network}_gradient_norm"] > 0 for network in networks)
    assert {weight.dtype for weight in training.net.trainable("student").values()} == {torch.float32}
    stored = {layer.weight.dtype for layer in training.net.roles.layers.values()}
    assert stored == {torch.float8_e4m3fn, torch.bfloat16}


def assert_loss_falls(training):
    """From a jumbled start. At zero, some rows are exact already, and any step makes those worse."""
    jumble(training)
    errors = []
    for _ in range(3):
        # The LoRA alone must lower it. On random weights the first step of a Shortcut's gains may overshoot.
        for gains in training.trainer.networks.get("corrections", {}).values():
            gains.data.zero_()
        errors.append(training.trainer.descend()["distil"])
        training.trainer.step = 0
    assert errors[2] < errors[1] < errors[0]


def assert_teacher_is_comfyuis(name, training, is_flow):
    base = tiny.build(name)
    if name in ("qwen", "chroma"):
        [base] = ModelSamplingAuraFlow().patch_aura(base, 2.0)
    elif is_flow:
        base.add_object_patch("model_sampling", shifted(base.model.model_sampling, 2.0))
    scale = {"guidance": 2.5} if name in EMBED_GUIDANCE else {"cfg": 2.5}
    expected = stock_sample(base, training.collate([2]).shape, 4, **scale)
    assert close(in_trainer(training, "teacher", 4, 2.5, item=2), expected, 1e-4)


def assert_gradients_match_finite_differences(training):
    """With and without checkpointing, and however much is offloaded."""
    batch, net = training.collate([1, 2]), training.net
    x, probe = (stock_noise(batch.shape, seed).to(net.device) for seed in (1, 2))
    level, guidance = net.schedule.level(torch.tensor([0.7, 0.4])), torch.tensor([2.0, 3.0])
    weights = list(net.trainable("student").values())

    def loss():
        # The student's output then passes through the teacher, as in the adversarial term.
        velocity = net.velocity("student", x, level, batch.conditions, guidance, torch.tensor([0.3, 0.1]))
        features = net.features(x - 0.3 * velocity, level, batch.conditions)
        return (velocity * probe).double().mean() + sum(part.double().tanh().mean() for part in features)

    found = []
    for checkpointing, offload in ((False, 0), (True, 0), (False, 0.5), (True, 1)):
        net.blocks.checkpointing = checkpointing
        net.offloader.place(offload)
        found.append(torch.autograd.grad(loss(), weights, materialize_grads=True))
    plain, *others = (torch.cat([part.flatten() for part in each]).cpu() for each in found)
    assert all(close(other, plain, 1e-5) for other in others)
    net.offloader.place(0)

    pairs, step = list(zip(weights, found[0], strict=True)), 2e-5
    for half in (pairs[: len(pairs) // 2], pairs[len(pairs) // 2 :]):
        # Along the gradient's signs, where every weight counts alike and rounding matters least.
        slope, values = sum(gradient.abs().sum() for _, gradient in half).item(), []
        with torch.no_grad():
            for move in (step, -2 * step, step):
                for weight, gradient in half:
                    weight += move * gradient.sign()
                values.append(loss().item())
        assert (values[0] - values[1]) / (2 * step) == pytest.approx(slope, rel=5e-3)


def assert_nodes_reproduce_the_student(name, training, folder):
    jumble(training)
    method = training.plan.config.method
    patched = apply_adapter(tiny.build(name), exported(training, folder), 1, method)
    # Without FluxGuidance, a Flash adapter gets ComfyUI's 3.5.
    guidance = 3.5 if (name, method) == ("flux2", "flash") else training.plan.usual_guidance
    inside = in_trainer(training, method, 4, guidance, item=2)
    assert close(through_nodes(patched, inside.shape), inside, 1e-3)


def assert_adapter_works_however_the_base_is_loaded(name, training, folder, monkeypatch):
    path, shape, base = exported(training, folder), training.collate([1]).shape, tiny.build(name)

    def sample(model):
        return through_nodes(apply_adapter(model, path, 1, "shortcut"), shape, steps=1)

    expected = sample(base)
    effect = (expected - stock_sample(base, shape, 1)).norm()
    assert (sample(tiny.build(name, torch.bfloat16)) - expected).norm() < 0.2 * effect
    assert (sample(tiny.build(name, torch.float8_e4m3fn)) - expected).norm() < 0.6 * effect

    style = tiny.style_lora(base)
    styled_first = sample(comfy.sd.load_lora_for_models(base, None, style, 1, 0)[0])
    styled_last = comfy.sd.load_lora_for_models(apply_adapter(base, path, 1, "shortcut"), None, style, 1, 0)[0]
    assert close(through_nodes(styled_last, shape, steps=1), styled_first, 1e-4)
    assert not close(styled_first, expected, 0.01)

    starved = tiny.build(name)
    load = comfy.model_management.LoadedModel.model_load
    monkeypatch.setattr(comfy.model_management.LoadedModel, "model_load", lambda self, *_, **__: load(self, 1))
    assert close(sample(starved), expected, 1e-4)
    assert starved.model.model_lowvram


@pytest.mark.parametrize("name", sweep(["sd15", "flux", "wan"], "wan"))
def test_the_denoiser_reads_no_value_back_from_the_device(name, make_training, monkeypatch):
    """Meta tensors hold no values, so any wait for the device, or any stray CPU tensor, raises."""
    training = to_meta(make_training(name, **WHOLE_METHOD), monkeypatch)
    batch, net = training.collate([1, 2]), training.net
    x, level = net.start(torch.empty(batch.shape, device="meta"), batch.conditions), torch.tensor([0.7, 0.4])
    for role in ("teacher", "critic", "student"):
        x = x - 0.3 * net.velocity(role, x, level, batch.conditions, torch.tensor([2.0, 3.0]), level / 2)
    sum(part.mean() for part in net.features(x, level, batch.conditions)).backward()
    assert next(iter(net.trainable("student").values())).grad.is_meta


def test_frames_must_suit_the_family(make_training):
    with pytest.raises(FewStepError, match=r"frames: must be 1, 5, 9, ... \(4n \+ 1\), not 6"):
        make_training("wan", frames=6)
    with pytest.raises(FewStepError, match="frames: this is not a video model"):
        make_training("sd3", frames=5)


def test_flux_guidance_comes_from_the_slider_or_else_the_conditioning(make_training, tmp_path):
    training = make_training("flux")
    jumble(training)
    patched, shape = apply_adapter(tiny.build("flux"), exported(training, tmp_path), 1, "shortcut"), (1, 16, 8, 8)
    by_node = stock_sample(patched, shape, guidance=4.5)
    assert close(through_nodes(patched, shape, guidance=4.5), by_node, 1e-5)
    assert not close(through_nodes(patched, shape), by_node, 1e-3)
    with pytest.raises(FewStepError, match="guidance 9 is outside the trained range"):
        stock_sample(patched, shape, guidance=9)


@each_method
def test_the_adapter_brings_its_shift_unless_the_user_sets_one(method, make_training, tmp_path):
    training = make_training("sd3", method=method, shift=1.5, for_steps=2)
    base, path = tiny.build("sd3"), exported(training, tmp_path)
    assert plan_for_adapter(apply_adapter(base, path, 1, method), 2)[1].tolist() == pytest.approx([1, 0.6, 0])
    base.add_object_patch("model_sampling", shifted(base.model.model_sampling, 4))
    assert plan_for_adapter(apply_adapter(base, path, 1, method), 2)[1].tolist() == pytest.approx([1, 0.8, 0])


def test_an_adapter_refuses_other_bases_and_takes_a_fine_tune(make_training, tmp_path):
    path = exported(make_training("sd3"), tmp_path)
    with pytest.raises(FewStepError, match="another base: SD3, and this model is Flux dev"):
        apply_adapter(tiny.build("flux"), path, 1, "shortcut")
    with pytest.raises(FewStepError, match="another base: a SD3 model with different weights"):
        apply_adapter(tiny.build("sd3", seed=1), path, 1, "shortcut")
    tuned = tiny.build("sd3")
    for weight in tuned.model.diffusion_model.parameters():
        weight.data += 0.1 * weight.data.std() * stock_noise(weight.shape)
    assert apply_adapter(tuned, path, 1, "shortcut").patches
