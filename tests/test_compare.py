"""FewStep Compare, and what fewstep eval adds to it."""

import json

import comfy.sample
import pytest
import tiny
import torch
from fewstep.cli.evaluate import coco_captions
from fewstep.errors import FewStepError
from fewstep.evaluation.metrics import Inception
from fewstep.files import read_tensors
from fewstep.host.models import demo
from fewstep.host.models.loading import ModelFiles
from fewstep.host.sampling.pipeline import Pipeline
from fewstep.host.sampling.solvers import Solver, untrained_solvers
from fewstep.nodes.compare import FewStepCompare
from safetensors.torch import save_file
from support import close


def test_the_node_draws_each_row_on_the_same_noise():
    pipeline = Pipeline(ModelFiles.find("demo"), "demo_shortcut.safetensors")
    inputs = {"adapter": "demo_shortcut.safetensors", "adapter_2": "none", "adapter_3": "demo_flash.safetensors"}
    inputs |= {"steps": 2, "teacher_steps": 12, "cfg": 0, "width": 0, "height": 0, "seed": 5, "prompts": "bag\n\ncoat"}
    sheet, images = FewStepCompare.execute(pipeline.model, pipeline.clip, pipeline.vae, **inputs).args
    teacher, solver, shortcut, _ = images.split(2)
    assert sheet.shape[1] > 4 * 112
    assert torch.equal(shortcut, torch.cat(list(pipeline.generate(True, 2, ["bag", "coat"], 1, 5))) / 255)
    assert (shortcut - teacher).abs().mean() < (solver - teacher).abs().mean()
    with pytest.raises(FewStepError, match="from before that loader"):
        FewStepCompare.execute(pipeline.student, pipeline.clip, pipeline.vae, **inputs)


def test_a_lightning_lora_gets_ksamplers_euler_and_another_does_not(tmp_path):
    pictures = {}
    for name in ("dmd2", "SDXL-Lightning"):
        save_file(read_tensors(demo.FOLDER / "demo_flash.safetensors"), path := tmp_path / f"{name}.safetensors")
        pipeline = Pipeline(ModelFiles.find("demo"), str(path))
        pictures[name] = next(pipeline.generate(True, 3, ["bag"], 1, 5)) / 255
    empty, text = torch.zeros(1, 4, 14, 14), pipeline.encode("bag")
    noise = comfy.sample.prepare_noise(empty, 5)
    stock = comfy.sample.sample(pipeline.student, noise, 3, 1, "euler", "sgm_uniform", text, text, empty)
    assert close(pictures["SDXL-Lightning"], pipeline.vae.decode(stock).clamp(0, 1), 0.01)
    assert not close(pictures["dmd2"], pictures["SDXL-Lightning"], 0.01)


def test_an_epsilon_model_is_also_tried_from_sigma_8():
    model = tiny.build("sd15")
    assert (solver := Solver("ipndm", "sgm_uniform", 8)) in untrained_solvers(model)
    assert 7.9 < solver.plan(model, 4)[1][1][0] <= 8 < model.get_model_object("model_sampling").sigma_max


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
