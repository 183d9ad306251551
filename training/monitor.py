"""Shows a run's progress: a bar, TensorBoard logs, previews, and events for the train node. None can end the run."""

import logging
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
from PIL import Image
from torch.utils.tensorboard import SummaryWriter
from tqdm import tqdm

from ..files import replacing
from .config import Config

log = logging.getLogger("fewstep")
Listener = Callable[[dict[str, Any]], None]
EVENT_SECONDS = 0.5


class _Bar(tqdm):
    def refresh(self, *_: Any, **__: Any) -> None:
        """After a failed write, tqdm's own keeps the lock of all bars, and one in another thread waits for ever."""
        with self.get_lock():
            super().refresh(nolock=True)


class Monitor:
    def __init__(
        self, config: Config, step: int, preview: Callable[[], Image.Image], listener: Listener | None
    ) -> None:
        self.config, self.step, self.preview, self.listener = config, step, preview, listener
        self.last_event = 0.0
        self.failed: set[str] = set()
        self.bar = _Bar(
            desc="Training", total=config.steps, initial=step, unit="step", smoothing=0.02, mininterval=1, delay=0.1
        )
        self.board: SummaryWriter | None = None
        with self._surviving("The TensorBoard log"):
            # A killed run logged steps past its last save. They are dropped, since they happen again.
            self.board = SummaryWriter(str(config.folder / "tensorboard"), purge_step=step + 1)

    def __enter__(self) -> "Monitor":
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        with self._surviving("The progress bar"):
            self.bar.close()
        self._on_board(SummaryWriter.close)
        self.board = None

    def after_update(self, losses: dict[str, float]) -> None:
        self.step += 1
        shown = {name: f"{value:.4f}" for name, value in losses.items() if "gradient" not in name}
        with self._surviving("The progress bar"):
            self.bar.set_postfix(shown, refresh=False)
            self.bar.update()
        for name, value in losses.items():
            self._on_board(SummaryWriter.add_scalar, name, value, self.step)
        event: dict[str, Any] = {"step": self.step, "steps": self.config.steps}
        if self.config.preview_every and self.step % self.config.preview_every == 0:
            with self._surviving("A preview"):
                self._write_preview()
                event["preview"] = True
        due = "preview" in event or self.step == self.config.steps or time.monotonic() > self.last_event + EVENT_SECONDS
        if self.listener and due:
            left = tqdm.format_interval((self.config.steps - self.step) / (self.bar.format_dict["rate"] or 1))
            parts = [f"Step {self.step} of {self.config.steps}, {left} left", ", ".join(map(" ".join, shown.items()))]
            self.listener(event | {"text": "\n".join(parts)})
            self.last_event = time.monotonic()

    def _write_preview(self) -> None:
        picture, path = self.preview(), self.config.folder / "previews" / f"{self.step:07}.png"
        with replacing(path) as scratch:
            picture.save(scratch, "PNG")
        self._on_board(SummaryWriter.add_image, "preview", np.array(picture), self.step, dataformats="HWC")

    def _on_board(self, method: Callable[..., None], *values: Any, **options: Any) -> None:
        # A writer that has failed is dropped: its thread is dead, and its queue would fill up and block.
        board, self.board = self.board, None
        if board is not None:
            with self._surviving("The TensorBoard log"):
                method(board, *values, **options)
                self.board = board

    @contextmanager
    def _surviving(self, what: str) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            if what not in self.failed:
                self.failed.add(what)
                log.warning(
                    "%s failed at step %d, and training goes on. %s", what, self.step, str(error) or repr(error)
                )
