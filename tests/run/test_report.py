"""The report of a run on the user's own graph."""

import json
import math
import re
import weakref
from collections import Counter

import folder_paths
import numpy as np
import pytest
import tiny
import torch
from fewstep.adapter_file import read_adapter_info
from fewstep.cli.main import build_parser
from fewstep.cli.sample import sample
from fewstep.evaluation.judge import Judge
from fewstep.host.builtin import demo
from fewstep.host.sampling import drawing
from fewstep.host.sampling.adapters import adapter_names
from fewstep.run import finish, run
from fewstep.run.setup.plan import plan_run
from fewstep.run.storage.folder import RunFolder
from fewstep.run.storage.saves import find_save
from fewstep.training.config_file import build_config
from graphs import ksampler, on_demo, saved_png, saving, stock_result
from harness import Node
from PIL import Image
from quick_runs import LIGHT
from safetensors.torch import save_file


def train(tmp_path, graph, **settings):
    settings = {"model": None, "workflow": saved_png(tmp_path, graph), "steps": 1} | settings
    assert run.train(build_config(LIGHT | {"output": str(tmp_path / "run")} | settings))
    assert (folder := RunFolder(tmp_path / "run")).state().is_scored
    return folder


@pytest.fixture
def comparisons(monkeypatch):
    made, compare = [], Judge.compare
    monkeypatch.setattr(Judge, "compare", lambda *given, **more: (made.append(compare(*given, **more)), made[-1])[1])
    return made


def test_its_top_row_is_what_the_users_sampler_draws(tmp_path, comparisons):
    patched = Node("RescaleCFG", model=Node("FewStepDemoLoader"), multiplier=0.9)
    graph = on_demo(patched, cfg=4.0, steps=5, sampler_name="heun", negative="coat", seed=finish.FIRST_SEED)
    (tmp_path / "bag.txt").write_text("bag")
    page = train(tmp_path, graph, data=str(tmp_path / "bag.txt"), precision="fp32").report.read_text()
    stock = demo.DemoVae().decode(stock_result(graph.inputs["images"].inputs["samples"]))[0] * 255
    assert (comparisons[0].own.shown[0] - stock).abs().max() < 2
    assert "<th>Take out</th><td>RescaleCFG" in page
    assert "<th>Negative prompt</th><td>coat" in page


@pytest.mark.usefixtures("open_training")
def test_it_names_the_model_its_loras_and_its_shift_and_no_path_that_goes(models, tmp_path, monkeypatch):
    save_file(tiny.style_lora(tiny.build("sd3")), models / "loras/ink.safetensors")
    loader = Node("CheckpointLoaderSimple", ckpt_name="sd3.safetensors")
    model = Node("LoraLoaderModelOnly", model=loader, lora_name="ink.safetensors", strength_model=0.5)
    graph = saving(ksampler(Node("ModelSamplingSD3", model=model, shift=5.0), loader[1], side=32), loader[2])
    monkeypatch.setattr("fewstep.events.listeners", [(events := []).append])
    page = train(tmp_path, graph).report.read_text()
    assert all(part in page for part in ("sd3.safetensors", "ink.safetensors at 0.5", "shift 5", "liked_00001_.png"))
    assert not any(part in page for part in ("<td>None", "<td>{}", str(tmp_path / "liked")))
    assert {*events[-1].files} == {
        str(models / name) for name in ("checkpoints/sd3.safetensors", "loras/ink.safetensors")
    }


def test_the_trained_model_is_gone_before_it_loads_another(tmp_path, monkeypatch):
    of, models, alive = finish.Ending.of, [], []
    monkeypatch.setattr(
        finish.Ending, "of", lambda trained: (models.append(weakref.ref(trained.net.model)), of(trained))[1]
    )
    monkeypatch.setattr(run, "finish", lambda *_: alive.append(models[0]() is not None))
    run.train(build_config(LIGHT | {"output": str(tmp_path), "steps": 1, "preview_every": 1}))
    assert alive == [False]


@pytest.mark.slow
def test_its_estimate_is_the_work_that_it_does_and_a_resumed_run_still_meets_its_start(tmp_path, monkeypatch):
    rows, measure = Counter(), Judge.measure

    def counting(self, setup, own=None, count=0, shown=0):
        rows[setup.name] += (count or self.count) * setup.steps
        return measure(self, setup, own, count, shown)

    settings = {"init": str(demo.FOLDER / "demo_shortcut.safetensors"), "rank": None}
    train(tmp_path, on_demo(), **settings)
    monkeypatch.setattr(Judge, "measure", counting)
    folder = train(tmp_path, on_demo(), **settings, report_samples=9)
    assert "demo_shortcut.safetensors, 4 steps" in json.loads(folder.scores.read_text())["scores"]
    plan = plan_run(build_config(LIGHT | {"output": str(tmp_path / "other"), "report_samples": 9}), None)
    once, each_round = finish.report_work(plan, read_adapter_info(folder.adapter), 3)
    assert once[:2] == (rows["Your settings"] + rows["No adapter"], rows["Untrained"])
    assert each_round[:2] == (0, rows["Adapter"])


@pytest.mark.usefixtures("open_training", "unreported")
def test_a_run_that_typed_its_shift_as_a_logarithm_goes_on_with_it(tmp_path):
    """Format 1 did so for Qwen-Image, and saved what was typed."""
    settings = LIGHT | {"model": str(tiny.write_stand_in("qwen", tmp_path)), "resolution": 32, "output": str(tmp_path)}
    run.train(build_config(settings | {"steps": 1, "shift": math.exp(1.5)}))
    assert run.train(build_config(settings | {"steps": 2, "shift": 1.5}))
    assert find_save(tmp_path).identity["shift"] == pytest.approx(1.5)


def test_an_image_to_image_graph_is_judged_on_the_datas_pictures_at_its_own_denoise(tmp_path, comparisons, monkeypatch):
    monkeypatch.setattr(folder_paths, "input_directory", str(tmp_path))
    Image.new("RGB", (112, 112)).save(tmp_path / "own.png")
    (tmp_path / "data").mkdir()
    Image.new("RGB", (112, 112), "white").save(tmp_path / "data/a.png")
    (tmp_path / "data/a.txt").write_text("bag")
    start = Node("VAEEncode", pixels=Node("LoadImage", image="own.png"), vae=Node("FewStepDemoLoader")[2])
    train(tmp_path, on_demo(latent_image=start, denoise=0.2, steps=6), data=str(tmp_path / "data"), for_steps=2)
    assert len(comparisons[0].rows) == 4
    assert all(row.shown[0].float().mean() > 200 for row in comparisons[0].rows)


@pytest.fixture
def drawn(monkeypatch):
    """The name of the row of each picture that a report decodes. Set `stop_at` to interrupt it at that many."""

    class Names(list):
        stop_at = None

    names, measure, decode, current = Names(), Judge.measure, drawing.decoded, []

    def decoding(vae, latent):
        if names.stop_at is not None and len(names) >= names.stop_at:
            raise KeyboardInterrupt
        names.extend(current[-1:] * len(latent))
        return decode(vae, latent)

    monkeypatch.setattr(drawing, "decoded", decoding)
    monkeypatch.setattr(Judge, "measure", lambda *a, **k: (current.append(a[1].name), measure(*a, **k))[1])
    return names


@pytest.mark.slow
def test_a_stopped_report_goes_on_and_a_later_round_draws_only_the_student(tmp_path, drawn):
    graph, settings = on_demo(steps=12), {"report_samples": 16, "for_steps": 2, "lr": 1e-7}
    (whole := tmp_path / "whole").mkdir()
    expected, everything = train(whole, graph, **settings).record(), list(drawn)
    assert expected["verdict"].startswith("Training changed nothing.")
    drawn.clear()
    for drawn.stop_at in (5, 21, 60):
        with pytest.raises(KeyboardInterrupt):
            train(tmp_path, graph, **settings)
    drawn.stop_at = None
    folder = train(tmp_path, graph, **settings)
    assert drawn == everything
    assert all(row["kid"] == expected["scores"][name]["kid"] for name, row in folder.record()["scores"].items())
    drawn.clear()
    assert (
        "snapshots/result_0000001.safetensors, 2 steps"
        in train(tmp_path, graph, **settings, steps=2).record()["scores"]
    )
    assert drawn == ["Adapter"] * 16


@pytest.mark.slow
@pytest.mark.usefixtures("open_training")
def test_a_video_model_gets_a_verdict_from_forty_clips(tmp_path, drawn):
    settings = LIGHT | {"model": str(tiny.write_stand_in("wan", tmp_path)), "resolution": 32, "frames": 9, "steps": 1}
    del settings["report_samples"], settings["data"]
    run.train(build_config(settings | {"output": str(tmp_path / "run"), "check_teacher": False}))
    assert "As good: " in RunFolder(tmp_path / "run").state().verdict
    assert Counter(drawn) == {"Your settings": 8, "Adapter": 8, "Untrained": 8, "No adapter": 16}


@pytest.mark.parametrize("sampler", ["euler", "euler_ancestral"])
def test_it_knows_whether_the_users_sampler_adds_fresh_noise(sampler, tmp_path, comparisons):
    train(tmp_path, on_demo(sampler_name=sampler, steps=6), for_steps=2)
    assert comparisons[0].own.setup.adds_noise == (sampler != "euler")


def test_its_instructions_name_a_file_that_the_loader_lists(tmp_path, monkeypatch):
    monkeypatch.setattr(folder_paths, "output_directory", str(tmp_path))
    (runs := tmp_path / "fewstep").mkdir()
    page = train(runs, on_demo()).report.read_text()
    assert re.search("choose (.*?)<", page)[1] in adapter_names()
    assert "<td>FewStep Shortcut Sampler, 4 steps<" in page


def test_sample_draws_a_workflow_with_its_own_settings(tmp_path):
    graph = on_demo(cfg=3.0, steps=5, sampler_name="heun", seed=4)
    words = ["sample", "--workflow", saved_png(tmp_path, graph), "--prompt", "bag", "--seed", "4"]
    sample(build_parser().parse_args([*words, "--output", str(tmp_path)]))
    stock = demo.DemoVae().decode(stock_result(graph.inputs["images"].inputs["samples"]))[0] * 255
    assert (torch.tensor(np.array(Image.open(tmp_path / "00000.png"))) - stock).abs().mean() < 2
