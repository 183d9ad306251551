"""The adversarial and distribution-matching terms, as gradients on the student's finished samples."""

from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from typing import Annotated, Literal

import torch
from einops import rearrange
from pydantic import Field
from torch import Tensor, nn
from torch.nn.functional import mse_loss

from ...samplers.noise import Stream, Streams
from ...samplers.schedule import add_noise, path_velocity, per_row, velocity_to_data
from ..contract import Batch, Condition, Denoiser, Losses, RealLatents, TrainedNetwork
from ..settings import PerPhase, Word, phase_of
from ..teacher import guided_velocity
from .distance import DistanceSettings

DISCRIMINATOR_WIDTH = 128
DMD_MARGIN = 0.01


class RealismSettings(DistanceSettings):
    adversarial: PerPhase = (0.0, 0.0, 2.0, 2.0)
    dmd: PerPhase = (0.0, 0.0, 2.0, 2.0)
    dmd_power: float = Field(2.0, ge=0.1, le=10)
    balance: bool = True
    critic: Annotated[Literal["lora", "student"], Word] = "lora"
    discriminator_positions: tuple[Annotated[float, Field(gt=0, le=1)], ...] = Field((0.01, 0.1, 0.25), min_length=1)

    @property
    def trains_critic(self) -> bool:
        return any(self.dmd) and self.critic == "lora"

    def work_in(self, phase: int) -> Hashable:
        return bool(self.adversarial[phase]), bool(self.dmd[phase])


class Discriminator(nn.Module):
    """A small CNN over the teacher's features. It scores patches, so it takes any resolution."""

    def __init__(self, channels: int) -> None:
        super().__init__()
        self.layers = nn.Sequential(
            # A DiT's hidden states hold values in the thousands, which would swamp the first convolution.
            nn.GroupNorm(1, channels),
            nn.Conv2d(channels, DISCRIMINATOR_WIDTH, kernel_size=1),
            nn.SiLU(),
            nn.Conv2d(DISCRIMINATOR_WIDTH, DISCRIMINATOR_WIDTH, kernel_size=4, stride=2, padding=2),
            nn.GroupNorm(4, DISCRIMINATOR_WIDTH),
            nn.SiLU(),
            nn.Conv2d(DISCRIMINATOR_WIDTH, 1, kernel_size=1),
        )

    def forward(self, features: Tensor) -> Tensor:
        # Torch's GroupNorm can crash in backward on the channels-last layout that tokens arrive in.
        return self.layers(rearrange(features, "b c t h w -> (b t) c h w").contiguous())


@torch.no_grad()
def build_discriminator(net: Denoiser, batch: Batch) -> Discriminator:
    """One pass of the teacher finds the width of its features."""
    blank = torch.zeros(1, *batch.shape[1:], device=net.device)
    features = net.features(blank, torch.tensor([0.5]), batch.conditions[:1])[-1]
    return Discriminator(features.shape[1]).to(net.device)


@dataclass(frozen=True)
class Realism:
    net: Denoiser
    settings: RealismSettings
    real: RealLatents
    streams: Streams
    discriminator: Discriminator | None

    def auxiliary_networks(self) -> dict[str, TrainedNetwork]:
        networks = {}
        if self.discriminator is not None:
            networks["discriminator"] = TrainedNetwork(
                dict(self.discriminator.named_parameters()), self.settings.adversarial
            )
        if self.settings.trains_critic:
            networks["critic"] = TrainedNetwork(self.net.trainable("critic"), self.settings.dmd)
        return networks

    def gradient(
        self,
        sample: Tensor,
        conditions: Sequence[Condition],
        guidance: Tensor,
        distil_gradient: Tensor,
        micro_step: int,
        progress: float,
        jump: Tensor | None = None,
    ) -> tuple[Tensor, Losses]:
        """The weighted gradient of both terms on `sample`. Also accumulates the discriminator's and critic's.

        The critic is told the `jump` that made each sample, so one step count does not make up for another's faults.
        """
        phase, stream = phase_of(progress), self.streams("realism", micro_step)
        total = torch.zeros_like(sample)
        losses: Losses = {}
        # Values that the VAE would clip are clamped, and get no gradient.
        bound = self.settings.saturation or torch.inf
        sample, visible = sample.clamp(-bound, bound), sample.abs() < bound
        for name, weight in (("adversarial", self.settings.adversarial[phase]), ("dmd", self.settings.dmd[phase])):
            if weight == 0:
                continue
            if name == "adversarial":
                term, more = self._adversarial(sample, conditions, micro_step, stream)
            else:
                term, more = self._distribution_matching(sample, conditions, guidance, jump, stream)
            term = term * visible
            # Left alone, each term's size depends on the model and the latent's scale, and can drown the distillation.
            ratio = term.norm() / distil_gradient.norm().clamp(min=1e-20)
            scale = weight / ratio.clamp(min=1e-20) if self.settings.balance else weight
            total += scale * term
            losses |= {**more, f"{name}_gradient_ratio": scale * ratio}
        return total, losses

    def _features(self, latents: Tensor, conditions: Sequence[Condition], stream: Stream) -> Tensor:
        positions = torch.tensor(self.settings.discriminator_positions)
        level = self.net.schedule.level(positions[stream.choice(torch.ones(len(positions)), len(latents))])
        return self.net.features(add_noise(latents, stream.normal_like(latents), level), level, conditions)[-1]

    def _adversarial(
        self, sample: Tensor, conditions: Sequence[Condition], micro_step: int, stream: Stream
    ) -> tuple[Tensor, Losses]:
        """Least-squares GAN. One pass over the fakes serves both the student and the discriminator."""
        assert self.discriminator is not None
        real, real_conditions = self.real(micro_step)
        with torch.no_grad():
            real_features = self._features(real[: len(sample)], real_conditions[: len(sample)], stream)
        sample = sample.detach().requires_grad_()
        fake_score = self.discriminator(self._features(sample, conditions, stream))
        discriminator_loss = (fake_score.square().mean() + (self.discriminator(real_features) - 1).square().mean()) / 2
        discriminator_loss.backward(inputs=list(self.discriminator.parameters()), retain_graph=True)
        generator_loss = (fake_score - 1).square().mean()
        (gradient,) = torch.autograd.grad(generator_loss, sample)
        return gradient, {"adversarial": generator_loss.detach(), "discriminator": discriminator_loss.detach()}

    def _distribution_matching(
        self, sample: Tensor, conditions: Sequence[Condition], guidance: Tensor, jump: Tensor | None, stream: Stream
    ) -> tuple[Tensor, Losses]:
        share = stream.uniform(len(sample)) ** self.settings.dmd_power
        level = self.net.schedule.level(DMD_MARGIN + (1 - 2 * DMD_MARGIN) * share)
        noise = stream.normal_like(sample)
        x = add_noise(sample, noise, level)
        real = velocity_to_data(x, guided_velocity(self.net, x, level, conditions, guidance), level)
        losses = {}
        if self.settings.trains_critic:
            # The critic denoises the student's sample. One pass gives both the fake score and the critic's own loss.
            velocity = self.net.velocity("critic", x, level, conditions, guidance, jump)
            critic_loss = mse_loss(velocity, path_velocity(sample, noise))
            critic_loss.backward()
            losses["critic"] = critic_loss.detach()
        else:
            with torch.no_grad():
                velocity = self.net.velocity("student", x, level, conditions, guidance)
        fake = velocity_to_data(x, velocity.detach(), level)
        distance = per_row((sample - real).abs().flatten(1).mean(1), sample)
        return (fake - real) / distance.clamp(min=1e-6) / sample.numel(), losses
