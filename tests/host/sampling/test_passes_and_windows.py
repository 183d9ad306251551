"""A sampling that is split over several nodes, and windows that cover a part of it."""

from functools import partial
from itertools import pairwise

import comfy.sample
import comfy.samplers
import pytest
import tiny
import torch
from fewstep.errors import FewStepError
from fewstep.host.builtin import cifar10
from fewstep.host.sampling.adapters import adapter_path, apply_adapter
from fewstep.host.sampling.own_samplers import plan_for_adapter, run_sampler
from fewstep.nodes.samplers import FewStepFlashSampler
from fewstep.samplers.corrections import Corrections
from random_adapters import LOWERED, random_adapter
from support import close, prompt, stock_noise

import nodes

SAMPLERS = {"flash": "lcm", "shortcut": "euler"}
EMPTY = torch.zeros(2, 4, 8, 8)
each_method = pytest.mark.parametrize("method", SAMPLERS)


@pytest.fixture
def student(tmp_path):
    def make(name, method, **recorded):
        base = tiny.build(name)
        recorded |= {"placement": LOWERED[method]} if name == "sd15" else {}
        return apply_adapter(base, random_adapter(base, tmp_path / "a.safetensors", method, **recorded), 1, method)

    return make


@torch.no_grad()
def advanced(model, sampler, latent=EMPTY, steps=4, start=0, end=100, positive=None):
    """As in ComfyUI's own two-pass templates, a later pass adds no noise and has seed 0."""
    noise, seed = ("disable", 0) if start else ("enable", 3)
    return nodes.KSamplerAdvanced().sample(
        model, noise, seed, steps, 1.0, sampler, "simple", positive or prompt(), prompt(""), {"samples": latent}, start,
        end, "enable",
    )[0]["samples"]  # fmt: skip


def test_a_split_on_a_flow_model_gives_the_picture_of_one_pass(student):
    model = student("sd3", "shortcut")
    for steps, cuts in ((4, [1]), (4, [3]), (4, [1, 2, 3]), (2, [1]), (8, [2, 5])):
        latent = EMPTY
        for start, end in pairwise([0, *cuts, steps]):
            latent = advanced(model, "euler", latent, steps, start, end)
        assert close(latent, advanced(model, "euler", steps=steps), 1e-4), (steps, cuts)


@each_method
def test_a_second_pass_depends_on_its_inputs_alone(method, student):
    model, sampler = student("sd15", method, corrections=Corrections((), ((0.1, 0.4),))), SAMPLERS[method]
    half = advanced(model, sampler, end=2)
    at_once = advanced(model, sampler, half, start=2)
    for steps in range(3, 8):
        advanced(model, sampler, steps=steps, end=1)
    assert torch.equal(advanced(model, sampler, half, start=2), at_once)


@pytest.mark.slow
def test_a_split_on_a_real_epsilon_model_stays_near_the_picture_of_one_pass():
    try:
        base = cifar10.load_cifar10(cifar10.download())
    except FewStepError as error:
        pytest.skip(str(error))
    model = apply_adapter(base, adapter_path("cifar10_shortcut.safetensors"), 1, "shortcut")
    clip, empty = cifar10.Cifar10Clip(), torch.zeros(2, 3, 32, 32)
    sample = partial(advanced, model, "euler", positive=clip.encode_from_tokens_scheduled(clip.tokenize("")))
    whole = sample(empty)
    for cut in (1, 2, 3):
        # Another seed's picture is more than 1 away.
        assert close(sample(sample(empty, end=cut), start=cut), whole, 0.35), cut


def test_split_sigmas_give_the_picture_of_our_sampler(student):
    model = student("sd15", "shortcut", for_steps=(4,))
    sampler, sigmas = plan = plan_for_adapter(model, 4)
    half = comfy.sample.sample_custom(
        model, stock_noise(EMPTY.shape, 3), 1, sampler, sigmas[:3], prompt(), [], EMPTY, seed=3
    )
    whole = comfy.sample.sample_custom(model, EMPTY, 1, sampler, sigmas[2:], prompt(), [], half, seed=0)
    assert close(whole, run_sampler(model, plan, prompt(), {"samples": EMPTY}, 3)["samples"], 1e-4)


@each_method
def test_a_latent_that_is_passed_on_has_the_noise_that_the_scheduler_states(method, student):
    """So that another model can take it. With every prediction at zero, the latent is that noise alone."""
    model = student("sd15", method)
    model.set_model_sampler_post_cfg_function(lambda arguments: 0 * arguments["denoised"])
    stated = comfy.samplers.simple_scheduler(model.model.model_sampling, 4)[1]
    passed_on = model.model.process_latent_in(advanced(model, SAMPLERS[method], torch.zeros(8, 4, 16, 16), end=1))
    assert float(passed_on.std()) == pytest.approx(float(stated), rel=0.03)
    assert plan_for_adapter(model, 4)[1][1] < 0.85 * stated


def test_a_latent_from_another_model_is_taken_at_its_stated_sigma(student):
    model, called = student("sd15", "shortcut"), []
    model.set_model_sampler_post_cfg_function(lambda given: called.append(given["sigma"][0]) or given["denoised"])
    advanced(model, "euler", advanced(tiny.build("sd15"), "euler", end=2), start=2)
    assert torch.allclose(called[0], comfy.samplers.simple_scheduler(model.model.model_sampling, 4)[2])


@each_method
@pytest.mark.parametrize("window", [(0.1, 0.4), (0.0, 0.3), (0.45, 0.6), (0.3, 0.45), (0.7, 1.0)], ids=str)
def test_a_window_covers_the_steps_that_it_does_without_the_adapter(window, method, student):
    """For a ControlNet, for a prompt, and for a patch inside the model that reads the sigmas as IPAdapter does."""

    def covered(model, sample):
        model, seen = model.clone(), []
        high, low = map(model.model.model_sampling.percent_to_sigma, window)

        def look(apply_model, given):
            seen.append([given["c"].get("control") is not None, len(given["cond_or_uncond"]) == 2, None])
            return apply_model(given["input"], given["timestep"], **given["c"])

        def patch(hidden, options):
            seen[-1][2] = bool(high >= options["sigmas"][0] >= low)
            return hidden

        model.set_model_unet_function_wrapper(look)
        model.set_model_input_block_patch(patch)
        control = tiny.control_net().set_cond_hint(torch.rand(1, 3, 64, 64), 1, window)
        sample(model, prompt(control=control) + prompt(control=control, start_percent=window[0], end_percent=window[1]))
        return seen

    def stock(model, positive):
        advanced(model, SAMPLERS[method], positive=positive)

    def ours(model, positive):
        run_sampler(model, plan_for_adapter(model, 4), positive, {"samples": EMPTY}, 3)

    expected, model = covered(tiny.build("sd15"), stock), student("sd15", method)
    assert expected == [[window[0] <= percent <= window[1]] * 3 for percent in (0, 0.251, 0.501, 0.751)]
    assert covered(model, stock) == covered(model, ours) == expected


@each_method
def test_each_expert_keeps_to_its_span(method, student):
    middle = float(tiny.build("sd3").model.model_sampling.sigmas[499])
    high, low = student("sd3", method, span=(1, middle)), student("sd3", method, span=(middle, 0))
    sampler = SAMPLERS[method]
    assert advanced(low, sampler, advanced(high, sampler, end=2), start=2).isfinite().all()
    both = torch.cat([plan_for_adapter(high, 2)[1], plan_for_adapter(low, 2)[1][1:]])
    assert torch.allclose(both, comfy.samplers.simple_scheduler(high.model.model_sampling, 4), atol=1e-5)
    with pytest.raises(FewStepError, match="first 50% of the steps"):
        advanced(high, sampler)
    with pytest.raises(FewStepError, match="denoise 0.50 down: lower denoise, or start at 50%"):
        advanced(low, sampler, EMPTY + 1)
    with pytest.raises(FewStepError, match="this latent is empty"):
        run_sampler(low, plan_for_adapter(low, 2), prompt(), {"samples": EMPTY}, 0)
    if method == "flash":
        with pytest.raises(FewStepError, match="stops before the picture is done"):
            FewStepFlashSampler.execute(high, prompt(), {"samples": EMPTY}, 0, 2, 1.0)
