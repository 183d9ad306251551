"""The train node's end of the link to its child process. The pack's only use of subprocess.

They share files and no pipe, so the child can still save when ComfyUI dies: it writes events that the node
follows, and it stops when the job file or its parent is gone.
"""

import json
import os
import signal
import subprocess
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any, BinaryIO

import psutil

from ...cli.parent import EVENTS_NAME, POLL_SECONDS, SECONDS_TO_SAVE
from ...errors import FewStepError
from ...events import Done, Event, Failed, Progress, from_json
from ...host.bootstrap import PACK

# A child ends itself when a stop takes too long. This is for one that hangs too hard even for that, before it trains.
SECONDS_TO_EXIT = 15
LAST_LINES = 12


def python_command() -> list[str]:
    """With the launcher's -s and -E, without which another torch can shadow that of a portable ComfyUI."""
    kept = {"-s": sys.flags.no_user_site, "-E": sys.flags.ignore_environment}
    return [sys.executable, "-u", "-X", "utf8", *(flag for flag, is_set in kept.items() if is_set)]


def run_child(
    job: dict[str, Any], options: list[str], scratch: Path, log_path: Path, listener: Callable[[Event], None],
    must_stop: Callable[[], bool], is_training: Callable[[], bool],
) -> Done | None:  # fmt: skip
    """Runs train.py on what `Parent` reads from `job`. None if it had to stop, which it does after saving."""
    job_path = scratch / "job.json"
    ends: list[Done | Failed] = []

    def follow(events: BinaryIO) -> None:
        for event in _new_events(events):
            listener(event)
            if isinstance(event, Done | Failed):
                ends.append(event)

    job_path.write_text(json.dumps(job | {"parent": os.getpid()}))
    command = [*python_command(), str(PACK / "train.py"), str(job_path), "--child-of-node", *options]
    (scratch / EVENTS_NAME).touch()
    with log_path.open("ab") as log, (scratch / EVENTS_NAME).open("rb") as events:
        # On Windows, closing a console ends every process that shares it, with no time to save.
        flags = getattr(subprocess, "CREATE_NO_WINDOW", 0)
        child = subprocess.Popen(command, stdin=subprocess.DEVNULL, stdout=log, stderr=log, creationflags=flags)
        try:
            while child.poll() is None and not must_stop():
                follow(events)
                time.sleep(POLL_SECONDS)
        finally:
            job_path.unlink()
            if was_stopped := child.poll() is None:
                listener(Progress("Saving and stopping"))
                _wait_or_kill(child, is_training)
        follow(events)
    end = ends[-1] if ends else None
    if isinstance(end, Failed):
        raise FewStepError(end.cure, key=end.key, node=end.node)
    # A custom node can end the process with exit code 0, so success also needs the trainer's own word.
    if not was_stopped and (child.returncode or not end):
        raise _ended_early(log_path, child.returncode)
    return None if child.returncode else end


def _ended_early(log: Path, code: int) -> FewStepError:
    """For a child that did not say why it ended."""
    if -code == getattr(signal, "SIGKILL", None):
        cure = "Close other programs, or add swap space, then run again."
        return FewStepError(f"The system killed the trainer, most often for lack of RAM. {cure}")
    last_lines = "\n".join(log.read_text("utf-8", "replace").splitlines()[-LAST_LINES:])
    return FewStepError(f"The trainer ended early. Run again, and report this if it recurs:\n{last_lines}")


def _new_events(file: BinaryIO) -> Iterator[Event]:
    """Those of the whole lines that the file has gained."""
    *lines, unfinished = file.read().split(b"\n")
    file.seek(-len(unfinished), os.SEEK_CUR)
    for line in lines:
        with suppress(json.JSONDecodeError):  # Empty, or cut short by a full disk.
            yield from_json(line)


def _wait_or_kill(child: subprocess.Popen[bytes], is_training: Callable[[], bool]) -> None:
    asked = time.monotonic()
    while child.poll() is None:
        if time.monotonic() > asked + (SECONDS_TO_SAVE if is_training() else SECONDS_TO_EXIT):
            with suppress(psutil.NoSuchProcess):
                for descendant in psutil.Process(child.pid).children(recursive=True):
                    descendant.kill()
            child.kill()
        time.sleep(POLL_SECONDS)
