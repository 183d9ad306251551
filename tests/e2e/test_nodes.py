"""The nodes, through a real server."""

import contextlib
import json
import os
from functools import cache

import numpy as np
import pytest
import websocket
from comfy_server import WorkflowError
from demo_graphs import DEMO, FLASH, SAMPLERS, SHORTCUT, VAE, distance, empty, ksampler, sampler, text
from fewstep.adapter_file import read_adapter_info, write_adapter
from fewstep.cli.main import main
from fewstep.files import read_tensors
from fewstep.host.builtin import demo
from harness import COMFYUI, ROOT, Node, Server
from PIL import Image

SHORTCUT_FILE = demo.FOLDER / "demo_shortcut.safetensors"
each_sampler = pytest.mark.parametrize("kind", SAMPLERS)


def source_latent():
    return Node("VAEEncode", vae=VAE, pixels=Node("VAEDecode", vae=VAE, samples=ksampler(steps=16, cfg=2.0, seed=1)))


def test_every_node_loads_with_tooltips_and_a_help_page(server):
    nodes = {name: node for name, node in server.request("/object_info").items() if node["category"] == "FewStep"}
    assert set(nodes) == {page.stem for page in (ROOT / "web/docs").glob("*.md")}
    assert len(nodes) == 10
    for name, node in nodes.items():
        inputs = node["input"].get("required", {}) | node["input"].get("optional", {})
        assert all(options["tooltip"] for _, options in inputs.values()), name
        page = (ROOT / f"web/docs/{name}.md").read_text()
        assert page.startswith(f"# {node['display_name']}\n")
        assert [key for key in inputs if f"`{key}`" not in page] == []
    assert "demo_flash.safetensors" not in json.dumps(server.request("/object_info/LoraLoader"))


@cache
def teachers_pictures(server):
    return server.images(ksampler(steps=64, cfg=2.0, latent_image=empty(8)), VAE)


def distance_from_teacher(server, latent):
    return distance(server.images(latent, VAE), teachers_pictures(server))


@pytest.mark.parametrize("steps", [1, 2, 3, 4])
def test_a_shortcut_lands_nearer_the_teacher_than_as_many_euler_steps(server, steps):
    inputs = {"steps": steps, "latent_image": empty(8)}
    student, euler = (distance_from_teacher(server, node) for node in (sampler(**inputs), ksampler(cfg=2.0, **inputs)))
    assert student < euler


@pytest.mark.parametrize(("steps", "most"), [(7, 1.1), pytest.param(128, 1.25, marks=pytest.mark.slow)])
def test_more_steps_land_little_further_from_the_teacher_than_four(server, steps, most):
    """The student's own error stays as steps are added. At 128 it gives the plain velocity, which few rows train."""
    more, four = (distance_from_teacher(server, sampler(steps=n, latent_image=empty(8))) for n in (steps, 4))
    assert more < most * four


def test_the_slider_tracks_the_teachers_cfg(server):
    inputs, scales = {"latent_image": empty(16), "positive": text("shirt")}, (1.0, 2.0, 4.0)
    teachers = [server.images(ksampler(steps=16, cfg=scale, **inputs), VAE) for scale in scales]
    for index, scale in enumerate(scales):
        student = server.images(sampler("FewStepGuidedShortcutSampler", guidance=scale, **inputs), VAE)
        assert np.argmin([distance(student, teacher) for teacher in teachers]) == index


def test_the_stock_ksampler_reads_the_jump_from_its_sigmas(server):
    for steps in (1, 4):
        assert (
            distance(
                server.images(ksampler(model=SHORTCUT, steps=steps), VAE), server.images(sampler(steps=steps), VAE)
            )
            < 0.01
        )


@pytest.mark.slow
def test_cfg_at_the_finest_step_size_is_the_teachers_cfg(server):
    def sample(make, cfg, negative=""):
        return server.images(make(steps=128, cfg=cfg, negative=text(negative), latent_image=empty(2)), VAE)

    ours, theirs = sample(sampler, 3.0), sample(ksampler, 3.0)
    assert distance(ours, theirs) < distance(ours, sample(ksampler, 1.0))
    assert distance(ours, theirs) < distance(ours, sample(ksampler, 6.0))
    assert distance(ours, sample(sampler, 3.0, "sandal")) > 1


@each_sampler
def test_the_custom_sampler_equals_the_node_and_follows_batch_index(server, kind):
    model = SAMPLERS[kind]["model"]
    guidance = {"guidance": 3.0} if "Guided" in kind else {}
    plan = Node("FewStepCustomSampler", model=model, steps=4, denoise=1.0, **guidance)
    third = Node("LatentFromBatch", samples=empty(4), batch_index=2, length=1)
    custom = Node(
        "SamplerCustomAdvanced", noise=Node("RandomNoise", noise_seed=3), sampler=plan[0], sigmas=plan[1],
        latent_image=third, guider=Node("BasicGuider", model=model, conditioning=text("sneaker")),
    )  # fmt: skip
    batch = server.images(sampler(kind, latent_image=empty(4), **guidance), VAE)
    assert distance(batch[1], batch[2]) > 2
    for alone in (custom, sampler(kind, latent_image=third, **guidance)):
        assert distance(server.images(alone, VAE)[0], batch[2]) < 0.05


@each_sampler
@pytest.mark.parametrize("steps", [1, 4])
def test_denoise(server, kind, steps):
    source = server.images(source_latent(), VAE)
    kept, some, fresh = (
        server.images(sampler(kind, latent_image=source_latent(), steps=steps, denoise=denoise), VAE)
        for denoise in (0, 0.3, 1)
    )
    assert np.array_equal(kept, source)
    assert 0 < distance(some, source) < distance(fresh, source)
    assert distance(fresh, server.images(sampler(kind, steps=steps), VAE)) < 0.01


@each_sampler
def test_a_mask_leaves_the_rest_unchanged(server, kind):
    blank, patch = (Node("SolidMask", value=value, width=width, height=112) for value, width in ((0.0, 112), (1.0, 56)))
    left_half = Node("MaskComposite", destination=blank, source=patch, x=0, y=0, operation="add")
    masked = Node("SetLatentNoiseMask", samples=source_latent(), mask=left_half)
    source, result = server.images(source_latent(), VAE), server.images(sampler(kind, latent_image=masked), VAE)
    assert np.abs(result - source)[:, :, 56:].max() <= 1
    assert distance(result[:, :, :56], source[:, :, :56]) > 1


def test_stock_output_is_bit_identical_after_our_nodes_ran(server):
    before = server.images(ksampler(cfg=2.0), VAE)
    for kind in SAMPLERS:
        server.images(sampler(kind, seed=99), VAE)
    # Another spelling of the prompt, so that the result cannot come from ComfyUI's cache.
    assert np.array_equal(server.images(ksampler(cfg=2.0, positive=text("Sneaker ")), VAE), before)


@each_sampler
def test_progress_previews_and_cancel(server, kind):
    def graph(**inputs):
        return Node("PreviewImage", images=Node("VAEDecode", vae=VAE, samples=sampler(kind, seed=77, **inputs))).graph()

    with contextlib.closing(
        websocket.create_connection(f"{server.url.replace('http', 'ws')}/ws?clientId=w", 60)
    ) as socket:
        server.queue(graph(), "w")
        progress, previews = [], 0
        while not isinstance(message := socket.recv(), str) or "execution_success" not in message:
            if isinstance(message, bytes):
                previews += message[3] == 1
            elif json.loads(message)["type"] == "progress":
                progress.append(tuple(json.loads(message)["data"][key] for key in ("value", "max")))
        assert (progress, previews) == ([(1, 4), (2, 4), (3, 4), (4, 4)], 4)

        job = server.queue(graph(steps=128, latent_image=empty(256)), "w")
        while not isinstance(message := socket.recv(), str) or json.loads(message)["type"] != "progress":
            continue
        server.request("/interrupt", {})
        with pytest.raises(WorkflowError, match="interrupted"):
            server.wait(job)
    assert server.images(sampler(kind, seed=78), VAE).std() > 10


def notes_on(server, kind, latent, first_id=0):
    """The texts that the server sends for the node of this kind."""
    graph = Node("PreviewImage", images=Node("VAEDecode", vae=VAE, samples=latent)).graph(first_id)
    [key] = [key for key, node in graph.items() if node["class_type"] == kind]
    head, notes = (3).to_bytes(4, "big") + len(key).to_bytes(4, "big") + key.encode(), []
    with contextlib.closing(
        websocket.create_connection(f"{server.url.replace('http', 'ws')}/ws?clientId=n", 60)
    ) as socket:
        server.queue(graph, "n")
        while not isinstance(message := socket.recv(), str) or "execution_success" not in message:
            if isinstance(message, bytes) and message.startswith(head):
                notes.append(message.removeprefix(head).decode())
    return notes


def test_a_sampler_says_which_of_its_settings_the_adapter_does_not_follow(server):
    def notes(**inputs):
        return notes_on(server, "KSampler", ksampler(model=FLASH, sampler_name="lcm", seed=41, **inputs))

    assert "This negative prompt does nothing" in notes(negative=text("coat"))[-1]
    assert notes() == [""]
    assert "steps, not 20" in notes(steps=20)[-1]


def test_a_loader_keeps_its_text_when_it_comes_from_the_cache_under_another_id(server):
    first, cached = (notes_on(server, "FewStepShortcutPatch", sampler(), first_id)[-1] for first_id in (0, 100))
    assert "modules matched" in first and cached == first


def patch_with(name, loader="FewStepShortcutPatch", model=DEMO):
    return Node(loader, model=model, adapter=name, strength=1.0)


BAD_GRAPHS = {
    "no Shortcut adapter. Pass it through FewStep Shortcut Patch": sampler(model=DEMO),
    "no Flash adapter. Pass it through FewStep Flash Loader": sampler("FewStepFlashSampler", model=DEMO),
    "is a Flash adapter. Sample it with FewStep Flash Sampler": sampler(model=FLASH),
    "is a Shortcut adapter. Sample it with": sampler("FewStepFlashSampler", model=SHORTCUT),
    "is a Shortcut adapter. Load it with FewStep Shortcut Patch": sampler(
        model=patch_with("demo_shortcut.safetensors", "FewStepFlashLoader")
    ),
    "outside the trained range: this adapter was trained from 1 to 4": sampler(
        "FewStepGuidedShortcutSampler", guidance=4.5
    ),
    "picture: set cfg to 1": sampler(cfg=2.0, negative=text("")),
    "set cfg to 1": ksampler(model=SHORTCUT, cfg=8.0),
    "does nothing at cfg 1": sampler(negative=text("bag")),
    "needs a negative prompt": sampler(cfg=2.0, steps=128),
    "set the sampler to euler": ksampler(model=SHORTCUT, sampler_name="dpmpp_2m"),
    "do not stack": sampler(model=patch_with("demo_shortcut.safetensors", model=FLASH)),
    "another base: demo, and this model is SD3": sampler(
        model=patch_with("demo_shortcut.safetensors", model=Node("TinyLoader", name="sd3", control="control_net"))
    ),
    "cut.safetensors is truncated.*Download or copy it again": sampler(model=patch_with("cut.safetensors")),
    "written by a newer FewStep": sampler(model=patch_with("future.safetensors")),
    "Its prompts are: t-shirt, trouser": sampler(positive=text("a cat")),
    "draws at 112x112 only, not 512x512": sampler(latent_image=empty(side=512)),
}


@pytest.mark.parametrize("message", BAD_GRAPHS)
def test_bad_input_names_the_cause_and_the_cure(server, message):
    loras = server.folder("models/loras")
    (loras / "cut.safetensors").write_bytes(SHORTCUT_FILE.read_bytes()[:-1000])
    future = read_adapter_info(SHORTCUT_FILE).model_copy(update={"format_version": 99})
    write_adapter(loras / "future.safetensors", read_tensors(SHORTCUT_FILE), future)
    with pytest.raises(WorkflowError, match=message):
        server.images(BAD_GRAPHS[message], VAE)


@pytest.mark.slow
def test_the_samplers_work_without_the_training_packages(tmp_path):
    hide = "import sys\nsys.modules.update(dict.fromkeys(['peft', 'accelerate', 'bs4', 'tensorboard']))\n"
    (tmp_path / "sitecustomize.py").write_text(hide)

    with Server(
        tmp_path, {"PYTHONPATH": os.pathsep.join([str(tmp_path), os.environ.get("PYTHONPATH", "")])}, "Few Step (1)"
    ) as bare:
        assert all(bare.images(sampler(kind), VAE).std() > 10 for kind in SAMPLERS)


def test_the_sample_command_writes_what_the_nodes_make_and_overwrites_nothing(server, tmp_path):
    words = ["sample", "--adapter", "demo_flash.safetensors", "--prompt", "sneaker", "--seed", "3", "--count", "2"]
    for _ in range(2):
        assert main([*words, "--output", str(tmp_path), "--comfyui", str(COMFYUI)]) == 0
    written = np.stack([np.asarray(Image.open(path)) for path in sorted(tmp_path.iterdir())]).astype(int)
    assert len(written) == 4
    assert np.abs(written[:2] - server.images(sampler("FewStepFlashSampler", latent_image=empty(2)), VAE)).max() <= 1
