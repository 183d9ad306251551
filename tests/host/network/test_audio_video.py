"""A model with no family row, whose latent is a video and its sound in one nested tensor."""

import comfy.samplers
import comfy.supported_models
import pytest
import tiny
import torch
from fewstep.evaluation.judge import Judge
from fewstep.evaluation.metrics import pixel_features
from fewstep.host.models.example import Example, decoded
from fewstep.host.sampling.adapters import apply_adapter
from fewstep.host.sampling.drawing import ImageGenerator
from fewstep.nodes.samplers import FewStepFlashSampler, FewStepShortcutSampler
from random_adapters import random_adapter
from support import close

import nodes

LTXAV = {
    "cross_attention_dim": 48, "attention_head_dim": 24, "num_attention_heads": 2, "audio_cross_attention_dim": 16,
    "audio_attention_head_dim": 8, "audio_num_attention_heads": 2, "caption_channels": 16, "num_layers": 1,
    "connector_attention_head_dim": 8, "connector_num_attention_heads": 2, "connector_num_layers": 1,
}  # fmt: skip


@pytest.mark.skipif(not hasattr(comfy.supported_models, "LTXAV"), reason="This ComfyUI has no LTXAV")
@pytest.mark.parametrize("method", ["flash", "shortcut"])
@torch.no_grad()
def test_it_samples_in_our_nodes_and_in_one_or_two_stock_ones(method, tmp_path, monkeypatch):
    from comfy.nested_tensor import NestedTensor

    monkeypatch.setitem(tiny.MODELS, "with sound", ("LTXAV", LTXAV))
    base, text = tiny.build("with sound"), [[torch.ones(1, 3, 32), {}]]
    path = random_adapter(base, tmp_path / "a.safetensors", method, embedder="adaln_single.emb")
    student, name = apply_adapter(base, path, 1, method), "lcm" if method == "flash" else "euler"
    empty = {"samples": NestedTensor([torch.zeros(2, 128, 2, 2, 2), torch.zeros(2, 8, 5, 16)])}

    def stock(model, latent=empty, steps=2, **more):
        return nodes.common_ksampler(model, 3, steps, 1.0, name, "simple", text, text, latent, **more)[0]

    def same(first, second):
        return [close(a, b, 1e-4) for a, b in zip(first["samples"].unbind(), second["samples"].unbind(), strict=True)]

    node = FewStepFlashSampler if method == "flash" else FewStepShortcutSampler
    # In one step neither Flash sampler draws fresh noise.
    assert all(same(node.execute(student, text, empty, 3, 1, 1.0).result[0], stock(student, steps=1)))
    assert all(same(stock(student, stock(student, last_step=1), start_step=1, disable_noise=True), stock(student)))
    assert not any(same(stock(student), stock(base)))
    assert node.execute(student, text, empty, 3, 2, 1.0).result[0]["samples"].is_nested


@pytest.mark.skipif(not hasattr(comfy.supported_models, "LTXAV"), reason="This ComfyUI has no LTXAV")
def test_the_judge_draws_its_video_as_the_stock_sampler_does(tmp_path, monkeypatch):
    from comfy.nested_tensor import NestedTensor

    monkeypatch.setitem(tiny.MODELS, "with sound", ("LTXAV", LTXAV))
    base, text, vae = tiny.build("with sound"), [[torch.ones(1, 3, 32), {}]], tiny.Vae("with sound")
    empty = NestedTensor([torch.zeros(1, 128, 2, 2, 2), torch.zeros(1, 8, 5, 16)])
    guider, stock = comfy.samplers.CFGGuider(base), comfy.samplers.KSampler(base, 3, "cpu", "euler", "simple")
    guider.set_conds(text, text)
    example = Example(guider, empty, None, comfy.samplers.sampler_object("euler"), stock.sigmas)
    generator = ImageGenerator([""], lambda _: example, vae, 3)
    with torch.no_grad():
        expected = nodes.common_ksampler(base, 3, 3, 1.0, "euler", "simple", text, text, {"samples": empty})[0]
    assert torch.equal(next(generator.own().draw(2)).pictures, decoded(vae, expected["samples"]))
    path = random_adapter(base, tmp_path / "a.safetensors", "shortcut", embedder="adaln_single.emb")
    judge = Judge(2, 2, {"pixels": pixel_features}, lambda *_: None)
    comparison = judge.compare(generator.own(), generator.plain, generator.adapter(path, [2], "Adapter"))
    assert 0 < comparison.judged[0].score.likeness.value < 99.99
