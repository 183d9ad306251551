"""Puts a choice of pass sizes, checkpointing and offload into force, and steps down from it when memory runs out."""

import logging
from dataclasses import replace

from ..host.network import card
from ..host.network.denoiser import ComfyDenoiser
from ..training.config import Config
from ..training.passes import SplitDenoiser
from ..training.trainer import Trainer
from .fitting import Fit, Limits, step_down

log = logging.getLogger("fewstep")


class Pace:
    """Starts at the config's own values."""

    def __init__(
        self, net: ComfyDenoiser, split_net: SplitDenoiser, trainer: Trainer, config: Config, typed: frozenset[str]
    ) -> None:
        self.net, self.split_net, self.trainer = net, split_net, trainer
        self.limits = Limits.of(config, typed)
        if net.device.type in ("cpu", "mps") or config.from_scratch:
            # These share the system's memory, and weights that are trained stay on the card.
            self.limits = replace(self.limits, offload=net.offload)
        self.rows_per_image = 1 if net.takes_guidance or config.guidance == (1, 1) else 2
        self.apply(Fit(config.batch_size, config.batch_size, config.gradient_checkpointing, net.offload))
        trainer.step_down = self.step_down

    def apply(self, fit: Fit) -> None:
        self.fit = fit
        self.trainer.images_per_pass = fit.images
        self.split_net.most_rows = fit.teacher_images * self.rows_per_image
        self.net.set_checkpointing(fit.checkpointing)
        self.net.set_offload(fit.offload)

    def step_down(self) -> bool:
        if not (leaner := step_down(self.fit, self.limits)):
            return False
        card.release(self.net.device)
        self.apply(leaner)
        log.warning("Memory ran out in step %d, which is made again with %s.", self.trainer.step + 1, leaner)
        return True
