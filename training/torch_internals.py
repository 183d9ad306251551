"""Every private name of torch that the pack uses. tests/host/test_private_names.py fails if one moves."""

import torch

# One kernel for a whole list of tensors, as in torch's own optimisers. There is no public form.
lerp_each = torch._foreach_lerp
lerp_each_ = torch._foreach_lerp_
mul_each_ = torch._foreach_mul_
add_each_ = torch._foreach_add_


def allow_compiled_forms(count: int) -> None:
    """Past its limit of 8 for a function, torch.compile runs each new form of call uncompiled."""
    torch._dynamo.config.cache_size_limit = count
