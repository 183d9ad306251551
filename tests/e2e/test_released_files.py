"""Files that earlier releases wrote stay usable. Never rewrite these fixtures: add others for the next format."""

import lzma
import shutil

import pytest
import torch
from comfy_extras.nodes_model_advanced import ModelSamplingDiscrete
from fewstep.files import read_tensors
from fewstep.host.builtin import demo
from fewstep.host.sampling.adapters import apply_adapter
from fewstep.host.sampling.own_samplers import plan_for_adapter, run_sampler
from fewstep.run import run
from fewstep.run.storage.migration import migrated_state
from fewstep.run.storage.moving import recorded_settings
from fewstep.training.config_file import build_config
from fewstep.training.trainer import Trainer
from harness import ROOT
from quick_runs import QUICK
from support import close

FIXTURES = ROOT / "tests/fixtures"


@pytest.mark.parametrize("steps", [1, 4])
@pytest.mark.parametrize("method", ["shortcut", "flash"])
@pytest.mark.parametrize("version", [1, 2, 3])
def test_an_old_adapter_samples_what_it_did(version, method, steps):
    """The files of formats 2 and 3 have an epsilon model's placement, so the demo is read as one."""
    base = demo.load_demo() if version == 1 else ModelSamplingDiscrete().patch(demo.load_demo(), "eps", False)[0]
    clip = demo.DemoClip()
    positive = clip.encode_from_tokens_scheduled(clip.tokenize("sneaker"))

    def sample(strength):
        model = apply_adapter(base, FIXTURES / f"{method}_format_{version}.safetensors", strength, method)
        latent = {"samples": torch.zeros(2, 4, 14, 14)}
        return run_sampler(model, plan_for_adapter(model, steps), positive, latent, 7)["samples"]

    released = read_tensors(FIXTURES / f"latents_format_{version}.safetensors")[f"{method}/{steps}"]
    assert close(sample(1.0), released, 1e-4)
    assert not close(sample(0.0), released, 0.002)


def resume(folder, settings, monkeypatch):
    """Finishes the run, and checks that it started from every saved tensor. Returns the state before and after."""
    saved, states, update = read_tensors(folder / "state.safetensors"), [], Trainer.update

    def recording_update(self):
        states.append({name: value.detach().cpu().clone() for name, value in self.state_dict().items()})
        return update(self)

    monkeypatch.setattr(Trainer, "update", recording_update)
    monkeypatch.setattr(run, "finish", lambda *_: None)
    assert run.train(build_config(settings | {"output": str(folder)}))
    if "corrections/values" not in saved:
        assert not states[0].pop("corrections/values", torch.zeros(1)).any()
    # Format 3 steered by other values, and goes on from its last good weights.
    learnt = {name: value for name, value in saved.items() if not name.startswith(("history/", "course/", "outputs"))}
    learnt |= {name.removeprefix("kept/"): learnt.pop(name) for name in saved if name.startswith("kept/")}
    assert {name for name in states[0] if not name.startswith("controller/")} == learnt.keys()
    assert all(torch.equal(states[0][name], value) for name, value in learnt.items())
    resumed = read_tensors(folder / "state.safetensors")
    assert learnt.keys() <= resumed.keys()
    assert torch.equal(resumed["history/distil"][: int(saved["step"])], saved["history/distil"])
    return saved, resumed


def test_a_format_1_flash_run_resumes(tmp_path, monkeypatch):
    shutil.copy(FIXTURES / "run_format_1.safetensors", tmp_path / "state.safetensors")
    settings = {"method": "flash", "rank": 1, "ema": 0.5, "lr": 1e-6, "adversarial": 0, "dmd": 0}
    saved, resumed = resume(tmp_path, QUICK | settings, monkeypatch)
    assert (int(saved["step"]), int(resumed["step"])) == (2, 4)


def test_a_format_1_shortcut_run_resumes_with_its_critic_and_discriminator(tmp_path, monkeypatch):
    """The fixture's matrices were cut to powers of two after the run, so that it compresses."""
    packed = (FIXTURES / "shortcut_run_format_1.safetensors.xz").read_bytes()
    (tmp_path / "state.safetensors").write_bytes(lzma.decompress(packed))
    settings = {key: QUICK[key] for key in ("method", "model", "data", "report_samples", "device")}
    settings |= {"steps": 4, "batch_size": 4, "rank": 1, "lora_layers": "attention"}
    saved, resumed = resume(tmp_path, settings, monkeypatch)
    assert (int(saved["step"]), int(resumed["step"])) == (3, 4)
    for network in ("student", "critic", "discriminator"):
        assert any(saved[name].any() for name in saved if name.startswith(f"optimizer/{network}"))
        assert any(not torch.equal(saved[name], resumed[name]) for name in saved if name.startswith(network))


FORMAT_2 = {"model": "demo", "batch_size": 2, "rank": 1, "lora_layers": "attention", "teacher_steps": 3}
FORMAT_2 |= {"report_samples": 0, "preview_every": 0, "device": "cpu"}


def test_a_format_2_shortcut_run_resumes(tmp_path, monkeypatch):
    packed = (FIXTURES / "shortcut_run_format_2.safetensors.xz").read_bytes()
    (tmp_path / "state.safetensors").write_bytes(lzma.decompress(packed))
    saved, resumed = resume(tmp_path, FORMAT_2 | {"method": "shortcut", "steps": 4}, monkeypatch)
    assert (int(saved["step"]), int(resumed["step"])) == (3, 4)


def test_a_finished_format_2_flash_run_keeps_its_adapter_report_and_card_and_goes_on(tmp_path, monkeypatch):
    shutil.copytree(FIXTURES / "finished_run_format_2", tmp_path, dirs_exist_ok=True)
    for name in ("report.html", "comparison.png", "README.md"):
        (tmp_path / name).write_text("as it was")
    adapter = (tmp_path / "adapter.safetensors").read_bytes()
    settings = FORMAT_2 | {"method": "flash", "adversarial": 0, "dmd": 0, "rollout_reuse": 3}
    assert run.train(build_config(settings | {"steps": 2, "output": str(tmp_path)}))
    assert (tmp_path / "adapter.safetensors").read_bytes() == adapter
    resume(tmp_path, settings | {"steps": 3}, monkeypatch)
    assert (tmp_path / "snapshots/result_0000002.safetensors").read_bytes() == adapter
    for name in ("snapshots/result_0000002.html", "README.md"):
        assert (tmp_path / name).read_text() == "as it was"
    assert (tmp_path / "adapter.safetensors").read_bytes() != adapter


def test_a_format_3_shortcut_run_resumes_with_its_corrections(tmp_path, monkeypatch):
    """It was finding its own rate. Its large matrices were rounded after the run, so that it compresses."""
    packed = (FIXTURES / "shortcut_run_format_3.safetensors.xz").read_bytes()
    (tmp_path / "state.safetensors").write_bytes(lzma.decompress(packed))
    saved, resumed = resume(tmp_path, FORMAT_2 | {"method": "shortcut", "steps": 4, "dmd": 0}, monkeypatch)
    assert (int(saved["step"]), int(resumed["step"])) == (3, 4)
    assert saved["corrections/values"].any()


def test_a_finished_format_3_run_of_a_graph_keeps_its_adapter_and_goes_on_from_its_folder(tmp_path, monkeypatch):
    shutil.copytree(FIXTURES / "finished_run_format_3", tmp_path, dirs_exist_ok=True)
    adapter = (tmp_path / "adapter.safetensors").read_bytes()
    saved, resumed = resume(tmp_path, recorded_settings(tmp_path) | {"steps": 4, "device": "cpu"}, monkeypatch)
    assert (int(saved["step"]), int(resumed["step"])) == (3, 4)
    assert (tmp_path / "snapshots/result_0000003.safetensors").read_bytes() == adapter


def test_a_format_3_run_for_two_steps_drops_the_corrections_of_the_one_step_that_it_also_learnt():
    values = torch.arange(6.0)
    names = ("corrections/values", "kept/corrections/values", "optimizer/corrections.0/0/exp_avg")
    state = migrated_state({"step": torch.tensor(3)} | dict.fromkeys(names, values), {names[0]: torch.zeros(4)}, False)
    assert all(torch.equal(state[name], values[2:]) for name in names)
