"""A day with the train node, as a user works it in the real front end."""

import re
import subprocess

import numpy as np
import psutil
import pytest
from browser import (
    PATIENCE,
    choose_in_menu,
    front_end,
    open_comfyui,
    picture_of,
    press,
    ran,
    run,
    show,
    show_panel,
    type_in,
)
from demo_graphs import VAE, ksampler
from harness import Node, Server, trainer_command, wait_until
from playwright.sync_api import expect
from quick_runs import saved_step

pytestmark = pytest.mark.slow
STEPS = 300
CONFIG = "rank: 4\nteacher_steps: 3\nreport_samples: 0\nsave_every: 10000"


def until_training(page, beyond):
    """Returns the step that the panel shows, once it is past `beyond`."""
    script = r"""beyond => {
        const headline = document.querySelector('.fewstep-train .headline')?.textContent;
        const step = headline?.match(/^Training: (\d+).* left/)?.[1];
        return Number(step) > beyond && Number(step) }"""
    return page.wait_for_function(script, arg=beyond, timeout=PATIENCE, polling=100).json_value()


@pytest.fixture(scope="module")
def unbroken():
    """The adapter that train.py makes in one go, from the first config that a node saved."""
    made = []

    def train(config):
        if not made:
            subprocess.run(trainer_command(config.name), cwd=config.parent, check=True, capture_output=True)
            made.append((config.parent / "run/adapter.safetensors").read_bytes())
        return made[0]

    return train


@pytest.mark.parametrize("nodes_2", [False, True], ids=["canvas", "nodes_2"])
def test_train_in_the_background_of_a_day_and_use_the_result(nodes_2, unbroken, tmp_path):
    folder = tmp_path / "output/fewstep/my_adapter 1"
    graph = Node(
        "SaveImage", images=Node("VAEDecode", samples=ksampler(cfg=2.0, steps=16), vae=VAE), filename_prefix="a"
    )
    with Server(tmp_path) as server, front_end(server, nodes_2) as page:
        panel, headline = page.locator(".fewstep-train"), page.locator(".fewstep-train .headline")
        (server.folder("input") / "mine.txt").write_text("bag\nsneaker")
        page.evaluate("graph => app.loadApiJson(graph, 'mine')", graph.graph())
        if nodes_2:  # Whose menu, on ComfyUI v0.3.75, takes no items from packs.
            page.mouse.click(*show(page, "KSampler"))
            page.locator("button:has(.pi-forward)").click()
        else:
            choose_in_menu(page, "KSampler", "FewStep: train a faster version")
        expect(headline).to_contain_text("Not started")
        type_in(page, "FewStepTrain", steps=STEPS, batch_size=2, config=CONFIG)
        show_panel(page)
        press(page, "More settings")
        show_panel(page)
        panel.get_by_label("Pick data").select_option("mine.txt")
        press(page, "Save as config")
        expect(page.get_by_text("Saved as output/fewstep_configs/my_adapter 1/config.yaml")).to_be_visible()

        first = run(page)
        until_training(page, 0)
        type_in(page, "KSampler", seed=5, control_after_generate="fixed")
        teacher = picture_of(server, run(page))
        assert teacher.std() > 10 and np.abs(teacher - picture_of(server, first)).mean() > 1
        assert 0 < (gave_way_at := saved_step(folder)) < STEPS
        until_training(page, gave_way_at)

        press(page, "Try it now")
        tried = page.locator("dialog.fewstep")
        expect(tried.locator("img")).to_have_count(2)
        snapshot = re.search(r"step_(\d+).safetensors", tried.inner_text())
        assert int(snapshot[1]) > gave_way_at
        assert len(set(tried.locator("img").evaluate_all("all => all.map(each => each.src)"))) == 2
        page.screenshot(path=tmp_path / "tried.png")
        tried.get_by_role("button", name="Close").click()
        press(page, "Pause")
        expect(headline).to_contain_text("Paused")
        paused_at = saved_step(folder)
        open_comfyui(page, server)
        expect(headline).to_contain_text(f"Paused. Saved at step {paused_at} of {STEPS}.")
        server.wait(run(page))
        expect(page.get_by_text("my_adapter 1: Paused.")).to_be_visible()
        assert saved_step(folder) == paused_at

        show_panel(page)
        type_in(page, "KSampler", cfg=3)
        press(page, "Resume")
        expect(panel).to_contain_text("cfg was 2 and is now 3")
        shown = until_training(page, paused_at)
        [child] = psutil.Process(server.process.pid).children()
        server.process.kill()
        server.process.wait()
        wait_until(lambda: not child.is_running() or child.status() == psutil.STATUS_ZOMBIE)
        assert shown <= saved_step(folder) < STEPS
        server.__enter__()
        expect(headline).to_contain_text(f"Interrupted. Saved at step {saved_step(folder)} of")
        open_comfyui(page, server)
        show_panel(page)
        press(page, "Resume")
        expect(headline).to_contain_text("Finished")
        expect(panel.get_by_alt_text("Teacher and student")).to_have_js_property("complete", True)
        page.screenshot(path=tmp_path / "finished.png")
        assert panel.locator(".status").bounding_box()["height"] > 70
        assert (folder / "snapshots" / snapshot[0]).exists()
        installed = tmp_path / "models/loras/my_adapter 1.safetensors"
        assert installed.read_bytes() == unbroken(tmp_path / "output/fewstep_configs/my_adapter 1/config.yaml")

        press(page, "All runs")
        with page.context.expect_page() as opened:
            page.get_by_role("row", name=re.compile("my_adapter 1")).get_by_role("link").click()
        assert opened.value.frame_locator("iframe").locator("img").first.evaluate("each => each.naturalWidth") > 112
        opened.value.close()
        page.locator("dialog.fewstep").get_by_role("button", name="Close").click()

        if nodes_2:
            press(page, "Fast")
        else:
            choose_in_menu(page, "FewStepTrain", "FewStep: switch to Fast")
        expect(panel).to_contain_text("4 model calls in place of 32")
        student = picture_of(server, job := run(page))
        page.screenshot(path=tmp_path / "used.png")
        assert [each["adapter"] for each in ran(server, job, "FewStepShortcutPatch")] == [installed.name]
        assert [each["noise_seed"] for each in ran(server, job, "SamplerCustom")] == [5]
        assert not ran(server, job, "KSampler") + ran(server, job, "FewStepTrain")
        assert 0 < np.abs(student - teacher).mean() < teacher.std() / 2
