"""The train node, through a real server."""

import contextlib
import json

import psutil
import pytest
import websocket
from comfy_server import WorkflowError
from data_folders import write_clean
from demo_graphs import DEMO, VAE, distance, empty, ksampler, sampler
from harness import Node, Server, run_trainer, wait_until
from PIL import Image
from quick_runs import saved_step, write_config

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


def wait_for_training(server, graph):
    """Queues the graph, and returns once the node has shown losses and a preview."""
    with contextlib.closing(
        websocket.create_connection(f"{server.url.replace('http', 'ws')}/ws?clientId=t", 180)
    ) as socket:
        job, awaited = server.queue(graph, "t"), {"losses", "preview"}
        while awaited:
            message = socket.recv()
            assert isinstance(message, bytes) or json.loads(message)["type"] not in (
                "execution_error",
                "execution_success",
            )
            if isinstance(message, bytes):
                awaited -= {"preview"} if message[3] == 1 else {"losses"} if b"left\ndistil 0." in message else set()
    return job


def test_sample_train_cancel_resume_and_sample_with_the_result(server):
    before = server.images(ksampler(cfg=2.0, seed=40), VAE)
    taken = server.folder("models/loras") / "my run.safetensors"
    taken.write_bytes(b"someone's own adapter")
    trained = train_node(output_name="my run", steps=150, config=SMALL + "preview_every: 40")
    patched = Node("FewStepShortcutPatch", model=DEMO, adapter=trained, strength=1.0)
    job = wait_for_training(server, Node("PreviewImage", images=trained[1]).graph())
    server.request("/interrupt", {})
    with pytest.raises(WorkflowError, match="interrupted"):
        server.wait(job)
    folder = server.base / "output/fewstep/my run"
    stopped_at = saved_step(folder)
    assert 40 <= stopped_at < 150
    assert not psutil.Process(server.process.pid).children()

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


REFUSED = {
    "inside ComfyUI's input folder, not '../models'": {"data": "../models"},
    "inside ComfyUI's input folder, not 'way_out'": {"data": "way_out"},
    "output_name may hold letters": {"output_name": "../x"},
    r"not 'a\$\(touch b\)'": {"output_name": "a$(touch b)"},
    "may not set cache, output": {"config": "Output: elsewhere\ncache: elsewhere"},
    "There is no ../x.safetensors|not in": {"model": "../x.safetensors"},
    "Did you mean rank": {"config": "rnak: 4"},
    "Both the config box and the node's inputs set steps": {"config": "steps: 9"},
    "line 1: .*leads outside ComfyUI's input folder": {"data": "table.jsonl"},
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


def test_the_child_saves_and_ends_when_comfyui_is_killed(tmp_path):
    with Server(tmp_path) as doomed:
        wait_for_training(
            doomed, train_node(output_name="a", steps=100_000, config=SMALL + "preview_every: 20").graph()
        )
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
