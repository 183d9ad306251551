"""Every workflow opens in the real front end, and the graph that it makes there runs to an image."""

import copy
import json
import lzma
import shutil
from itertools import combinations

import numpy as np
import pytest
import tiny
from browser import front_end
from comfy_server import executable_graph
from data_folders import write_clean, write_pair
from fewstep.errors import FewStepError
from fewstep.host.builtin import cifar10
from fewstep.host.models.paper_import import import_checkpoint
from fewstep.host.sampling.adapters import SHIPPED_ADAPTERS
from harness import ROOT
from PIL import Image
from safetensors.torch import save_file
from support import exported, jumble

WORKFLOWS = {path.stem: json.loads(path.read_text(encoding="utf-8")) for path in sorted(ROOT.glob("workflows/*.json"))}
each_workflow = pytest.mark.parametrize("name", WORKFLOWS)
QUICK = ("demo_flash", "demo_shortcut", "demo_custom_sampler", "demo_img2img_inpaint", "text_to_image_flash_sd15")
TINY_MODELS = {
    "krea2": "qwen",  # The same sockets and latent. This checks the wiring, not the model.
    "wan22": "wan_i2v",
    "sd15": "sd15",
    "sdxl": "sdxl",
    "sd3": "sd3",
    "pixart": "pixart_alpha",
    "flux": "flux",
    "auraflow": "auraflow",
    "x4": "x4",
    "klein": "klein",
    "qwen": "qwen",
}
# Which outputs of TinyLoader stand for each loader's.
LOADERS = {
    "CheckpointLoaderSimple": 0,
    "UNETLoader": 0,
    "CLIPLoader": 1,
    "DualCLIPLoader": 1,
    "VAELoader": 2,
    "ControlNetLoader": 3,
    "PhotoMakerLoader": 4,
}
OWN_ADAPTERS = {
    "shortcut_imagenet_xl.safetensors",
    "flux_shortcut.safetensors",
    "auraflow_shortcut.safetensors",
    "sdxl_shortcut.safetensors",
    "x4_flash.safetensors",
    "kontext_shortcut.safetensors",
    "klein_shortcut.safetensors",
    "qwen_edit_shortcut.safetensors",
}


def graph_from_front_end(page, workflow):
    queued = page.evaluate(
        "async workflow => { await app.loadGraphData(workflow); return (await app.graphToPrompt()).output }", workflow
    )
    assert page.evaluate("app.graph.nodes.filter(node => !LiteGraph.registered_node_types[node.type]).length") == 0
    return {key: {"class_type": node["class_type"], "inputs": node["inputs"]} for key, node in queued.items()}


def shrink(graph, model):
    """Swaps the loaders and the sizes, and nothing else."""
    first_outputs = {key: LOADERS.get(node["class_type"], 0) for key, node in graph.items()}
    for node in graph.values():
        inputs = node["inputs"]
        inputs |= {
            key: [value[0], value[1] + first_outputs[value[0]]]
            for key, value in inputs.items()
            if isinstance(value, list)
        }
        inputs |= {key: 16 if model == "x4" else tiny.side(model) for key in ("width", "height") if key in inputs}
        if model == "sdxl" and node["class_type"] == "CLIPTextEncode":
            inputs["text"] = inputs["text"].replace(" ", "_")  # The real encoder pads all prompts to one length.
        if node["class_type"] in LOADERS:
            node |= {"class_type": "TinyLoader", "inputs": {"name": model, "control": "control_net"}}


def shrink_training(graph, inputs_folder):
    shutil.rmtree(inputs_folder / "start_frames", ignore_errors=True)
    write_clean(inputs_folder / "start_frames")
    sizes = {"report_samples": 0, "preview_every": 0, "rank": 4, "teacher_steps": 2, "precision": "fp32"}
    sizes["check_teacher"] = False  # Random weights do not denoise.
    for node in graph.values():
        inputs = node["inputs"]
        inputs |= {"length": 5} if "length" in inputs else {}
        if node["class_type"] == "FewStepTrain":
            inputs |= {"steps": 1, "batch_size": 1, "config": json.dumps(sizes)}


def picture_nodes(name):
    return {str(node["id"]): node for node in WORKFLOWS[name]["nodes"] if node["type"].startswith(("Save", "Preview"))}


def skip_if_it_cannot_run(name, server):
    types = {node["type"] for node in WORKFLOWS[name]["nodes"]}
    if "NAGuidance" in types and not server.request("/object_info/NAGuidance"):
        pytest.skip("This ComfyUI has no NAGuidance")
    if "krea2" in name and "krea2" not in json.dumps(server.request("/object_info/CLIPLoader")):
        pytest.skip("This ComfyUI has no Krea 2")


def shrink_cifar10(graph):
    try:
        cifar10.download()
    except FewStepError as error:
        pytest.skip(str(error))
    for node in graph.values():
        node["inputs"] |= {key: 1 for key in ("batch_size",) if key in node["inputs"]}
        if node["class_type"] == "KSampler":
            node["inputs"]["steps"] = 4


def shrink_paper(graph, models, scratch):
    (scratch / "pickle").write_bytes(lzma.decompress((ROOT / "tests/fixtures/paper_checkpoint.pickle.xz").read_bytes()))
    import_checkpoint(scratch / "pickle", models / graph["1"]["inputs"]["model_name"], heads=2)
    graph["3"]["inputs"]["text"] = "7"
    shrink(graph, "sd15")
    graph["4"]["inputs"] |= {"width": 256, "height": 256}


def draws_text(page):
    """At its saved zoom, and then fitted to the window, which is how newer front ends open a template."""
    return page.evaluate("""() => {
        const canvas = app.canvas;
        const boxes = app.graph.nodes.map(node => (node.updateArea(canvas.ctx), node.boundingRect));
        const drawn = () => (canvas.ds.computeVisibleArea(), !canvas.low_quality);
        const saved = drawn();
        const [left, top] = [0, 1].map(axis => Math.min(...boxes.map(box => box[axis])));
        const [right, bottom] = [0, 1].map(axis => Math.max(...boxes.map(box => box[axis] + box[axis + 2])));
        canvas.ds.fitToBounds([left - 10, top - 10, right - left + 20, bottom - top + 20]);
        return {saved, fitted: drawn(), scale: canvas.ds.scale};
    }""")


def overlaps(page):
    """The front end enlarges a node that was saved too small for its title, its widgets or its picture."""
    boxes = page.evaluate("app.graph.nodes.map(node => [node.title, [...node.boundingRect]])")
    return [
        (first, second)
        for (first, a), (second, b) in combinations(boxes, 2)
        if all(a[axis] < b[axis] + b[axis + 2] and b[axis] < a[axis] + a[axis + 2] for axis in (0, 1))
    ]


@pytest.mark.slow
class TestInTheBrowser:
    @pytest.fixture(scope="class")
    def page(self, server):
        """Closed before the tests below: Playwright holds this thread's event loop, which reading a graph needs."""
        with front_end(server) as opened:
            yield opened

    def test_the_check_for_text_fails_on_a_workflow_that_is_too_wide(self, page):
        wide = copy.deepcopy(WORKFLOWS["demo_flash"])
        wide["nodes"][0]["pos"][0] = 2600
        graph_from_front_end(page, wide)
        assert not draws_text(page)["fitted"]

    @each_workflow
    def test_it_opens_as_saved_with_its_text_drawn(self, name, page, server):
        skip_if_it_cannot_run(name, server)
        graph = graph_from_front_end(page, WORKFLOWS[name])
        view = draws_text(page)
        assert view["saved"] and view["fitted"], view
        assert overlaps(page) == []
        saved = executable_graph(WORKFLOWS[name])
        # A workflow that was saved before a node gained an optional input gets its default.
        assert graph == {key: node | {"inputs": graph[key]["inputs"] | node["inputs"]} for key, node in saved.items()}


@pytest.mark.parametrize(
    "name", [pytest.param(name, marks=[pytest.mark.slow] * (name not in QUICK)) for name in WORKFLOWS]
)
def test_it_runs_to_an_image(name, server, make_training, tmp_path):
    skip_if_it_cannot_run(name, server)
    graph = executable_graph(WORKFLOWS[name])
    example = Image.radial_gradient("L").resize((64, 64)).convert("RGB")
    example.putalpha(100)
    example.save(server.folder("input") / "example.png")
    model = next((TINY_MODELS[word] for word in name.split("_") if word in TINY_MODELS), None)
    if "train" in name:
        shrink_training(graph, server.folder("input"))
    elif name in ("demo_cifar10", "demo_text_to_image"):
        shrink_cifar10(graph)
    elif name == "demo_compare":
        graph["2"]["inputs"] |= {"count": 4, "teacher_steps": 8}
    elif name == "paper_imagenet":
        shrink_paper(graph, server.folder("models/diffusion_models"), tmp_path)
    elif model:
        write_pair(tmp_path / "pairs", [])
        training = make_training(model, method="flash" if "flash" in name else "shortcut", data=str(tmp_path / "pairs"))
        jumble(training)
        for inputs in (node["inputs"] for node in graph.values()):
            if "adapter" in inputs:
                shutil.copy(exported(training, tmp_path), server.folder("models/loras") / inputs["adapter"])
            if "lora_name" in inputs:
                save_file(tiny.style_lora(tiny.build(model)), server.folder("models/loras") / inputs["lora_name"])
    if model:
        shrink(graph, model)
    job = server.queue(graph)
    images = server.wait(job)
    assert server.request(f"/history/{job}")[job]["outputs"].keys() >= picture_nodes(name).keys()
    assert all(np.asarray(Image.open(path)).std() > 1 for path in images)


def test_a_painted_mask_limits_what_changes_in_your_picture(server):
    picture = np.full((112, 112, 4), 255, np.uint8)
    picture[56:, :, 3] = 0
    Image.fromarray(picture).save(server.folder("input") / "painted.png")
    graph = executable_graph(WORKFLOWS["demo_your_picture"])
    next(node for node in graph.values() if node["class_type"] == "LoadImage")["inputs"]["image"] = "painted.png"
    [wanted] = [key for key, node in picture_nodes("demo_your_picture").items() if "painted" in node["title"]]
    [path] = server.run(
        {key: node for key, node in graph.items() if key == wanted or key not in picture_nodes("demo_your_picture")}
    )
    change = 255 - np.asarray(Image.open(path)).astype(int)
    assert change[:44].mean() < 2 < 20 < change[64:].mean()


def test_the_template_browser_lists_them_and_the_help_pages_are_served(server):
    assert sorted(server.request("/workflow_templates")["comfyui-few.step"]) == sorted(WORKFLOWS)
    module = server.request("/object_info/FewStepTrain")["FewStepTrain"]["python_module"].removeprefix("custom_nodes.")
    address = f"{server.url}/extensions/{module}/docs/FewStepTrain.md"
    assert server.opener.open(address).read().startswith(b"# FewStep Train")


@each_workflow
def test_it_is_tidy_has_a_note_and_a_card_and_links_its_models(name):
    assert np.asarray(Image.open(ROOT / f"workflows/{name}.jpg")).std() > 10
    nodes = WORKFLOWS[name]["nodes"]
    assert sum(node["type"] == "MarkdownNote" for node in nodes) == 1
    assert all(node.get("title") for node in picture_nodes(name).values())
    assert "ImageStitch" not in {node["type"] for node in nodes}, "A stitched picture has no labels"
    for first, second in combinations(nodes, 2):
        assert any(
            a["pos"][axis] + ((190, 0) if a["flags"].get("collapsed") else a["size"])[axis] < b["pos"][axis]
            for a, b in ((first, second), (second, first))
            for axis in (0, 1)
        )
    view = WORKFLOWS[name]["extra"]["ds"]
    # A note's text is 10 pixels high at zoom 1. Only the training graphs need more room than a laptop has.
    assert view["scale"] >= (0.7 if "train" in name else 0.85)
    for node in nodes:
        if not node["flags"].get("collapsed"):
            corner = [
                (node["pos"][axis] + node["size"][axis] + view["offset"][axis]) * view["scale"] for axis in (0, 1)
            ]
            assert corner[0] < 1366 and corner[1] < 768, node["type"]
            assert node["type"] != "FewStepShortcutPatch" or node["size"][1] >= 230, "Its text would be cut off"
        assert not node["outputs"] or any(output["links"] for output in node["outputs"]), node["type"]
        files = {value for value in node["widgets_values"] if str(value).endswith((".safetensors", ".bin"))}
        linked = {
            model["name"]
            for model in node["properties"].get("models", [])
            if model["url"].startswith("https://huggingface.co/")
        }
        assert {
            file for file in files if not file.startswith("demo_") and file not in SHIPPED_ADAPTERS
        } - OWN_ADAPTERS == linked
