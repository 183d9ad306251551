"""ComfyUI's real front end in Chromium."""

import os
import shutil
from contextlib import contextmanager

import pytest
from PIL import Image
from playwright.sync_api import sync_playwright


@contextmanager
def front_end(server):
    chromium = shutil.which("chromium") or shutil.which("chromium-browser") or shutil.which("google-chrome")
    if chromium is None:
        assert not os.environ.get("CI"), "CI must have Chromium"
        pytest.skip("Chromium is not installed")
    server.request("/settings", {"Comfy.TutorialCompleted": True, "Comfy.Workflow.ShowMissingModelsWarning": False})
    Image.new("RGBA", (64, 64), (200, 90, 30, 100)).save(server.folder("input") / "example.png")
    flags = [
        "--disable-gpu",
        "--disable-background-networking",
        *["--no-sandbox"] * (getattr(os, "geteuid", lambda: 1)() == 0),
    ]
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=chromium, args=flags)
        context = browser.new_context(viewport={"width": 1600, "height": 950})
        context.route(lambda url: not url.startswith(server.url), lambda route: route.abort())
        page = context.new_page()
        page.goto(server.url)
        page.wait_for_function(
            "window.app?.vueAppReady && !!window.LiteGraph?.registered_node_types.FewStepTrain", timeout=120_000
        )
        page.wait_for_timeout(2000)
        # Drawing in software would take a core from the runs.
        page.evaluate("app.canvas.stopRendering()")
        yield page
        browser.close()
