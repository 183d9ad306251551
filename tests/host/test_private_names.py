"""The internals of torch and ComfyUI that the pack relies on. Setting one that has moved would raise nothing."""

import ast
import re

import comfy.model_management
import comfy.sd
import pytest
import tiny
import torch
from fewstep.host.models.fingerprint import take_fingerprint
from fewstep.host.models.loading import compute_dtype
from fewstep.host.network.blocks import Kept
from fewstep.training import torch_internals
from harness import COMFYUI, ROOT


def test_each_private_name_is_used_in_one_place():
    uses = [
        (file.name, node.attr)
        for package in ("cli", "evaluation", "host", "nodes", "run", "samplers", "training")
        for file in (ROOT / package).rglob("*.py")
        for node in ast.walk(ast.parse(file.read_text(encoding="utf-8")))
        if isinstance(node, ast.Attribute) and node.attr.startswith("_") and not node.attr.endswith("__")
        if node.attr not in ("_replace", "_asdict", "_fields")  # A named tuple's, which are public.
        if ast.unparse(node.value) not in ("self", "other", "cls", "os")
        and not re.search(rf"def {node.attr}\(|\n    {node.attr}: ", file.read_text("utf-8"))
    ]
    assert {use for use in uses if use[0] != "torch_internals.py"} == {
        ("blocks.py", "_version"),
        ("loading.py", "_is_avx512_bf16_supported"),
        ("plain_pickle.py", "_Unpickler"),
        ("rows.py", "_copy_with"),
    }


def test_torchs_list_operations_and_bf16_probe():
    values, targets = [torch.tensor([2.0])], [torch.tensor([6.0])]
    assert torch_internals.lerp_each(values, targets, 0.25)[0] == 3
    torch_internals.lerp_each_(values, targets, 0.5)
    torch_internals.mul_each_(values, 2)
    torch_internals.add_each_(values, targets, alpha=-0.5)
    assert values[0] == 5
    assert compute_dtype("auto") in (torch.bfloat16, torch.float32)


def test_torch_counts_the_writes_to_a_tensor():
    tensor = torch.ones(2, requires_grad=True) * 1
    copied, shared = Kept(tensor), Kept(tensor, copies=False)
    tensor += 1
    assert copied.tensor().tolist() == [1, 1]
    with pytest.raises(RuntimeError, match="overwritten"):
        shared.tensor()


def test_torchs_limit_on_compiled_forms():
    with torch._dynamo.config.patch(recompile_limit=8):
        torch_internals.allow_compiled_forms(9)
        assert torch._dynamo.config.recompile_limit == 9


def test_comfyui_has_the_attributes_that_the_denoiser_sets():
    assert hasattr(tiny.build("sd3").model, "manual_cast_dtype")
    for control in (tiny.control_net(), tiny.t2i_adapter()):
        assert all(hasattr(control, name) for name in ("previous_controlnet", "pre_run", "cleanup", "get_control"))
    assert "sdpa_kernel(SDPA_BACKEND_PRIORITY" in (COMFYUI / "comfy/ops.py").read_text(encoding="utf-8")
    # The flag came with the kernels that have no backward pass.
    if "comfy-kitchen" in (COMFYUI / "requirements.txt").read_text():
        assert "\nin_training = " in (COMFYUI / "comfy/model_management.py").read_text(encoding="utf-8")


def test_comfyui_keeps_the_weights_that_a_merged_lora_replaced():
    base = tiny.build("sd3")
    before = take_fingerprint(base)
    styled, _ = comfy.sd.load_lora_for_models(base, None, tiny.style_lora(base), 1, 0)
    comfy.model_management.load_models_gpu([styled], force_full_load=True)
    assert base.backup
    assert take_fingerprint(base) == before
