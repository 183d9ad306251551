"""A run can always go on, always has an adapter, and never passes off a bad one."""

import json
import random
import re
import shutil
import signal
import threading
from pathlib import Path

import folder_paths
import pytest
import tiny
import torch
import transformers
from built_in import generator_of, pictures, student
from fewstep import files
from fewstep.adapter_file import read_adapter_info, write_adapter
from fewstep.errors import FewStepError
from fewstep.evaluation import metrics
from fewstep.files import read_tensors
from fewstep.host.builtin import demo
from fewstep.host.sampling.adapters import adapter_names, adapter_path, apply_adapter
from fewstep.host.sampling.solvers import EULER
from fewstep.run import costs, finish, run
from fewstep.run.setup import builder, plan
from fewstep.run.storage import saves
from fewstep.run.storage.folder import RunFolder
from fewstep.run.storage.moving import recorded_settings
from fewstep.run.storage.saves import find_save
from fewstep.samplers.placement import Placement
from fewstep.training.config_file import build_config
from fewstep.training.low_rank import load_weights
from fewstep.training.objectives.distillation import Distillation
from fewstep.training.trainer import Trainer
from quick_runs import LIGHT, saved_step
from safetensors.torch import save_file
from support import close, exported, jumble, stock_noise


@pytest.fixture(autouse=True)
def small_comparison(monkeypatch):
    monkeypatch.setattr(finish, "SHOWN", 1)


def train(output, **settings):
    return run.train(build_config(LIGHT | {"output": str(output)} | settings))


def snapshots(output):
    return sorted(path.stem.removeprefix("step_").lstrip("0") for path in output.glob("snapshots/step_*"))


def before_update(monkeypatch, act):
    update = Trainer.update
    monkeypatch.setattr(Trainer, "update", lambda self: (act(self), update(self))[1])


@pytest.mark.usefixtures("unreported")
def test_a_stopped_run_has_a_snapshot_that_the_loaders_list(tmp_path, monkeypatch):
    monkeypatch.setattr(folder_paths, "output_directory", str(tmp_path))
    before_update(monkeypatch, lambda trainer: trainer.step == 6 and signal.raise_signal(signal.SIGINT))
    assert not train(output := tmp_path / "fewstep/night", steps=12)
    assert snapshots(output) == ["3", "6", "7"]
    assert (name := "snapshots/night/step_0000007.safetensors") in adapter_names()
    assert apply_adapter(demo.load_demo(), adapter_path(name), 1, "shortcut").patches
    assert train(output, steps=12)
    assert snapshots(output) == ["3", "6", "9"]
    with pytest.raises(FewStepError, match="choose a newer one"):
        adapter_path(name)


@pytest.mark.usefixtures("unreported")
def test_a_finished_run_goes_on_in_its_last_phase_and_keeps_its_result(tmp_path):
    train(tmp_path, steps=2, dmd=[0, 0, 0, 1])
    first = (tmp_path / "adapter.safetensors").read_bytes()
    assert train(tmp_path, steps=6, dmd=[0, 0, 0, 1], batch_size=8)
    assert read_tensors(tmp_path / "state.safetensors")["history/dmd"][0, 0] == 3
    assert (tmp_path / "snapshots/result_0000002.safetensors").read_bytes() == first
    assert (tmp_path / "adapter.safetensors").read_bytes() != first
    with pytest.raises(FewStepError, match="already at step 6"):
        train(tmp_path, steps=5, dmd=[0, 0, 0, 1])


@pytest.mark.usefixtures("open_training", "unreported")
def test_every_cure_for_a_lack_of_memory_resumes(tmp_path):
    settings = {"steps": 1, "rank": 16, "resolution": 64, "precision": "fp32", "ema": 0.5, "dmd": 1}
    settings["model"] = str(tiny.write_stand_in("sd3", tmp_path))
    train(tmp_path, **settings)
    cures = {"batch_size": 1, "accumulation": 2, "fp8_base": True, "precision": "bf16", "rank": 8}
    assert train(tmp_path, **settings | cures | {"steps": 2, "resolution": None, "sizes": ["32x32", "32x48"]})
    assert saved_step(tmp_path) == 2
    (tmp_path / "other.txt").write_text("bag")
    with pytest.raises(FewStepError, match="trained on other prompts or pictures"):
        train(tmp_path, **settings | {"steps": 3, "data": str(tmp_path / "other.txt")})


@pytest.mark.usefixtures("unreported")
def test_a_changed_default_is_kept_and_a_removed_key_is_not(tmp_path, monkeypatch):
    train(tmp_path, steps=1, weight_decay=0.5)
    defaults = plan._defaults
    monkeypatch.setattr(plan, "_defaults", lambda *given: defaults(*given) | {"huber": 1})
    assert train(tmp_path, steps=2, weight_decay=0.5).objective.huber == 0.05
    with pytest.raises(FewStepError, match="weight_decay was 0.5 and is now 0.0, because the key was removed"):
        train(tmp_path, steps=2)


def test_a_run_keeps_the_values_that_its_preset_had(tmp_path, monkeypatch):
    monkeypatch.setattr("fewstep.training.config_file.PRESETS", tmp_path)
    monkeypatch.setattr(run, "finish", lambda *_: None)
    for steps, decay in ((1, 0.0), (2, 0.01)):
        (tmp_path / "own.yaml").write_text(f"method: shortcut\nweight_decay: {decay}")
        assert train(tmp_path / "run", preset="own", steps=steps).weight_decay == 0
    assert train(tmp_path / "new", preset="own", steps=1).weight_decay == 0.01
    with pytest.raises(FewStepError, match="weight_decay was 0.0 and is now 0.5"):
        train(tmp_path / "run", preset="own", steps=3, weight_decay=0.5)


@pytest.mark.usefixtures("unreported")
def test_hours_become_steps_and_are_timed_again_when_an_update_costs_more(tmp_path, monkeypatch):
    """An image takes a day here, so that all else is lost in the rounding."""
    timed = []

    def seconds(trial):
        timed.append(trial.plan.config.batch_size)
        return 24 * 3600 * timed[-1]

    monkeypatch.setattr(costs, "seconds_per_update", seconds)
    before_update(monkeypatch, lambda trainer: trainer.step == 1 and signal.raise_signal(signal.SIGINT))
    assert not train(tmp_path, steps=None, hours=24 * 18, batch_size=1)
    assert find_save(tmp_path).identity["steps"] == 18
    assert [train(tmp_path, steps=None, hours=24 * days, batch_size=8).steps for days in (18, 18, 27)] == [4, 4, 6]
    assert timed == [1, 8]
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
    path = exported(first, tmp_path / "first")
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


def distance(adapter):
    """In grey levels from the teacher's pictures."""
    generator = generator_of("demo", ["bag", "coat"])
    return (pictures(student(generator, adapter, 4), 4).float() - pictures(generator.solver(EULER, 12), 4)).abs().mean()


@pytest.mark.usefixtures("unreported")
def test_a_rate_that_ruins_the_run_leaves_only_good_adapters_and_its_cure_goes_on_from_them(tmp_path):
    with pytest.raises(FewStepError, match="Training diverged.*Run again with an lr below") as failure:
        train(tmp_path / "run", steps=40, lr=0.15, save_every=2, teacher_steps=12)
    train(tmp_path / "start", steps=1, lr=1e-9)
    start = distance(tmp_path / "start/adapter.safetensors")
    assert max(map(distance, tmp_path.glob("run/snapshots/*"))) <= 1.05 * start
    cure = float(re.search("below ([0-9.]+[0-9])", str(failure.value))[1])
    shutil.copytree(tmp_path / "run", tmp_path / "found")
    for name, lr in (("run", 0.99 * cure), ("found", None)):
        assert train(tmp_path / name, steps=saved_step(tmp_path / name) + 40, lr=lr, teacher_steps=12)
        assert distance(tmp_path / name / "adapter.safetensors") < start


def test_going_back_also_makes_the_critic_forget_the_ruined_student(open_training):
    training = open_training(model="demo", method="flash", dmd=1, perceptual=0, lr=1e-3, steps=40, teacher_steps=2)
    trainer, net, batch = training.trainer, training.net, training.collate([1])
    given = stock_noise(batch.shape), torch.tensor([0.5]), batch.conditions, torch.ones(1)
    trainer.update()
    for role in ("student", "critic"):
        for weight in net.trainable(role).values():
            weight.data += 0.05
    assert not close(net.velocity("critic", *given), net.velocity("teacher", *given), 0.1)
    with pytest.raises(FewStepError, match="back at its last good weights"):
        while not trainer.is_finished:
            trainer.update()
    assert close(net.velocity("critic", *given), net.velocity("teacher", *given), 1e-6)


@pytest.mark.usefixtures("unreported")
def test_a_run_of_a_later_release_is_refused_and_left_as_it_is(tmp_path, monkeypatch):
    with monkeypatch.context() as later:
        later.setattr(saves, "FORMAT_VERSION", saves.FORMAT_VERSION + 1)
        train(tmp_path, steps=1)
    before = RunFolder(tmp_path).save.read_bytes()
    with pytest.raises(FewStepError, match="saved by a newer FewStep"):
        train(tmp_path, steps=2)
    assert RunFolder(tmp_path).save.read_bytes() == before


@pytest.mark.usefixtures("unreported")
def test_a_run_goes_on_whatever_keys_and_tensors_its_release_had(tmp_path, monkeypatch):
    identity, state_dict = builder.identity_of, Trainer.state_dict

    def other_state(self):
        state = state_dict(self) | {"gone/weight": torch.ones(1)}
        return {name: value for name, value in state.items() if not name.startswith("corrections/")}

    with monkeypatch.context() as earlier:
        earlier.setattr(builder, "identity_of", lambda *given: identity(*given) | {"gone": 1})
        earlier.setattr(Trainer, "state_dict", other_state)
        train(tmp_path, steps=1)
    needs = json.loads((tmp_path / "needs.json").read_text())
    needs["settings"]["gone"] = 1
    with (folder := RunFolder(tmp_path)).writing(folder.needs) as scratch:
        scratch.write_text(json.dumps(needs))
    assert run.train(build_config(recorded_settings(tmp_path) | {"steps": 2})) and saved_step(tmp_path) == 2


def test_a_failed_report_keeps_the_adapter_and_running_again_writes_it(tmp_path, monkeypatch, caplog):
    with monkeypatch.context() as broken:
        broken.setattr(finish, "report_page", lambda *_, **__: 1 / 0)
        assert train(tmp_path, steps=1)
    folder, adapter = RunFolder(tmp_path), (tmp_path / "adapter.safetensors").read_bytes()
    assert "its report failed. Run again" in caplog.text and not folder.state().is_scored
    caplog.clear()
    assert train(tmp_path, steps=1)
    assert folder.state().is_scored and folder.adapter.read_bytes() == adapter


def test_a_run_that_ends_worse_than_it_began_says_so_in_its_verdict(tmp_path):
    train(tmp_path, steps=4, lr=0.06)
    assert "ended worse than it had been" in RunFolder(tmp_path).state().verdict
    weights = read_tensors(tmp_path / "adapter.safetensors")
    assert not any(weight.any() for name, weight in weights.items() if "lora_B" in name)


@pytest.mark.usefixtures("unreported")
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
    assert all(value.isfinite().all() for name, value in state.items() if not name.startswith("controller/"))


@pytest.mark.usefixtures("unreported")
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


@pytest.mark.slow
def test_an_error_in_each_write_in_turn_loses_no_update(tmp_path, monkeypatch, caplog):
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
            assert moved[-1] == "adapter.safetensors" or not updates
            train(output, steps=2, batch_size=1)
        assert len(updates) == 2
        assert (output / "adapter.safetensors").read_bytes() == (tmp_path / "sound/adapter.safetensors").read_bytes()
    caplog.clear()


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


@pytest.mark.slow
def test_a_hung_download_costs_nothing_and_the_next_run_scores(tmp_path, monkeypatch):
    def hang(*_, local_files_only=False, **__):
        if not local_files_only:
            released.wait()
        raise OSError

    released = threading.Event()
    (tmp_path / "unseen.txt").write_text("coat\nbag\nsneaker\ntrouser")
    settings = {"steps": 1, "report_samples": 8, "batch_size": 8, "validation": str(tmp_path / "unseen.txt")}
    settings |= {"init": str(demo.FOLDER / "demo_shortcut.safetensors"), "rank": None, "lr": 1e-9}
    with monkeypatch.context() as patch:
        patch.setattr(metrics, "DOWNLOAD_SECONDS", 0)
        patch.setattr(transformers.Dinov2Model, "from_pretrained", hang)
        assert train(output := tmp_path / "run", **settings)
    released.set()
    assert "did not arrive" in (output / "report.html").read_text()
    adapter = (output / "adapter.safetensors").read_bytes()
    assert train(output, **settings)
    assert all(part in (output / "report.html").read_text() for part in ("prompts that training never saw", "<th>Look"))
    assert json.loads((output / "scores.json").read_text())["complete"]
    assert (output / "adapter.safetensors").read_bytes() == adapter
