"""The train node's menu items and buttons on other shapes of graph. A shipped adapter is the run's snapshot."""

import json
import re

import numpy as np
import pytest
from browser import FIND, choose_in_menu, picture_of, press, ran, run, show_panel, type_in
from demo_graphs import DEMO, VAE, distance, empty, ksampler, sampler, text
from fewstep.adapter_file import read_adapter_info, read_weights, write_adapter
from fewstep.run.storage.folder import RunFolder
from fewstep.training.rounds import FIRST_ROUND
from harness import ROOT, Node
from playwright.sync_api import expect

pytestmark = pytest.mark.slow
PROMPTS = {"positive": text("sneaker"), "negative": text("")}
CUSTOM = {
    "sampler": Node("KSamplerSelect", sampler_name="euler"),
    "sigmas": Node("BasicScheduler", model=DEMO, scheduler="simple", steps=16, denoise=1.0),
    "latent_image": empty(),
}


def advanced(first, last, latent, model=DEMO, scheduler="simple", adds_noise=False):
    return Node(
        "KSamplerAdvanced", model=model, add_noise="disable" if first and not adds_noise else "enable", noise_seed=3,
        steps=Node("PrimitiveInt", value=16), sampler_name="heun", scheduler=scheduler, latent_image=latent,
        start_at_step=first, end_at_step=last, return_with_leftover_noise="enable" if last < 16 else "disable",
        cfg=2.0, **PROMPTS,
    )  # fmt: skip


SAMPLERS = {
    "KSampler": ksampler(cfg=2.0, steps=16),
    "KSamplerAdvanced": advanced(0, 10000, empty(), scheduler="karras"),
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
    pictures = Node("VAEDecode", samples=last_sampler, vae=VAE)
    graph = Node("SaveImage", images=pictures, filename_prefix="gesture").graph()
    page.evaluate("app.canvas.setGraph(app.graph)")
    page.evaluate("([graph, name]) => app.loadApiJson(graph, name)", [graph, name])
    page.evaluate("""() => app.graph.nodes.flatMap(node => node.widgets ?? [])
        .filter(({name}) => name === 'control_after_generate').forEach(each => each.value = 'fixed')""")


def add_train_node(page, kind, method="shortcut"):
    choose_in_menu(page, kind, "FewStep: train a faster version")
    page.wait_for_function(f"() => {{ {FIND} return !!node('FewStepTrain') }}")
    type_in(page, "FewStepTrain", output_name=f"{method} by hand", method=method)
    show_panel(page)


def switch_to_fast(page):
    """Returns the model calls that the panel promises, with Fast and without."""
    press(page, "Fast")
    position = page.locator(".fewstep-train .position").first
    expect(position).to_contain_text("model calls", timeout=30_000)
    return tuple(map(int, re.search(r"(\d+) model calls in place of (\d+)", position.inner_text()).groups()))


def taught_and_used(page, server, kind, method):
    """The graph's picture as it was, and with the adapter, which the trial must have shown."""
    add_train_node(page, kind, method)
    saved = set(server.folder("output").glob("*.png"))
    press(page, "Try it now")
    expect(page.locator("dialog.fewstep img")).to_have_count(2, timeout=60_000)
    page.locator("dialog.fewstep").get_by_role("button", name="Close").click()
    assert set(server.folder("output").glob("*.png")) == saved
    *_, taught, tried = server.request("/history")
    switch_to_fast(page)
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


def wire_train_node(page, kind, number, name):
    page.evaluate(
        """async ([kind, number, name]) => {
            const sampler = app.graph.findNodesByType(kind)[number], node = LiteGraph.createNode('FewStepTrain');
            node.pos = [3000 + 1000 * number, 0];
            app.graph.add(node);
            sampler.getInputNode(sampler.findInputSlot('model')).connect(0, node, 'teacher');
            node.widgets.find(each => each.name === 'output_name').value = name }""",
        [kind, number, name],
    )


def counted(page, server):
    """The picture that Run draws, and the calls that it took."""
    calls = server.folder("output") / "calls"
    calls.write_text("")
    return picture_of(server, run(page)), len(calls.read_text())


def test_every_pass_is_fast_or_named_and_the_calls_are_as_promised(page, server):
    model = Node("CountCalls", model=DEMO)
    other = Node("CountCalls", model=Node("ModelSamplingSD3", model=DEMO, shift=2))
    pipe = {"basic_pipe": Node("ToPipe", model=model, **PROMPTS), "cfg": 2.0, "denoise": 0.3, "scheduler": "normal"}
    latent = ksampler(model=model, cfg=2.0, steps=8)
    latent = advanced(12, 16, advanced(8, 12, latent, model, "normal", True), model, "normal")
    latent = ksampler(model=model, cfg=2.0, steps=10, denoise=0.4, latent_image=latent)
    latent = Node("PipeDetailer", samples=latent, steps=6, sampler_name="euler", **pipe)
    latent = Node("OwnSolvers", samples=latent, steps=5, sampler_name="linear/euler", **pipe)
    load(page, ksampler(model=other, steps=3, denoise=0.2, latent_image=latent), "many passes")
    wire_train_node(page, "KSampler", 0, "shortcut by hand")
    slow, slow_calls = counted(page, server)
    show_panel(page)
    fast_calls, promised_slow = switch_to_fast(page)
    warnings = page.locator(".fewstep-train .warning")
    expect(warnings).to_have_text(
        [re.compile("OwnSolvers.*stays slow"), re.compile("KSampler.*another model")], timeout=30_000
    )
    fast, calls = counted(page, server)
    assert calls == fast_calls == 4 + 1 + 1 + 4 + 4 + 10 + 3
    assert slow_calls == promised_slow == 16 + 16 + 14 + 20 + 12 + 10 + 3
    assert 0 < distance(fast, slow) < 8


def test_one_switch_serves_two_experts_that_hand_over_where_they_did(page, server):
    shipped = ROOT / "demo/demo_shortcut.safetensors"
    for name, span in (("high", (1.0, 0.5)), ("low", (0.5, 0.0))):
        folder = RunFolder(server.folder(f"output/fewstep/{name}"))
        with folder.writing(folder.snapshot(7)) as scratch:
            info = read_adapter_info(shipped).model_copy(update={"span": span, "for_steps": (2,)})
            write_adapter(scratch, read_weights(shipped), info)
        folder.hold.write_text("stopped")
    high, low = Node("CountCalls", model=DEMO), Node("CountCalls", model=Node("FewStepDemoLoader", model="fashion"))
    load(page, advanced(8, 16, advanced(0, 8, empty(), high), low), "experts")
    for number, name in enumerate(("high", "low")):
        wire_train_node(page, "KSamplerAdvanced", number, name)
    slow, _ = counted(page, server)
    show_panel(page)
    assert switch_to_fast(page)[0] == 4
    fast, calls = counted(page, server)
    job = list(server.request("/history"))[-1]
    assert sorted(each["adapter"].split("/")[1] for each in ran(server, job, "FewStepShortcutPatch")) == ["high", "low"]
    assert calls == 4 and 0 < distance(fast, slow) < 8


def test_a_run_with_no_node_is_used_from_all_runs_and_draws_its_rounds(page, server):
    points = [{"step": 40 * each, "seconds": 95.0 * each, "distance": 0.3 / each, "error": 0.01} for each in (1, 2, 4)]
    rounds = {"points": points, "outlook": "Another hour is <b>likely</b> to help."}
    folder = RunFolder(server.folder("output/fewstep/flash by hand"))
    with folder.writing(folder.rounds) as scratch:
        scratch.write_text(json.dumps(rounds))
    load(page, SAMPLERS["KSampler"], "no node")
    page.evaluate("app.extensionManager.command.execute('FewStep.Runs')")
    page.get_by_role("row", name="flash by hand").get_by_role("button", name="Use in this graph").click()
    expect(page.locator(".fewstep-train .position")).to_contain_text("4 model calls in place of 32", timeout=30_000)
    page.locator("dialog.fewstep").get_by_role("button", name="Close").click()
    [wanted] = server.images(sampler("FewStepFlashSampler"), VAE)
    assert distance(picture_of(server, run(page)), wanted) < 0.5
    expect(page.locator(".fewstep-train svg circle")).to_have_count(3)
    expect(page.locator(".fewstep-train .outlook")).to_have_text(rounds["outlook"])


def test_the_first_rounds_adapter_and_verdict_are_in_use_while_the_run_goes_on(page, server):
    load(page, SAMPLERS["KSampler"], "rounds")
    add_train_node(page, "KSampler")
    settings = {"steps": 100_000, "batch_size": 2, "config": "rank: 4\nteacher_steps: 3\nreport_samples: 0"}
    type_in(page, "FewStepTrain", output_name="in rounds", prompt_template="{prompt}", **settings)
    panel, folder = page.locator(".fewstep-train"), RunFolder(server.base / "output/fewstep/in rounds")
    run(page)
    expect(panel.locator(".verdict")).to_contain_text("This is the first round")
    expect(panel.locator(".verdict")).to_contain_text(f"ended at step {FIRST_ROUND}: Too few pictures")
    expect(panel.locator(".headline")).to_contain_text(f" of {2 * FIRST_ROUND}")
    expect(panel.locator("svg circle[r='4']")).to_have_count(1)
    expect(panel.locator(".outlook")).to_be_visible()
    status, preview = panel.locator(".status").bounding_box(), panel.locator("img").bounding_box()
    assert preview["height"] > 100 and preview["y"] + preview["height"] <= status["y"] + status["height"] + 1
    switch_to_fast(page)
    server.wait(job := run(page))
    [used] = ran(server, job, "FewStepShortcutPatch")
    assert (server.base / "models/loras" / used["adapter"]).read_bytes() == folder.result(FIRST_ROUND).read_bytes()
    expect(panel.locator(".headline")).to_contain_text(re.compile("Waiting|Going on"))
    page.screenshot(path=server.base / "rounds.png")
    press(page, "Stop")
    expect(panel.locator(".headline")).to_contain_text("Stopped")
    assert json.loads(folder.needs.read_text())["settings"]["prompt_template"] == "{prompt}"
    outlook = json.loads(folder.rounds.read_text())["outlook"]
    with folder.writing(folder.scores) as scratch:
        scratch.write_text(json.dumps(folder.record() | {"verdict": f"Not yet.\n{outlook}\nTrain longer."}))
    expect(panel.locator(".reasons")).to_have_text("Train longer.", timeout=30_000)


def test_the_menu_makes_the_training_template_fast_and_leaves_its_wired_student(page, server):
    workflow = json.loads((ROOT / "workflows/demo_train.json").read_text(encoding="utf-8"))
    page.evaluate("async workflow => { await app.loadGraphData(workflow) }", workflow)
    type_in(page, "FewStepTrain", output_name="shortcut by hand")
    page.wait_for_timeout(1500)
    page.screenshot(path=server.base / "template.png")
    choose_in_menu(page, "FewStepTrain", "FewStep: switch to Fast")
    expect(page.locator(".fewstep-train .position")).to_contain_text("model calls", timeout=30_000)
    pictures = server.wait(job := run(page))
    assert not ran(server, job, "KSampler") and len(ran(server, job, "FewStepShortcutPatch")) == 2
    assert len({path.name.rpartition("_0")[0] for path in pictures}) == 2


def test_a_press_and_a_run_undo_in_one_step(page, server):
    load(page, SAMPLERS["KSampler"], "undo")
    # ComfyUI grows a small node when it first shows a picture, which is an undo step of its own.
    page.evaluate("['KSampler', 'SaveImage'].forEach(type => app.graph.findNodesByType(type)[0].setSize([300, 500]))")
    add_train_node(page, "KSampler")
    original = picture_of(server, run(page))
    switch_to_fast(page)
    press(page, "Fast")
    fast = picture_of(server, run(page))
    for command, is_original in (("Undo", "true"), ("Redo", "false"), ("Undo", "true")):
        page.evaluate(f"app.extensionManager.command.execute('Comfy.{command}')")
        expect(page.get_by_role("button", name="Original")).to_have_attribute("aria-pressed", is_original)
    assert np.array_equal(picture_of(server, run(page)), original) and distance(fast, original) > 0.5


def test_fast_takes_any_trained_step_count_and_keeps_it_when_pressed_again(page, server):
    load(page, ksampler(model=Node("CountCalls", model=DEMO), cfg=2.0, steps=16), "step counts")
    add_train_node(page, "KSampler")
    switch_to_fast(page)
    page.get_by_label("Steps under Fast").select_option("2")
    expect(page.locator(".fewstep-train .position")).to_contain_text("2 model calls in place of 32")
    press(page, "Fast")
    expect(page.get_by_role("button", name="Fast", exact=True)).to_be_enabled()
    assert counted(page, server)[1] == 2


def test_a_run_stays_in_view_with_its_buttons_when_its_node_is_deleted(page, server):
    load(page, SAMPLERS["KSampler"], "deleted")
    add_train_node(page, "KSampler")
    type_in(page, "FewStepTrain", output_name="orphan")
    job = run(page)
    expect(page.locator(".fewstep-train .headline.training")).to_be_visible()
    page.evaluate(f"() => {{ {FIND} app.graph.remove(node('FewStepTrain')) }}")
    strip = page.locator(".fewstep-strip")
    strip.get_by_role("button", name="Pause").click()
    expect(strip).to_contain_text("Paused")
    server.wait(job)
    page.screenshot(path=server.base / "strip.png")
    strip.get_by_role("button", name="Resume").click()
    strip.get_by_role("button", name="Stop").click()
    expect(strip).to_contain_text("Stopped")
    strip.get_by_role("button", name="Close").click()
    assert not strip.is_visible()
    resumed = list(server.request("/history"))[-1]
    assert resumed != job and ran(server, resumed, "FewStepTrain")[0]["output_name"] == "orphan"


def test_one_click_gathers_the_prompts_of_this_models_saved_pictures(page, server):
    loader = Node("FewStepDemoLoader", model="fashion")
    server.images(ksampler(model=loader, positive=text("sandal"), steps=1), VAE)
    load(page, SAMPLERS["KSampler"], "gather")
    choose_in_menu(page, "KSampler", "FewStep: train a faster version")
    page.wait_for_function(f"() => {{ {FIND} return !!node('FewStepTrain') }}")
    type_in(page, "FewStepTrain", prompts="coat")
    show_panel(page)
    press(page, "Gather my prompts")
    expect(page.get_by_text("from your saved pictures.")).to_be_visible()
    [node] = [each for each in page.evaluate("app.graphToPrompt()")["output"].values() if "prompts" in each["inputs"]]
    first, *gathered = node["inputs"]["prompts"].splitlines()
    assert first == "coat" and gathered.count("sandal") == 1


def test_an_error_of_ours_stands_on_its_node(page):
    load(page, sampler(model=DEMO), "no adapter")
    run(page)
    shown = "app.graph.findNodesByType('FewStepShortcutSampler')[0].widgets.some(w => /no Shortcut/.test(w.value))"
    page.wait_for_function(shown, timeout=60_000)
    page.keyboard.press("Escape")  # Closes ComfyUI's own report of the error.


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
