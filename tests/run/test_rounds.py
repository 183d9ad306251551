"""A run goes on in rounds, each with an adapter and a verdict, and does no work twice."""

import json
import signal

import pytest
from fewstep.events import Done
from fewstep.host.network import card
from fewstep.host.network.denoiser import ComfyDenoiser
from fewstep.run import loop, run
from fewstep.run.costs import Costs, Seconds, seconds_per_update
from fewstep.run.curve import outlook
from fewstep.run.storage.folder import RunFolder
from fewstep.run.storage.saves import SavedRun
from fewstep.training import rounds
from fewstep.training.config import Config
from fewstep.training.config_file import build_config
from PIL import Image
from quick_runs import LIGHT, saved_step


@pytest.fixture
def judged(monkeypatch):
    """Rounds of 2, 2 and 4 updates. The judge notes each step that it is given, and likes those in `good`."""
    judged = {"steps": [], "good": []}

    def finish(folder, ending):
        assert folder.adapter.read_bytes() == folder.result(ending.step).read_bytes()
        judged["steps"].append(ending.step)
        record = {"steps": ending.step, "complete": True, "is_good": ending.step in judged["good"]}
        with folder.writing(folder.scores) as scratch:
            scratch.write_text(json.dumps(record))

    monkeypatch.setattr(rounds, "FIRST_ROUND", 2)
    monkeypatch.setattr(run, "finish", finish)
    return judged


@pytest.fixture
def rollouts(monkeypatch):
    """The noise of each one that is solved."""
    solved, roll_out = [], ComfyDenoiser.roll_out

    def noting(self, noise, *rest):
        path = roll_out(self, noise, *rest)
        solved.append(float(noise.sum()))
        return path

    monkeypatch.setattr(ComfyDenoiser, "roll_out", noting)
    return solved


def train(output, **settings):
    return run.train(build_config(LIGHT | {"output": str(output), "steps": 8, "batch_size": 8} | settings))


def test_each_round_is_judged_and_a_set_length_outlasts_a_good_verdict(judged, rollouts, tmp_path):
    judged["good"] = [2]
    assert train(tmp_path)
    assert judged["steps"] == [2, 4, 8] and len(RunFolder(tmp_path).results()) == 3
    assert len(rollouts) == len(set(rollouts)) == 3 + 2
    assert [point["step"] for point in json.loads((tmp_path / "rounds.json").read_text())["points"]] == [2, 4, 8]


def test_the_teachers_previews_are_drawn_once_for_all_rounds(judged, rollouts, tmp_path):
    train(tmp_path, steps=4, preview_every=2)
    assert len(RunFolder(tmp_path).previews()) == 3 and len(rollouts) == len(set(rollouts))


def test_a_good_verdict_ends_a_run_until_steps_are_set(judged, tmp_path, monkeypatch):
    judged["good"] = [2]
    monkeypatch.setattr("fewstep.training.controller.LEAST_GAIN", -1)
    for _ in range(2):
        assert isinstance(train(tmp_path, steps=None, lr=1e-3), Config)
        assert saved_step(tmp_path) == 2 and RunFolder(tmp_path).state().is_finished
    assert train(tmp_path, steps=4, lr=1e-3) and saved_step(tmp_path) == 4


def test_a_run_that_died_before_a_verdict_gets_that_verdict_first(judged, tmp_path, monkeypatch):
    with monkeypatch.context() as dying, pytest.raises(ZeroDivisionError):
        dying.setattr(run, "finish", lambda *_: 1 / 0)
        train(tmp_path, steps=4)
    assert not RunFolder(tmp_path).state().is_finished
    assert train(tmp_path, steps=4) and judged["steps"] == [2, 4]


@pytest.mark.parametrize("stop_at", [1, 3, 4])
def test_a_stop_inside_a_slow_rollout_is_prompt_and_changes_nothing(stop_at, judged, rollouts, tmp_path, monkeypatch):
    """The first and the fourth are for training, and the third for validation."""
    train(tmp_path / "whole", steps=4)
    needed, roll_out = len(rollouts), ComfyDenoiser.roll_out
    rollouts.clear()

    def stopping(*given):
        if len(rollouts) == stop_at - 1:
            signal.raise_signal(signal.SIGINT)
        return roll_out(*given)

    with monkeypatch.context() as patch:
        patch.setattr(loop, "GRACE_SECONDS", -1)
        patch.setattr(ComfyDenoiser, "roll_out", stopping)
        assert not train(tmp_path / "broken", steps=4)
    assert len(rollouts) == stop_at - 1
    assert train(tmp_path / "broken", steps=4) and len(rollouts) == needed
    for name in ("adapter.safetensors", "state.safetensors"):
        assert (tmp_path / "broken" / name).read_bytes() == (tmp_path / "whole" / name).read_bytes()


def test_only_the_last_round_tells_the_node_that_the_run_is_done(judged, tmp_path, monkeypatch):
    monkeypatch.setattr("fewstep.events.listeners", [(events := []).append])
    train(tmp_path, steps=4)
    assert [event for event in events if isinstance(event, Done)] == events[-1:]


def test_hours_count_the_report_of_every_round(judged):
    seconds = {"starting": Seconds(), "updates": Seconds(per_update=60), "reports": Seconds(per_round=600)}
    config = build_config(LIGHT | {"output": "o", "steps": None, "hours": 1})
    costs = Costs(config, SavedRun(), seconds, 0, 0, None)
    assert (costs.last_step(), costs.round_ends(20)) == (20, [2, 4, 8, 20])


@pytest.mark.parametrize(
    ("targets", "has_images", "solves"), [("rollouts", True, True), ("paper", True, False), ("paper", False, True)]
)
def test_an_updates_time_has_its_share_of_the_rollouts_that_the_run_solves(
    targets, has_images, solves, open_training, tmp_path, monkeypatch
):
    (pictures := tmp_path / "pictures").mkdir()
    Image.new("RGB", (112, 112)).save(pictures / "bag.png")
    (pictures / "bag.txt").write_text("bag")
    data = pictures if has_images else tmp_path / "prompts.txt"
    trial = open_training(model="demo", method="flash", targets=targets, data=str(data), rollout_reuse=4, steps=4)
    monkeypatch.setattr(card, "seconds_of", lambda work, _: 20 if work.func.__name__ == "solve" else 1)
    assert seconds_per_update(trial) == 1 + solves * 20 / 4


def test_the_outlook_extends_the_last_doubling():
    def after(*distances):
        ends = [
            {"step": 160 * 2**n, "seconds": 1800 * 2**n, "distance": d, "ends_round": True}
            for n, d in enumerate(distances)
        ]
        return outlook(ends)

    assert "about 20% nearer" in after(0.5, 0.4)
    assert "unlikely to help" in after(0.5, 0.5) and "second round" in after(0.5)
