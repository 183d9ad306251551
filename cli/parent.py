"""The trainer's end of the link to the train node that started it."""

import _thread
import json
import os
import signal
import threading
import time
from pathlib import Path
from typing import Any

import psutil

EVENTS_VARIABLE = "FEWSTEP_EVENTS"
POLL_SECONDS = 0.2
ORPHAN_SECONDS_TO_SAVE = 60


def send_event(event: dict[str, Any]) -> None:
    """Events have a file of their own, since the log quotes file names and captions, which anyone may have written."""
    with open(os.environ[EVENTS_VARIABLE], "a", encoding="ascii") as file:
        file.write(json.dumps(event) + "\n")


def follow_parent(job: Path) -> Path:
    """Returns the folder that data must stay inside."""
    try:
        details = json.loads(job.read_text())
        parent = psutil.Process(details["parent"])
    except (FileNotFoundError, psutil.NoSuchProcess):
        raise KeyboardInterrupt from None
    # A server that was started in the background passes on an ignored SIGINT, and the stop below would do nothing.
    signal.signal(signal.SIGINT, signal.default_int_handler)

    def parent_lives() -> bool:
        try:
            return parent.is_running() and parent.status() != psutil.STATUS_ZOMBIE
        except psutil.NoSuchProcess:
            return False

    def watch() -> None:
        while job.exists() and parent_lives():
            time.sleep(POLL_SECONDS)
        _thread.interrupt_main()
        while parent_lives():
            time.sleep(POLL_SECONDS)
        time.sleep(ORPHAN_SECONDS_TO_SAVE)
        os._exit(1)

    threading.Thread(target=watch, daemon=True).start()
    return Path(details["inputs"])
