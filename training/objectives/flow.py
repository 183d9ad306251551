"""Plain flow matching."""

from torch.nn.functional import mse_loss

from ...samplers.schedule import add_noise
from ..contract import Learner, Losses, drop_captions
from ..teacher import Examples

LOWEST_POSITION = 1e-3


class FlowMatching:
    def __init__(self, examples: Examples) -> None:
        self.examples = examples

    def helpers(self) -> dict[str, Learner]:
        return {}

    def backward(self, draw: int, progress: float) -> Losses:
        net, stream = self.examples.net, self.examples.stream("flow", draw)
        data, conditions = self.examples.real(draw)
        conditions = drop_captions(conditions, stream.uniform(len(data)) < self.examples.config.caption_dropout)
        level = net.schedule.level(stream.uniform(len(data), LOWEST_POSITION))
        noise = stream.normal_like(data)
        loss = mse_loss(net.velocity("student", add_noise(data, noise, level), level, conditions), noise - data)
        loss.backward()
        return {"flow": loss.detach()}
