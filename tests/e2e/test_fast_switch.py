"""Fast / Original with a real run, in the real front end. What counts is what the server ran."""

import numpy as np
import pytest
from browser import front_end, open_comfyui, picture_of, press, ran, run, show, show_panel, type_in
from demo_graphs import VAE, ksampler
from harness import Node, Server
from playwright.sync_api import expect

pytestmark = pytest.mark.slow
CONFIG = "rank: 4\nteacher_steps: 3\nreport_samples: 0"


@pytest.mark.parametrize("nodes_2", [False, True], ids=["canvas", "nodes_2"])
def test_train_switch_train_further_and_switch_back_with_a_second_pass_in_a_subgraph(nodes_2, tmp_path):
    first = ksampler(cfg=2.0, steps=12)
    second = ksampler(cfg=2.0, steps=10, denoise=0.5, scheduler="karras", latent_image=first)
    graph = Node("PreviewImage", images=Node("VAEDecode", samples=second, vae=VAE)).graph()
    with Server(tmp_path) as server, front_end(server, nodes_2) as page:
        panel, headline = page.locator(".fewstep-train"), page.locator(".fewstep-train .headline")
        page.evaluate("graph => app.loadApiJson(graph, 'mine')", graph)
        page.evaluate("""() => {
            const samplers = app.graph.findNodesByType('KSampler');
            for (const each of samplers) each.widgets.find(w => w.name === 'control_after_generate').value = 'fixed';
            app.graph.convertToSubgraph(new Set([samplers[1]])) }""")
        original = picture_of(server, run(page))
        page.mouse.click(*show(page, "KSampler"))
        page.locator("button:has(.pi-forward)").click()
        expect(headline).to_contain_text("Not started")

        def shown_inputs():
            if nodes_2:
                text = page.locator(".lg-node", has=panel).inner_text()
                return [name for name in ("output_name", "batch_size", "text_encoder", "hours") if name in text]
            names = page.evaluate("app.graph.findNodesByType('FewStepTrain')[0].widgets.map(w => !w.hidden && w.name)")
            return [name for name in names if name in ("output_name", "batch_size", "text_encoder", "hours")]

        show_panel(page)
        page.screenshot(path=tmp_path / "new.png")
        assert shown_inputs() == ["output_name", "hours"]
        press(page, "More settings")
        show_panel(page)
        assert shown_inputs() == ["output_name", "batch_size", "hours"]
        press(page, "Fewer settings")
        type_in(page, "FewStepTrain", steps=2, batch_size=2, for_steps="4", config=CONFIG)
        server.wait(run(page))
        expect(headline).to_contain_text("Finished after 2")

        show_panel(page)
        press(page, "Fast")
        expect(panel).to_contain_text("8 model calls in place of 44")
        fast = picture_of(server, job := run(page))
        assert [each["adapter"] for each in ran(server, job, "FewStepShortcutPatch")] == ["my_adapter 1.safetensors"]
        assert [each["steps"] for each in ran(server, job, "FewStepCustomSampler")] == [4]
        [hires] = ran(server, job, "KSampler")
        assert [hires[name] for name in ("steps", "cfg", "denoise", "scheduler")] == [4, 1, 0.5, "karras"]
        assert np.abs(fast - original).mean() > 0

        # The run keeps its own cfg, and says so.
        type_in(page, "KSampler", cfg=3)
        type_in(page, "FewStepTrain", steps=24)
        job = run(page)
        expect(headline).not_to_contain_text("Finished")
        server.wait(job)
        expect(headline).to_contain_text("Finished after 24")
        expect(panel).to_contain_text("cfg was 2 and is now 3")
        show_panel(page)
        page.screenshot(path=tmp_path / "finished.png")
        type_in(page, "KSampler", cfg=2)
        newer = picture_of(server, job := run(page))
        assert [each["adapter"] for each in ran(server, job, "FewStepShortcutPatch")] == ["my_adapter 1_2.safetensors"]
        assert np.abs(newer - fast).mean() > 0

        saved = page.evaluate("app.graph.serialize()")
        open_comfyui(page, server)
        page.evaluate("async saved => { await app.loadGraphData(saved) }", saved)
        assert np.array_equal(picture_of(server, run(page)), newer)

        log = (tmp_path / "output/fewstep/my_adapter 1/train.log").read_bytes()
        show_panel(page)
        press(page, "Original")
        page.evaluate("app.extensionManager.command.execute('Comfy.Undo')")
        expect(panel.get_by_role("button", name="Fast")).to_have_attribute("aria-pressed", "true", timeout=30_000)
        show_panel(page)
        press(page, "Original")
        assert np.array_equal(picture_of(server, run(page)), original)
        assert (tmp_path / "output/fewstep/my_adapter 1/train.log").read_bytes() == log
