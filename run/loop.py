"""Runs updates until the end or a request to stop, and saves on the way."""

import logging
import signal
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from threading import Event

from ..errors import FewStepError
from ..training.processes import any_process
from ..training.trainer import Trainer
from .storage.saves import History, Saves
from .storage.snapshots import Snapshots

log = logging.getLogger("fewstep")
SAVE_SECONDS = 600


@contextmanager
def stop_requests() -> Iterator[Event]:
    """Turns Ctrl-C, SIGTERM and a closed terminal into a flag, so that the update in hand can finish."""
    requested = Event()
    numbers = [getattr(signal, name) for name in ("SIGINT", "SIGTERM", "SIGHUP", "SIGBREAK") if hasattr(signal, name)]
    # Under nohup the hang-up is ignored, and must stay so.
    numbers = [n for n in numbers if n.name != "SIGHUP" or signal.getsignal(n) != signal.SIG_IGN]
    previous = {number: signal.signal(number, lambda *_: requested.set()) for number in numbers}
    try:
        yield requested
    finally:
        for number, handler in previous.items():
            signal.signal(number, handler)


def follow_updates(trainer: Trainer) -> bool:
    """The loop of every process but the main one, which alone writes and reports."""
    with stop_requests() as requested:
        while not trainer.is_finished:
            trainer.update()
            if any_process(requested.is_set()):
                return False
    return True


@dataclass(frozen=True)
class Loop:
    trainer: Trainer
    saves: Saves
    snapshots: Snapshots
    history: History

    def run(self, after_update: Callable[[dict[str, float]], None]) -> bool:
        """Returns False if it was asked to stop."""
        trainer, config, saved_at = self.trainer, self.trainer.config, time.monotonic()
        with stop_requests() as requested:
            while not trainer.is_finished:
                losses = self._update()
                for name, value in losses.items():
                    self.history.setdefault(name, []).append((trainer.step, value))
                if any_process(requested.is_set()):
                    self._insist_on_saving()
                    return False
                is_due = trainer.step % config.save_every == 0 or time.monotonic() > saved_at + SAVE_SECONDS
                if is_due and losses and not trainer.is_finished:
                    self._try_to_save()
                    saved_at = time.monotonic()
                after_update(losses)
            if not (self.saves.is_finished and self.saves.step == trainer.step):
                self._insist_on_saving()
        return not requested.is_set()

    def _update(self) -> dict[str, float]:
        """Whatever ends the run, the updates before it are saved."""
        try:
            return self.trainer.update()
        except Exception:
            if self.trainer.is_whole and self.trainer.step > (self.saves.step or 0):
                with suppress(Exception):
                    self._save()
            raise

    def _save(self) -> None:
        step, is_finished = self.trainer.step, self.trainer.is_finished
        try:
            self.snapshots.take(step, is_finished)
        except (FewStepError, OSError) as error:
            log.warning("The snapshot of step %d failed, and the run goes on. %s", step, error)
        self.saves.write(self.trainer, self.history, is_finished)

    def _insist_on_saving(self) -> None:
        if not self._try_to_save():
            self._save()

    def _try_to_save(self) -> bool:
        try:
            self._save()
        except FewStepError as error:
            log.warning("The save of step %d failed, and will be tried again. %s", self.trainer.step, error)
            return False
        return True
