"""Plain flow matching."""

from dataclasses import dataclass

from torch.nn.functional import mse_loss

from ...samplers.noise import Streams
from ...samplers.schedule import add_noise, path_velocity
from ..contract import Denoiser, Losses, RealLatents, TrainedNetwork, drop_captions
from ..settings import ObjectiveSettings, Share

LOWEST_POSITION = 1e-3


class FlowSettings(ObjectiveSettings):
    caption_dropout: Share = 0.1


@dataclass(frozen=True)
class FlowMatching:
    net: Denoiser
    settings: FlowSettings
    real: RealLatents
    streams: Streams

    def auxiliary_networks(self) -> dict[str, TrainedNetwork]:
        return {}

    def backward(self, micro_step: int, progress: float) -> Losses:
        net, stream = self.net, self.streams("flow", micro_step)
        data, conditions = self.real(micro_step)
        conditions = drop_captions(conditions, stream.uniform(len(data)) < self.settings.caption_dropout)
        level = net.schedule.level(stream.uniform(len(data), LOWEST_POSITION))
        noise = stream.normal_like(data)
        velocity = net.velocity("student", add_noise(data, noise, level), level, conditions)
        loss = mse_loss(velocity, path_velocity(data, noise))
        loss.backward()
        return {"flow": loss.detach()}
