"""The node's end of its child process, with small programs that misbehave as a custom node can make the trainer."""

import sys
import time

import psutil
import pytest
from fewstep.errors import FewStepError
from fewstep.events import Done, to_json
from fewstep.nodes.train import child
from harness import wait_until

SAY_DONE = f"open('events.jsonl', 'a').write({to_json(Done('', ''))!r} + '\\n')"


@pytest.fixture
def run(tmp_path, monkeypatch):
    monkeypatch.setattr(child, "SECONDS_TO_EXIT", 0.3)

    def run_program(program, must_stop=lambda: False, is_training=False):
        source = f"import os, signal, subprocess, sys, time\nos.chdir({str(tmp_path)!r})\n{program}"
        monkeypatch.setattr(child, "python_command", lambda: [sys.executable, "-c", source])
        return child.run_child({}, [], tmp_path, tmp_path / "log", lambda _: None, must_stop, lambda: is_training)

    return run_program


def test_success_needs_the_trainers_own_word(run):
    assert run(SAY_DONE)


@pytest.mark.parametrize("ending", ["os._exit(0)", f"{SAY_DONE}; os._exit(3)"])
def test_a_child_that_only_exits_does_not_pass_for_success(run, ending):
    with pytest.raises(FewStepError, match=r"(?s)ended early.*last words"):
        run(f"print('last words', flush=True); {ending}")


@pytest.mark.parametrize("is_training", [False, True])
def test_a_child_that_ignores_its_stop_is_killed_with_all_that_it_started(run, tmp_path, monkeypatch, is_training):
    monkeypatch.setattr(child, "SECONDS_TO_SAVE", 0.6 if is_training else 1000)
    program = """
signal.signal(signal.SIGINT, signal.SIG_IGN), signal.signal(signal.SIGTERM, signal.SIG_IGN)
helper = subprocess.Popen([sys.executable, "-c", "import time; time.sleep(60)"])
open("ids.partial", "w").write(f"{os.getpid()} {helper.pid}"), os.rename("ids.partial", "ids")
time.sleep(60), open("woke", "w")
"""
    assert not run(program, (tmp_path / "ids").exists, is_training)
    assert not (tmp_path / "woke").exists()

    def is_gone(number):
        try:
            return psutil.Process(int(number)).status() == psutil.STATUS_ZOMBIE
        except psutil.NoSuchProcess:
            return True

    wait_until(lambda: all(map(is_gone, (tmp_path / "ids").read_text().split())), 10)


def test_a_child_that_trains_gets_the_time_to_save(run, tmp_path):
    started = time.monotonic()
    assert not run("time.sleep(1); open('saved', 'w'); sys.exit(130)", lambda: time.monotonic() > started, True)
    assert (tmp_path / "saved").exists()
