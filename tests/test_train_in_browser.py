"""The demo_train template as a user works it, in the real front end."""

import json

import numpy as np
from harness import ROOT
from PIL import Image
from playwright.sync_api import expect
from quick_runs import saved_step

CONFIG = "rank: 4\nteacher_steps: 3\nreport_samples: 0"
PATIENCE = 180_000
FIND = "const widget = (type, name) => app.graph.findNodesByType(type)[0].widgets.find(each => each.name === name);"


def template(name):
    return json.loads((ROOT / f"workflows/{name}.json").read_text(encoding="utf-8"))


def load(page, workflow):
    page.evaluate("async workflow => { await app.loadGraphData(workflow); app.canvas.draw(true, true) }", workflow)


def type_in(page, node, **values):
    script = f"([node, values]) => {{ {FIND} for (const name in values) widget(node, name).value = values[name] }}"
    page.evaluate(script, [node, values])


def wait_for_adapter_in_list(page, name):
    script = f"name => {{ {FIND} return widget('FewStepShortcutPatch', 'adapter').options.values.includes(name) }}"
    page.wait_for_function(script, arg=name, polling=100)


def press(page, command):
    """What the button of that command does. The buttons themselves move between front ends."""
    page.evaluate("command => app.extensionManager.command.execute(command)", command)


def run(page):
    with page.expect_response("**/api/prompt") as queued:
        press(page, "Comfy.QueuePrompt")
    return queued.value.json()["prompt_id"]


def are_pictures(paths):
    return bool(paths) and all(np.asarray(Image.open(path)).std() > 10 for path in paths)


def test_train_cancel_sample_a_snapshot_raise_the_steps_finish_and_open_the_report(page, server):
    panel, headline = page.locator(".fewstep-train"), page.locator(".fewstep-train .headline")
    (server.folder("input") / "by_hand.txt").write_text("bag\ncoat")
    load(page, template("demo_train"))
    panel.get_by_label("Pick data").select_option("by_hand.txt")
    type_in(page, "FewStepTrain", output_name="by_hand", steps=100_000, batch_size=2, config=CONFIG)
    run(page)
    expect(headline).to_contain_text("distil", timeout=PATIENCE)
    press(page, "Comfy.Interrupt")
    expect(headline).to_contain_text("Cancelled", timeout=PATIENCE)
    stopped_at = saved_step(server.base / "output/fewstep/by_hand")
    snapshot = f"snapshots/by_hand/step_{stopped_at:07}.safetensors"
    expect(panel).to_contain_text(snapshot)
    expect(panel).to_contain_text("prompts alone (2 at")
    wait_for_adapter_in_list(page, snapshot)
    training = json.loads(page.evaluate("JSON.stringify(app.graph.serialize())"))

    load(page, template("demo_shortcut"))
    type_in(page, "FewStepShortcutPatch", adapter=snapshot)
    assert are_pictures(server.wait(run(page)))

    load(page, training)
    expect(headline).to_contain_text(f"Saved at step {stopped_at}.")
    for steps, name in ((stopped_at + 1, "by_hand.safetensors"), (stopped_at + 2, "by_hand_2.safetensors")):
        type_in(page, "FewStepTrain", steps=steps)
        assert are_pictures(server.wait(run(page)))
        expect(headline).to_have_text(f"Saved as loras/{name}")
        expect(panel).to_contain_text(f"Resuming at step {steps - 1}.")
        wait_for_adapter_in_list(page, name)

    with page.context.expect_page() as opened:
        page.get_by_role("link", name="Open the report").click()
    report = opened.value.frame_locator("iframe")
    expect(report.get_by_role("heading", level=1)).to_have_text(f"Shortcut run, {steps} steps")
    assert report.get_by_alt_text("Teacher and student").evaluate("picture => picture.naturalWidth") > 112
