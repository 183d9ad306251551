"""On the demo, with the real trainer and the sampler nodes: the student draws what the user's graph draws."""

import json
import shutil

import comfy.k_diffusion.sampling
import comfy.samplers
import numpy as np
import pytest
import torch
from demo_graphs import DEMO, empty, ksampler, sampler
from fewstep.cli.main import build_parser
from fewstep.cli.sample import sample
from fewstep.run.run import train
from fewstep.training.config_file import build_config
from graphs import saved_png, saving, stock_result
from harness import Node
from PIL import Image
from quick_runs import LIGHT
from safetensors.torch import save_file

pytestmark = pytest.mark.slow


def test_the_student_of_a_cfg_patch_draws_that_graphs_pictures_and_not_the_plain_models(models, tmp_path):
    layers = {"double_layers": "1", "single_layers": "", "start_percent": 0.0, "end_percent": 1.0}
    patched = Node("SkipLayerGuidanceDiT", model=DEMO, scale=2.0, rescaling_scale=0.0, **layers)
    (tmp_path / "prompts.txt").write_text("sneaker")
    keys = {"model": None, "workflow": saved_png(tmp_path, saving(ksampler(model=patched, cfg=2.0, steps=16), DEMO[2]))}
    keys |= {"data": str(tmp_path / "prompts.txt"), "output": str(tmp_path / "run"), "check_teacher": True}
    keys |= {"steps": 80, "batch_size": 6, "rank": 16, "lr": 4e-3, "teacher_steps": 8, "rollout_reuse": 8}
    assert train(build_config(LIGHT | keys | {"for_steps": 4, "guidance": 2, "save_every": 80}))
    shutil.copy(tmp_path / "run/adapter.safetensors", models / "loras/learnt.safetensors")

    def drawn(node, **inputs):
        return stock_result(node(latent_image=empty(16), **inputs)).clamp(-1, 1)

    def student(model, adapter):
        return drawn(sampler, model=Node("FewStepShortcutPatch", model=model, adapter=adapter, strength=1.0))

    graphs, plain = (drawn(ksampler, model=model, cfg=2.0, steps=16) for model in (patched, DEMO))
    learnt, of_plain = student(DEMO, "learnt.safetensors"), student(DEMO, "demo_shortcut.safetensors")
    gaps = [[float((ours - theirs).abs().mean()) for theirs in (graphs, plain)] for ours in (learnt, of_plain)]
    assert gaps[0][0] < 0.6 * gaps[0][1]
    # The plain model's own student shows that the measure can go the other way.
    assert gaps[1][1] < 0.6 * gaps[1][0]
    assert torch.equal(student(patched, "learnt.safetensors"), learnt)


def detail_daemon(amount):
    """As that pack's sampler does, it tells the model of less noise than there is."""

    def sample(model, x, sigmas, **options):
        def lowered(x, sigma, **inputs):
            return model(x, sigma * (1 - amount * (sigma < 0.9)), **inputs)

        return comfy.k_diffusion.sampling.sample_euler(lowered, x, sigmas, **options)

    return sample


@pytest.mark.parametrize(("name", "cfg"), [("euler_cfg_pp", 1.0), ("detail_daemon", 2.0)])
def test_the_student_of_another_sampler_draws_its_pictures_and_not_eulers(name, cfg, models, tmp_path, monkeypatch):
    monkeypatch.setattr(comfy.k_diffusion.sampling, "sample_detail_daemon", detail_daemon(0.2), raising=False)
    monkeypatch.setattr(comfy.samplers.KSampler, "SAMPLERS", [*comfy.samplers.KSampler.SAMPLERS, "detail_daemon"])
    (tmp_path / "prompts.txt").write_text("sneaker")
    keys = {
        "model": None,
        "workflow": saved_png(tmp_path, saving(ksampler(sampler_name=name, cfg=cfg, steps=16), DEMO[2])),
    }
    keys |= {"data": str(tmp_path / "prompts.txt"), "output": str(tmp_path / "run"), "check_teacher": True}
    keys |= {"steps": 200, "batch_size": 6, "rank": 16, "lr": 4e-3, "teacher_steps": None, "rollout_reuse": 8}
    assert train(build_config(LIGHT | keys | {"guidance": cfg, "save_every": 200}))
    shutil.copy(tmp_path / "run/adapter.safetensors", models / f"loras/{name}.safetensors")

    def drawn(node, **inputs):
        return stock_result(node(latent_image=empty(16), **inputs)).clamp(-1, 1)

    learnt = drawn(sampler, model=Node("FewStepShortcutPatch", model=DEMO, adapter=f"{name}.safetensors", strength=1.0))
    own, euler = (
        (learnt - drawn(ksampler, sampler_name=each, cfg=cfg, steps=16)).abs().mean() for each in (name, "euler")
    )
    assert own < 0.7 * euler


def test_a_style_lora_shows_in_the_students_pictures(models, tmp_path, caplog):
    # Raises one row of pixels in each pair and lowers the other, which draws stripes.
    style = {"diffusion_model.final_layer.linear.diff_b": torch.tensor([-1.0, -1, 1, 1]).repeat(4)}
    save_file(style, models / "loras/stripes.safetensors")
    keys = {"steps": 20, "batch_size": 8, "teacher_steps": 8, "save_every": 20, "guidance": 2, "for_steps": 4}
    keys |= {"output": str(tmp_path / "run"), "loras": {"stripes.safetensors": 0.5}, "preview_every": 100}
    assert train(build_config(LIGHT | keys))
    assert "prediction type flow; shift 1; LoRAs: stripes.safetensors at 0.5" in caplog.text
    assert [path.name for path in (tmp_path / "run/previews").iterdir()] == ["0000000.png"]

    def stripes(name, *options):
        common = ["sample", "--prompt", "bag", "--count", "4", "--output", str(tmp_path / name)]
        sample(build_parser().parse_args([*common, *options]))
        pixels = np.stack([Image.open(path) for path in (tmp_path / name).iterdir()]).astype(float)
        return (pixels[:, ::8] - pixels[:, 4::8]).mean()

    lora, adapter = ("--lora", "stripes.safetensors=0.5"), str(tmp_path / "run/adapter.safetensors")
    student, plain, own = stripes("a", *lora, "--adapter", adapter), stripes("b"), stripes("c", *lora)
    assert own > abs(plain) + 15
    assert student == pytest.approx(own, rel=0.3)
    saved = json.loads(Image.open(tmp_path / "a/00003.png").info["fewstep"])
    wanted = {"loras": {"stripes.safetensors": 0.5}, "prompt": "bag", "steps": 4, "batch_index": 3, "seed": 0}
    assert saved.items() >= wanted.items() and str(tmp_path) not in str(saved)
