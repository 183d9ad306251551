"""A pack runs in the trainer as it does in the server, and a node that hangs or exits is no success."""

import json
import sys
from types import SimpleNamespace

import comfy.samplers
import folder_paths
import pytest
import tiny
import torch
from fewstep.errors import FewStepError
from fewstep.host import patches
from fewstep.host.builtin import demo
from fewstep.host.capture import packs
from fewstep.host.capture.shorthand import Source
from fewstep.host.capture.teacher import Teacher
from graphs import on_demo, saved_png
from harness import ROOT, Node
from PIL import Image
from PIL.PngImagePlugin import PngInfo
from safetensors.torch import save_file

import nodes as stock

DEMO = Node("FewStepDemoLoader")
PACK = """
import asyncio, os, sys, threading, torch, comfy.samplers
from server import PromptServer
{on_import}

class {name}:
    RETURN_TYPES, FUNCTION, OUTPUT_NODE = ("MODEL",), "run", {is_output}
    HIDDEN = dict(notes="EXTRA_PNGINFO", key="UNIQUE_ID")
    INPUT_TYPES = classmethod(lambda cls: dict(required=dict(model=("MODEL",)), hidden=cls.HIDDEN))

    def run(self, model, notes, key):
        {on_run}
        return (model,)

NODE_CLASS_MAPPINGS = {{"{name}": {name}}}
"""


def write_pack(folder, name, on_import="", on_run="", is_output=False):
    (folder / name).mkdir(parents=True)
    (folder / name / "__init__.py").write_text(
        PACK.format(name=name, on_import=on_import, on_run=on_run, is_output=is_output)
    )
    return Node(name, model=DEMO)


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.setitem(folder_paths.folder_names_and_paths, "custom_nodes", ([str(tmp_path / "packs")], set()))
    return tmp_path / "packs"


@pytest.fixture
def capture(tmp_path):
    return lambda graph, **keys: Teacher(Source(workflow=saved_png(tmp_path, graph), **keys))


def test_a_pack_gets_its_prestartup_script_and_the_servers_loop_and_leaves_gradients_on(folder, capture, monkeypatch):
    monkeypatch.setenv("PREPARED", "no")
    on_import = "assert os.environ['PREPARED'] == 'yes'; torch.set_grad_enabled(False); LOOP = asyncio.get_event_loop()"
    on_run = (
        "assert asyncio.run_coroutine_threadsafe(asyncio.sleep(0, LOOP), LOOP).result(20) is PromptServer.instance.loop"
    )
    node = write_pack(folder, "Habits", on_import, on_run)
    (folder / "Habits/prestartup_script.py").write_text("import os; os.environ['PREPARED'] = 'yes'; 1 / 0")
    assert "Custom nodes that run: Habits." in capture(on_demo(node)).notes
    assert torch.is_grad_enabled()


def test_a_node_finds_itself_in_the_workflow_that_the_file_holds_or_in_an_outline(folder, tmp_path):
    on_run = "model.model.title = next(it['title'] for it in notes['workflow']['nodes'] if str(it['id']) == key)"
    graph, workflow = (
        on_demo(write_pack(folder, "Reader", on_run=on_run)).graph(),
        {"nodes": [{"id": 1, "title": "Mine"}]},
    )
    notes = PngInfo()
    for name, value in (("prompt", graph), ("workflow", workflow)):
        notes.add_text(name, json.dumps(value))
    Image.new("RGB", (8, 8)).save(tmp_path / "a.png", pnginfo=notes)
    (tmp_path / "request.json").write_text(
        json.dumps({"prompt": graph, "extra_data": {"extra_pnginfo": {"workflow": workflow}}})
    )
    (tmp_path / "export.json").write_text(json.dumps(graph))
    for name, title in (("a.png", "Mine"), ("request.json", "Mine"), ("export.json", "Reader")):
        assert Teacher(Source(workflow=str(tmp_path / name))).patcher.model.title == title


def test_a_scheduler_that_a_pack_adds_to_ksampler_is_found(folder, capture):
    handler = "comfy.samplers.SchedulerHandler(lambda sampling, steps: torch.tensor([1.0, 0.25, 0.0]))"
    adding = f"comfy.samplers.SCHEDULER_HANDLERS['bent'] = {handler}; comfy.samplers.SCHEDULER_NAMES.append('bent')"
    write_pack(folder, "Schedules", adding)
    teacher = capture(on_demo(scheduler="bent"))
    del comfy.samplers.SCHEDULER_HANDLERS[comfy.samplers.SCHEDULER_NAMES.pop()]
    assert teacher.own.sigmas.tolist() == [1, 0.25, 0]
    assert packs.packs_in(teacher.graph) == ["Schedules"]


def test_a_node_that_exits_and_a_preview_that_hands_on_a_model_are_named(folder, capture):
    with pytest.raises(FewStepError, match=r'"Quits" \(node 1\): it failed \(SystemExit'):
        capture(on_demo(write_pack(folder, "Quits", on_run="sys.exit()")))
    with pytest.raises(FewStepError, match="QuitsEarly, is not installed or fails to load"):
        capture(on_demo(write_pack(folder, "QuitsEarly", on_import="sys.exit()")))
    graph = on_demo(write_pack(folder, "PatchWithPreview", is_output=True))
    with pytest.raises(FewStepError, match=r'"PatchWithPreview".*output node.*skip: \[1\]'):
        capture(graph)
    assert capture(graph, skip=("1",)).own.cfg == 2.5


def test_an_export_with_a_node_that_was_not_installed_names_it_only_if_it_matters(capture):
    graph, absent = on_demo(Node("Absent", model=DEMO)).graph(), {"inputs": {"UNKNOWN": 1}, "_meta": {"title": "Grain"}}
    graph["1"] = absent | {"inputs": graph["1"]["inputs"]}
    with pytest.raises(FewStepError, match=r'"Grain" \(node 1\).*not installed'):
        capture(graph)
    assert capture(on_demo().graph() | {"99": absent}).own.cfg == 2.5


def test_a_row_with_windows_slashes_is_in_the_teacher_and_unplaced_keys_are_told_once(folder, capture, models, caplog):
    folder.mkdir()
    (folder / "rows.py").write_text((ROOT / "tests/helpers/small_pack.py").read_text().replace("LoraList", "RowList"))
    (models / "loras/looks").mkdir()
    strays = {f"{key}.lora_down.weight": torch.ones(2, 2) for key in ("lora_unet_nowhere", "lora_te_text")}
    save_file(tiny.style_lora(demo.load_demo()) | strays, models / "loras/looks/ink.safetensors")
    row = {"on": True, "lora": "looks\\ink.safetensors", "strength": 0.5}
    assert capture(on_demo(Node("RowList", model=DEMO, a=row))).loras == {"ink.safetensors": 0.5}
    assert caplog.text.count("ink.safetensors: ComfyUI cannot place 1 keys, such as lora_unet_nowhere") == 1


def test_what_a_newer_comfyui_has_moved_is_named(monkeypatch):
    patches.require_known_comfyui()
    monkeypatch.delattr(stock, "load_custom_node")
    monkeypatch.setattr(comfy.samplers.CFGGuider, "sample", lambda self, latent_image, noise: None)
    with pytest.raises(FewStepError, match="CFGGuider.sample takes other arguments; nodes:load_custom_node is gone"):
        patches.require_known_comfyui()


def test_a_server_that_needs_an_asset_manager_gets_one(monkeypatch):
    """As in ComfyUI v0.42.0."""
    monkeypatch.setitem(sys.modules, "app.assets.manager", SimpleNamespace(default_asset_manager=lambda: "assets"))
    monkeypatch.setattr("server.PromptServer", lambda loop, asset_manager: SimpleNamespace(assets=asset_manager))
    assert packs.idle_server.__wrapped__().assets == "assets"
