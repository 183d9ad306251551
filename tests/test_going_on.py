"""A run can always go on, always has an adapter, and never passes off a bad one."""

import json
import random
import signal
import threading
from pathlib import Path

import folder_paths
import pytest
import tiny
import torch
import transformers
from fewstep import files
from fewstep.adapter_file import read_adapter_info, write_adapter
from fewstep.errors import FewStepError
from fewstep.evaluation import metrics
from fewstep.files import read_tensors
from fewstep.host.models import demo
from fewstep.host.sampling.adapters import adapter_names, adapter_path, apply_adapter
from fewstep.host.training import plan, run, trial, validation
from fewstep.samplers.placement import Placement
from fewstep.training.config_file import build_config
from fewstep.training.divergence import diverged_at
from fewstep.training.low_rank import load_weights
from fewstep.training.objectives.distillation import Distillation
from fewstep.training.saves import find_save
from fewstep.training.trainer import Trainer
from quick_runs import QUICK, saved_step
from safetensors.torch import save_file
from support import close, jumble

LIGHT = QUICK | {"adversarial": 0, "dmd": 0, "perceptual": 0, "batch_size": 2, "check_teacher": False}


@pytest.fixture(autouse=True)
def small_comparison(monkeypatch):
    """At its usual size it takes most of a short run's time."""
    monkeypatch.setattr(validation, "TEACHER_STEPS", 6)
    monkeypatch.setattr(validation, "COLUMNS", 1)


def train(output, **settings):
    return run.train(build_config(LIGHT | {"output": str(output)} | settings))


def snapshots(output):
    return sorted(path.stem.removeprefix("step_").lstrip("0") for path in (output / "snapshots").iterdir())


def before_update(monkeypatch, act):
    update = Trainer.update
    monkeypatch.setattr(Trainer, "update", lambda self: (act(self), update(self))[1])


def test_a_stopped_run_has_a_snapshot_that_the_loaders_list(tmp_path, monkeypatch):
    monkeypatch.setattr(folder_paths, "output_directory", str(tmp_path))
    before_update(monkeypatch, lambda trainer: trainer.step == 6 and signal.raise_signal(signal.SIGINT))
    assert not train(output := tmp_path / "fewstep/night", steps=12)
    assert snapshots(output) == ["3", "6", "7"]
    assert (name := "snapshots/night/step_0000007.safetensors") in adapter_names()
    assert apply_adapter(demo.load_demo(), adapter_path(name), 1, "shortcut").patches
    assert train(output, steps=12)
    assert snapshots(output) == ["12", "3", "6", "9"]
    with pytest.raises(FewStepError, match="choose a newer one"):
        adapter_path(name)


def test_a_finished_run_goes_on_in_its_last_phase_and_keeps_its_result(tmp_path):
    train(tmp_path, steps=2, dmd=[0, 0, 0, 1])
    first = (tmp_path / "adapter.safetensors").read_bytes()
    assert train(tmp_path, steps=6, dmd=[0, 0, 0, 1], batch_size=8)
    assert read_tensors(tmp_path / "state.safetensors")["history/dmd"][0, 0] == 3
    assert (tmp_path / "snapshots/earlier_result.safetensors").read_bytes() == first
    assert (tmp_path / "adapter.safetensors").read_bytes() != first
    with pytest.raises(FewStepError, match="already at step 6"):
        train(tmp_path, steps=5, dmd=[0, 0, 0, 1])


def test_every_cure_for_a_lack_of_memory_resumes(tmp_path, monkeypatch):
    monkeypatch.setattr("fewstep.host.models.loading.ModelFiles.find", lambda *_: tiny.Files("sd3"))
    settings = {"steps": 1, "rank": 16, "resolution": 64, "precision": "fp32", "ema": 0.5, "dmd": 1}
    train(tmp_path, **settings)
    cures = {"batch_size": 1, "accumulation": 2, "fp8_base": True, "precision": "bf16", "rank": 8}
    assert train(tmp_path, **settings | cures | {"steps": 2, "resolution": None, "sizes": ["32x32", "32x48"]})
    assert saved_step(tmp_path) == 2
    (tmp_path / "other.txt").write_text("bag")
    with pytest.raises(FewStepError, match="contents: was"):
        train(tmp_path, **settings | {"steps": 3, "data": str(tmp_path / "other.txt")})


def test_a_changed_default_is_kept_and_a_removed_key_is_not(tmp_path, monkeypatch):
    train(tmp_path, steps=1, momentum=0.5)
    defaults = plan.family_defaults
    monkeypatch.setattr(plan, "family_defaults", lambda *given: defaults(*given) | {"huber": 1})
    assert train(tmp_path, steps=2, momentum=0.5).objective.huber == 0.05
    with pytest.raises(FewStepError, match="momentum: was 0.5, is now 0.8 because it was removed"):
        train(tmp_path, steps=2)


def test_hours_become_steps_once(tmp_path, monkeypatch):
    monkeypatch.setattr(trial, "seconds_per_update", lambda _: 1200)
    assert train(tmp_path, steps=None, hours=1).steps == 3
    monkeypatch.setattr(trial, "seconds_per_update", lambda _: 1)
    assert [train(tmp_path, steps=None, hours=hours).steps for hours in (1, 2)] == [3, 6]
    with pytest.raises(FewStepError, match="Keep one"):
        train(tmp_path, hours=1)


@pytest.mark.parametrize("rank", [2, 4, 6])
def test_another_rank_keeps_the_nearest_product(rank):
    torch.manual_seed(rank)
    down, up = torch.randn(4, 3, 2, 2), torch.randn(9, 4, 1, 1)
    weights = {"a.lora_A.weight": torch.randn(rank, 3, 2, 2), "a.lora_B.weight": torch.randn(9, rank, 1, 1)}
    load_weights(weights, dict(zip(weights, (down, up), strict=True)))
    u, values, v = torch.linalg.svd(up.flatten(1) @ down.flatten(1), full_matrices=False)
    new_down, new_up = (half.flatten(1) for half in weights.values())
    assert close(new_up @ new_down, (u * values)[:, :rank] @ v[:rank], 1e-4)
    assert new_down.any(1).all()


def test_init_takes_our_adapter_with_its_rank_and_placement(make_training, tmp_path):
    first = make_training("sd15", rank=6)
    jumble(first)
    (tmp_path / "first").mkdir()
    path = first.export(tmp_path / "first")
    second = make_training("sd15", init=str(path), rank=None)
    assert second.net.placement == first.net.placement != Placement()
    assert all(close(value, first.net.export()[name], 1e-3) for name, value in second.net.export().items())
    with pytest.raises(FewStepError, match="placement: fitted"):
        make_training("sd15", init=str(path), placement="even")
    with pytest.raises(FewStepError, match="only method shortcut"):
        make_training("sd15", init=str(path), method="flash")
    info = read_adapter_info(path).model_copy(update={"placement": Placement()})
    write_adapter(path, read_tensors(path), info)
    assert make_training("sd15", init=str(path)).net.placement == Placement()


def test_init_takes_another_trainers_lora_as_comfyui_applies_it(make_training, tmp_path):
    """In diffusers' keys, whose q and v are parts of one layer here."""
    model, key = tiny.build("sd3"), "diffusion_model.joint_blocks.0.x_block.attn.qkv"
    before = model.model.state_dict()[f"{key}.weight"].clone()
    lora, width = {}, before.shape[1]
    for part in "qv":
        name = f"transformer.transformer_blocks.0.attn.to_{part}"
        lora |= {f"{name}.lora_A.weight": torch.randn(2, width) / 9, f"{name}.lora_B.weight": torch.randn(width, 2) / 9}
        lora[f"{name}.alpha"] = torch.tensor(1.0)
    save_file(lora, path := tmp_path / "lcm.safetensors")
    patched = apply_adapter(model, path, 1, "flash")
    patched.patch_weight_to_device(f"{key}.weight")
    expected = patched.model.state_dict()[f"{key}.weight"] - before
    patched.unpatch_model()
    student = make_training("sd3", method="flash", init=str(path), rank=4).net.export()
    assert close(student[f"{key}.lora_B.weight"] @ student[f"{key}.lora_A.weight"], expected, 1e-3)


def test_a_diverged_run_says_so_and_goes_on_from_its_last_good_save(tmp_path, monkeypatch):
    with pytest.raises(FewStepError, match="diverged.*It left no adapter"):
        train(tmp_path / "hot", steps=10, lr=0.5, save_every=100)
    assert not (tmp_path / "hot/adapter.safetensors").exists()

    def ruin(trainer):
        if trainer.step == 4:
            trainer.config = trainer.config.model_copy(update={"lr": 1.0})

    before_update(monkeypatch, ruin)
    with pytest.raises(FewStepError, match="diverged near step 6.*last good adapter is .*step_0000003"):
        train(tmp_path / "late", steps=12)
    assert saved_step(tmp_path / "late") == 4
    monkeypatch.undo()
    assert train(tmp_path / "late", steps=12, lr=0.001)


@pytest.mark.parametrize("seed", range(10))
def test_a_loss_that_swings_is_healthy_and_a_lasting_rise_is_not(seed):
    chance = random.Random(seed)
    curve = [(step, 0.01 * 25 ** chance.random()) for step in range(1, 1001)]
    assert not any(diverged_at(curve[:count], True) for count in range(1, 1001))
    assert diverged_at(curve + [(step, 1.5) for step in range(1001, 1021)], False) == 1001


def test_one_nan_gradient_is_skipped(tmp_path, monkeypatch):
    backward = Distillation.backward

    def failing(self, step, *more):
        losses = backward(self, step, *more)
        if step == 1:
            next(iter(self.net.trainable("student").values())).grad[0] = torch.nan
        return losses

    monkeypatch.setattr(Distillation, "backward", failing)
    assert train(tmp_path)
    state = read_tensors(tmp_path / "state.safetensors")
    assert state["history/distil"][:, 0].tolist() == [1, 3, 4]
    assert all(value.isfinite().all() for value in state.values())


def test_a_flipped_bit_anywhere_in_a_save_falls_back_to_the_one_before(tmp_path):
    train(tmp_path)
    path, adapter = tmp_path / "state.safetensors", (tmp_path / "adapter.safetensors").read_bytes()
    sound, chance = path.read_bytes(), random.Random(0)
    for place in [sound.index(b"huber") + 11, *(chance.randrange(len(sound)) for _ in range(10))]:
        path.write_bytes(sound[:place] + bytes([sound[place] ^ 1]) + sound[place + 1 :])
        assert find_save(tmp_path).step == 3
    assert train(tmp_path)
    assert (path.read_bytes(), (tmp_path / "adapter.safetensors").read_bytes()) == (sound, adapter)
    for name in ("state", "state_before"):
        (tmp_path / f"{name}.safetensors").write_bytes(sound[:-9])
    with pytest.raises(FewStepError, match="no sound save.*init"):
        train(tmp_path)


def test_an_error_in_each_write_in_turn_loses_no_update(tmp_path, monkeypatch):
    move, moved, updates, failing = files._move, [], [], [None]

    def full_disk(scratch, path):
        moved.append(path.name)
        if len(moved) == failing[0]:
            raise OSError(28, "No space left on device")
        move(scratch, path)

    monkeypatch.setattr(files, "_move", full_disk)
    before_update(monkeypatch, updates.append)
    train(tmp_path / "sound", steps=2, batch_size=1)
    for number in range(1, len(moved) + 1):
        moved[:], updates[:], failing[0] = [], [], number
        try:
            train(output := tmp_path / str(number), steps=2, batch_size=1)
        except FewStepError:
            assert moved[-1] == "adapter.safetensors"
            train(output, steps=2, batch_size=1)
        assert len(updates) == 2
        assert (output / "adapter.safetensors").read_bytes() == (tmp_path / "sound/adapter.safetensors").read_bytes()


def test_a_file_that_another_program_holds_is_tried_again(tmp_path, monkeypatch):
    replace, refusals = Path.replace, [PermissionError(13, "in use")]

    def held(self, target):
        if refusals:
            raise refusals.pop()
        replace(self, target)

    monkeypatch.setattr(Path, "replace", held)
    with files.replacing(tmp_path / "a") as scratch:
        scratch.write_text("new")
    assert (tmp_path / "a").read_text() == "new"


def test_a_hung_download_costs_nothing_and_the_next_run_scores_and_picks_the_best(tmp_path, monkeypatch):
    released = threading.Event()
    (tmp_path / "unseen.txt").write_text("coat\nbag\nsneaker\ntrouser")
    settings = {"steps": 1, "report_samples": 8, "batch_size": 8, "validation": str(tmp_path / "unseen.txt")}
    settings |= {"init": str(demo.FOLDER / "demo_shortcut.safetensors"), "rank": None, "lr": 1e-9}
    with monkeypatch.context() as patch:
        patch.setattr(metrics, "DOWNLOAD_SECONDS", 0)
        patch.setattr(transformers.AutoModel, "from_pretrained", lambda *_, **__: released.wait())
        assert train(output := tmp_path / "run", **settings)
    released.set()
    assert "did not arrive" in (output / "report.html").read_text()
    good = (output / "adapter.safetensors").read_bytes()

    @torch.no_grad()
    def spoil(trainer):
        for weight in trainer.networks["student"].values():
            weight.mul_(-1.5 if weight.ndim == 2 and len(weight) > weight.shape[1] else 1)

    before_update(monkeypatch, spoil)
    assert train(output, **settings | {"steps": 2})
    assert (output / "adapter.safetensors").read_bytes() == good
    page = (output / "report.html").read_text()
    assert all(part in page for part in ("is the snapshot earlier_result", "of the validation prompts", "At 4 steps"))
    assert json.loads((output / "scores.json").read_text())["complete"]
    train(output, **settings | {"steps": 2, "report_samples": 0})
    assert "Not measured" in (output / "report.html").read_text()
    assert (output / "adapter.safetensors").read_bytes() == good
