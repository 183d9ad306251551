"""The headless trainer as people run it, stop it and break it."""

import random
import re
import signal
import subprocess
from pathlib import Path

import comfy.sd
import pytest
import tiny
import torch
import transformers
from data_folders import write_clean
from fewstep import files
from fewstep.cli.main import build_parser
from fewstep.cli.sample import sample
from fewstep.errors import FewStepError
from fewstep.evaluation import report
from fewstep.files import read_tensors
from fewstep.host.builtin import demo
from fewstep.host.sampling.adapters import apply_adapter
from fewstep.run import finish, run
from fewstep.run.storage.folder import RunFolder
from fewstep.training import trainer
from fewstep.training.config_file import build_config
from fewstep.training.objectives.distillation import Distillation
from harness import COMFYUI, run_trainer, trainer_command, wait_until
from PIL import Image
from quick_runs import QUICK, saved_step, write_config
from safetensors.torch import save_file
from support import close, exported, jumble, stock_sample, through_nodes
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

SLOW = pytest.mark.slow
# None unsets a key of QUICK that the recipe has no use for.
NO_REALISM = {"adversarial": None, "dmd": None}
NO_TEACHER = NO_REALISM | {"teacher_steps": None, "rollout_reuse": None}


@pytest.fixture(autouse=True)
def one_column(monkeypatch):
    monkeypatch.setattr(finish, "SHOWN", 1)


def train(output, **settings):
    return run.train(build_config(QUICK | {"output": str(output), "preview_every": 0} | settings))


def start(config):
    return subprocess.Popen(trainer_command(config), stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)


def same_files(first, second):
    return all(
        (first / name).read_bytes() == (second / name).read_bytes()
        for name in ("state.safetensors", "adapter.safetensors")
    )


@pytest.mark.slow
def test_a_windows_console_is_told_of_a_folder_that_it_cannot_spell(tmp_path, monkeypatch):
    monkeypatch.setenv("PYTHONIOENCODING", "cp1252")
    result = run_trainer(write_config(tmp_path / "猫", steps=1))
    assert result.returncode == 0 and "Traceback" not in result.stderr
    assert re.search(r"Adapter: .*\\u732b", result.stdout)


@pytest.mark.slow
@pytest.mark.parametrize("method", ["shortcut", "flash"])
def test_a_run_that_is_killed_and_stopped_ends_bit_identical(method, tmp_path):
    settings = {"method": method, "steps": 30, "ema": 0.9, "accumulation": 2, "batch_size": 2, "save_every": 2}
    unbroken, broken = tmp_path / "unbroken", tmp_path / "broken"
    assert run_trainer(write_config(unbroken, **settings)).returncode == 0
    config, chance = write_config(broken, **settings), random.Random(method)
    for number in (signal.SIGKILL, signal.SIGKILL, signal.SIGTERM if method == "flash" else signal.SIGINT):
        target, process = saved_step(broken) + chance.randint(1, 4), start(config)
        wait_until(lambda: saved_step(broken) >= target)  # noqa: B023
        with pytest.raises(subprocess.TimeoutExpired):
            process.wait(chance.uniform(0, 0.2))
        process.send_signal(number)
        assert process.wait() == (-9 if number == signal.SIGKILL else 130)
    assert f"Resuming at step {saved_step(broken)}," in run_trainer(config).stdout
    assert same_files(broken, unbroken)


@pytest.mark.parametrize(
    "settings",
    [
        {"targets": "paper", "ema": 0.9, "optimizer": "adamw", **NO_REALISM},
        pytest.param({"method": "flash", "targets": "paper", "critic": "student", "balance": False}, marks=SLOW),
        {"from_scratch": True, "guidance": 2, "ema": 0.9, **NO_TEACHER},
        pytest.param({"method": "flow", **NO_TEACHER}, marks=SLOW),
        pytest.param({"optimizer": "adamw8bit", "rank": 32}, marks=SLOW),
    ],
    ids=["shortcut-paper", "flash-paper", "from-scratch", "flow", "8-bit"],
)
@pytest.mark.usefixtures("unreported")
def test_a_stop_saves_between_saves_and_resumes_exactly(settings, tmp_path, monkeypatch):
    settings = settings | {"data": str(write_clean(tmp_path / "data", demo.CLASSES)), "save_every": 100}
    assert train(tmp_path / "unbroken", **settings)
    update = trainer.Trainer.update

    def update_with_ctrl_c(self):
        if self.step == 1:
            signal.raise_signal(signal.SIGINT)
        return update(self)

    monkeypatch.setattr(trainer.Trainer, "update", update_with_ctrl_c)
    assert not train(tmp_path / "broken", **settings)
    assert saved_step(tmp_path / "broken") == 2
    assert train(tmp_path / "broken", **settings)
    assert same_files(tmp_path / "broken", tmp_path / "unbroken")


@pytest.mark.parametrize("settings", [{"from_scratch": True}, {"method": "flow"}], ids=["from-scratch", "flow"])
def test_a_run_with_no_teacher_is_shown_and_reported_at_the_guidance_that_it_learns(settings, tmp_path):
    settings = settings | NO_TEACHER | {"data": str(write_clean(tmp_path / "data", demo.CLASSES)), "steps": 1}
    train(tmp_path / "run", **settings)
    folder = RunFolder(tmp_path / "run")
    assert folder.state().verdict.startswith("Trained.")
    assert re.search(r"Guidance</\w+>\s*<\w+>1<", folder.report.read_text("utf-8"))


def test_a_model_trained_from_scratch_loads_as_a_model_and_as_an_adapter(tmp_path):
    train(tmp_path / "run", from_scratch=True, data=str(write_clean(tmp_path / "data", demo.CLASSES)), **NO_TEACHER)
    adapter, model = (str(tmp_path / "run" / name) for name in ("adapter.safetensors", "model.safetensors"))
    for base in ("demo", model):
        words = ["--model", base, "--adapter", adapter, "--prompt", "bag", "--steps", "1", "--output", str(tmp_path)]
        sample(build_parser().parse_args(["sample", *words]))
    assert Image.open(tmp_path / "00000.png").tobytes() == Image.open(tmp_path / "00001.png").tobytes()


@pytest.mark.usefixtures("unreported")
def test_a_changed_run_is_refused_with_the_difference(tmp_path):
    output, other_prompts, other_model = tmp_path / "run", tmp_path / "prompts.txt", tmp_path / "other.safetensors"
    train(output, lr=0.001)
    before = (output / "state.safetensors").read_bytes()
    other_prompts.write_text("bag")
    weights = read_tensors(demo.WEIGHTS)
    weights["final_layer.linear.bias"][0] += 0.01
    save_file(weights, other_model, files.read_metadata(demo.WEIGHTS))
    changes = {
        "lr was 0.001 and is now 0.002": {"lr": 0.002},
        "trained on other prompts": {"data": str(other_prompts)},
        "trained on another model": {"model": str(other_model)},
    }
    for message, change in changes.items():
        with pytest.raises(FewStepError, match=message):
            train(output, **{"lr": 0.001} | change)
    with RunFolder(output).claimed(), pytest.raises(FewStepError, match="Another run is training"):
        train(output, lr=0.001)
    assert train(output, lr=0.001, save_every=50)
    assert (output / "state.safetensors").read_bytes() == before
    for save in output.glob("state*.safetensors"):
        save.unlink()
    with pytest.raises(FewStepError, match="holds an adapter but no run"):
        train(output)


@pytest.mark.parametrize(
    "failure", ["disk is full", "NaN or infinite, from step 3", "(?s)Out of memory.*a resolution below 112"]
)
@pytest.mark.usefixtures("unreported")
def test_a_failure_is_explained_and_leaves_the_last_good_save(failure, tmp_path, monkeypatch):
    backward = Distillation.backward

    def write_half(path, content):
        path.write_text("half")
        raise OSError(28, "No space left on device")

    def failing(self, step, *more):
        losses = backward(self, step, *more)
        if step == 2 and "disk" in failure:
            monkeypatch.setattr(Path, "write_bytes", write_half)
        elif step >= 2 and "NaN" in failure:
            next(iter(self.net.trainable("student").values())).grad[0] = torch.nan
        elif step == 2:
            torch.empty(2**60, dtype=torch.uint8)
        return losses

    monkeypatch.setattr(Distillation, "backward", failing)
    with pytest.raises(FewStepError, match=failure):
        train(tmp_path, steps=5)
    assert saved_step(tmp_path) == 2
    state = read_tensors(tmp_path / "state.safetensors")
    assert all(value.isfinite().all() for name, value in state.items() if not name.startswith("controller/"))
    assert not list(tmp_path.glob("*.partial"))
    monkeypatch.undo()
    assert train(tmp_path, steps=5)


def test_a_dry_run_estimates_checks_all_captions_and_saves_nothing(tmp_path, caplog):
    settings = QUICK | {"output": str(tmp_path / "run")}
    run.dry_run(build_config(settings))
    assert all(
        part in caplog.text
        for part in ("4 steps", "Estimated time: ", "validation 0:", "reports 0:", "Disk: ", "Memory: ")
    )
    (tmp_path / "prompts.txt").write_text("\n".join([*demo.CLASSES, "zebra"]))
    with pytest.raises(FewStepError, match="does not know 'zebra'"):
        run.dry_run(build_config(settings | {"data": str(tmp_path / "prompts.txt")}))
    assert not (tmp_path / "run").exists()


def test_there_is_one_copy_of_the_base(make_training):
    training = make_training("sd3", dmd=1, ema=0.9)
    frozen = [weight for name, weight in training.net.model.named_parameters() if "lora_" not in name]
    assert sum(map(torch.numel, frozen)) == sum(map(torch.numel, tiny.build("sd3").model.parameters()))
    assert not any(weight.requires_grad for weight in frozen)


def test_checkpointing_changes_no_gradient_of_any_role(make_training):
    gradients = []
    for checkpointing in (False, True):
        training = make_training("flux", method="flash", adversarial=1, dmd=1, gradient_checkpointing=checkpointing)
        jumble(training)
        training.trainer.update()
        gradients.append(training.trainer.gradients)
    assert all(close(gradients[1][name], gradients[0][name], 1e-4) for name in ("student", "critic", "discriminator"))


def test_rounding_noise_draws_a_flat_curve_and_a_real_change_fills_the_plot():
    assert report._curve([(1, 2.0), (2, 2.0000002)])["line"] == "0.0,100.0 300.0,100.0"
    assert report._curve([(1, 2.0), (2, 1.0)])["line"] == "0.0,0.0 300.0,100.0"


def write_clip_model(folder):
    small = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 1}
    transformers.CLIPModel(transformers.CLIPConfig(text_config=small, vision_config=small)).save_pretrained(folder)
    tokenizer = transformers.CLIPTokenizer.from_pretrained(COMFYUI / "comfy/sd1_tokenizer")
    transformers.CLIPProcessor(transformers.CLIPImageProcessor(), tokenizer).save_pretrained(folder)
    return str(folder)


@pytest.mark.usefixtures("open_training")
def test_the_logs_previews_and_report(tmp_path):
    (tmp_path / "data").mkdir()
    (tmp_path / "data/notes.xyz").write_text("stray")
    (tmp_path / "data/prompts.txt").write_text("<script>alert(1)</script> {{ 7 * 7 }}")
    settings = {
        "model": str(tiny.write_stand_in("sd3", tmp_path)),
        "resolution": 32,
        "check_teacher": False,
        "preview_every": 2,
        "report_samples": 8,
        "clip_model": write_clip_model(tmp_path / "clip"),
    }
    train(tmp_path / "run", data=str(tmp_path / "data"), **settings)
    page = (tmp_path / "run/report.html").read_text()
    assert "&lt;script&gt;alert(1)&lt;/script&gt; {{ 7 * 7 }}" in page
    assert not any(part in page for part in ("<script", "http", "nan<"))
    assert all(
        part in page
        for part in (
            "<th>KID",
            "<th>Likeness",
            "Skipped (1)",
            "<th>CLIP score",
            "Adapter, 4 steps",
            "<polyline",
            "data:image/png",
        )
    )
    assert sorted(int(path.stem) for path in (tmp_path / "run/previews").iterdir()) == [0, 2, 4]
    board = EventAccumulator(str(tmp_path / "run/tensorboard")).Reload()
    assert [event.step for event in board.Scalars("distil")] == [1, 2, 3, 4]


def test_files_that_cannot_be_trained_on_are_refused_before_any_work(tmp_path):
    weights = tiny.build("sd3", num_blocks=1).model.diffusion_model.state_dict()
    save_file(weights, tmp_path / "bare.safetensors")
    save_file({"lora.weight": torch.ones(1)}, tmp_path / "lora.safetensors")
    for name in ("a.gguf", "a.ckpt", "cut.safetensors"):
        (tmp_path / name).write_bytes((tmp_path / "bare.safetensors").read_bytes()[:-9])
    messages = {
        "a.gguf": "is not a GGUF file|Install .*ComfyUI-GGUF",
        "a.ckpt": "Pickled formats are never opened",
        "cut.safetensors": "is truncated",
        "lora.safetensors": "is a LoRA",
        "bare.safetensors": "vae: the teacher has none",
        "absent.safetensors": "is not a file",
    }
    for name, message in messages.items():
        with pytest.raises(FewStepError, match=message):
            train(tmp_path / "run", model=str(tmp_path / name))


def test_an_adapter_works_on_a_scaled_fp8_copy_of_its_base(tmp_path, make_training, monkeypatch):
    monkeypatch.setitem(tiny.MODELS, "sd3", ("SD3", tiny.SD3 | {"num_blocks": 1}))
    training = make_training("sd3", for_steps=1)
    jumble(training)
    base, path, shape = tiny.build("sd3"), exported(training, tmp_path), (1, 16, 8, 8)
    weights = {"scaled_fp8": torch.zeros(0, dtype=torch.float8_e4m3fn)}
    for name, weight in base.model.diffusion_model.state_dict().items():
        if weight.ndim == 2:
            weights[name.removesuffix("weight") + "scale_weight"] = scale = weight.abs().max() / 400
            weight = (weight / scale).to(torch.float8_e4m3fn)
        weights[name] = weight
    save_file(weights, tmp_path / "scaled.safetensors")
    scaled = comfy.sd.load_diffusion_model(str(tmp_path / "scaled.safetensors"))
    expected, result = (through_nodes(apply_adapter(model, path, 1, "shortcut"), shape, 1) for model in (base, scaled))
    assert (result - expected).norm() < 0.5 * (stock_sample(base, shape, 1) - expected).norm()
