"""Shows a run's progress: a bar, TensorBoard logs, previews, and events for the train node."""

import time
from collections.abc import Callable
from typing import Any

import numpy as np
from PIL import Image
from torch.utils.tensorboard import SummaryWriter
from tqdm import tqdm

from ..files import replacing
from .config import Config

Listener = Callable[[dict[str, Any]], None]
EVENT_SECONDS = 0.5


class Monitor:
    def __init__(
        self, config: Config, step: int, preview: Callable[[], Image.Image], listener: Listener | None
    ) -> None:
        self.config, self.step, self.preview, self.listener = config, step, preview, listener
        self.bar = tqdm(desc="Training", total=config.steps, initial=step, unit="step", smoothing=0.02, mininterval=1)
        # A killed run logged steps past its last save. They are dropped, since they happen again.
        self.board = SummaryWriter(str(config.folder / "tensorboard"), purge_step=step + 1)
        self.last_event = 0.0

    def __enter__(self) -> "Monitor":
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        self.bar.close()
        self.board.close()

    def after_update(self, losses: dict[str, float]) -> None:
        self.step += 1
        shown = {name: f"{value:.4f}" for name, value in losses.items() if "gradient" not in name}
        self.bar.set_postfix(shown, refresh=False)
        self.bar.update()
        for name, value in losses.items():
            self.board.add_scalar(name, value, self.step)
        event: dict[str, Any] = {"step": self.step, "steps": self.config.steps}
        if self.config.preview_every and self.step % self.config.preview_every == 0:
            self._write_preview()
            event["preview"] = True
        due = "preview" in event or self.step == self.config.steps or time.monotonic() > self.last_event + EVENT_SECONDS
        if self.listener and due:
            left = tqdm.format_interval((self.config.steps - self.step) / (self.bar.format_dict["rate"] or 1))
            parts = [f"step {self.step} of {self.config.steps}, {left} left", *map(" ".join, shown.items())]
            self.listener(event | {"text": "\n".join(parts)})
            self.last_event = time.monotonic()

    def _write_preview(self) -> None:
        picture, path = self.preview(), self.config.folder / "previews" / f"{self.step:07}.png"
        path.parent.mkdir(exist_ok=True)
        with replacing(path) as scratch:
            picture.save(scratch, "PNG")
        self.board.add_image("preview", np.array(picture), self.step, dataformats="HWC")
