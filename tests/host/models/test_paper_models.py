"""The Shortcut paper's models, against what the authors' JAX code (commit 6010043) wrote and drew.

The checkpoint is their DiT, 16 wide, with 2 blocks, 2 heads and 10 classes, as their trainer saves it. Its averaged
weights are seeded random values, and its last weights are zeros. The latents are its Euler samples in fp32 from the
noise of seed 5, named steps/cfg/label.
"""

import lzma
import os
import pickle
import random

import folder_paths
import numpy as np
import pytest
import torch
from fewstep.cli.main import main
from fewstep.errors import FewStepError
from fewstep.files import read_tensors
from fewstep.host.builtin import demo
from fewstep.host.models.paper import PaperClip
from fewstep.host.models.paper_import import import_checkpoint
from fewstep.host.models.plain_pickle import float_array, read_pickle
from fewstep.host.sampling.adapters import apply_adapter
from fewstep.nodes.loaders import FewStepPaperLoader
from fewstep.nodes.samplers import FewStepShortcutSampler
from graphs import saved_png, saving, teachers_result, text
from harness import ROOT, Node
from support import close, exported, prompt

import nodes

CHECKPOINT = lzma.decompress((ROOT / "tests/fixtures/paper_checkpoint.pickle.xz").read_bytes())
OFFICIAL = read_tensors(ROOT / "tests/fixtures/paper_latents.safetensors")
EMPTY = {"samples": torch.zeros(1, 4, 32, 32)}
VAE_SCALE = 0.18215


@pytest.fixture
def load(tmp_path, monkeypatch):
    monkeypatch.setitem(folder_paths.folder_names_and_paths, "diffusion_models", ([str(tmp_path)], {".safetensors"}))
    (tmp_path / "checkpoint").write_bytes(CHECKPOINT)

    def run(*flags):
        output = tmp_path / "paper.safetensors"
        assert main(["import", str(tmp_path / "checkpoint"), "--output", str(output), "--heads", "2", *flags]) == 0
        model, clip = FewStepPaperLoader.execute(output.name).result
        return model, lambda words: nodes.CLIPTextEncode().encode(clip, words)[0]

    return run


def sampled(model, positive, steps, latent=EMPTY, **more):
    return FewStepShortcutSampler.execute(model, positive, latent, 5, steps, 1.0, **more).result[0]["samples"]


@pytest.mark.parametrize("case", OFFICIAL)
@torch.no_grad()
def test_our_sampler_and_ksampler_draw_the_official_models_latents(case, load):
    (model, encode), (steps, cfg, label) = load(), case.split("/")
    positive, steps, cfg = encode("" if label == "10" else label), int(steps), float(cfg)
    ours = sampled(model, positive, steps, cfg=cfg, negative=encode("") if cfg > 1 else None)
    stock = nodes.common_ksampler(model, 5, steps, cfg, "euler", "simple", positive, encode(""), EMPTY)[0]["samples"]
    for latent in (ours, stock):
        matched = [name for name, theirs in OFFICIAL.items() if close(latent * VAE_SCALE, theirs, 1e-4)]
        assert matched == [case]


@pytest.mark.parametrize("steps", [4, pytest.param(128, marks=pytest.mark.slow)])
def test_the_128_step_model_is_the_teacher_of_any_graph_and_its_student_samples(
    steps, load, open_training, tmp_path, monkeypatch
):
    model, encode = load()
    monkeypatch.setattr(folder_paths, "cached_filename_list_", lambda _: None)
    loader = Node("FewStepPaperLoader", model_name="paper.safetensors")
    inputs = {
        "positive": text(loader[1], "7"),
        "latent_image": Node("EmptyLatentImage", width=256, height=256, batch_size=1),
    }
    inputs |= {"negative": text(loader[1], ""), "cfg": 1.5} if steps == 128 else {}
    sampler = Node("FewStepShortcutSampler", model=loader, seed=0, steps=steps, denoise=1.0, **inputs)
    (tmp_path / "classes.txt").write_text("7\n")
    graph = saved_png(tmp_path, saving(sampler, Node("FewStepDemoLoader")[2]))
    training = open_training(workflow=graph, data=str(tmp_path / "classes.txt"), check_teacher=False)
    expected = nodes.common_ksampler(model, 0, 128, 1.5, "euler", "simple", encode("7"), encode(""), EMPTY)[0]
    assert close(teachers_result(training), expected["samples"], 1e-4)
    training.trainer.update()
    student = apply_adapter(model, exported(training, tmp_path), 1, "shortcut")
    assert not close(sampled(student, encode("7"), 4), sampled(model, encode("7"), 4), 0.01)


def test_no_ema_takes_the_last_weights(load):
    model, encode = load("--no-ema")
    noise = torch.randn(1, 4, 32, 32, generator=torch.Generator().manual_seed(5))
    assert close(sampled(model, encode("7"), 4) * VAE_SCALE, noise, 1e-5)


def test_what_the_model_was_not_trained_for_is_refused(load):
    model, encode = load()
    cases = {
        "trained for 1, 2, 4, 8": lambda: sampled(model, encode("7"), 3),
        "draws at 256x256 only": lambda: sampled(model, encode("7"), 1, {"samples": torch.zeros(1, 4, 64, 64)}),
        "set cfg to 1": lambda: sampled(model, encode("7"), 4, cfg=1.5, negative=encode("")),
        "from the CLIP of its own": lambda: sampled(model, prompt(), 1),
        "from 0 to 9": lambda: encode("10"),
        "takes no prompt": lambda: PaperClip(1).tokenize("0"),
        "such as: .*golden retriever": lambda: PaperClip(1000).tokenize("retriever"),
    }
    for message, case in cases.items():
        with pytest.raises(FewStepError, match=message):
            case()


def test_a_class_has_its_imagenet_number():
    texts = ("tench", " Golden  Retriever", "207", "toilet tissue", "")
    assert [PaperClip(1000).tokenize(words) for words in texts] == [0, 207, 207, 999, None]


def test_another_model_is_not_taken_for_the_papers(monkeypatch):
    monkeypatch.setitem(folder_paths.folder_names_and_paths, "diffusion_models", ([str(demo.FOLDER)], {".safetensors"}))
    with pytest.raises(FewStepError, match="Make one with the `fewstep import` command"):
        FewStepPaperLoader.execute(demo.WEIGHTS.name)


@pytest.fixture
def imported(tmp_path):
    def run(content, heads=2):
        (tmp_path / "checkpoint").write_bytes(content)
        (tmp_path / "out.safetensors").unlink(missing_ok=True)
        import_checkpoint(tmp_path / "checkpoint", tmp_path / "out.safetensors", heads)

    return run


@pytest.mark.parametrize("protocol", range(pickle.HIGHEST_PROTOCOL + 1))
def test_a_pickle_that_names_another_callable_is_refused_and_runs_nothing(protocol, imported, tmp_path):
    class MakesAFolder:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "ran"),)

    content = pickle.dumps({"train_state": MakesAFolder()}, protocol)
    with pytest.raises(FewStepError, match="Nothing in it was run"):
        imported(content)
    assert [path.name for path in tmp_path.iterdir()] == ["checkpoint"]
    pickle.loads(content)
    assert (tmp_path / "ran").is_dir()


def test_a_truncated_or_oversized_pickle_gets_a_clear_error(imported):
    chance = random.Random(0)
    for length in (0, 1, 5, len(CHECKPOINT) - 1, *(chance.randrange(len(CHECKPOINT)) for _ in range(20))):
        with pytest.raises(FewStepError, match="it is truncated"):
            imported(CHECKPOINT[:length])
    for size in (2**40, 2**64 - 1):
        with pytest.raises(FewStepError, match="claims more data than it holds"):
            imported(pickle.BINBYTES8 + size.to_bytes(8, "little") + b"abc.")
    with pytest.raises(FewStepError, match="lacks the model's weights"):
        imported(pickle.dumps({"train_state": {"params_ema": {}}}))
    with pytest.raises(FewStepError, match="16 wide. Give .* --heads"):
        imported(CHECKPOINT, None)


@pytest.mark.parametrize("order", ["C", "F"])
def test_a_large_array_stays_in_the_file_until_it_is_read(order, tmp_path):
    array = np.asarray(np.random.default_rng(0).random((300, 200), np.float32), order=order)
    (tmp_path / "checkpoint").write_bytes(pickle.dumps({"weight": array}, 4))
    found = read_pickle(tmp_path / "checkpoint")["weight"]
    assert isinstance(found.state[-1], memoryview)
    assert np.array_equal(float_array(found), array)


def test_a_damaged_pickle_raises_nothing_but_our_error(imported):
    chance, refused = random.Random(1), 0
    # The structure lies around the names.
    places = [place for place in range(len(CHECKPOINT)) if CHECKPOINT.startswith((b"Dense_", b"numpy"), place)]
    for _ in range(60):
        damaged = bytearray(CHECKPOINT)
        damaged[chance.choice(places) + chance.randrange(60)] = chance.randrange(256)
        try:
            imported(damaged)
        except FewStepError:
            refused += 1
    assert refused > 30
