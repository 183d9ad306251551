"""Runs updates until the end or a request to stop, and saves on the way."""

import logging
import signal
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from threading import Event

from ..errors import FewStepError
from .divergence import diverged_at, is_absurd
from .saves import History, Saves
from .snapshots import Snapshots
from .trainer import Trainer

log = logging.getLogger("fewstep")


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
        while trainer.step < trainer.config.steps:
            trainer.update()
            if trainer.any_process(requested.is_set()):
                return False
    return True


@dataclass(frozen=True)
class Loop:
    trainer: Trainer
    saves: Saves
    snapshots: Snapshots
    history: History

    def run(self, after_update: Callable[[dict[str, float]], None]) -> bool:
        """Returns whether the run reached its last step."""
        trainer, config = self.trainer, self.trainer.config
        with stop_requests() as requested:
            while trainer.step < config.steps:
                losses, is_over = self._update(), trainer.step == config.steps
                for name, value in losses.items():
                    self.history.setdefault(name, []).append((trainer.step, value))
                # The first loss is the one that compares the student with its target.
                curve = self.history[next(iter(losses))] if losses else []
                onset = diverged_at(curve, is_over)
                stopping = trainer.any_process(requested.is_set() or onset is not None)
                if onset is not None:
                    raise self._roll_back(onset, f"from {curve[0][1]:.3g} to {curve[-1][1]:.3g}")
                if stopping or is_over:
                    if not self._try_to_save():
                        self._save()
                elif losses and trainer.step % config.save_every == 0 and not is_absurd(curve):
                    self._try_to_save()
                if stopping:
                    return False
                after_update(losses)
        return True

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
        self.snapshots.take(self.trainer.step)
        self.saves.write(self.trainer, self.history)

    def _try_to_save(self) -> bool:
        try:
            self._save()
        except FewStepError as error:
            log.warning("The save of step %d failed, and will be tried again. %s", self.trainer.step, error)
            return False
        return True

    def _roll_back(self, onset: int, rise: str) -> FewStepError:
        # An update's loss is that of the weights which the step before it left.
        self.saves.drop_from(onset - 1)
        self.snapshots.drop_from(onset - 1)
        good = f"The last good adapter is {paths[-1]}." if (paths := self.snapshots.paths()) else "It left no adapter."
        return FewStepError(
            f"Training diverged near step {onset}: the loss went {rise}. {good} Run again with a lower lr, "
            f"such as lr: {min(self.trainer.config.lr / 4, 1e-3):g}, to go on from the last good save."
        )
