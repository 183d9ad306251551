"""The teacher with prompts. These tests skip where it cannot be downloaded."""

import comfy.model_sampling
import pytest
import torch
from fewstep.errors import FewStepError
from fewstep.host.builtin import cifar10, cifar10_text
from support import close, stock_noise, stock_sample

SHAPE = (2, 3, 32, 32)


def encoded(text):
    clip = cifar10_text.Cifar10TextClip()
    return clip.encode_from_tokens_scheduled(clip.tokenize(text))


@pytest.fixture(scope="module")
def model():
    try:
        encoded("a truck")
        return cifar10_text.load_cifar10_text(cifar10.download())
    except FewStepError as error:
        pytest.skip(str(error))


def test_with_no_prompt_it_is_the_pretrained_model_on_sdxls_noise(model):
    plain = cifar10.load_cifar10(cifar10.download())
    sigmas = model.get_model_object("model_sampling").sigmas
    assert close(sigmas, comfy.model_sampling.ModelSamplingDiscrete().sigmas, 1e-5)

    own = plain.get_model_object("model_sampling").sigmas[[150, 600]]
    x = stock_noise(SHAPE) * own.view(-1, 1, 1, 1)
    [(empty, _)] = encoded(" ")
    with torch.no_grad():
        ours = model.model.apply_model(x, own, c_crossattn=empty.expand(len(x), -1, -1))
        theirs = plain.model.apply_model(x, own)
    assert close(x - ours, x - theirs, 0.01)


@pytest.mark.slow
def test_guidance_brings_out_the_prompts_colour(model):
    def redness(text, cfg):
        red, _, blue = stock_sample(model, SHAPE, 6, cfg, encoded(text), encoded("")).clamp(-1, 1).mean((0, 2, 3))
        return red - blue

    guided, unguided = (redness("a red truck", cfg) - redness("a blue truck", cfg) for cfg in (5.0, 1.0))
    assert guided > 1.5 * unguided > 0
