"""Nothing that only shows a run can end it."""

import errno
import sys
import time
from threading import Thread
from types import SimpleNamespace

import pytest
import torch
from fewstep.events import Bar
from fewstep.run.monitor import Monitor
from fewstep.run.storage.folder import RunFolder
from fewstep.training.config_file import build_config
from PIL import Image
from quick_runs import QUICK
from tqdm import tqdm

STEPS = 60
pytestmark = pytest.mark.filterwarnings("ignore::pytest.PytestUnhandledThreadExceptionWarning")


def watch(folder, preview=lambda: Image.new("RGB", (8, 8)), damage=lambda monitor: None):
    """The steps that have a preview, of a run that has to reach its end."""
    config, run = build_config(QUICK | {"output": str(folder), "steps": STEPS, "preview_every": 20}), RunFolder(folder)
    trainer = SimpleNamespace(config=config, step=0, controller=SimpleNamespace(round_end=STEPS))
    with Monitor(run, trainer, preview) as monitor:
        damage(monitor)
        for trainer.step in range(1, STEPS + 1):
            monitor.after_update({"distil": 0.5})
    return [int(path.stem) for path in run.previews()]


@pytest.fixture
def warnings(monkeypatch):
    said = []
    monkeypatch.setattr("fewstep.run.monitor.log.warning", lambda text, *values: said.append(text % values))
    return said


def test_a_bar_reports_its_count_and_the_time_left(monkeypatch):
    events = []
    monkeypatch.setattr("fewstep.events.listeners", [events.append])
    bar = Bar(desc="Encoding", total=101, mininterval=0)
    time.sleep(0.05)
    bar.update()
    elapsed = bar.format_dict["elapsed"]
    assert (events[-1].phase, events[-1].done, events[-1].total) == ("Encoding", 1, 101)
    assert 5 <= events[-1].seconds_left <= 100 * elapsed
    bar.close()


def test_training_needs_no_tensorboard(tmp_path, monkeypatch, warnings):
    monkeypatch.setitem(sys.modules, "tensorboard", None)
    assert watch(tmp_path) == [0, 20, 40, 60]
    assert not warnings and not (tmp_path / "tensorboard").exists()


def test_a_preview_that_runs_out_of_memory_is_tried_again_next_time(tmp_path, warnings):
    failures = [torch.OutOfMemoryError("no memory")] * 2

    def preview():
        if failures:
            raise failures.pop()
        return Image.new("RGB", (8, 8))

    assert watch(tmp_path, preview) == [40, 60]
    assert warnings == ["A preview failed at step 0, and training goes on. no memory"]


def test_folders_that_cannot_be_written(tmp_path, warnings):
    (tmp_path / "previews").touch()
    (tmp_path / "tensorboard").touch()
    assert watch(tmp_path) == []
    assert [warning.split(" failed")[0] for warning in warnings] == ["A preview", "The TensorBoard log"]


def test_a_deleted_tensorboard_folder(tmp_path):
    # In one move, as to the bin: file by file, the deletion would race the writer's thread.
    assert watch(tmp_path, damage=lambda _: (tmp_path / "tensorboard").rename(tmp_path / "bin")) == [0, 20, 40, 60]


def test_a_full_disk_under_the_bar_and_tensorboard(tmp_path, warnings):
    def full(*_):
        raise OSError(errno.ENOSPC, "No space left on device")

    def fill(monitor):
        monitor.bar.sp, monitor.bar.delay, monitor.bar.mininterval = full, 0, 0
        monitor.board.file_writer.event_writer._general_file_writer.write = full

    assert watch(tmp_path, damage=fill) == [0, 20, 40, 60]
    assert {warning.split(" failed")[0] for warning in warnings} == {"The TensorBoard log"}
    # The report's model loads in a thread, with a bar of its own.
    (other := Thread(target=lambda: tqdm(total=1).close(), daemon=True)).start()
    other.join(30)
    assert not other.is_alive()
