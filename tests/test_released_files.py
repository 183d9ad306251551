"""Files that release 0.1.0 wrote stay usable. Never rewrite these fixtures: add others for the next format."""

import lzma
import shutil

import pytest
import torch
from fewstep.files import read_tensors
from fewstep.host.models import demo
from fewstep.host.sampling.adapters import apply_adapter
from fewstep.host.sampling.samplers import plan_for_adapter, run_sampler
from fewstep.host.training import run
from fewstep.training.config_file import build_config
from fewstep.training.trainer import Trainer
from harness import ROOT
from quick_runs import QUICK
from support import close

FIXTURES = ROOT / "tests/fixtures"


@pytest.mark.parametrize("steps", [1, 4])
@pytest.mark.parametrize("method", ["shortcut", "flash"])
def test_a_format_1_adapter_samples_what_it_did(method, steps):
    clip = demo.DemoClip()
    positive = clip.encode_from_tokens_scheduled(clip.tokenize("sneaker"))

    def sample(strength):
        model = apply_adapter(demo.load_demo(), FIXTURES / f"{method}_format_1.safetensors", strength, method)
        latent = {"samples": torch.zeros(2, 4, 14, 14)}
        return run_sampler(model, plan_for_adapter(model, steps), positive, latent, 7)["samples"]

    released = read_tensors(FIXTURES / "latents_format_1.safetensors")[f"{method}/{steps}"]
    assert close(sample(1.0), released, 1e-3)
    assert not close(sample(0.0), released, 0.05)


def resume(folder, settings, monkeypatch):
    """Finishes the run, and checks that it started from every saved tensor. Returns the state before and after."""
    saved, states, update = read_tensors(folder / "state.safetensors"), [], Trainer.update

    def recording_update(self):
        states.append({name: value.detach().cpu().clone() for name, value in self.state_dict().items()})
        return update(self)

    monkeypatch.setattr(Trainer, "update", recording_update)
    assert run.train(build_config(settings | {"output": str(folder)}))
    assert states[0].keys() == {name for name in saved if not name.startswith("history/")}
    assert all(torch.equal(value, saved[name]) for name, value in states[0].items())
    resumed = read_tensors(folder / "state.safetensors")
    assert resumed.keys() - {"history/dmd"} == saved.keys()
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
