"""An adapter on a model whose weights are stored in 8 or 4 bits."""

import comfy.quant_ops
import comfy.sd
import pytest
import tiny
import torch
from benchmark.merging import FORMATS, FP8, quantised_demo
from fewstep.errors import FewStepError
from fewstep.host.builtin import demo
from fewstep.host.models.storage import true_weight
from fewstep.host.sampling.adapters import apply_adapter, loaded_adapter
from fewstep.host.sampling.own_samplers import plan_for_adapter, run_sampler
from random_adapters import random_adapter
from safetensors.torch import load_file
from support import close, prompt

FLASH = demo.FOLDER / "demo_flash.safetensors"
BAG = demo.DemoClip().encode_from_tokens_scheduled(8)


def drawn(model, positive=BAG, side=14):
    return run_sampler(model, plan_for_adapter(model, 2), positive, {"samples": torch.zeros(2, 4, side, side)}, 0)[
        "samples"
    ]


@torch.no_grad()
def unpacked(packed, plain):
    """The same values in fp32, into which ComfyUI merges exactly."""
    for name, weight in plain.model.named_parameters():
        layer = packed.model.get_submodule(name.rpartition(".")[0])
        stored = packed.model.get_parameter(name)
        weight.copy_((true_weight(layer, stored) if name.endswith("weight") else stored).float())
    return plain


@pytest.mark.parametrize("kind", FORMATS)
def test_the_adapter_keeps_the_effect_that_merging_would_round_away(kind):
    if kind not in (*FORMATS[:2], *comfy.quant_ops.QUANT_ALGOS):
        pytest.skip(f"This ComfyUI does not read {kind}")
    base = quantised_demo(kind)
    exact = drawn(apply_adapter(unpacked(base, demo.load_demo()), FLASH, 0.8, "flash"))
    apart, merged = (drawn(apply_adapter(base, FLASH, 0.8, "flash", always_merge=merge)) for merge in (False, True))
    # INT8 also rounds its inputs, and some of its layers are always merged.
    assert (apart - exact).norm() < (0.8 if "int8" in kind else 0.2) * (merged - exact).norm()
    assert not any(layer._forward_hooks for layer in base.model.modules())


def test_convolutions_are_kept_apart_too(tmp_path):
    base = tiny.build("sd15", FP8)
    path = random_adapter(base, tmp_path / "a.safetensors", "flash")
    student, exact = (apply_adapter(each, path, 1, "flash") for each in (base, unpacked(base, tiny.build("sd15"))))
    assert not student.patches
    assert any(pair.down.ndim == 4 for pair in loaded_adapter(student).pairs.values())
    assert close(drawn(student, prompt(), 8), drawn(exact, prompt(), 8), 1e-4)


@torch.no_grad()
def test_an_adapter_that_is_kept_apart_is_neither_lost_in_a_save_nor_applied_twice(tmp_path):
    student = apply_adapter(quantised_demo("fp8"), FLASH, 1, "flash")
    with pytest.raises(FewStepError, match="in this model twice"):
        drawn(comfy.sd.load_lora_for_models(student, None, load_file(FLASH), 1, 0)[0])
    with pytest.raises(FewStepError, match="turn on always_merge"):
        comfy.sd.save_checkpoint(str(tmp_path / "a.safetensors"), student)
    merged = apply_adapter(quantised_demo("fp8"), FLASH, 1, "flash", always_merge=True)
    comfy.sd.save_checkpoint(str(tmp_path / "a.safetensors"), merged)
    assert (tmp_path / "a.safetensors").is_file()


@pytest.mark.parametrize("is_merged", [True, False])
@torch.no_grad()
def test_a_small_adapter_is_found_in_an_fp8_file(is_merged, tmp_path):
    """It moves the weights by about 0.5%, a fifth of fp8's rounding."""
    base, saved = demo.load_demo(), demo.load_demo(dtype=FP8)
    path = random_adapter(base, tmp_path / "a.safetensors", "flash", size=0.003)
    apply_adapter(base, path, float(is_merged), "flash").patch_model()
    saved.model.diffusion_model.load_state_dict(base.model.diffusion_model.state_dict())
    assert loaded_adapter(apply_adapter(saved, path, 1, "flash")).was_merged == is_merged
