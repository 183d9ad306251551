"""Random days with the train node. The node, its routes and ComfyUI's queue are the real ones.

Only the trainer's process is replaced, by a few lines that save and refuse as it does, since each real start takes
seconds. tests/e2e has the same gestures with the real trainer.
"""

import asyncio
import json
import random
import shutil
from pathlib import Path
from types import SimpleNamespace

import comfy.model_management as models
import execution
import folder_paths
import pytest
from fewstep.errors import FewStepError
from fewstep.events import Done, Progress
from fewstep.nodes import common
from fewstep.nodes.train import node as train_node
from fewstep.nodes.train import queue as train_queue
from fewstep.nodes.train import routes, status, turn
from fewstep.nodes.train.runs import NamedRun
from fewstep.run.storage.folder import RunFolder, RunState
from harness import ROOT

INPUTS = {"model": "demo", "method": "shortcut", "data": "", "batch_size": 0, "resolution": 0, "sampler": "2"}
NAMES = ("first", "second")
GOING = ("training", "waiting")
ROUND = 4


class Day:
    """The user, the queue's worker and the trainer take turns in one thread."""

    def __init__(self, seed):
        self.random, self.number, self.log = random.Random(seed), 0, []
        self.queue = execution.PromptQueue(SimpleNamespace(queue_updated=lambda: None))
        self.node, self.cfg = {"output_name": "first", "steps": 6}, 2
        self.saves, self.training, self.is_busy, self.is_calm = {}, None, False, False
        self.held = set()

    def graph(self, **inputs):
        return {
            "1": {"class_type": "FewStepDemoLoader", "inputs": {}},
            "2": {"class_type": "KSampler", "inputs": {"model": ["1", 0], "cfg": self.cfg}},
            "3": {"class_type": "FewStepTrain", "inputs": INPUTS | {"teacher": ["1", 0]} | self.node | inputs},
        }

    def put(self, graph, outputs=("3",)):
        self.number += 1
        self.queue.put((self.number, str(self.number), graph, {}, list(outputs), {}))

    def state(self, name):
        return status.describe(NamedRun(name))["state"]

    def resume(self, name):
        """As the button does, on the run's node or else in All runs."""
        has_node = self.node and self.node["output_name"] == name
        if job := {"graph": self.graph()} if has_node else routes._recorded_job({"run": name}):
            routes._hold({"run": name, "hold": None})
            self.held.discard(name)
            self.put(job["graph"])

    def act(self):
        name = self.random.choice(NAMES)
        action = self.random.choice(
            ["run", "run", "work", "work", "draw", "pause", "stop", "cancel", "resume", "resume", "check", "rename"]
            + ["delete", "longer", "edit", "use", "restart"]
        )
        self.log.append((action, name, self.state(name)))
        if action in ("run", "check") and self.node:
            self.put(self.graph(check_only=action == "check"))
        elif action == "work" and not self.is_busy:
            self.work()
        elif action == "draw":
            self.put({"1": {"class_type": "PreviewImage", "inputs": {}}}, ["1"])
        elif action in ("pause", "stop") and self.state(name) in GOING:
            routes._hold({"run": name, "hold": "paused" if action == "pause" else "stopped"})
            self.held.add(name)
        elif action == "cancel" and self.training:
            models.interrupt_current_processing()
        elif action == "resume" and self.state(name) in ("paused", "stopped", "interrupted"):
            self.resume(name)
        elif action == "rename" and self.node:
            self.node["output_name"] = name
        elif action == "delete":
            self.node = None if self.node else {"output_name": name, "steps": 0}
        elif action == "longer" and self.node:
            self.node["steps"] = max([6, *(saved["steps"] for saved in self.saves.values())]) + 2
        elif action == "edit":
            self.cfg += 1
        elif action == "use" and name in self.saves:
            assert routes._adapter({"run": name})["method"] == "shortcut"
        elif action == "restart" and not self.is_busy:
            self.queue.wipe_queue()
            status.attempts.clear()
        self.require_true_states()

    def work(self):
        if not self.queue.queue:
            return
        (_, _, graph, _, outputs, _), number = self.queue.get()
        if outputs == ["3"]:
            self.is_busy, workflow = True, {"workflow": {"id": "tab"}}
            hidden = SimpleNamespace(unique_id="3", prompt=graph, extra_pnginfo=workflow)
            values = graph["3"]["inputs"] | {"teacher": None}
            try:
                asyncio.run(train_node.FewStepTrain.execute.__func__(SimpleNamespace(hidden=hidden), **values))
            except models.InterruptProcessingException:
                self.held.add(values["output_name"])
                models.interrupt_current_processing(False)
            except FewStepError as error:
                # No gesture here may make a run another one. Only a job that asks for too few steps is refused.
                assert error.args[0].startswith("steps"), self.log
            self.is_busy = False
        self.queue.task_done(number, {}, None)

    def drain(self):
        while self.queue.queue:
            self.work()

    def trainer(self, job, options, scratch, log, listener, must_stop, is_training):
        settings, folder = job["settings"], RunFolder(Path(job["settings"]["output"]))
        name, cfg = folder.path.name, json.loads(Path(settings["workflow"]).read_text())["2"]["inputs"]["cfg"]
        if options:
            return Done("", "")
        assert name not in self.held, self.log
        saved = self.saves.get(name, {"step": 0, "judged": 0, "cfg": cfg, "steps": 0})
        if saved["cfg"] != cfg:
            raise FewStepError("It was trained on another graph.", key="output")
        if (steps := settings.get("steps", 20)) < saved["step"]:
            raise FewStepError("steps: this run is further already.", key="steps")
        assert "steps" in settings or saved["steps"] in (0, 20), "A node with no length changed a run's"
        self.number += 1
        with folder.writing(folder.needs) as path:
            path.write_text(json.dumps({"settings": {}}) + " " * self.number)
        self.saves[name], self.training = saved | {"steps": steps}, name
        try:
            return self.train(folder, self.saves[name], listener, must_stop)
        finally:
            self.training = None

    def train(self, folder, saved, listener, must_stop):
        listener(Progress("Training"))
        folder.save.touch()
        folder.copy(ROOT / "demo/demo_shortcut.safetensors", folder.snapshot(0))
        while not self.is_judged(saved) or saved["step"] < saved["steps"]:
            # A round ends with an adapter, and its verdict follows. The user may act between the two.
            if self.is_judged(saved):
                saved["step"] += 1
            else:
                saved["judged"] = saved["step"]
            if not self.is_judged(saved):
                shutil.copy(folder.snapshot(0), folder.adapter)
            if not self.is_calm:
                self.act()
            if must_stop() and not self.has_ended(saved):
                return None
        self.held.discard(folder.path.name)
        return Done("", "")

    @staticmethod
    def is_judged(saved):
        ends_round = saved["step"] == saved["steps"] or saved["step"] % ROUND == 0
        return not ends_round or saved["judged"] == saved["step"]

    def has_ended(self, saved):
        return saved["judged"] == saved["step"] == saved["steps"]

    def saved_state(self, folder):
        if not (saved := self.saves.get(folder.path.name)):
            return RunState()
        verdict = "Good." if saved["judged"] and self.is_judged(saved) else None
        return RunState(False, saved["step"], saved, saved["step"] == saved["steps"], self.has_ended(saved), verdict)

    def require_true_states(self):
        running, waiting = self.queue.get_current_queue_volatile()
        asked = [job[2]["3"]["inputs"] for job in running + waiting if job[4] == ["3"]]
        for name in NAMES:
            saved, state = self.saves.get(name), self.state(name)
            is_asked = any(inputs["output_name"] == name and not inputs.get("check_only") for inputs in asked)
            if name == self.training:
                true = {"training"}
            elif name in self.held:
                true = {"paused", "stopped"}
            elif saved and self.has_ended(saved):
                true = {"finished", "waiting"} if is_asked else {"finished"}
            elif is_asked:
                true = {"waiting"}
            else:
                true = {"interrupted", "failed"} if saved else {"new", "checked"}
            assert state in true, self.log


@pytest.fixture
def day(seed, tmp_path, monkeypatch):
    day = Day(seed)
    for name in ("input", "output"):
        monkeypatch.setattr(folder_paths, f"{name}_directory", str(tmp_path / name))
    monkeypatch.setitem(folder_paths.folder_names_and_paths, "loras", ([str(tmp_path / "loras")], {".safetensors"}))
    monkeypatch.setattr(folder_paths, "cached_filename_list_", lambda _: None)
    monkeypatch.setattr(folder_paths, "filename_list_cache", {})
    for module in (common, train_queue):
        monkeypatch.setattr(module, "running_server", lambda: SimpleNamespace(prompt_queue=day.queue))
    monkeypatch.setattr(train_node, "asyncio", SimpleNamespace(sleep=lambda _: asyncio.sleep(0)))
    monkeypatch.setattr(turn, "run_child", day.trainer)
    monkeypatch.setattr(turn, "QUIET_SECONDS", 0)
    monkeypatch.setattr(RunFolder, "state", lambda folder: day.saved_state(folder))
    status.attempts.clear()
    return day


@pytest.mark.parametrize("seed", [*range(4), *(pytest.param(seed, marks=pytest.mark.slow) for seed in range(4, 30))])
def test_the_state_is_always_true_and_a_run_can_always_go_on(day):
    day.put(day.graph())
    day.work()
    for _ in range(120):
        day.act()

    day.is_calm, day.node = True, None
    day.drain()
    for name in day.saves:
        day.resume(name)
        day.drain()
        assert day.state(name) == "finished", day.log
