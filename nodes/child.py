"""The train node's end of the link to its child process. The pack's only use of subprocess.

They share files and no pipe, so the child can still save when ComfyUI dies: it writes events that the node
follows, and it stops when the job file or its parent is gone. Its log is never read for events.
"""

import json
import os
import subprocess
import sys
import tempfile
import time
from collections import deque
from collections.abc import Callable
from pathlib import Path
from typing import Any

import psutil
import yaml

from ..cli.parent import EVENTS_VARIABLE, POLL_SECONDS
from ..errors import FewStepError
from ..host.bootstrap import PACK

SECONDS_TO_SAVE = 600

Listener = Callable[[dict[str, Any]], None]


def run_child(
    settings: dict[str, Any], comfyui: Path, inputs: Path, listener: Listener, check_cancel: Callable[[], None]
) -> None:
    """Trains to the end. If `check_cancel` raises, the child saves and exits before that is passed on."""
    log_path = Path(settings["output"]) / "train.log"
    log_path.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory() as scratch, log_path.open("ab") as log, log_path.open("rb") as follower:
        config, job = Path(scratch) / "config.yaml", Path(scratch) / "job.json"
        config.write_text(yaml.safe_dump(settings, default_style="'", allow_unicode=True), encoding="utf-8")
        job.write_text(json.dumps({"parent": os.getpid(), "inputs": str(inputs)}))
        events = Path(scratch) / "events.jsonl"
        events.touch()
        follower.seek(0, os.SEEK_END)
        command = [sys.executable, PACK / "train.py", config, "--comfyui", comfyui, "--child-of-node", job]
        environment = os.environ | {"PYTHONUNBUFFERED": "1", "PYTHONIOENCODING": "utf-8", EVENTS_VARIABLE: str(events)}
        child = subprocess.Popen(
            list(map(str, command)), stdin=subprocess.DEVNULL, stdout=log, stderr=log, env=environment
        )
        reader = _Reader(listener, events)
        try:
            while child.poll() is None:
                check_cancel()
                reader.feed(follower.read())
                time.sleep(POLL_SECONDS)
            reader.feed(follower.read() + b"\n")
        finally:
            job.unlink()
            _wait_or_kill(child)
    if child.returncode:
        lines = "\n".join(reader.recent)
        raise FewStepError(reader.error or f"The trainer ended with code {child.returncode}. From {log_path}:\n{lines}")


class _Reader:
    def __init__(self, listener: Listener, events: Path) -> None:
        self.listener, self.unfinished, self.training = listener, b"", False
        self.events, self.offset = events, 0
        self.recent: deque[str] = deque(maxlen=20)
        self.error: str | None = None

    def feed(self, log: bytes) -> None:
        *lines, self.unfinished = (self.unfinished + log).replace(b"\r", b"\n").split(b"\n")
        for text in filter(None, (line.decode(errors="replace").strip() for line in lines)):
            self.recent.append(text)
            if not self.training:
                self.listener({"text": text})
        with self.events.open("rb") as file:
            file.seek(self.offset)
            whole_lines = [line for line in file if line.endswith(b"\n")]
        self.offset += sum(map(len, whole_lines))
        for event in map(json.loads, whole_lines):
            self.error = event.get("error")
            self.training = event.get("step") != event.get("steps")
            self.listener(event)


def _wait_or_kill(child: subprocess.Popen[bytes]) -> None:
    try:
        child.wait(SECONDS_TO_SAVE)
    except subprocess.TimeoutExpired:
        for descendant in psutil.Process(child.pid).children(recursive=True):
            descendant.kill()
        child.kill()
        child.wait()
