"""Plain flow matching."""

from dataclasses import dataclass

from torch import Tensor

from ...samplers.noise import Streams
from ...samplers.schedule import add_noise, path_velocity
from ..contract import ONE_PASS, Denoiser, Losses, Passes, RealLatents, TrainedNetwork, drop_captions, span_of
from ..microbatches import backward_mean
from ..settings import ObjectiveSettings, Share
from .losses import distance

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

    def backward(self, step: int, progress: float, passes: Passes = ONE_PASS) -> Losses:
        net, stream = self.net, self.streams("flow", step)
        data, conditions = self.real(step)
        conditions = drop_captions(conditions, stream.uniform(len(data)) < self.settings.caption_dropout)
        high, low = span_of(net)
        level = net.schedule.level(stream.uniform(len(data), max(low, LOWEST_POSITION), high))
        noise = net.schedule.noise_scale * stream.normal_like(data)
        x, target = add_noise(data, noise, level), path_velocity(data, noise)

        def row_losses(rows: slice) -> Tensor:
            return distance(net.velocity("student", x[rows], level[rows], conditions[rows]), target[rows], 0)

        return {"flow": backward_mean(row_losses, len(x), passes)}
