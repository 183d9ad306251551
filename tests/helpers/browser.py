"""ComfyUI's real front end in Chromium."""

import os
import shutil
from contextlib import contextmanager

import numpy as np
import pytest
from PIL import Image
from playwright.sync_api import expect, sync_playwright

PATIENCE = 300_000
FIND = "const node = type => app.canvas.graph.findNodesByType(type)[0];"
expect.set_options(timeout=PATIENCE)


@contextmanager
def front_end(server, nodes_2=False):
    chromium = shutil.which("chromium") or shutil.which("chromium-browser") or shutil.which("google-chrome")
    if chromium is None:
        assert not os.environ.get("CI"), "CI must have Chromium"
        pytest.skip("Chromium is not installed")
    settings = {"Comfy.TutorialCompleted": True, "Comfy.Workflow.ShowMissingModelsWarning": False}
    server.request("/settings", settings | {"Comfy.VueNodes.Enabled": nodes_2, "Comfy.Minimap.Visible": False})
    Image.new("RGBA", (64, 64), (200, 90, 30, 100)).save(server.folder("input") / "example.png")
    flags = [
        "--disable-gpu",
        "--disable-background-networking",
        *["--no-sandbox"] * (getattr(os, "geteuid", lambda: 1)() == 0),
    ]
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=chromium, args=flags)
        context = browser.new_context(viewport={"width": 1366, "height": 768})
        context.route(lambda url: not url.startswith(server.url), lambda route: route.abort())
        page = context.new_page()
        open_comfyui(page, server)
        yield page
        browser.close()


def open_comfyui(page, server):
    page.goto(server.url)
    page.wait_for_function(
        "window.app?.vueAppReady && !!window.LiteGraph?.registered_node_types.FewStepTrain", timeout=120_000
    )
    page.wait_for_timeout(2000)
    # Drawing all the time in software would take a core from the runs.
    page.evaluate("app.canvas.stopRendering(); setInterval(() => app.canvas.draw(), 1000)")
    # An animation must still end, since the loading screen waits for that.
    still = "animation-duration: 0s !important; animation-iteration-count: 1 !important; transition: none !important"
    page.add_style_tag(content=f"* {{ {still} }}")


def type_in(page, kind, **values):
    widget = "node(kind).widgets.find(each => each.name === name)"
    page.evaluate(
        f"([kind, values]) => {{ {FIND} for (const name in values) {widget}.value = values[name] }}", [kind, values]
    )


def show(page, kind):
    """Brings a node into view, and returns a point on its title."""
    script = f"""kind => {{ {FIND}
        const [x, y] = node(kind).pos, frame = app.canvas.canvas.getBoundingClientRect();
        app.canvas.ds.scale = 0.7;
        app.canvas.ds.offset[0] = 700 - x, app.canvas.ds.offset[1] = 220 - y;
        app.canvas.draw(true, true);
        return [frame.x + 0.7 * 850, frame.y + 0.7 * 208] }}"""
    point = page.evaluate(script, kind)
    page.wait_for_timeout(1200)
    return point


def show_panel(page):
    """The train node can be taller than the window."""
    show(page, "FewStepTrain")
    below = page.locator(".fewstep-train").first.bounding_box()["y"] - 380
    page.evaluate("below => { app.canvas.ds.offset[1] -= below / 0.7; app.canvas.draw(true, true) }", below)


def choose_in_menu(page, kind, label):
    page.mouse.click(*show(page, kind), button="right")
    page.get_by_text(label, exact=True).first.click(timeout=20_000)


def press(page, label):
    page.locator(".fewstep-train").first.get_by_role("button", name=label, exact=True).click(timeout=60_000)


def run(page):
    """What the Run button does. The button itself moves between front ends."""
    with page.expect_response("**/api/prompt") as queued:
        page.evaluate("app.extensionManager.command.execute('Comfy.QueuePrompt')")
    return queued.value.json()["prompt_id"]


def picture_of(server, job):
    [path] = server.wait(job)
    return np.asarray(Image.open(path)).astype(int)


def ran(server, job, kind):
    """The inputs of each node of this kind in a job that has ended."""
    graph = server.request(f"/history/{job}")[job]["prompt"][2]
    return [node["inputs"] for node in graph.values() if node["class_type"] == kind]
