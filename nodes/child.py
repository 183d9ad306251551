"""The train node's end of the link to its child process. The pack's only use of subprocess.

They share files and no pipe, so the child can still save when ComfyUI dies: it writes events that the node
follows, and it stops when the job file or its parent is gone.
"""

import json
import os
import re
import signal
import subprocess
import sys
import tempfile
import time
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any, BinaryIO

import psutil

from ..cli.parent import EVENTS_NAME, POLL_SECONDS
from ..errors import FewStepError
from ..host.bootstrap import PACK

SECONDS_TO_SAVE = 600
PROGRESS_BAR = re.compile(r"(?!Training)([A-Z][\w ]+): +(\d+%(?=\|)|\d+ items)")

Listener = Callable[[dict[str, Any]], None]


def python_command() -> list[str]:
    """With the launcher's -s and -E, without which another torch can shadow that of a portable ComfyUI."""
    kept = {"-s": sys.flags.no_user_site, "-E": sys.flags.ignore_environment}
    return [sys.executable, "-u", "-X", "utf8", *(flag for flag, is_set in kept.items() if is_set)]


def run_child(
    job: dict[str, Any], options: list[str], log_path: Path | None, listener: Listener, check_cancel: Callable[[], None]
) -> None:
    """Runs train.py on what `Parent` reads from `job`. Without `log_path`, no log stays.

    If `check_cancel` raises, the child saves and exits before that is passed on.
    """
    with tempfile.TemporaryDirectory() as scratch:
        job_path, events_path = Path(scratch, "job.json"), Path(scratch, EVENTS_NAME)
        job_path.write_text(json.dumps(job | {"parent": os.getpid()}))
        events_path.touch()
        log_path = log_path or Path(scratch, "train.log")
        command = [*python_command(), str(PACK / "train.py"), str(job_path), "--child-of-node", *options]
        with log_path.open("ab") as log, log_path.open("rb") as log_end, events_path.open("rb") as events:
            log_end.seek(0, os.SEEK_END)
            reader = _Reader(_Lines(log_end), _Lines(events), listener)
            child = subprocess.Popen(command, stdin=subprocess.DEVNULL, stdout=log, stderr=log)
            try:
                while child.poll() is None:
                    check_cancel()
                    reader.read()
                    time.sleep(POLL_SECONDS)
                reader.read()
            finally:
                job_path.unlink()
                try:
                    if child.poll() is None:
                        listener({"text": "Saving and stopping"})
                finally:
                    _wait_or_kill(child)
    if child.returncode:
        raise FewStepError(reader.error) if reader.error else Crash(child.returncode, "\n".join(reader.recent))


class Crash(FewStepError):
    """The child ended without saying why."""

    def __init__(self, code: int, last_lines: str) -> None:
        if -code == getattr(signal, "SIGKILL", None):
            cause = "The system killed the trainer, most often for lack of RAM. Close other programs"
            super().__init__(f"{cause}, or add swap space, then run again.")
        else:
            super().__init__(f"The trainer crashed. Run again, and report this if it recurs:\n{last_lines}")


class _Lines:
    """The whole lines that a growing file has gained."""

    def __init__(self, file: BinaryIO) -> None:
        self.file, self.unfinished = file, b""

    def read(self) -> list[str]:
        *lines, self.unfinished = re.split(rb"[\r\n]", self.unfinished + self.file.read())
        return [line.decode(errors="replace") for line in lines if line.strip()]


class _Reader:
    def __init__(self, log: _Lines, events: _Lines, listener: Listener) -> None:
        self.log, self.events, self.listener = log, events, listener
        self.recent: deque[str] = deque(maxlen=12)
        self.error: str | None = None

    def read(self) -> None:
        for line in self.events.read():
            event = {}
            with suppress(json.JSONDecodeError):  # Cut short by a full disk.
                event = json.loads(line)
            self.error = event.get("error", self.error)
            self.listener(event)
        # The log quotes the workflow's text, so it gives nothing but a caption for the long waits.
        for line in self.log.read():
            if bar := PROGRESS_BAR.match(line):
                self.listener({"text": f"{bar[1]}: {bar[2]}"})
            elif not line.startswith("Training: "):
                self.recent.append(line)


def _wait_or_kill(child: subprocess.Popen[bytes]) -> None:
    try:
        child.wait(SECONDS_TO_SAVE)
    except subprocess.TimeoutExpired:
        for descendant in psutil.Process(child.pid).children(recursive=True):
            descendant.kill()
        child.kill()
        child.wait()
