"""The train node, through a real server."""

import contextlib
import json
import re
import time
from html import escape
from urllib.parse import quote

import numpy as np
import psutil
import pytest
import tiny
import torch
import websocket
from comfy_server import WorkflowError
from data_folders import write_clean
from demo_graphs import DEMO, VAE, distance, empty, ksampler, sampler
from fewstep.adapter_file import read_adapter_info
from fewstep.events import Note, to_json
from fewstep.host.builtin import demo
from fewstep.nodes.train.queue import RUN_KEY
from fewstep.run import run
from fewstep.training.config_file import build_config, parse_settings
from harness import Node, run_trainer, wait_until
from PIL import Image
from quick_runs import saved_step, write_config
from safetensors.torch import load_file, save_file

SMALL = "rank: 4\nteacher_steps: 3\nreport_samples: 0\nsave_every: 10000\n"


def train_node(**inputs):
    usual = {
        "model": "demo",
        "method": "shortcut",
        "data": "demo",
        "steps": 2,
        "batch_size": 2,
        "resolution": 0,
        "config": SMALL,
    }
    return Node("FewStepTrain", **usual | inputs)


def status(server, name):
    return server.request(f"/fewstep/run?run={quote(name)}")


def until(server, name, state, headline=""):
    """Returns the run's status, once it has this state and its headline matches."""
    seen = {}

    def has_come():
        seen.update(status(server, name))
        assert state == "failed" or seen["state"] != "failed", seen["headline"]
        time.sleep(0.1)
        return seen["state"] == state and re.search(headline, seen["headline"])

    wait_until(has_come)
    return seen


def until_training(server, name):
    return until(server, name, "training", r"^Training: [1-9]\d* of \d+, .* left")


def finished(server, node):
    server.run(node.graph())
    return status(server, node.inputs["output_name"])


def picture(latent):
    return Node("PreviewImage", images=Node("VAEDecode", samples=latent, vae=VAE))


def test_a_run_lets_pictures_go_first_and_then_feeds_the_rest_of_its_graph(server):
    taken = server.folder("models/loras") / "my run.safetensors"
    taken.write_bytes(b"someone's own adapter")
    trained = train_node(output_name="my run", steps=80)
    patched = Node("FewStepShortcutPatch", model=DEMO, adapter=trained, strength=1.0)
    inputs = {"steps": 1, "latent_image": empty(8)}
    graph = Node("Both", student=picture(sampler(model=patched, **inputs)), own=picture(ksampler(**inputs))).graph()
    graph.popitem()
    first = server.queue(graph)
    until_training(server, "my run")
    # Run is pressed again, so the train node is queued a second time.
    euler, again = (server.wait(job) for job in (first, server.queue(graph)))
    folder = server.base / "output/fewstep/my run"
    assert len(euler) == len(again) == 8
    assert 0 < (stopped_at := saved_step(folder)) < 80
    assert not psutil.Process(server.process.pid).children()
    [[_, going_on, *_]] = [job for jobs in server.request("/queue").values() for job in jobs if job[3].get(RUN_KEY)]
    student = server.wait(going_on)
    assert any(note.startswith(f"Resuming at step {stopped_at}") for note in status(server, "my run")["notes"])
    assert taken.read_bytes() == b"someone's own adapter"
    assert taken.with_name("my run_2.safetensors").read_bytes() == (folder / "adapter.safetensors").read_bytes()
    installed = Node("FewStepShortcutPatch", model=DEMO, adapter="my run_2.safetensors", strength=1.0)
    drawn = np.stack([np.asarray(Image.open(path)) for path in student])
    assert distance(drawn, server.images(sampler(model=installed, **inputs), VAE)) == 0


@pytest.mark.slow
def test_cancel_holds_a_run_and_stop_hands_on_its_snapshot(server):
    trained = train_node(output_name="held", steps=100_000)
    graph = picture(sampler(model=Node("FewStepShortcutPatch", model=DEMO, adapter=trained, strength=1.0))).graph()

    def press_run():
        queued = {"prompt": graph, "extra_data": {"extra_pnginfo": {"workflow": {"id": "tab"}}}}
        return server.request("/prompt", queued)["prompt_id"]

    job = press_run()
    until_training(server, "held")
    server.request("/interrupt", {})
    with pytest.raises(WorkflowError, match="interrupted"):
        server.wait(job)
    folder = server.base / "output/fewstep/held"
    stopped_at = saved_step(folder)
    assert server.wait(press_run()) == []
    assert status(server, "held")["headline"] == f"Paused. Saved at step {stopped_at} of 100000. Only Resume goes on."
    server.request("/fewstep/hold", {"run": "held", "hold": "stopped"})
    assert np.asarray(Image.open(server.wait(press_run())[0])).std() > 10
    assert saved_step(folder) == stopped_at

    # A script has no button, so its job goes on.
    job = server.queue(trained.graph())
    until(server, "held", "training", rf"^Training: (?!{stopped_at} )")
    server.request("/fewstep/hold", {"run": "held", "hold": "paused"})
    server.wait(job)
    assert saved_step(folder) > stopped_at
    assert (folder / f"snapshots/step_{stopped_at:07}.safetensors").exists()
    assert server.request("/prompt")["exec_info"]["queue_remaining"] == 0


@pytest.mark.slow
def test_a_wired_teacher_trains_the_adapter_of_the_loras_key_and_the_server_loads_nothing(server, tmp_path):
    lora = server.folder("models/loras") / "wired_style.safetensors"
    save_file(tiny.style_lora(demo.load_demo()), lora)
    loader = Node("FewStepDemoLoader", model="fashion")
    styled = Node("LoraLoaderModelOnly", model=loader, lora_name=lora.name, strength_model=0.3)
    node = train_node(output_name="wired", teacher=styled, teacher_clip=loader[1], prompts="bag\ncoat", data="absent")
    with contextlib.closing(
        websocket.create_connection(f"{server.url.replace('http', 'ws')}/ws?clientId=b", 180)
    ) as socket:
        server.queue(node.graph(), "b")
        executed = set()
        while (message := socket.recv()) and '"execution_success"' not in str(message):
            assert '"execution_error"' not in str(message)
            if isinstance(message, str) and (event := json.loads(message))["type"] == "executing":
                executed.add(event["data"]["node"])
    assert executed - {None} == {"2"}

    (tmp_path / "prompts.txt").write_text("bag\ncoat")
    keys = {"method": "shortcut", "model": "demo", "data": str(tmp_path / "prompts.txt"), "output": str(tmp_path)}
    keys |= {"steps": 2, "batch_size": 2, "loras": {str(lora): 0.3}} | parse_settings(SMALL, "")
    assert run.train(build_config(keys))
    wired = lora.with_name("wired.safetensors")
    assert [each.strength for each in read_adapter_info(wired).loras] == [0.3]
    torch.testing.assert_close(load_file(wired), load_file(tmp_path / "adapter.safetensors"), rtol=0, atol=0)


@pytest.mark.parametrize(
    ("message", "inputs"),
    [
        ("no 'way_out' inside ComfyUI's input folder", {"data": "way_out"}),
        ("input/table.jsonl, line 1: .*leads outside ComfyUI's input folder", {"data": "table.jsonl"}),
        pytest.param("line 1: .*leads outside", {"data": "table.jsonl", "check_only": True}, marks=pytest.mark.slow),
    ],
)
def test_a_shared_workflow_stays_inside_comfyui_and_shows_the_trainers_message(server, tmp_path, message, inputs):
    outside, way_out = write_clean(tmp_path / "private"), server.folder("input") / "way_out"
    way_out.unlink(missing_ok=True)
    way_out.symlink_to(outside)
    way_out.with_name("table.jsonl").write_text(json.dumps({"file_name": str(outside / "0.png"), "text": "bag"}))
    with pytest.raises(WorkflowError, match=message):
        server.run(train_node(output_name="refused", **inputs).graph())
    assert until(server, "refused", "failed", message)["picture"] is None
    assert not (server.base / "output/fewstep/refused/state.safetensors").exists()


@pytest.mark.slow
def test_text_in_a_workflow_cannot_pass_for_an_event(server):
    forged = "x\n" + to_json(Note("forged")) + "\ny"
    with pytest.raises(WorkflowError, match="forged"):
        server.run(train_node(output_name="forged", config=json.dumps({"negative_prompt": forged})).graph())
    assert "forged" not in status(server, "forged")["notes"]


@pytest.mark.slow
def test_a_check_shows_warnings_time_and_memory_and_leaves_nothing(server):
    write_clean(server.folder("input") / "partly", ["bag", "", ""])
    node = train_node(output_name="checked", data="partly", check_only=True)
    assert server.run(Node("PreviewImage", images=node[1]).graph()) == []
    shown = until(server, "checked", "checked")
    assert any("No caption" in warning and " input/partly/1.png" in warning for warning in shown["warnings"])
    assert all(word in " ".join(shown["notes"][:4]) for word in ("Estimated time", "Memory"))
    assert not (server.base / "output/fewstep/checked").exists()
    assert "partly" in server.request("/fewstep/data")


def test_a_finished_run_is_listed_with_its_report_and_is_reused_until_its_files_change(server):
    prompts, folder = server.folder("input") / "mine.txt", server.base / "output/fewstep/kept"
    prompts.write_text("bag")
    node = train_node(output_name="kept", data="mine.txt")
    shown = finished(server, node)
    assert (shown["state"], shown["detail"]) == ("finished", "Saved as loras/kept.safetensors")
    assert shown["verdict"] and shown in server.request("/fewstep/runs")
    log = (folder / "train.log").read_bytes()
    assert finished(server, node) == shown and (folder / "train.log").read_bytes() == log
    with server.opener.open(f"{server.url}/api/fewstep/report?run=kept") as page:
        assert page.headers.get_content_type() == "text/html"
        framed = page.read().decode()
    assert "<iframe sandbox " in framed
    assert f'srcdoc="{escape((folder / "report.html").read_text(encoding="utf-8"))}"' in framed
    with pytest.raises(WorkflowError, match="may hold letters"):
        server.request("/fewstep/report?run=../kept")
    prompts.write_text("coat")
    with pytest.raises(WorkflowError, match="output_name"):
        server.run(node.graph())
    refused = status(server, "kept")
    assert (refused["state"], refused["verdict"]) == ("finished", shown["verdict"])
    assert "output_name" in refused["error"]["text"]


@pytest.mark.parametrize(("route", "body"), [("hold", []), ("adapter", 3), ("config", {}), ("config", {"graph": 1})])
def test_a_malformed_request_is_refused_as_such(server, route, body):
    with pytest.raises(WorkflowError, match="malformed"):
        server.request(f"/fewstep/{route}", body)


@pytest.mark.slow
def test_a_run_starts_from_an_adapter_goes_on_and_is_exported(server):
    inputs = {"output_name": "shared", "method": "flash", "init": "demo_flash.safetensors", "export": "kohya"}
    for steps, name in ((1, "shared"), (2, "shared_2")):
        node = train_node(steps=steps, validation_prompts="sandal", **inputs)
        assert finished(server, node)["detail"] == f"Saved as loras/{name}.safetensors"
    folder = server.base / "output/fewstep/shared"
    assert all(key.startswith("lora_unet_") for key in load_file(folder / "shared_2_kohya.safetensors"))
    assert "<li>sandal</li>" in (folder / "report.html").read_text()


@pytest.mark.slow
def test_a_killed_trainer_is_explained(server):
    server.queue(train_node(output_name="killed", steps=100_000, config=SMALL.replace("10000", "1")).graph())
    until_training(server, "killed")
    [child] = psutil.Process(server.process.pid).children()
    child.kill()
    headline = until(server, "killed", "failed", "lack of RAM")["headline"]
    assert f"Saved at step {saved_step(server.base / 'output/fewstep/killed')} of" in headline


@pytest.mark.slow
def test_an_sd15_checkpoint_goes_from_an_image_folder_to_a_saved_png(server, sd15_checkpoint, tmp_path):
    settings = {
        "method": "flash",
        "model": str(sd15_checkpoint),
        "data": str(write_clean(tmp_path / "data")),
        "lr": 0.01,
        "check_teacher": False,
    }
    result = run_trainer(
        write_config(tmp_path / "run", **settings, resolution=32, aspect_buckets=False, batch_size=1, guidance=2)
    )
    assert result.returncode == 0, result.stderr
    (tmp_path / "run/adapter.safetensors").rename(server.folder("models/loras") / "sd15_flash.safetensors")
    checkpoint = Node("CheckpointLoaderSimple", ckpt_name=sd15_checkpoint.name)
    images = [
        server.images(
            sampler(
                "FewStepFlashSampler",
                model=Node("FewStepFlashLoader", model=checkpoint, adapter="sd15_flash.safetensors", strength=strength),
                positive=Node("CLIPTextEncode", clip=checkpoint[1], text="a café"),
                latent_image=empty(side=64),
            ),
            checkpoint[2],
        )
        for strength in (0.0, 1.0)
    ]
    assert images[1].shape == (1, 64, 64, 3)
    assert distance(*images) > 0.5
    assert Image.open(tmp_path / "run/comparison.png").width > 4 * 32
