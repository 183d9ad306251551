"""No result and no file of the user's is lost, whatever is done to a run's folder."""

import json
import random
import re
import shutil
import signal
from contextlib import suppress
from types import SimpleNamespace

import numpy as np
import pytest
from built_in import generator_of, pictures, student
from fewstep import files
from fewstep.cli.evaluate import evaluate
from fewstep.cli.main import build_parser
from fewstep.errors import FewStepError
from fewstep.events import Done
from fewstep.host.builtin import demo
from fewstep.run import finish, loop, run
from fewstep.run.storage.folder import RunFolder
from fewstep.training.config_file import build_config
from fewstep.training.trainer import Trainer
from PIL import Image
from quick_runs import LIGHT, saved_step

USERS_NAMES = ["README.md", "report.html", "scores.json", "comparison.png", "notes.txt", "previews/0000000.png"]
USERS_NAMES += [f"snapshots/{kind}_{step:07}.safetensors" for kind in ("step", "result") for step in (2, 3)]


@pytest.fixture(autouse=True)
def one_column(monkeypatch):
    monkeypatch.setattr(finish, "SHOWN", 1)


def train(output, stop_at=None, **settings):
    update = Trainer.update

    def interrupted(self):
        if self.step + 1 == stop_at:
            signal.raise_signal(signal.SIGINT)
        return update(self)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Trainer, "update", interrupted)
        return run.train(build_config(LIGHT | {"output": str(output), "steps": 1, "precision": "fp32"} | settings))


def contents(folder, pattern="*"):
    return {path: path.read_bytes() for path in folder.rglob(pattern) if path.is_file()}


def flip_a_bit(path, place):
    data = bytearray(path.read_bytes())
    data[place] ^= 1
    path.write_bytes(data)


def shows(folder):
    """Whether the report's picture holds what the adapter beside it draws."""
    prompt = re.search("<li>(.*?)</li>", folder.report.read_text())[1]
    drawn = pictures(student(generator_of("demo", [prompt], finish.FIRST_SEED), folder.adapter, 4), 1)[0].numpy()
    column = np.asarray(Image.open(folder.picture))[:, -115:-3].astype(int)
    return any(np.abs(column[top : top + 112] - drawn).max() <= 1 for top in range(len(column) - 112))


@pytest.mark.parametrize("seed", [0, *(pytest.param(seed, marks=pytest.mark.slow) for seed in (1, 2))])
def test_any_sequence_keeps_every_result_and_every_file_of_the_user(seed, tmp_path):
    chance, folder = random.Random(seed), RunFolder(tmp_path)
    settings, theirs, results = {"steps": 1, "lr": 0.0005}, {}, set()
    actions = ["train", "stop", "go on", "change", "refused", "rescore", "eval", "own file", "own file", "edit"]
    actions += chance.choices(actions, k=3)
    for action in ["own file", "go on", *chance.sample(actions, len(actions)), "go on"]:
        before, was_finished = contents(tmp_path, "adapter.safetensors"), folder.state().is_finished
        if action in ("own file", "edit"):
            name = chance.choice(USERS_NAMES if action == "own file" else [folder.card.name, folder.report.name])
            if not (name.startswith("snapshots") and (tmp_path / name).exists()):
                (path := tmp_path / name).parent.mkdir(exist_ok=True)
                path.write_bytes(theirs.setdefault(path, chance.randbytes(20)))
        elif action == "eval":
            words = ["eval", "--adapter", str(folder.adapter), "--count", "4", "--steps", "4"]
            evaluate(build_parser().parse_args([*words, "--output", str(tmp_path)]))
            theirs |= contents(tmp_path, "eval*/*")
        elif action == "refused":
            with pytest.raises(FewStepError, match="belongs to a different run"):
                train(tmp_path, **settings | {"seed": 7})
        else:
            settings["steps"] += {"train": 1, "change": 1, "stop": 2}.get(action, 0)
            if action == "change":
                settings |= chance.choice([{"rank": 1}, {"rank": 6}, {"batch_size": 1}])
            stop_at = saved_step(tmp_path) + 1 if action == "stop" else None
            assert bool(train(tmp_path, stop_at, **settings, report_samples=8 * (action == "rescore"))) == (not stop_at)
            assert stop_at or folder.state().is_scored
        if was_finished and action not in ("train", "change"):
            assert contents(tmp_path, "adapter.safetensors") == before, action
        assert {path: path.read_bytes() for path in theirs} == theirs, action
        results |= set(contents(tmp_path, "adapter.safetensors").values())
        assert results <= set(contents(tmp_path / "snapshots").values()), action
        assert len(results) <= len(contents(tmp_path / "snapshots", "*.html")), action
        if folder.report.exists() and folder.picture.exists():
            assert shows(folder), action
    assert len(results) > 1


class Killed(BaseException):
    pass


@pytest.mark.slow
def test_a_kill_at_each_write_in_turn_ends_with_the_same_files(tmp_path, monkeypatch):
    move, left = files._move, [None]

    def fatal(scratch, path):
        if left[0] is not None:
            left[0] -= 1
            if left[0] < 0:
                raise Killed
        move(scratch, path)

    monkeypatch.setattr(files, "_move", fatal)
    train(first := tmp_path / "first")
    expected = None
    for writes in [None, *range(100)]:
        shutil.copytree(first, output := tmp_path / str(writes))
        left[0] = writes
        with suppress(Killed):
            train(output, steps=3)
        if left[0] is not None and left[0] >= 0:
            break
        left[0], folder = None, RunFolder(output)
        assert not (folder.report.exists() and folder.picture.exists()) or shows(folder)
        train(output, steps=3)
        found = {path.name: data for path, data in contents(output, "*.safetensors").items()}
        assert found == (expected := expected or found), writes
        assert folder.state().is_scored
    assert writes > 10


def test_a_finished_run_says_so_and_refuses_settings_that_would_change_nothing(tmp_path, caplog):
    train(tmp_path)
    before, events = contents(tmp_path, "[asrR]*.*"), []
    with pytest.raises(FewStepError, match="This run is finished.*rank was 4 and is now 2. Raise steps"):
        train(tmp_path, rank=2)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("fewstep.events.listeners", [events.append])
        train(tmp_path)
    assert "This run is finished" in caplog.text
    assert isinstance(events[-1], Done)
    assert events[-1].verdict.startswith("Too few pictures to judge.\nRaise report_samples to 32.")
    assert contents(tmp_path, "[asrR]*.*") == before


def test_a_damaged_adapter_is_written_again_and_one_put_in_its_place_is_kept(tmp_path):
    train(tmp_path)
    folder = RunFolder(tmp_path)
    sound, report = folder.adapter.read_bytes(), folder.report.read_bytes()
    for damaged in ([folder.adapter], [folder.adapter, folder.result(1)]):
        for path in damaged:
            flip_a_bit(path, -5)
        train(tmp_path)
        assert folder.adapter.read_bytes() == folder.result(1).read_bytes() == sound
    folder.adapter.write_text("mine")
    train(tmp_path)
    assert (folder.adapter.read_bytes(), folder.report.read_bytes()) == (sound, report)
    assert b"mine" in contents(tmp_path, "adapter_found*").values()


def test_a_run_in_the_current_folder_leaves_its_readme_and_report(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name in ("README.md", "report.html"):
        (tmp_path / name).write_text("mine")
    train(".")
    assert [(tmp_path / name).read_text() for name in ("README.md", "report.html")] == ["mine"] * 2
    assert "FewStep Shortcut adapter" in (tmp_path / "README_fewstep.md").read_text()
    assert "<h1>" in (tmp_path / "report_fewstep.html").read_text()


@pytest.mark.usefixtures("unreported")
def test_a_slow_run_also_saves_by_the_clock(tmp_path, monkeypatch):
    saved, update = [], Trainer.update

    def slow(self):
        saved.append(saved_step(tmp_path))
        return update(self)

    monkeypatch.setattr(Trainer, "update", slow)
    monkeypatch.setattr(loop, "time", SimpleNamespace(monotonic=lambda: len(saved) * 0.6 * loop.SAVE_SECONDS))
    train(tmp_path, steps=6, save_every=100, stop_at=6)
    assert saved == [0, 0, 2, 2, 4, 4]


@pytest.mark.slow
def test_an_earlier_result_scores_as_it_did_and_the_verdict_names_it_if_it_is_better(tmp_path):
    """It goes on at rank 1, which loses most of what the shipped adapter had."""
    settings = {"init": str(demo.FOLDER / "demo_shortcut.safetensors"), "lr": 1e-9, "report_samples": 32}
    settings |= {"lora_layers": "all", "rank": None}
    train(tmp_path, **settings)
    first = json.loads((tmp_path / "scores.json").read_text())
    assert re.match(r"(?s)Good\..*has changed nothing since demo_shortcut", first["verdict"])
    train(tmp_path, **settings | {"report_samples": 8})
    assert json.loads((tmp_path / "scores.json").read_text()) == first
    train(tmp_path, **settings | {"steps": 2, "rank": 1})
    second, earlier = json.loads((tmp_path / "scores.json").read_text()), "snapshots/result_0000001.safetensors"
    assert second["scores"][f"{earlier}, 4 steps"]["kid"] == pytest.approx(first["scores"]["Adapter, 4 steps"]["kid"])
    # The first result is the shipped adapter after one tiny update, so either may come out ahead.
    assert second["verdict"].startswith((f"Worse than {earlier}", "Worse than demo_shortcut"))
    assert "<h1>Good." in (tmp_path / "snapshots/result_0000001.html").read_text()
