"""Runs updates until the end or a request to stop, and saves on the way."""

import logging
import math
import signal
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass

from ..errors import FewStepError
from ..training.processes import any_process, process_count
from ..training.trainer import Trainer
from .storage.saves import Saves
from .storage.snapshots import Snapshots

log = logging.getLogger("fewstep")
SAVE_SECONDS = 600
# An update that takes no longer than this after a request to stop is finished first.
GRACE_SECONDS = 3


class Interrupted(BaseException):
    """Abandons the update in hand, which has changed no weight yet. Custom nodes would swallow an Exception."""


class StopRequest:
    def __init__(self) -> None:
        self.made_at = math.inf

    def make(self, *_: object) -> None:
        self.made_at = min(self.made_at, time.monotonic())

    @property
    def is_made(self) -> bool:
        return self.made_at < math.inf

    def interrupt_if_overdue(self) -> None:
        # Several processes can stop only together, between updates.
        if time.monotonic() > self.made_at + GRACE_SECONDS and process_count() == 1:
            raise Interrupted


@contextmanager
def stop_requests() -> Iterator[StopRequest]:
    """Turns Ctrl-C, SIGTERM and a closed terminal into a request, so that the run can save first."""
    requested = StopRequest()
    numbers = [getattr(signal, name) for name in ("SIGINT", "SIGTERM", "SIGHUP", "SIGBREAK") if hasattr(signal, name)]
    # Under nohup the hang-up is ignored, and must stay so.
    numbers = [n for n in numbers if n.name != "SIGHUP" or signal.getsignal(n) != signal.SIG_IGN]
    previous = {number: signal.signal(number, requested.make) for number in numbers}
    try:
        yield requested
    finally:
        for number, handler in previous.items():
            signal.signal(number, handler)


def follow_round(trainer: Trainer) -> bool:
    """The loop of every process but the main one, which alone writes and reports."""
    with stop_requests() as requested:
        while True:
            trainer.update()
            if any_process(requested.is_made):
                return False
            if trainer.is_between_rounds:
                return True


@dataclass(frozen=True)
class Loop:
    trainer: Trainer
    saves: Saves
    snapshots: Snapshots

    def run_round(self, requested: StopRequest, after_update: Callable[[dict[str, float]], None]) -> bool:
        """Returns False if it was asked to stop."""
        trainer, config, saved_at = self.trainer, self.trainer.config, time.monotonic()
        with suppress(Interrupted):
            while True:
                losses = self._update()
                is_stopping = any_process(requested.is_made)
                is_last = trainer.is_between_rounds or is_stopping
                is_due = trainer.step % config.save_every == 0 or time.monotonic() > saved_at + SAVE_SECONDS
                # A skipped update has no losses, and may mean that the weights are no longer sound.
                if is_last or (losses and is_due):
                    self._save(must_succeed=is_last)
                    saved_at = time.monotonic()
                after_update(losses)
                if is_last:
                    return not is_stopping
        if trainer.step != (self.saves.step or 0):
            self._save(must_succeed=True)
        return False

    def _update(self) -> dict[str, float]:
        """Whatever ends the run, the updates before it are saved."""
        try:
            return self.trainer.update()
        except Exception:
            if self.trainer.is_whole and self.trainer.step > (self.saves.step or 0):
                with suppress(Exception):
                    self._save(must_succeed=False)
            raise

    def _save(self, must_succeed: bool) -> None:
        step = self.trainer.step
        try:
            self.snapshots.take(step, is_result=self.trainer.is_between_rounds)
        except (FewStepError, OSError) as error:
            log.warning("The snapshot of step %d failed, and the run goes on. %s", step, error)
        try:
            self.saves.write(self.trainer)
        except FewStepError as error:
            log.warning("The save of step %d failed, and will be tried again. %s", step, error)
            if must_succeed:
                self.saves.write(self.trainer)
