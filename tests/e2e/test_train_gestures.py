"""The train node's menu items and buttons on other shapes of graph. A shipped adapter is the run's snapshot."""

import json

import numpy as np
import pytest
from browser import FIND, choose_in_menu, picture_of, press, run, show_panel, type_in
from demo_graphs import DEMO, VAE, distance, empty, ksampler, sampler, text
from fewstep.run.storage.folder import RunFolder
from harness import ROOT, Node
from playwright.sync_api import expect

pytestmark = pytest.mark.slow
PROMPTS = {"positive": text("sneaker"), "negative": text("")}
CUSTOM = {
    "sampler": Node("KSamplerSelect", sampler_name="euler"),
    "sigmas": Node("BasicScheduler", model=DEMO, scheduler="simple", steps=16, denoise=1.0),
    "latent_image": empty(),
}


def advanced(first, last, latent):
    return Node(
        "KSamplerAdvanced", model=DEMO, add_noise="disable" if first else "enable", noise_seed=3, cfg=2.0,
        steps=Node("PrimitiveInt", value=16), sampler_name="heun", scheduler="simple", latent_image=latent,
        start_at_step=first, end_at_step=last, return_with_leftover_noise="enable" if last < 16 else "disable",
        **PROMPTS,
    )  # fmt: skip


SAMPLERS = {
    "KSampler": ksampler(cfg=2.0, steps=16),
    "KSamplerAdvanced": advanced(0, 10000, empty()),
    "SamplerCustom": Node("SamplerCustom", model=DEMO, add_noise=True, noise_seed=3, cfg=2.0, **PROMPTS, **CUSTOM),
    "SamplerCustomAdvanced": Node(
        "SamplerCustomAdvanced", noise=Node("RandomNoise", noise_seed=3),
        guider=Node("CFGGuider", model=DEMO, cfg=2.0, **PROMPTS), **CUSTOM,
    ),
}  # fmt: skip


@pytest.fixture(scope="module", autouse=True)
def stopped_runs(server):
    for method in ("shortcut", "flash"):
        folder = RunFolder(server.folder(f"output/fewstep/{method} by hand"))
        folder.copy(ROOT / f"demo/demo_{method}.safetensors", folder.snapshot(7))
        folder.hold.write_text("stopped")


def load(page, last_sampler, name):
    graph = Node("PreviewImage", images=Node("VAEDecode", samples=last_sampler, vae=VAE)).graph()
    page.evaluate("app.canvas.setGraph(app.graph)")
    page.evaluate("([graph, name]) => app.loadApiJson(graph, name)", [graph, name])


def taught_and_used(page, server, kind, method):
    """The graph's picture as it was, and with the adapter, which the trial must have shown."""
    choose_in_menu(page, kind, "FewStep: train a faster version")
    page.wait_for_function(f"() => {{ {FIND} return !!node('FewStepTrain') }}")
    type_in(page, "FewStepTrain", output_name=f"{method} by hand", method=method)
    show_panel(page)
    press(page, "Try it now")
    expect(page.locator("dialog.fewstep img")).to_have_count(2, timeout=60_000)
    page.locator("dialog.fewstep").get_by_role("button", name="Close").click()
    *_, tried, taught = server.request("/history")
    press(page, "Use in this graph")
    page.wait_for_function(f"() => {{ {FIND} return node('FewStepTrain').mode === 2 }}")
    used = picture_of(server, run(page))
    assert np.array_equal(used, picture_of(server, tried))
    return picture_of(server, taught), used


@pytest.mark.parametrize(("kind", "method"), [*((kind, "shortcut") for kind in SAMPLERS), ("KSampler", "flash")])
def test_any_sampler_gets_a_train_node_a_trial_and_the_adapter(page, server, kind, method):
    load(page, SAMPLERS[kind], f"{kind} {method}")
    if (kind, method) == ("KSampler", "shortcut"):
        page.evaluate(
            f"() => {{ {FIND} app.canvas.setGraph(app.graph.convertToSubgraph(new Set([node('KSampler')])).subgraph) }}"
        )
    taught, used = taught_and_used(page, server, kind, method)
    [wanted] = server.images(sampler(f"FewStep{method.title()}Sampler"), VAE)
    assert distance(used, wanted) < 0.5 < distance(taught, wanted)


def test_the_first_of_two_passes_gets_the_adapter_and_hands_over_where_it_did(page, server):
    load(page, advanced(8, 16, advanced(0, 8, empty())), "two passes")
    taught, used = taught_and_used(page, server, "KSamplerAdvanced", "shortcut")
    queued = page.evaluate("async () => (await app.graphToPrompt()).output").values()
    passes = [node["inputs"] for node in queued if node["class_type"] == "KSamplerAdvanced"]
    assert [(each["start_at_step"], each["end_at_step"], each["cfg"]) for each in passes] == [(0, 4, 1), (8, 16, 2)]
    assert passes[0]["steps"] == 8
    assert 0 < distance(used, taught) < 8


def test_with_the_train_node_muted_no_other_adapter_passes_for_its_own(page):
    workflow = json.loads((ROOT / "workflows/demo_train.json").read_text(encoding="utf-8"))
    [loader] = [node for node in workflow["nodes"] if node["type"] == "FewStepShortcutPatch"]
    loader["widgets_values"][0] = "demo_shortcut.safetensors"  # As workflows that users saved have it.
    page.evaluate("async workflow => { await app.loadGraphData(workflow) }", workflow)
    page.evaluate(f"() => {{ {FIND} node('FewStepTrain').mode = 2 }}")
    with page.expect_response("**/api/prompt") as queued:
        page.evaluate("app.queuePrompt(0)")
    [error] = queued.value.json()["node_errors"][str(loader["id"])]["errors"]
    assert error["extra_info"]["input_name"] == "adapter"


def test_a_run_with_a_linked_name_shows_its_failure_and_the_node_at_fault(page):
    graph = Node("VAEDecode", samples=ksampler(cfg=2.0, negative=text("zebra")), vae=VAE).graph()
    page.evaluate("graph => app.loadApiJson(graph, 'faulty')", graph)
    choose_in_menu(page, "KSampler", "FewStep: train a faster version")
    page.wait_for_function(f"() => {{ {FIND} return !!node('FewStepTrain') }}")
    link = "app.graph.add(name); name.connect(0, node('FewStepTrain'), 'output_name')"
    page.evaluate(f"() => {{ {FIND} const name = LiteGraph.createNode('PrimitiveString'); {link} }}")
    type_in(page, "PrimitiveString", value="linked")
    run(page)
    expect(page.locator(".fewstep-train .headline.failed")).to_contain_text("zebra")
    show_panel(page)
    page.keyboard.press("Escape")  # Closes ComfyUI's own report of the error.
    press(page, "Show the node")
    assert page.evaluate("[...app.canvas.selectedItems].map(node => node.widgets[0].value)") == ["zebra"]
