"""The adversarial and distribution-matching losses on the student's finished samples, and the networks behind them."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Annotated, Literal

import torch
from einops import rearrange
from pydantic import Field
from torch import Tensor, nn
from torch.nn.functional import mse_loss

from ...samplers.noise import RowStreams, Stream
from ...samplers.schedule import add_noise, path_velocity, per_row, velocity_to_data
from ..contract import Batch, Condition, Denoiser, RealLatents, TrainedNetwork, pick, span_of, take
from ..rollouts import guided_velocity
from ..settings import ObjectiveSettings, PerPhase, Weight, Word
from .losses import channel_means, row_means

DISCRIMINATOR_WIDTH = 128
# The teacher's score is poorly trained at the very ends of its schedule.
DMD_MARGIN = 0.01
# Over the student's, so that the critic keeps up at one update for each of the student's.
CRITIC_RATE = 2.0


class RealismSettings(ObjectiveSettings):
    adversarial: PerPhase = (0.0, 0.0, 0.0, 0.0)
    dmd: PerPhase = (0.0, 6.0, 6.0, 6.0)
    dmd_power: float = Field(1.5, ge=0.1, le=10)
    colour: Weight = 1.0
    critic: Annotated[Literal["lora", "student"], Word] = "lora"
    discriminator_lr_scale: float = Field(1.0, gt=0, le=100)
    discriminator_positions: tuple[Annotated[float, Field(gt=0, le=1)], ...] = Field((0.01, 0.1, 0.25), min_length=1)

    @property
    def trains_critic(self) -> bool:
        return any(self.dmd) and self.critic == "lora"


@dataclass(frozen=True)
class Samples:
    """The student's finished samples, and what it was told when it made them."""

    latents: Tensor
    conditions: Sequence[Condition]
    guidance: Tensor
    jump: Tensor
    rows: Tensor
    """Their places in the update's batch."""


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


def denoising_loss(net: Denoiser, velocity: Tensor, sample: Tensor, noise: Tensor, level: Tensor) -> Tensor:
    # In sigma's units a velocity's error grows with the noise, and the noisiest rows would drown the rest.
    scale = per_row(net.schedule.input_scale(level), sample)
    return mse_loss(velocity / scale, path_velocity(sample, noise) / scale)


@dataclass(frozen=True)
class Realism:
    """Each method returns the student's loss and the other network's. They share one pass over the samples."""

    net: Denoiser
    settings: RealismSettings
    real: RealLatents
    discriminator: Discriminator | None

    def auxiliary_networks(self) -> dict[str, TrainedNetwork]:
        networks = {}
        if self.discriminator is not None:
            networks["discriminator"] = TrainedNetwork(
                dict(self.discriminator.named_parameters()),
                self.settings.adversarial,
                self.settings.discriminator_lr_scale,
            )
        if self.settings.trains_critic:
            networks["critic"] = TrainedNetwork(self.net.trainable("critic"), self.settings.dmd, CRITIC_RATE)
        return networks

    def adversarial_losses(self, samples: Samples, step: int, stream: Stream) -> tuple[Tensor, Tensor]:
        """A least-squares GAN (Mao et al., arXiv 1611.04076, eq. 9), with 1 for real and 0 for the student's."""
        assert self.discriminator is not None
        (real, real_conditions), streams = self.real(step), RowStreams(stream, "adversarial", samples.rows)
        with torch.no_grad():
            real_features = self._features(take(real, samples.rows), pick(real_conditions, samples.rows), streams)
        fake_features = self._features(samples.latents, samples.conditions, streams)
        real_score, fake_score = self.discriminator(real_features), self.discriminator(fake_features.detach())
        student_loss = (self.discriminator(fake_features) - 1).square().mean()
        return student_loss, ((real_score - 1).square().mean() + fake_score.square().mean()) / 2

    def distribution_matching_losses(self, samples: Samples, stream: Stream) -> tuple[Tensor, Tensor | None]:
        """DMD (Yin et al., arXiv 2311.18828): eq. 7 with eq. 8's weight for the student, and eq. 6 for the critic.

        The critic is told the jump that made each sample, so one step count does not make up for another's faults.
        """
        net, sample, conditions = self.net, samples.latents.detach(), samples.conditions
        streams = RowStreams(stream, "dmd", samples.rows)
        share = streams.uniform() ** self.settings.dmd_power
        level = net.schedule.level(
            min(net.placement.top, span_of(net)[0]) * (DMD_MARGIN + (1 - 2 * DMD_MARGIN) * share)
        )
        noise = net.schedule.noise_scale * streams.normal_like(sample)
        x = add_noise(sample, noise, level)
        real = velocity_to_data(x, guided_velocity(net, x, level, conditions, samples.guidance), level)
        critic_loss = None
        if self.settings.trains_critic:
            velocity = net.velocity("critic", x, level, conditions, samples.guidance, samples.jump)
            critic_loss = denoising_loss(net, velocity, sample, noise, level)
        else:
            with torch.no_grad():
                velocity = net.velocity("student", x, level, conditions, samples.guidance)
        fake = velocity_to_data(x, velocity.detach(), level)
        gradient = (fake - real) / per_row(row_means((sample - real).abs()).clamp(min=1e-6), sample)
        if self.settings.colour:
            # The teacher's score and its own samples disagree on overall colour, and users know the samples.
            gradient = gradient - channel_means(gradient)
        return mse_loss(samples.latents, sample - gradient) / 2, critic_loss

    def _features(self, latents: Tensor, conditions: Sequence[Condition], streams: RowStreams) -> Tensor:
        high, low = span_of(self.net)
        positions = low + (high - low) * torch.tensor(self.settings.discriminator_positions)
        level = self.net.schedule.level(positions[streams.below(len(positions))])
        noise = self.net.schedule.noise_scale * streams.normal_like(latents)
        return self.net.features(add_noise(latents, noise, level), level, conditions)[-1]
