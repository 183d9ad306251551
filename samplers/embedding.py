"""What a Shortcut model adds to its timestep embedding."""

import torch
from torch import Tensor, nn

ENCODING = "jump_in_s"
FREQUENCIES = 16
HIDDEN = 128
GUIDANCE_UNIT = 8.0


class ScalarEmbedding(nn.Module):
    """A sinusoid and an MLP. With no biases it is zero at zero whatever it learns, and it starts at zero."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.hidden = nn.Linear(2 * FREQUENCIES, HIDDEN, bias=False)
        self.out = nn.Linear(HIDDEN, width, bias=False)
        nn.init.zeros_(self.out.weight)

    def forward(self, value: Tensor) -> Tensor:
        # Low frequencies only, so that values between the trained ones interpolate.
        angles = value[:, None] * torch.logspace(-1, 4, FREQUENCIES, base=2, device=value.device)
        features = torch.cat([angles.sin(), 1 - angles.cos()], dim=1)
        return self.out(nn.functional.silu(self.hidden(features.to(self.hidden.weight.dtype))))


class StepEmbedding(nn.Module):
    """Embeds the jump and the guidance scale. It vanishes at jump 0 and guidance 1, the base model."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.jump = ScalarEmbedding(width)
        self.guidance = ScalarEmbedding(width)

    def forward(self, jump: Tensor, guidance: Tensor) -> Tensor:
        return self.jump(jump) + self.guidance((guidance - 1) / GUIDANCE_UNIT)
