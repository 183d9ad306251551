"""What an adapter that was trained for some step counts does in ComfyUI's own nodes."""

import comfy.k_diffusion.sampling
import comfy.sd
import pytest
import tiny
import torch
from fewstep.adapter_file import read_adapter_info
from fewstep.errors import FewStepError
from fewstep.files import read_tensors
from fewstep.host.sampling.adapters import apply_adapter
from fewstep.host.sampling.own_samplers import plan_for_adapter, run_sampler
from fewstep.samplers.noise import Stream
from support import close, exported, in_trainer, jumble, prompt, stock_sample

import nodes

SHAPE = (1, 4, 8, 8)


def jumbled(training):
    jumble(training)
    if learnt := training.trainer.learnt:
        learnt.weights.data += 0.1 * Stream(0).normal_like(learnt.weights)
    return training


@torch.no_grad()
def ksampler(model, sampler, steps, scheduler="simple", denoise=1.0):
    latent = {"samples": torch.full(SHAPE, float(denoise < 1))}
    return nodes.KSampler().sample(model, 0, steps, 1, sampler, scheduler, prompt(), prompt(), latent, denoise)[0][
        "samples"
    ]


@pytest.mark.parametrize("name", ["sd15", "sd3"])
def test_stock_euler_takes_the_trainers_own_steps_with_their_corrections(name, make_training, tmp_path):
    training = jumbled(make_training(name))
    path = exported(training, tmp_path)
    model, guidance = apply_adapter(tiny.build(name), path, 1, "shortcut"), read_adapter_info(path).default_guidance
    assert read_adapter_info(path).for_steps == (2, 3, 4, 8)
    for steps in (4, 10):
        ours = in_trainer(training, "shortcut", steps, guidance, item=2)
        assert close(stock_sample(model, ours.shape, steps), ours, 0.01)
    training.trainer.learnt.weights.data.zero_()
    assert not close(in_trainer(training, "shortcut", steps, guidance, item=2), ours, 0.02)
    again = make_training(name, init=str(path))
    assert again.trainer.corrections == read_adapter_info(path).corrections


def test_a_default_flash_adapter_is_a_plain_lora_and_refuses_longer_steps_than_it_learnt(
    make_training, tmp_path, monkeypatch
):
    # On a CPU, v0.3.75's `lcm` would repeat the starting noise, which only our loader prevents.
    monkeypatch.setattr(comfy.k_diffusion.sampling, "default_noise_sampler", lambda x, **_: lambda *_: x.flip(2).sign())
    path, base = exported(jumbled(make_training("sd15", method="flash")), tmp_path), tiny.build("sd15")
    assert read_adapter_info(path).is_plain_lora
    plain = ksampler(comfy.sd.load_lora_for_models(base, None, read_tensors(path), 1, 0)[0], "lcm", 4)
    model = apply_adapter(base, path, 1, "flash")
    assert close(ksampler(model, "lcm", 4), plain, 1e-4)
    assert torch.allclose(plan_for_adapter(model, 4)[1], comfy.samplers.simple_scheduler(base.model.model_sampling, 4))
    for too_few in (
        lambda: ksampler(model, "lcm", 3),
        lambda: ksampler(model, "lcm", 1, denoise=0.5),
        lambda: run_sampler(model, plan_for_adapter(model, 2), prompt(), {"samples": torch.zeros(SHAPE)}, 0),
    ):
        with pytest.raises(FewStepError, match="trained for 4 steps or more"):
            too_few()
    assert ksampler(model, "lcm", 2, denoise=0.5).isfinite().all()
