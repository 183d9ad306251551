"""What a run checks, encodes, holds out and tells the user before its first update."""

import re
import shutil
import sys
import time

import comfy.model_sampling
import pytest
import tiny
import torch
from data_folders import write_clean
from fewstep.errors import FewStepError
from fewstep.host.builtin import cifar10, demo
from fewstep.run.run import dry_run, train
from fewstep.run.setup.checks import denoising_problem
from fewstep.samplers.schedule import Schedule, data_to_velocity, per_row
from fewstep.training.config_file import build_config
from fewstep.training.contract import Batch, TeacherPath
from graphs import on_demo, saved_png
from harness import Node
from quick_runs import LIGHT, QUICK
from safetensors.torch import save_file
from support import close


class GaussianTeacher:
    """The exact network for data of a given spread, with its output read as the right or the wrong type."""

    device, path = torch.device("cpu"), TeacherPath(torch.tensor([1.0, 0.0]))
    schedule = Schedule(torch.tensor([0.0, 1.0]), is_flow=False)

    def __init__(self, spread, trained, read):
        self.spread, self.trained, self.read = spread, trained, read

    def velocity(self, role, x, level, conditions):
        sigma = per_row(level / (1 - level), x)
        scaled = x * (1 + sigma)
        data = scaled * self.spread**2 / (self.spread**2 + sigma**2)
        skip = {"eps": (1, sigma), "v": (1 / (1 + sigma**2), sigma / (1 + sigma**2) ** 0.5)}
        output = (skip[self.trained][0] * scaled - data) / skip[self.trained][1]
        return data_to_velocity(x, skip[self.read][0] * scaled - skip[self.read][1] * output, level)


@pytest.mark.parametrize("spread", [0.1, 0.5])
def test_the_check_tells_a_misread_prediction_type(spread):
    batch = Batch([None], (1, 4, 16, 16), None)
    for kind, other in (("eps", "v"), ("v", "eps")):
        assert denoising_problem(GaussianTeacher(spread, kind, kind), batch, kind) is None
        problem = denoising_problem(GaussianTeacher(spread, kind, other), batch, other)
        assert re.search(f"does not denoise.* prediction type {other}", problem)


def test_the_check_measures_the_share_of_noise_that_tweedies_formula_gives():
    problem = denoising_problem(GaussianTeacher(3, "eps", "eps"), Batch([None], (1, 4, 16, 16), None), "eps")
    assert f"at sigma 5 it takes {3**2 / (3**2 + 5**2):.0%} of the noise" in problem


def test_a_broken_bitsandbytes_stops_only_its_own_optimiser(open_training, tmp_path, monkeypatch):
    (tmp_path / "bitsandbytes.py").write_text("raise RuntimeError('no triton')")
    monkeypatch.syspath_prepend(tmp_path)
    for name in ("bitsandbytes", "bitsandbytes.optim"):
        monkeypatch.delitem(sys.modules, name, raising=False)
    with pytest.raises(FewStepError, match=r"working bitsandbytes \(no triton\).*choose muon"):
        open_training(model="demo", optimizer="adamw8bit", output=str(tmp_path / "refused"))
    assert open_training(model="demo", optimizer="muon").trainer.update()["distil"] > 0


@pytest.mark.slow
def test_the_real_teacher_passes_the_checks_unless_it_is_misread(open_training):
    try:
        cifar10.download()
    except FewStepError as error:
        pytest.skip(str(error))
    training = open_training(model="cifar10", data=None, check_teacher=True)
    own = training.net.model.model_sampling
    own.__class__ = type("Misread", (comfy.model_sampling.V_PREDICTION, type(own)), {})
    assert "does not denoise" in denoising_problem(training.net, training.collate([1]), "v")


@pytest.mark.parametrize("name", ["sd15", "flux", "wan"])
def test_random_weights_fail_the_denoising_check_and_no_other(name, make_training):
    with pytest.raises(FewStepError, match="^The teacher does not denoise"):
        make_training(name, check_teacher=True)


def test_a_wrecked_teacher_stops_the_run_before_step_1(tmp_path):
    save_file(tiny.style_lora(demo.load_demo()), lora := tmp_path / "style.safetensors")
    with pytest.raises(FewStepError, match="does not denoise"):
        train(build_config(QUICK | {"output": str(tmp_path / "run"), "loras": {str(lora): 30}}))
    assert not (tmp_path / "run/state.safetensors").exists()


def test_a_teacher_that_is_already_few_step_passes_the_checks_and_trains(open_training, models, tmp_path):
    shutil.copy(demo.FOLDER / "demo_flash.safetensors", models / "loras/fast.safetensors")
    fast = Node(
        "LoraLoaderModelOnly", model=Node("FewStepDemoLoader"), lora_name="fast.safetensors", strength_model=1.0
    )
    picture = saved_png(tmp_path, on_demo(fast, cfg=1.0, steps=4))
    training = open_training(workflow=picture, check_teacher=True, teacher_steps=None, dmd=None, lr=1e-3)
    assert training.net.path.is_distilled and training.plan.config.guidance == (1, 1)
    errors = []
    for _ in range(4):
        errors.append(training.trainer.descend()["distil"])
        training.trainer.step = 0
    assert errors[-1] < errors[0]


def test_init_starts_from_the_pairs_of_a_lora_that_also_changes_biases(make_training, tmp_path, caplog):
    layer = "diffusion_model.blocks.0.ffn.0"
    down, up = torch.randn(2, 48) / 9, torch.randn(64, 2) / 9
    others = {f"{layer}.diff_b": torch.ones(64), "diffusion_model.blocks.0.norm3.diff": torch.ones(48)}
    save_file({f"{layer}.lora_down.weight": down, f"{layer}.lora_up.weight": up} | others, path := tmp_path / "a.sft")
    student = make_training("wan", init=str(path), method="flash", rank=None).net.export()
    assert close(student[f"{layer}.lora_B.weight"] @ student[f"{layer}.lora_A.weight"], up @ down, 1e-5)
    assert "left out 2 changes to biases and whole weights" in caplog.text
    save_file(others, path)
    with pytest.raises(FewStepError, match="holds no LoRA to go on from"):
        make_training("wan", init=str(path), method="flash")


@pytest.mark.parametrize("adversarial", [0, 1])
def test_captioned_pictures_are_announced_as_what_they_are_used_for(
    adversarial, make_training, tmp_path, caplog, monkeypatch
):
    encoded, encode = [], tiny.Vae.encode
    monkeypatch.setattr(tiny.Vae, "encode", lambda *args: encoded.append(args) or encode(*args))
    training = make_training("sd3", data=str(write_clean(tmp_path / "set")), adversarial=adversarial)
    assert ("data: images" if adversarial else "data: the captions alone") in caplog.text
    assert (len(encoded), training.batches(0).latents is not None) == (3 * adversarial, bool(adversarial))


def trained_captions(training):
    return {training.data.dataset.caption(number) for number in training.data.order.items_read(1000)}


@pytest.mark.parametrize("layout", ["20_my bags", "many prompts", "validation inside data", "validation is data"])
def test_prompts_are_called_held_out_only_if_they_are(layout, make_training, tmp_path):
    (data := tmp_path / "data").mkdir()
    keys = {"data": str(data), "steps": 5, "report_samples": 4}
    if layout == "20_my bags":
        write_clean(data / layout)
    else:
        (data / "a.txt").write_text("\n".join(f"prompt {n}" for n in range(60 if layout == "many prompts" else 3)))
    if layout == "validation inside data":
        (data / "held.txt").write_text("held 1\nheld 2")
        keys["validation"] = str(data / "held.txt")
    elif layout == "validation is data":
        keys["validation"] = str(data)
    training = make_training("sd3", **keys)
    prompts = training.data.prompts
    is_new = trained_captions(training).isdisjoint(map(prompts.dataset.caption, prompts.judged))
    assert is_new == prompts.are_held_out == (layout in ("many prompts", "validation inside data"))


def test_the_prompts_that_train_steer_and_judge_are_three_sets_at_every_size(make_training, tmp_path):
    (tmp_path / "many.txt").write_text("\n".join(f"prompt {number}" for number in range(90)))
    training = make_training("sd3", data=str(tmp_path / "many.txt"), sizes=["32x48", "48x32"], resolution=None)
    caption = training.data.dataset.caption
    sets = (
        trained_captions(training),
        {caption(number) for batch in training.data.validation for number in batch},
        set(map(caption, training.data.prompts.judged)),
    )
    assert list(map(len, sets)) == [75, 5, 10] and len(set.union(*sets)) == 90


def test_only_what_the_run_reads_is_encoded(make_training, tmp_path, monkeypatch):
    (tmp_path / "many.txt").write_text("\n".join(f"prompt {number}" for number in range(500)))
    encoded, encode = [], tiny.Clip.encode_from_tokens
    monkeypatch.setattr(tiny.Clip, "encode_from_tokens", lambda *args: encoded.append(repr(args)) or encode(*args))
    keys = {"steps": 3, "report_samples": 0, "teacher_steps": 2, "sizes": ["32x48", "48x32"], "resolution": None}
    training = make_training("sd3", data=str(tmp_path / "many.txt"), **keys)
    assert all(training.trainer.update() for _ in range(3))
    # Three updates replay one batch of two. The rest are for previews and for validation.
    assert 2 + 12 <= sum("'prompt'" in each for each in encoded) <= 2 + 4 + 16 + 1
    assert sum("'prompt'" not in each for each in encoded) <= 6


def test_the_dry_runs_time_is_the_runs_within_tenfold(tmp_path, caplog, monkeypatch):
    """Both go by this process's CPU time, which other work on the machine does not change."""
    monkeypatch.setattr(time, "perf_counter", time.process_time)
    keys = LIGHT | {"output": str(tmp_path), "save_every": 100, "gradient_checkpointing": False}
    dry_run(build_config(keys | {"steps": 2000}))
    times = (re.search(pattern, caplog.text)[1].split(":") for pattern in (r"(\S+) at most", r"starting (\S+),"))
    total, starting = (3600 * int(h) + 60 * int(m) + int(s) for h, m, s in times)
    started = time.process_time()
    train(build_config(keys | {"steps": 20}))
    assert 0.1 < (total - starting) / 100 / (time.process_time() - started) < 10
