"""The judge on ComfyUI's own samplers: FewStep Compare and fewstep eval."""

import json
import os
import re
import socket
import subprocess
import sys
from dataclasses import replace

import comfy.k_diffusion.sampling
import comfy.sample
import comfy.samplers
import pytest
import tiny
import torch
import transformers
from built_in import generator_of, parts_of, pictures, student
from fewstep.adapter_file import read_adapter_info, write_adapter
from fewstep.cli.evaluate import coco_captions, evaluate
from fewstep.cli.main import build_parser
from fewstep.cli.sample import open_generator
from fewstep.errors import FewStepError
from fewstep.evaluation.judge import Judge
from fewstep.evaluation.metrics import Dino, Inception, pixel_features
from fewstep.evaluation.pictures import comparison_picture
from fewstep.files import read_tensors
from fewstep.host.builtin import demo
from fewstep.host.sampling.adapters import apply_adapter
from fewstep.host.sampling.own_samplers import plan_for_adapter, run_sampler
from fewstep.host.sampling.prompted import prompted_generator
from fewstep.host.sampling.solvers import EULER, Solver, plain_solvers
from fewstep.nodes import compare
from fewstep.samplers.noise import Stream
from graphs import on_demo, saved_png
from harness import ROOT
from PIL import Image
from safetensors.torch import save_file
from support import close

SHORTCUT, FLASH = (demo.FOLDER / f"demo_{method}.safetensors" for method in ("shortcut", "flash"))
INPUTS = {"adapter": "none", "adapter_2": "none", "adapter_3": "none", "steps": 2, "teacher_steps": 12, "cfg": 0}
INPUTS |= {"width": 0, "height": 0, "seed": 5, "prompts": "bag\n\ncoat"}


def encoded(text):
    return demo.DemoClip().encode_from_tokens_scheduled(demo.DemoClip().tokenize(text))


def decoded(latent):
    return (demo.DemoVae().decode(latent) * 255).round().byte()


def stock(model, steps, cfg, sampler, scheduler, latent=None, negative="", seed=5, **more):
    """What KSampler draws for a bag."""
    latent = torch.zeros(1, 4, 14, 14) if latent is None else latent
    noise, texts = comfy.sample.prepare_noise(latent, seed), (encoded("bag"), encoded(negative))
    fresh = Stream("fresh noise", seed, 0).below(2**31)
    return comfy.sample.sample(model, noise, steps, cfg, sampler, scheduler, *texts, latent, seed=fresh, **more)


def run_node(**inputs):
    output = compare.FewStepCompare.execute(*parts_of("demo"), **INPUTS | inputs)
    sheet, images = output.args
    return sheet, (images * 255).round().byte(), output.ui["text"][0].splitlines()


@pytest.fixture
def ruined(tmp_path, monkeypatch):
    """The name of an adapter that is worse than none, and whose own guidance is not the shipped one's."""
    weights = {name: -3 * value if "lora_B" in name else value for name, value in read_tensors(SHORTCUT).items()}
    info = read_adapter_info(SHORTCUT).model_copy(update={"default_guidance": 4.0})
    write_adapter(tmp_path / "ruined.safetensors", weights, info)
    monkeypatch.setattr(compare, "adapter_path", lambda name: (tmp_path if "ruined" in name else demo.FOLDER) / name)
    return "ruined.safetensors"


def test_the_node_ranks_its_rows_and_draws_each_as_the_nodes_would(ruined):
    own = {"negative": "coat", "sampler_name": "heun", "scheduler": "beta", "count": 16, "teacher_steps": 8, "cfg": 2}
    sheet, images, said = run_node(adapter=ruined, adapter_3=SHORTCUT.name, **own)
    assert said[0] == "Best: demo_shortcut, 2 steps."
    assert {line.split(",")[0][3:] for line in said[2:6]} == {"No adapter", "Untrained", "ruined"}
    assert re.fullmatch(r"1\. demo_shortcut, 2 steps: look \d+ ± \d+, .*x the speed", said[1])
    assert said[7].startswith(("demo_shortcut: Good.", "demo_shortcut: Better than without it"))
    assert "train" not in " ".join(said[7:]).lower()
    assert (len(images), sheet.shape[1] // 112, sheet.shape[2] > 16 * 112) == (6 * 16, 6, True)
    model = parts_of("demo")[0]
    assert close(images[:1].float(), decoded(stock(model, 8, 2, "heun", "beta", negative="coat")).float(), 0.01)
    patched, latent = apply_adapter(model, SHORTCUT, 1, "shortcut"), {"samples": torch.zeros(8, 4, 14, 14)}
    coats = run_sampler(patched, plan_for_adapter(patched, 2, guidance=2), encoded("coat"), latent, 6)["samples"]
    assert close(images[17:32:2].float(), decoded(coats).float(), 0.01)
    with pytest.raises(FewStepError, match="from before that loader"):
        compare.FewStepCompare.execute(patched, *parts_of("demo")[1:], **INPUTS)


def test_the_node_gives_no_score_without_dinov2_and_gives_every_adapter_the_first_ones_guidance(ruined, monkeypatch):
    def offline(*_, **__):
        raise OSError("offline")

    monkeypatch.setattr(transformers.Dinov2Model, "from_pretrained", offline)
    _, images, said = run_node(adapter=ruined, adapter_2=SHORTCUT.name, count=1)
    assert said == [compare.NOT_RANKED]
    at_4, at_2 = (pictures(student(generator_of("demo", ["bag"], 5, scale), SHORTCUT, 2), 1)[0] for scale in (4, 2))
    assert torch.equal(images[2], at_4)
    assert not torch.equal(at_2, at_4)


@pytest.mark.parametrize(("name", "sampler"), [("SDXL-Lightning", "euler"), ("dmd2", "lcm")])
def test_another_trainers_accelerator_gets_its_own_stock_sampler(name, sampler, tmp_path):
    save_file(read_tensors(FLASH), path := tmp_path / f"{name}.safetensors")
    expected = stock(apply_adapter(parts_of("demo")[0], path, 1, "flash"), 3, 1, sampler, "sgm_uniform")
    assert torch.equal(pictures(student(generator_of("demo", ["bag"], 5), path, 3), 1), decoded(expected))


def test_a_stock_sampler_adds_noise_that_no_picture_has_had(monkeypatch):
    noises = []

    def sample(model, x, sigmas, extra_args, **_):
        noises.extend([model.noise, comfy.k_diffusion.sampling.default_noise_sampler(x, extra_args["seed"])(0, 0)])
        return x

    monkeypatch.setattr("fewstep.host.sampling.drawing.CELLS_PER_BATCH", 1)
    generator = generator_of("demo", ["bag"])
    example = replace(generator.example(0), sampler=comfy.samplers.KSAMPLER(sample))
    pictures(replace(generator, example=lambda _: example).own(), 3)
    assert len(torch.cat(noises[-6:]).unique(dim=0)) == 6


def test_the_commands_keep_a_graphs_own_scheduler(tmp_path):
    words = ["sample", "--workflow", saved_png(tmp_path, on_demo(scheduler="karras")), "--prompt", "bag"]
    example = open_generator(build_parser().parse_args([*words, "--output", str(tmp_path)]), lambda _: ["bag"]).example(
        0
    )
    assert torch.allclose(example.sigmas, comfy.samplers.calculate_sigmas(example.sampling, "karras", 3))


def test_a_masked_latent_is_redrawn_from_the_users_own_noise_level():
    generator, model = generator_of("demo", ["bag"], 5), parts_of("demo")[0]
    latent, mask = stock(model, 4, 2, "euler", "simple", seed=9), torch.zeros(1, 1, 14, 14)
    mask[..., :7] = 1
    sigmas = comfy.samplers.KSampler(model, 8, "cpu", "euler", "simple", 0.5).sigmas
    example = replace(generator.example(0), latent=latent, mask=mask, sigmas=sigmas)
    generator, before = replace(generator, example=lambda _: example), decoded(latent).float()
    own = decoded(stock(model, 8, 2, "euler", "simple", latent, denoise=0.5, noise_mask=mask))
    assert torch.equal(pictures(generator.own(), 1), own)
    for setup in (generator.solver(EULER, 4), student(generator, SHORTCUT, 4)):
        drawn = pictures(setup, 1).float()
        assert close(drawn[:, :, 56:], before[:, :, 56:], 0.01)
        assert (drawn - own).abs().mean() < 0.5 * (before - own).abs().mean()


def test_a_pass_that_stops_early_is_judged_by_what_the_teacher_sees_in_it():
    generator = generator_of("demo", ["bag"], 5)
    whole, example = (
        pictures(generator.own(), 1).float(),
        replace(generator.example(0), sigmas=generator.example(0).sigmas[:25]),
    )
    early = replace(generator, example=lambda _: example)
    sigmas = EULER.applied(example, 3).sigmas
    assert sigmas.tolist() == pytest.approx([1, 0.75, 0.5, 0.25], abs=0.01)
    noisy = decoded(stock(parts_of("demo")[0], 32, 2, "euler", "simple", last_step=24))
    for setup in (early.own(), early.solver(Solver("ipndm", "simple"), 8)):
        assert (pictures(setup, 1) - whole).abs().mean() < 0.3 * (noisy - whole).abs().mean()


def test_a_video_keeps_its_frames():
    generator = prompted_generator(
        tiny.build("wan"), tiny.Clip(), tiny.Vae("wan"), ["a"], guidance=2, size=(32, 32), steps=2, seed=0
    )
    example = replace(generator.example(0), latent=torch.zeros(1, 16, 5, 4, 4))
    judge = Judge(2, 2, {"pixels": pixel_features}, lambda *_: None)
    generator = replace(generator, example=lambda _: example)
    assert next(generator.own().draw(2)).pictures.shape == (2, 5, 32, 32, 3)
    comparison = judge.compare(generator.own(), generator.plain, [], plain_steps=[2])
    assert comparison.rows[1].score.likeness.value == pytest.approx(100, abs=0.1)
    assert comparison.own.shown[1].shape == (32, 32, 3)


def test_an_epsilon_model_is_also_tried_from_sigma_8():
    model = tiny.build("sd15")
    example = prompted_generator(
        model, tiny.Clip(), tiny.Vae("sd15"), [""], guidance=2, size=(32, 32), steps=2, seed=0
    ).example(0)
    assert (solver := Solver("ipndm", "sgm_uniform", 8)) in plain_solvers(example, 4)
    assert 7.9 < solver.applied(example, 4).sigmas[0] <= 8 < model.get_model_object("model_sampling").sigma_max


def test_a_label_loses_its_accents_and_no_letter():
    def drawn(label):
        return comparison_picture({label: [torch.zeros(64, 64, 3, dtype=torch.uint8)]}, [label]).tobytes()

    assert drawn("grün") == drawn("grun") != drawn("grn")


@pytest.mark.slow
def test_eval_judges_each_adapter_and_replaces_no_earlier_scores(ruined, tmp_path):
    (tmp_path / "real").mkdir()
    for number, picture in enumerate(pictures(generator_of("demo", demo.CLASSES, 500).solver(EULER, 8), 20)):
        Image.fromarray(picture.numpy()).save(tmp_path / f"real/{number}.png")
    words = ["eval", "--adapter", SHORTCUT.name, "--steps", "1", "--output", str(tmp_path)]
    evaluate(build_parser().parse_args([*words, "--count", "4"]))
    first = (tmp_path / "scores.json").read_text()
    assert json.loads(first)["verdicts"] == {"Student": "Too few pictures to judge.\nRaise --count to 32."}
    words += ["--adapter", str(tmp_path / ruined), "--reference", str(tmp_path / "real")]
    evaluate(build_parser().parse_args([*words, "--count", "32"]))
    assert (tmp_path / "scores.json").read_text() == first
    summary = json.loads((tmp_path / "eval/scores.json").read_text())
    assert 0 < summary["scores"]["Student 1, 1 step"]["fd_dinov2"] < summary["scores"]["Teacher, 1 step"]["fd_dinov2"]
    assert summary["verdicts"]["Student 1"].startswith(("Good", "Better than without it"))
    assert summary["verdicts"]["Student 2"].startswith("No better than without it")
    assert "Untrained, 1 step" in summary["scores"]
    assert Image.open(tmp_path / "eval/comparison.png").height > 5 * 112


@pytest.mark.slow
def test_a_cached_dinov2_needs_no_working_proxy():
    Dino(torch.device("cpu"))
    code = "import pack; pack.load_pack(); from fewstep.evaluation.metrics import Dino; Dino('cpu')"
    with socket.socket() as dead:
        dead.bind(("127.0.0.1", 0))
        proxy = dict.fromkeys(("ALL_PROXY", "all_proxy"), f"socks://127.0.0.1:{dead.getsockname()[1]}")
        done = subprocess.run([sys.executable, "-c", code], cwd=ROOT / "scripts", env=os.environ | proxy, check=False)
    assert done.returncode == 0


def test_coco_gives_each_images_first_caption(tmp_path):
    entries = [{"image_id": image, "caption": text} for image, text in ((7, "A cat. "), (2, "A bus."), (7, "A pet."))]
    (path := tmp_path / "captions.json").write_text(json.dumps({"annotations": entries}))
    assert coco_captions(path) == ["A cat.", "A bus."]
    path.write_text("[]")
    with pytest.raises(FewStepError, match="not a file like COCO's"):
        coco_captions(path)


def test_inception_gets_pictures_as_its_library_takes_them(monkeypatch):
    """With random weights, in place of the download."""
    library = pytest.importorskip("torch_fidelity.feature_extractor_inceptionv3")
    monkeypatch.setenv("TORCH_FORCE_WEIGHTS_ONLY_LOAD", "1")
    monkeypatch.setattr(library, "load_state_dict_from_url", lambda *_, **__: {})
    monkeypatch.setattr(library.FeatureExtractorInceptionV3, "load_state_dict", lambda *_: None)
    inception, pixels = Inception(torch.device("cpu")), torch.randint(256, (1, 3, 20, 30), dtype=torch.uint8)
    assert torch.equal(inception(pixels.permute(0, 2, 3, 1)), inception.model(pixels)[0].double())
