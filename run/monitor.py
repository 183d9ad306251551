"""Shows the updates: a bar, previews, and TensorBoard's log where that is installed. None can end the run."""

import logging
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from importlib.util import find_spec
from typing import Any

import numpy as np
from PIL import Image

from ..events import Bar
from ..training.trainer import Trainer
from .curve import Curve
from .storage.folder import RunFolder

log = logging.getLogger("fewstep")


class Monitor:
    def __init__(self, folder: RunFolder, trainer: Trainer, preview: Callable[[], Image.Image]) -> None:
        self.folder, self.trainer, self.config, self.preview = folder, trainer, trainer.config, preview
        self.step = step = trainer.step
        self.curve = Curve(folder, step)
        self.failed: set[str] = set()
        self.board: Any = None
        if not step:
            # So that the user sees at once whether this is their model.
            self._draw_if_due()
        end = trainer.controller.round_end
        self.bar = Bar(desc="Training", total=end, initial=step, unit="step", smoothing=0.02, mininterval=1)
        if find_spec("tensorboard"):
            with self._surviving("The TensorBoard log"):
                from torch.utils.tensorboard import SummaryWriter

                # A killed run logged steps past its last save. They are dropped, since they happen again.
                self.board = SummaryWriter(str(folder.tensorboard), purge_step=step + 1)

    def __enter__(self) -> "Monitor":
        return self

    def __exit__(self, *_: object) -> None:
        with self._surviving("The progress bar"):
            self.bar.close()
        self._on_board("close")

    def after_update(self, losses: dict[str, float]) -> None:
        self.step = self.trainer.step
        if "held_out" in losses:
            distance, error = losses["held_out"], losses.pop("held_out_error")
            self.curve.add(self.step, distance, error, self.trainer.is_between_rounds)
        self.bar.set_postfix({name: f"{loss:.4f}" for name, loss in losses.items() if "gradient" not in name}, False)
        self.bar.update(self.step - self.bar.n)
        for name, value in losses.items():
            self._on_board("add_scalar", name, value, self.step)
        self._draw_if_due()

    def _draw_if_due(self) -> None:
        if self.config.preview_every and self.step % self.config.preview_every == 0:
            with self._surviving("A preview"):
                picture = self.preview()
                with self.folder.writing(self.folder.preview(self.step)) as scratch:
                    picture.save(scratch, "PNG")
                self._on_board("add_image", "preview", np.array(picture), self.step, dataformats="HWC")

    def _on_board(self, method: str, *values: Any, **options: Any) -> None:
        # A writer that has failed is dropped: its thread is dead, and its queue would fill up and block.
        board, self.board = self.board, None
        if board is not None:
            with self._surviving("The TensorBoard log"):
                getattr(board, method)(*values, **options)
                self.board = board

    @contextmanager
    def _surviving(self, what: str) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            if what not in self.failed:
                self.failed.add(what)
                cause = str(error) or repr(error)
                log.warning("%s failed at step %d, and training goes on. %s", what, self.step, cause)
