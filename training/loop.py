"""Runs updates until the end or a request to stop, and saves on the way."""

import signal
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from threading import Event

import torch

from .saves import History, Saves
from .trainer import Trainer


@contextmanager
def stop_requests() -> Iterator[Event]:
    """Turns Ctrl-C, SIGTERM and a closed terminal into a flag, so that the update in hand can finish."""
    requested = Event()
    numbers = [getattr(signal, name) for name in ("SIGINT", "SIGTERM", "SIGHUP") if hasattr(signal, name)]
    # Under nohup the hang-up is ignored, and must stay so.
    numbers = [n for n in numbers if n.name != "SIGHUP" or signal.getsignal(n) != signal.SIG_IGN]
    previous = {number: signal.signal(number, lambda *_: requested.set()) for number in numbers}
    try:
        yield requested
    finally:
        for number, handler in previous.items():
            signal.signal(number, handler)


def run_updates(
    trainer: Trainer, saves: Saves, history: History, after_update: Callable[[dict[str, float]], None]
) -> bool:
    """Returns whether the run reached its last step. Only the main process writes or reports."""
    config, accelerator = trainer.config, trainer.accelerator
    with stop_requests() as requested:
        while trainer.step < config.steps:
            losses = trainer.update()
            stopping = requested.is_set()
            if accelerator.num_processes > 1:
                stopping = bool(accelerator.reduce(torch.tensor(float(stopping), device=accelerator.device), "sum"))
            if accelerator.is_main_process:
                for name, value in losses.items():
                    history.setdefault(name, []).append((trainer.step, value))
                if stopping or trainer.step % config.save_every == 0 or trainer.step == config.steps:
                    saves.write(trainer, history)
                if not stopping:
                    after_update(losses)
            if stopping:
                return False
    return True
