"""The trainer's LoRAs, against peft's."""

import copy

import peft
import pytest
import torch
from fewstep.host.network.roles import LoraRoles
from torch import nn

ROLES = ["student", "critic"]


def both_ways(seed):
    ours = nn.Sequential(nn.Conv2d(3, 5, 3, stride=2, padding=1), nn.Linear(4, 40))
    theirs, roles = copy.deepcopy(ours), LoraRoles()
    torch.manual_seed(seed)
    roles.add_to(ours, (), ROLES, 2, "all", torch.device("cpu"))
    torch.manual_seed(seed)
    for role in ROLES:
        vars(theirs).pop("peft_config", None)
        peft.inject_adapter_in_model(peft.LoraConfig(r=2, lora_alpha=2, target_modules="0|1"), theirs, role)
    return roles, ours, theirs


@pytest.mark.parametrize("seed", [0, 7])
def test_each_role_starts_and_computes_as_with_peft(seed):
    roles, ours, theirs = both_ways(seed)
    x = torch.randn(2, 3, 8, 8)
    assert torch.equal(ours(x), theirs(x))
    for role in ROLES:
        for name, weight in roles.trainable(role).items():
            other = theirs.get_parameter(name.removeprefix("diffusion_model.").replace("weight", f"{role}.weight"))
            # Both draw the down half uniformly within one bound, and start the up half at zero.
            assert weight.shape == other.shape and weight.any() == other.any()
            assert weight.abs().max() <= weight[0].numel() ** -0.5
            other.data.copy_(weight.data.normal_())
        roles.switch_to(role)
        for layer in theirs:
            layer.set_adapter(role)
        assert torch.allclose(ours(x), theirs(x), atol=1e-3)
        with torch.no_grad():
            assert torch.allclose(ours(x), theirs(x), atol=1e-3)
    assert ours.bfloat16()(x.bfloat16()).dtype == torch.bfloat16
    assert {weight.dtype for weight in roles.trainable("critic").values()} == {torch.float32}
