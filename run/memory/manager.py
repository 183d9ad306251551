"""Puts a choice of pass sizes, checkpointing and offload into force, and steps down from it when memory runs out."""

from dataclasses import replace

from ...host.network import card
from ...host.network.denoiser import ComfyDenoiser
from ...training.config import Config
from ...training.microbatches import SplitDenoiser
from .settings import Limits, MemorySettings, step_down


class MemoryManager:
    """Starts at the config's own values."""

    def __init__(self, net: ComfyDenoiser, config: Config, user_set_keys: frozenset[str]) -> None:
        self.net, self.split_net, self.limits = net, SplitDenoiser(net), Limits.of(config, user_set_keys)
        if net.device.type in ("cpu", "mps") or config.from_scratch:
            # These share the system's memory, and weights that are trained stay on the card.
            self.limits = replace(self.limits, offload=net.offloader.share)
        self._rows_per_image = 1 if net.takes_guidance or config.guidance == (1, 1) else 2
        images = config.batch_size
        self.apply(MemorySettings(images, images, config.gradient_checkpointing, net.offloader.share))

    @property
    def images(self) -> int:
        return self.fit.images

    def apply(self, fit: MemorySettings) -> None:
        self.fit, self.net.blocks.checkpointing = fit, fit.checkpointing
        self.split_net.most_images = fit.teacher_images
        self.split_net.most_rows = fit.teacher_images * self._rows_per_image
        self.net.offloader.place(fit.offload)

    def step_down(self) -> MemorySettings | None:
        if leaner := step_down(self.fit, self.limits):
            card.release(self.net.device)
            self.apply(leaner)
        return leaner
