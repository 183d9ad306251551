"""The trainer's end of the link to the train node that started it."""

import _thread
import json
import logging
import os
import signal
import threading
import time
from contextlib import suppress
from pathlib import Path
from typing import Any

import psutil

from ..events import Event, Note, listeners, to_json

EVENTS_NAME = "events.jsonl"
POLL_SECONDS = 0.2
STOPPED = 130
SECONDS_BETWEEN_REQUESTS = 2
# How long a stop may take while there is nothing to save, and at all.
SECONDS_TO_STOP, SECONDS_TO_SAVE = 8, 600


class Parent(logging.Handler):
    """Reads the node's job, and sends back events. As a log handler, it sends each record as a note."""

    def __init__(self, job: Path) -> None:
        super().__init__()
        self.job = job
        try:
            details = json.loads(job.read_text())
            self.process = psutil.Process(details["parent"])
        except (FileNotFoundError, psutil.NoSuchProcess):
            raise KeyboardInterrupt from None
        self.settings: dict[str, Any] = details["settings"]
        self.inputs = Path(details["inputs"])
        """The folder that data must stay inside."""
        self.server: dict[str, Any] = details["server"]

    def send(self, event: Event) -> None:
        """Events have a file of their own, since the log quotes names and captions that anyone may have written."""
        # A full disk must not end the run. The first newline closes a line that a failed write cut short.
        with suppress(OSError), self.job.with_name(EVENTS_NAME).open("a", encoding="ascii") as file:
            file.write(f"\n{to_json(event)}\n")

    def emit(self, record: logging.LogRecord) -> None:
        if not getattr(record, "console_only", False):
            self.send(Note(record.getMessage(), record.levelno >= logging.WARNING))

    def follow(self) -> None:
        """Stops this process as Ctrl-C would, once the job file or the parent is gone."""
        listeners.append(self.send)
        # A server that was started in the background passes on an ignored SIGINT, and the stop would do nothing.
        signal.signal(signal.SIGINT, signal.default_int_handler)
        threading.Thread(target=self._watch, daemon=True).start()

    def _lives(self) -> bool:
        try:
            return self.process.is_running() and self.process.status() != psutil.STATUS_ZOMBIE
        except psutil.NoSuchProcess:
            return False

    def _watch(self) -> None:
        while self.job.exists() and self._lives():
            time.sleep(POLL_SECONDS)
        asked = unsaved_at = time.monotonic()
        # The interrupt is repeated, since a custom node's bare `except` can swallow one. Training defers it to save.
        while time.monotonic() < min(unsaved_at + SECONDS_TO_STOP, asked + SECONDS_TO_SAVE):
            _thread.interrupt_main()
            time.sleep(SECONDS_BETWEEN_REQUESTS)
            # Training installs its own handler for as long as it has updates to save.
            if signal.getsignal(signal.SIGINT) is not signal.default_int_handler:
                unsaved_at = time.monotonic()
        # A node is blocked in a call that no interrupt reaches, and the server may not be there to end it.
        for descendant in psutil.Process().children(recursive=True):
            with suppress(psutil.Error):
                descendant.kill()
        os._exit(STOPPED)
