"""Every workflow opens in the real front end, and the graph that it makes there runs to an image."""

import copy
import json
import shutil
from itertools import combinations

import numpy as np
import pytest
import tiny
from comfy_server import executable_graph
from data_folders import write_pair
from fewstep.errors import FewStepError
from fewstep.host.models import cifar10
from fewstep.host.sampling.adapters import SHIPPED_ADAPTERS
from harness import ROOT
from PIL import Image
from safetensors.torch import save_file
from support import jumble

WORKFLOWS = {path.stem: json.loads(path.read_text(encoding="utf-8")) for path in sorted(ROOT.glob("workflows/*.json"))}
each_workflow = pytest.mark.parametrize("name", WORKFLOWS)
TINY_MODELS = {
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
        if node["class_type"] in LOADERS:
            node |= {"class_type": "TinyLoader", "inputs": {"name": model, "control": "control_net"}}


def shrink_training(graph, checkpoint):
    for node in graph.values():
        inputs = node["inputs"]
        inputs |= {key: 32 for key in ("width", "height", "resolution") if key in inputs}
        if node["class_type"] == "CheckpointLoaderSimple":
            inputs["ckpt_name"] = checkpoint
        if node["class_type"] == "FewStepTrain":
            sizes = {"report_samples": 0, "rank": 4, "accumulation": 1, "teacher_steps": 2, "check_teacher": False}
            inputs |= {"model": checkpoint, "steps": 1, "batch_size": 1, "config": json.dumps(sizes)}


def skip_if_it_cannot_run(name, server):
    types = {node["type"] for node in WORKFLOWS[name]["nodes"]}
    if "NAGuidance" in types and not server.request("/object_info/NAGuidance"):
        pytest.skip("This ComfyUI has no NAGuidance")


def shrink_cifar10(graph):
    if not all((ROOT / "demo" / name).is_file() for name in SHIPPED_ADAPTERS):
        pytest.skip("The cifar10 adapters are not in demo/")
    try:
        cifar10.download()
    except FewStepError as error:
        pytest.skip(str(error))
    for node in graph.values():
        node["inputs"] |= {key: 1 for key in ("batch_size",) if key in node["inputs"]}
        if node["class_type"] == "KSampler":
            node["inputs"]["steps"] = 4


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


def test_the_check_for_text_fails_on_a_workflow_that_is_too_wide(page):
    wide = copy.deepcopy(WORKFLOWS["demo_flash"])
    wide["nodes"][0]["pos"][0] = 2600
    graph_from_front_end(page, wide)
    assert not draws_text(page)["fitted"]


@each_workflow
def test_it_opens_as_saved_and_runs_to_an_image(name, page, server, make_training, tmp_path, request):
    skip_if_it_cannot_run(name, server)
    graph = graph_from_front_end(page, WORKFLOWS[name])
    view = draws_text(page)
    assert view["saved"] and view["fitted"], view
    saved = executable_graph(WORKFLOWS[name])
    # A workflow that was saved before a node gained an optional input gets its default.
    assert graph == {key: node | {"inputs": graph[key]["inputs"] | node["inputs"]} for key, node in saved.items()}
    if name == "demo_train":
        return  # test_train_in_browser.py runs it.
    if name.startswith("train"):
        (server.folder("input") / "prompts.txt").write_text("a fox")
        shrink_training(graph, request.getfixturevalue("sd15_checkpoint").name)
    elif name == "demo_cifar10":
        shrink_cifar10(graph)
    elif not name.startswith("demo"):
        [model] = [TINY_MODELS[word] for word in name.split("_") if word in TINY_MODELS]
        write_pair(tmp_path / "pairs", [])
        training = make_training(model, method="flash" if "flash" in name else "shortcut", data=str(tmp_path / "pairs"))
        jumble(training)
        for inputs in (node["inputs"] for node in graph.values()):
            if "adapter" in inputs:
                shutil.copy(training.export(tmp_path), server.folder("models/loras") / inputs["adapter"])
            if "lora_name" in inputs:
                save_file(tiny.style_lora(tiny.build(model)), server.folder("models/loras") / inputs["lora_name"])
        shrink(graph, model)
    images = server.run(graph)
    assert images
    assert all(np.asarray(Image.open(path)).std() > 1 for path in images)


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
    for first, second in combinations(nodes, 2):
        assert any(
            a["pos"][axis] + ((190, 0) if a["flags"].get("collapsed") else a["size"])[axis] < b["pos"][axis]
            for a, b in ((first, second), (second, first))
            for axis in (0, 1)
        )
    for node in nodes:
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
