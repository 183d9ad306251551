"""The train node, through a real server."""

import contextlib
import json
import shutil
import uuid
from operator import itemgetter

import psutil
import pytest
import tiny
import torch
import websocket
from bs4 import BeautifulSoup
from comfy_server import WorkflowError
from data_folders import write_clean
from demo_graphs import DEMO, VAE, distance, empty, ksampler, sampler
from fewstep.adapter_file import read_adapter_info
from fewstep.host.models import demo
from fewstep.host.training import run
from fewstep.training.config_file import build_config, parse_settings
from harness import Node, Server, run_trainer, wait_until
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


class Client:
    """Queues a graph, and keeps what a browser would be sent."""

    def __init__(self, server, node):
        name = uuid.uuid4().hex
        self.socket = websocket.create_connection(f"{server.url.replace('http', 'ws')}/ws?clientId={name}", 180)
        self.statuses, self.pictures, self.last, self.outputs = [], 0, None, {}
        self.executed = []
        self.job = server.queue(node.graph(), name)

    def receive(self):
        message = self.socket.recv()
        if isinstance(message, bytes):
            self.pictures += message[3] == 1
            return
        kind, data = itemgetter("type", "data")(json.loads(message))
        if kind == "fewstep.train":
            self.statuses.append(data)
        if kind == "executing" and data["node"]:
            self.executed += [data["node"]] * (data["node"] not in self.executed)
        if kind == "executed":
            self.outputs |= data["output"] or {}
        if kind in ("execution_success", "execution_error", "execution_interrupted"):
            self.last = kind
            self.socket.close()

    def until_training(self):
        """Returns once the node has shown losses, the teacher, and a later preview."""
        while not (self.pictures > 1 and "left\ndistil 0." in self.statuses[-1]["headline"]):
            assert self.last is None, self.statuses
            self.receive()
        return self

    def until_the_end(self):
        while self.last is None:
            self.receive()
        return self

    @property
    def headline(self):
        return self.until_the_end().statuses[-1]["headline"]


def test_sample_train_cancel_resume_and_sample_with_the_result(server):
    before = server.images(ksampler(cfg=2.0, seed=40), VAE)
    taken = server.folder("models/loras") / "my run.safetensors"
    taken.write_bytes(b"someone's own adapter")
    trained = train_node(output_name="my run", steps=150, config=SMALL + "preview_every: 40")
    patched = Node("FewStepShortcutPatch", model=DEMO, adapter=trained, strength=1.0)
    client = Client(server, Node("PreviewImage", images=trained[1])).until_training()
    server.request("/interrupt", {})
    with pytest.raises(WorkflowError, match="interrupted"):
        server.wait(client.job)
    folder = server.base / "output/fewstep/my run"
    stopped_at = saved_step(folder)
    assert 40 <= stopped_at < 150
    assert client.headline == f"Cancelled. Saved at step {stopped_at}. Run again to resume."
    assert not psutil.Process(server.process.pid).children()
    snapshot = Node(
        "FewStepShortcutPatch", model=DEMO, adapter=f"snapshots/my run/step_{stopped_at:07}.safetensors", strength=1.0
    )
    assert server.images(sampler(model=snapshot), VAE).std() > 10

    inputs = {"steps": 1, "latent_image": empty(8)}
    student, euler = (
        server.images(made, VAE) for made in (sampler(model=patched, **inputs), ksampler(cfg=2.0, **inputs))
    )
    teacher = server.images(ksampler(cfg=2.0, steps=32, latent_image=empty(8)), VAE)
    assert distance(student, teacher) < distance(euler, teacher)
    assert f"Resuming at step {stopped_at}." in (folder / "train.log").read_text()
    assert taken.read_bytes() == b"someone's own adapter"
    assert taken.with_name("my run_2.safetensors").read_bytes() == (folder / "adapter.safetensors").read_bytes()
    assert distance(server.images(ksampler(cfg=2.0, seed=40), VAE), before) == 0


def test_a_wired_teacher_trains_the_adapter_of_the_loras_key_and_the_server_loads_nothing(server, tmp_path):
    lora = server.folder("models/loras") / "wired_style.safetensors"
    save_file(tiny.style_lora(demo.load_demo()), lora)
    loader = Node("FewStepDemoLoader", model="fashion")
    styled = Node("LoraLoaderModelOnly", model=loader, lora_name=lora.name, strength_model=0.3)
    node = train_node(output_name="wired", teacher=styled, teacher_clip=loader[1], prompts="bag\ncoat", data="absent")
    client = Client(server, node)
    assert client.headline == "Saved as loras/wired.safetensors"
    assert client.executed == ["2"] and client.pictures
    assert any("LoRAs: wired_style.safetensors at 0.3" in note for note in client.statuses[-1]["notes"])

    (tmp_path / "prompts.txt").write_text("bag\ncoat")
    keys = {"method": "shortcut", "model": "demo", "data": str(tmp_path / "prompts.txt"), "output": str(tmp_path)}
    keys |= {"steps": 2, "batch_size": 2, "loras": {str(lora): 0.3}} | parse_settings(SMALL, "")
    assert run.train(build_config(keys))
    wired = lora.with_name("wired.safetensors")
    assert read_adapter_info(wired).loras == {lora.name: 0.3}
    torch.testing.assert_close(load_file(wired), load_file(tmp_path / "adapter.safetensors"), rtol=0, atol=0)


REFUSED = {
    "RescaleCFG .* cannot be part of a teacher": {"teacher": Node("RescaleCFG", model=DEMO, multiplier=0.5)},
    "teacher_vae is wired, but teacher is not": {"teacher_vae": VAE},
    "inside ComfyUI's input folder, not '../models'": {"data": "../models"},
    "inside ComfyUI's input folder, not 'way_out'": {"data": "way_out"},
    "output_name may hold letters": {"output_name": "../x"},
    r"not 'a\$\(touch b\)'": {"output_name": "a$(touch b)"},
    "may not set cache, output": {"config": "Output: elsewhere\ncache: elsewhere"},
    "There is no ../x.safetensors|not in": {"model": "../x.safetensors"},
    "may not set init, validation": {"config": "init: ../a\nvalidation: ../b"},
    "Set method to flash": {"export": "kohya"},
    "Did you mean rank": {"config": "rnak: 4"},
    "Both the config box and the node's inputs set steps": {"config": "steps: 9"},
    "line 1: .*leads outside ComfyUI's input folder": {"data": "table.jsonl"},
    "table.jsonl, line 1: .*leads outside": {"data": "table.jsonl", "check_only": True},
    "resolution: .* Set resolution to 0": {"resolution": 512},
    r"does not know '\$\(touch b\); `x`'": {"data": "odd prompts.txt"},
}


@pytest.mark.parametrize("message", REFUSED)
def test_a_shared_workflow_stays_inside_comfyui_and_shows_the_trainers_message(server, tmp_path, message):
    inputs = server.folder("input")
    outside = write_clean(tmp_path / "private")
    (inputs / "way_out").unlink(missing_ok=True)
    (inputs / "way_out").symlink_to(outside)
    (inputs / "table.jsonl").write_text(json.dumps({"file_name": str(outside / "0.png"), "text": "bag"}))
    (inputs / "odd prompts.txt").write_text("$(touch b); `x`")
    with pytest.raises(WorkflowError, match=message):
        server.run(train_node(**{"output_name": "refused"} | REFUSED[message]).graph())
    assert not (server.base / "output/fewstep/refused").exists()


def test_text_in_a_workflow_cannot_pass_for_an_event(server, tmp_path):
    Image.new("RGB", (8, 8)).save(tmp_path / "private.png")
    forged = "x\n@fewstep " + json.dumps({"step": 1, "steps": 1, "preview": str(tmp_path / "private.png")}) + "\ny"
    # The trainer quotes a table's missing file in its log.
    (server.folder("input") / "forged.jsonl").write_text(json.dumps({"file_name": forged, "text": "bag"}))
    for data in (forged, "forged.jsonl"):
        client = Client(server, train_node(output_name="forged", data=data)).until_the_end()
        assert (client.last, client.pictures, client.statuses[-1]["state"]) == ("execution_error", 0, "failed")


def test_the_wrong_loader_stops_the_run_before_it_starts(server):
    patched = Node("FewStepShortcutPatch", model=DEMO, adapter=train_node(output_name="b", method="flash"), strength=1)
    decoded = Node("VAEDecode", samples=sampler(model=patched), vae=VAE)
    assert "Set method to shortcut" in Client(server, Node("PreviewImage", images=decoded)).headline
    assert not (server.base / "output/fewstep/b").exists()


def test_a_check_shows_warnings_time_and_memory_and_leaves_nothing(server):
    write_clean(server.folder("input") / "partly", ["bag", "", ""])
    node = train_node(output_name="checked", data="partly", check_only=True)
    client = Client(server, Node("PreviewImage", images=node[1])).until_the_end()
    assert (client.last, list(client.outputs)) == ("execution_success", ["fewstep"])
    [status] = client.outputs["fewstep"]
    assert any("No caption" in warning and " input/partly/1.png" in warning for warning in status["warnings"])
    assert all(word in " ".join(status["notes"][:3]) for word in ("Estimated time", "Memory"))
    assert not (server.base / "output/fewstep/checked").exists()
    assert "partly" in server.request("/fewstep/data")


def test_a_finished_run_links_its_report_and_is_reused_until_its_files_change(server):
    prompts = server.folder("input") / "mine.txt"
    prompts.write_text("bag")
    node = train_node(output_name="kept", data="mine.txt", config=SMALL + "negative_prompt:")
    assert Client(server, node).headline == "Saved as loras/kept.safetensors"
    adapter = server.base / "models/loras/kept.safetensors"
    assert read_adapter_info(adapter).negative_prompt == ""
    reused = Client(server, node).until_the_end()
    assert (reused.statuses, reused.outputs["fewstep"][0]["report"]) == ([], "kept")
    with server.opener.open(f"{server.url}/api/fewstep/report?run=kept") as page:
        assert page.headers.get_content_type() == "text/html"
        frame = BeautifulSoup(page, "html.parser").iframe
    assert not frame["sandbox"]
    assert frame["srcdoc"] == (server.base / "output/fewstep/kept/report.html").read_text(encoding="utf-8")
    with pytest.raises(WorkflowError, match="may hold letters"):
        server.request("/fewstep/report?run=../kept")

    shutil.rmtree(server.base / "output/fewstep/kept")
    adapter.unlink()
    assert Client(server, node).headline == "Saved as loras/kept.safetensors"
    prompts.write_text("coat")
    assert "choose another output_name" in Client(server, node).headline


def test_a_run_starts_from_an_adapter_goes_on_and_is_exported(server):
    inputs = {"output_name": "shared", "method": "flash", "init": "demo_flash.safetensors", "export": "kohya"}
    for steps, name in ((1, "shared"), (2, "shared_2")):
        node = train_node(steps=steps, validation_prompts="sandal", **inputs)
        assert Client(server, node).headline == f"Saved as loras/{name}.safetensors"
    folder = server.base / "output/fewstep/shared"
    assert all(key.startswith("lora_unet_") for key in load_file(folder / "shared_2_kohya.safetensors"))
    assert "init: demo_flash.safetensors" in (folder / "README.md").read_text()
    assert (folder / "report.html").read_text().count("<li>sandal</li>") == 4


def test_a_killed_trainer_is_explained(server):
    node = train_node(output_name="killed", steps=100_000, config=SMALL.replace("10000", "5") + "preview_every: 5")
    client = Client(server, node).until_training()
    [child] = psutil.Process(server.process.pid).children()
    child.kill()
    assert "lack of RAM" in client.headline
    assert f"Saved at step {saved_step(server.base / 'output/fewstep/killed')}." in client.headline


def test_the_child_saves_and_ends_when_comfyui_is_killed(tmp_path):
    with Server(tmp_path) as doomed:
        Client(
            doomed, train_node(output_name="a", steps=100_000, config=SMALL + "preview_every: 20")
        ).until_training().socket.close()
        [child] = psutil.Process(doomed.process.pid).children()
        doomed.process.kill()

    def has_ended():
        with contextlib.suppress(psutil.NoSuchProcess):
            return child.status() == psutil.STATUS_ZOMBIE
        return True

    wait_until(has_ended)
    assert saved_step(tmp_path / "output/fewstep/a") >= 20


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
