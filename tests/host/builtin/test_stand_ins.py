"""The built-in models behave as real ones do under the stock nodes."""

import comfy.sd
import pytest
import tiny
import torch
from comfy_extras.nodes_model_advanced import ModelSamplingAuraFlow, ModelSamplingFlux, ModelSamplingSD3
from fewstep.errors import FewStepError
from fewstep.host.builtin import cifar10, demo
from fewstep.host.sampling.adapters import adapter_path, apply_adapter
from support import close, stock_sample

import nodes

each_vae = pytest.mark.parametrize(("vae", "side"), [(demo.DemoVae(), 112), (cifar10.Cifar10Vae(), 256)])


@each_vae
@pytest.mark.parametrize("size", [(375, 500), (9, 17), (112, 112)])
def test_a_picture_of_any_size_comes_back_at_the_models(vae, side, size):
    ramp = torch.linspace(0, 1, size[1]).view(1, 1, -1, 1).expand(1, *size, 4)
    [latent] = nodes.VAEEncode().encode(vae, ramp)
    [picture] = nodes.VAEDecode().decode(vae, latent)
    assert close(picture, torch.linspace(0, 1, side).view(1, 1, -1, 1).expand(1, side, side, 3), 0.06)
    assert torch.equal(nodes.VAEEncodeTiled().encode(vae, ramp, 64, 32)[0]["samples"], latent["samples"])
    assert torch.equal(nodes.VAEDecodeTiled().decode(vae, latent, 64, 32)[0], picture)
    [masked] = nodes.VAEEncodeForInpaint().encode(vae, ramp[..., :3], torch.ones(1, *size))
    assert masked["samples"].shape == latent["samples"].shape


@pytest.mark.parametrize(("clip", "text"), [(demo.DemoClip(), "bag"), (cifar10.Cifar10Clip(), "")])
def test_the_text_encoder_passes_through_load_lora_and_clip_skip(clip, text):
    model = demo.load_demo()
    styled, passed = comfy.sd.load_lora_for_models(model, clip, tiny.style_lora(model), 1, 1)
    [passed] = nodes.CLIPSetLastLayer().set_last_layer(passed, -2)
    assert styled.patches
    assert torch.equal(*(nodes.CLIPTextEncode().encode(each, text)[0][0][0] for each in (clip, passed)))


def test_a_model_sampling_node_changes_only_the_shift():
    model, bag = demo.load_demo(), demo.DemoClip().encode_from_tokens_scheduled(8)

    def sample(patched):
        return stock_sample(patched, (1, 4, 14, 14), positive=bag, negative=bag)

    for [patched] in (
        ModelSamplingSD3().patch(model, 1.0),
        ModelSamplingAuraFlow().patch_aura(model, 1.0),
        ModelSamplingFlux().patch(model, 0.0, 0.0, 112, 112),
    ):
        assert close(sample(patched), sample(model), 1e-3)
    assert not close(sample(ModelSamplingSD3().patch(model, 3.0)[0]), sample(model), 1e-2)


def test_the_other_built_in_models_adapter_names_the_right_file():
    with pytest.raises(FewStepError, match="The adapter for this model is demo_flash.safetensors"):
        apply_adapter(demo.load_demo(), adapter_path("cifar10_flash.safetensors"), 1.0, "flash")
