"""Under every scheduler an adapter gives the picture that it was trained for, or stops."""

import random

import comfy.k_diffusion.sampling
import comfy.samplers
import comfy.sd
import pytest
import tiny
import torch
from comfy_extras import nodes_model_advanced
from fewstep.adapter_file import read_adapter_info
from fewstep.errors import FewStepError
from fewstep.host.builtin import demo
from fewstep.host.models.model_schedule import placement_for, schedule_of
from fewstep.host.sampling import passes
from fewstep.host.sampling.adapters import apply_adapter
from fewstep.host.sampling.own_samplers import plan_for, plan_for_adapter, run_sampler
from fewstep.samplers.corrections import Corrections
from random_adapters import random_adapter
from support import close, prompt

import nodes

SAMPLERS = {"flash": "lcm", "shortcut": "euler"}
SCHEDULERS = comfy.samplers.SCHEDULER_NAMES
FOR_STEPS = (2, 4, 8)
EMPTY = torch.zeros(1, 4, 8, 8)
each_method = pytest.mark.parametrize("method", SAMPLERS)
each_model = pytest.mark.parametrize("name", ["sd15", "sd3"])


@pytest.fixture
def student(name, method, tmp_path):
    base = tiny.build(name)
    recorded = {"placement": placement_for(base.model.model_sampling, method, FOR_STEPS), "for_steps": FOR_STEPS}
    if method == "shortcut":
        recorded["corrections"] = Corrections((), ((0.05, 0.3),))
    return apply_adapter(base, random_adapter(base, tmp_path / "a.safetensors", method, **recorded), 1, method)


@pytest.fixture
def same_fresh_noise(monkeypatch):
    """Our Flash sampler and `lcm` draw from different generators."""

    def fresh(like):
        return torch.randn(like.shape, generator=torch.Generator().manual_seed(1))

    monkeypatch.setattr(passes, "ImageNoise", lambda *_: fresh)
    monkeypatch.setattr(comfy.k_diffusion.sampling, "default_noise_sampler", lambda x, **_: lambda *_: fresh(x))


@torch.no_grad()
def ksampler(model, method, scheduler, steps, denoise=1.0, latent=EMPTY, positive=None):
    positive = positive or prompt()
    return nodes.KSampler().sample(
        model, 3, steps, 1.0, SAMPLERS[method], scheduler, positive, positive, {"samples": latent}, denoise
    )[0]["samples"]


def ours(model, steps, denoise=1.0, latent=EMPTY, positive=None):
    plan = plan_for_adapter(model, steps, denoise)
    return run_sampler(model, plan, positive or prompt(), {"samples": latent}, 3)["samples"]


def check(model, method, scheduler, steps, denoise):
    """KSampler must give what the FewStep sampler does from the same noise level, and may stop only at one step."""
    shape = 1, model.model.latent_format.latent_channels, 8, 8
    latent = EMPTY if denoise == 1 else torch.randn(shape, generator=torch.Generator().manual_seed(0))
    try:
        result = ksampler(model, method, scheduler, steps, denoise, latent)
    except FewStepError:
        assert steps == 1, (scheduler, steps, denoise)
        return
    schedule = schedule_of(model.model.model_sampling)
    given = comfy.samplers.KSampler(model, steps, "cpu", SAMPLERS[method], scheduler, denoise).sigmas
    levels = schedule.path_of(given)
    if method == "shortcut" and not schedule.jumps(levels).any():
        # Steps this fine are the plain model's, which takes any sigmas.
        assert result.isfinite().all()
        return
    start = 1.0 if denoise == 1 else min(1.0, float(schedule.position(levels[0])))
    assert close(result, ours(model, len(given) - 1, start, latent), 2e-3), (scheduler, steps, denoise)


@each_method
@each_model
def test_every_scheduler_gives_the_picture_of_our_sampler(name, method, student, same_fresh_noise):
    chance = random.Random(f"{name} {method}")
    for scheduler in SCHEDULERS:
        check(student, method, scheduler, 4, 1.0)
        check(student, method, scheduler, chance.choice([1, 2, 3, 9]), chance.choice([1.0, 0.75, 0.4]))


@pytest.mark.slow
@each_method
@each_model
def test_every_scheduler_from_1_to_128_steps_at_three_denoises(name, method, student, same_fresh_noise):
    """The network is left out for speed. The result still depends on each sigma, jump and correction."""
    student.set_model_unet_function_wrapper(
        lambda _, given: (given["input"] / (1 + given["timestep"].view(-1, 1, 1, 1))).tanh()
    )
    for scheduler in SCHEDULERS:
        for steps in (*range(1, 11), 20, 33, 64, 127, 128):
            for denoise in (1.0, 0.75, 0.4):
                check(student, method, scheduler, steps, denoise)


def demo_student(method):
    path = demo.FOLDER / f"demo_{method}.safetensors"
    return apply_adapter(demo.load_demo(), path, 1, method), read_adapter_info(path)


DEMO = {
    "positive": demo.DemoClip().encode_from_tokens_scheduled(demo.CLASSES.index("sandal")),
    "latent": torch.zeros(4, 4, 14, 14),
}


def test_a_flash_adapter_takes_no_more_steps_than_it_was_trained_for(caplog):
    model, info = demo_student("flash")
    most = max(info.for_steps)
    with caplog.at_level("INFO"):
        assert close(ours(model, 128, **DEMO), ours(model, most, **DEMO), 1e-5)
        assert close(*(ksampler(model, "flash", "normal", steps, **DEMO) for steps in (20, most)), 1e-5)
    assert f"Took {most} steps, not 128" in caplog.text
    assert f"not {most}:" not in caplog.text


@each_method
def test_a_part_of_the_noise_on_an_empty_latent_stops(method):
    model, _ = demo_student(method)
    other_trainers = demo.load_demo()
    other_trainers = comfy.sd.load_lora_for_models(other_trainers, None, tiny.style_lora(other_trainers), 1, 0)[0]
    for graph in (
        lambda: ours(model, 4, 0.5, **DEMO),
        lambda: ours(model, 128, 0.5, **DEMO),
        lambda: ksampler(model, method, "simple", 1, 0.5, **DEMO),
        lambda: ksampler(model, method, "karras", 4, 0.5, **DEMO),
        lambda: run_sampler(
            other_trainers, plan_for("flash", other_trainers, 4, 0.5), DEMO["positive"], {"samples": DEMO["latent"]}, 3
        ),
    ):
        with pytest.raises(FewStepError, match="set denoise to 1, or connect a picture"):
            graph()


@pytest.mark.parametrize(("name", "method"), [("sd3", "flash")])
def test_flash_never_adds_the_same_noise_twice(name, method, student):
    """With every prediction at zero, each call's input is the noise that was added last."""
    seen = []
    student.set_model_sampler_post_cfg_function(lambda given: seen.append(given["input"]) or 0 * given["denoised"])
    latent = {"samples": torch.zeros(1, 4, 16, 16)}
    for start, end in ((0, 2), (2, 4), (4, 6)):
        noise = "disable" if start else "enable"
        [latent] = nodes.KSamplerAdvanced().sample(
            student, noise, 3, 6, 1.0, "lcm", "simple", prompt(), prompt(), latent, start, end, "enable"
        )
    assert len(seen) == 6
    assert torch.corrcoef(torch.stack(seen).flatten(1)).triu(1).abs().max() < 0.2


@pytest.mark.parametrize(("name", "method"), [("sd3", "flash")])
def test_all_of_flashs_noise_follows_model_noise_scale(name, method, student):
    if not hasattr(nodes_model_advanced, "ModelNoiseScale"):
        pytest.skip("This ComfyUI has no ModelNoiseScale")
    [model], sizes = nodes_model_advanced.ModelNoiseScale().patch(student, 8.0), []

    def look(given):
        sizes.append(float(given["input"].std() / given["sigma"]))
        return 0 * given["denoised"]

    model.set_model_sampler_post_cfg_function(look)
    ours(model, 4)
    ksampler(model, method, "karras", 4)
    assert sizes == pytest.approx([8] * 8, rel=0.1)
