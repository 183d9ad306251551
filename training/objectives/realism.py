"""The adversarial and distribution-matching terms, as gradients on the student's finished samples."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn
from torch.nn.functional import mse_loss

from ...samplers.noise import Stream
from ...samplers.schedule import add_noise, per_row
from ..config import phase_of
from ..contract import Condition, Learner, Losses
from ..teacher import Examples, guided_velocity

HEAD_WIDTH = 128
DMD_MARGIN = 0.01


class Discriminator(nn.Module):
    """A small CNN over the teacher's features. It scores patches, so it takes any resolution."""

    def __init__(self, channels: int) -> None:
        super().__init__()
        self.layers = nn.Sequential(
            # A DiT's hidden states hold values in the thousands, which would swamp the first convolution.
            nn.GroupNorm(1, channels),
            nn.Conv2d(channels, HEAD_WIDTH, kernel_size=1),
            nn.SiLU(),
            nn.Conv2d(HEAD_WIDTH, HEAD_WIDTH, kernel_size=4, stride=2, padding=2),
            nn.GroupNorm(4, HEAD_WIDTH),
            nn.SiLU(),
            nn.Conv2d(HEAD_WIDTH, 1, kernel_size=1),
        )

    def forward(self, features: Tensor) -> Tensor:
        # Torch's GroupNorm can crash in backward on the channels-last layout that tokens arrive in.
        return self.layers(features.transpose(1, 2).flatten(0, 1).contiguous())


class Realism:
    def __init__(self, examples: Examples) -> None:
        self.examples, self.net, self.config = examples, examples.net, examples.config
        self.head = self._new_head() if any(self.config.adversarial) else None

    def helpers(self) -> dict[str, Learner]:
        helpers = {}
        if self.head is not None:
            helpers["discriminator"] = Learner(dict(self.head.named_parameters()), self.config.adversarial)
        if self.config.trains_critic:
            helpers["critic"] = Learner(self.net.trainable("critic"), self.config.dmd)
        return helpers

    def gradient(
        self,
        sample: Tensor,
        conditions: Sequence[Condition],
        guidance: Tensor,
        distil_gradient: Tensor,
        draw: int,
        progress: float,
        jump: Tensor | None = None,
    ) -> tuple[Tensor, Losses]:
        """The weighted gradient of both terms on `sample`. The helpers' own gradients accumulate on the way.

        The critic is told the `jump` that made each sample, so one step count does not make up for another's faults.
        """
        phase, stream = phase_of(progress), self.examples.stream("realism", draw)
        total = torch.zeros_like(sample)
        losses: Losses = {}
        # What the VAE would clip is judged as clipped, and left where it is.
        bound = self.config.saturation or torch.inf
        sample, visible = sample.clamp(-bound, bound), sample.abs() < bound
        for name, weight in (("adversarial", self.config.adversarial[phase]), ("dmd", self.config.dmd[phase])):
            if weight == 0:
                continue
            if name == "adversarial":
                term, more = self._adversarial(sample, conditions, draw, stream)
            else:
                term, more = self._distribution_matching(sample, conditions, guidance, jump, stream)
            term = term * visible
            # Left alone, each term's size depends on the model and the latent's scale, and can drown the distillation.
            ratio = term.norm() / distil_gradient.norm().clamp(min=1e-20)
            scale = weight / ratio.clamp(min=1e-20) if self.config.balance else weight
            total += scale * term
            losses |= {**more, f"{name}_gradient_ratio": scale * ratio}
        return total, losses

    def _new_head(self) -> Discriminator:
        batch = self.examples.batches(0)
        with torch.no_grad():
            blank = torch.zeros(1, *batch.shape[1:], device=self.net.device)
            features = self.net.features(blank, torch.tensor([0.5]), batch.conditions[:1])
        return Discriminator(features.shape[1]).to(self.net.device)

    def _features(self, latents: Tensor, conditions: Sequence[Condition], stream: Stream) -> Tensor:
        positions = torch.tensor(self.config.discriminator_positions)
        level = self.net.schedule.level(positions[stream.choice(torch.ones(len(positions)), len(latents))])
        return self.net.features(add_noise(latents, stream.normal_like(latents), level), level, conditions)

    def _adversarial(
        self, sample: Tensor, conditions: Sequence[Condition], draw: int, stream: Stream
    ) -> tuple[Tensor, Losses]:
        """Least-squares GAN. One pass over the fakes serves both the student and the head."""
        assert self.head is not None
        real, real_conditions = self.examples.real(draw)
        with torch.no_grad():
            real_features = self._features(real[: len(sample)], real_conditions[: len(sample)], stream)
        sample = sample.detach().requires_grad_()
        fake_score = self.head(self._features(sample, conditions, stream))
        head_loss = (fake_score.square().mean() + (self.head(real_features) - 1).square().mean()) / 2
        head_loss.backward(inputs=list(self.head.parameters()), retain_graph=True)
        fooling_loss = (fake_score - 1).square().mean()
        (gradient,) = torch.autograd.grad(fooling_loss, sample)
        return gradient, {"adversarial": fooling_loss.detach(), "discriminator": head_loss.detach()}

    def _distribution_matching(
        self, sample: Tensor, conditions: Sequence[Condition], guidance: Tensor, jump: Tensor | None, stream: Stream
    ) -> tuple[Tensor, Losses]:
        share = stream.uniform(len(sample)) ** self.config.dmd_power
        level = self.net.schedule.level(DMD_MARGIN + (1 - 2 * DMD_MARGIN) * share)
        noise = stream.normal_like(sample)
        x, s = add_noise(sample, noise, level), per_row(level, sample)
        real = x - s * guided_velocity(self.net, x, level, conditions, guidance)
        losses = {}
        if self.config.trains_critic:
            # One pass serves twice: it is the critic's opinion, and the critic's next lesson.
            velocity = self.net.velocity("critic", x, level, conditions, guidance, jump)
            critic_loss = mse_loss(velocity, noise - sample)
            critic_loss.backward()
            losses["critic"] = critic_loss.detach()
        else:
            with torch.no_grad():
                velocity = self.net.velocity("student", x, level, conditions, guidance)
        fake = x - s * velocity.detach()
        distance = per_row((sample - real).abs().flatten(1).mean(1), sample)
        return (fake - real) / distance.clamp(min=1e-6) / sample.numel(), losses
