"""What sets each subject apart in the frozen model's own activations. Added to a block, that draws the subject."""

from collections import defaultdict
from collections.abc import Sequence
from contextlib import ExitStack
from functools import partial
from typing import Any

import torch
from comfy.ldm.modules.diffusionmodules.model import ResnetBlock
from fewstep.host.builtin import cifar10
from torch import Tensor

from .captions import SUBJECTS, Label

# The decoder's blocks at 4 and 8 pixels. Their activations tell the subject best.
STEERED_BLOCKS = ("up.3", "up.2")
# Low noise, at which the subject is plain to see, and its timestep.
SIGMA, TIMESTEP = 0.3, 88


@torch.no_grad()
def subject_directions(pictures: Tensor, labels: Sequence[Label], pretrained: dict[str, Tensor]) -> dict[str, Tensor]:
    """By block, as (subjects, channels): the mean activation of a subject's clear pictures, less that of all."""
    network, activations = cifar10.Cifar10UNet(torch.bfloat16).eval(), defaultdict(list)
    network.load_state_dict(pretrained)

    def record(name: str, _layer: Any, _inputs: Any, output: Tensor) -> None:
        activations[name].append(output.float().mean((2, 3)))

    with ExitStack() as hooks:
        for name, block in network.named_modules():
            if isinstance(block, ResnetBlock) and name.startswith(STEERED_BLOCKS):
                # The time embedding, and so the prompt, is added to this layer's output.
                hooks.enter_context(block.conv1.register_forward_hook(partial(record, name)))
        for part in pictures.split(16):
            x = (part + SIGMA * torch.randn_like(part)) / (1 + SIGMA**2) ** 0.5
            network(x.bfloat16(), torch.full((len(part),), TIMESTEP))
    members = torch.tensor([[label.is_clear and label.subject == name for label in labels] for name in SUBJECTS])
    weights = members / members.sum(1, keepdim=True) - 1 / len(labels)
    return {name: weights @ torch.cat(parts) for name, parts in activations.items()}
