"""The number of processes changes a run's speed and nothing else."""

import json
import os
import socket
import subprocess
import sys

import pytest
import torch
from fewstep.errors import FewStepError
from fewstep.files import read_tensors
from fewstep.run import run
from fewstep.training import processes
from fewstep.training.config_file import build_config, read_settings
from harness import COMFYUI, ROOT
from quick_runs import saved_step, write_config

RECIPES = {
    "shortcut": {"adversarial": 1, "dmd": 1},
    "flash": {"method": "flash", "adversarial": 1, "dmd": 1},
    "shortcut_paper": {"targets": "paper"},
    "flash_paper": {"method": "flash", "targets": "paper"},
}
SIX_EXACT_STEPS = {"steps": 6, "precision": "fp32"}


def pretend_to_be(monkeypatch, rank, count):
    monkeypatch.setattr(processes, "process_count", lambda: count)
    monkeypatch.setattr(processes.distributed, "get_rank", lambda: rank)
    monkeypatch.setattr(processes.distributed, "all_gather_object", lambda *_: None)


@pytest.mark.parametrize("recipe", RECIPES)
def test_the_shares_of_an_update_add_up_to_its_gradient_and_its_work(make_training, monkeypatch, recipe):
    def share(rank, count):
        with monkeypatch.context() as patch:
            pretend_to_be(patch, rank, count)
            training, rows = make_training("sd3", batch_size=5, device="cpu", **RECIPES[recipe]), []
            velocity = training.net.velocity

            def counted(role, x, *rest):
                rows.append(len(x))
                return velocity(role, x, *rest)

            patch.setattr(training.net, "velocity", counted)
            training.trainer.objective.backward(0, 0.9)
        return torch.cat(list(training.trainer.gradients.values())), sum(rows)

    whole, work = share(0, 1)
    gradients, works = zip(*(share(rank, 2) for rank in range(2)), strict=True)
    assert (sum(gradients) - whole).norm() < 1e-4 * whole.norm()
    assert sum(works) == work
    assert min(works) > 0.2 * work


def test_more_processes_than_images_are_refused(monkeypatch):
    pretend_to_be(monkeypatch, 0, 8)
    with pytest.raises(FewStepError, match="8 processes cannot share an update of 4 images"):
        processes.own_rows(4)


def torchrun(count, *jobs):
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    launcher = ["-m", "torch.distributed.run", f"--nproc-per-node={count}", "--master-addr=127.0.0.1"]
    script = [ROOT / "tests/helpers/watch_processes.py", json.dumps(jobs), "--comfyui", COMFYUI]
    environment = os.environ | {"GLOO_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": "1"}
    environment["PYTHONPATH"] = os.pathsep.join(sys.path)
    subprocess.run(
        [sys.executable, *launcher, f"--master-port={port}", *script], env=environment, timeout=900, check=True
    )


@pytest.mark.slow
def test_one_two_and_four_processes_give_one_adapter_and_a_run_moves_between_them(tmp_path):
    def job(name, **events):
        return {"config": str(write_config(tmp_path / name, **SIX_EXACT_STEPS))} | events

    def finish_alone(name, seed=0):
        run.train(build_config(read_settings(write_config(tmp_path / name, seed=seed, **SIX_EXACT_STEPS))))

    def learnt(name):
        weights = read_tensors(tmp_path / name / "adapter.safetensors")
        return torch.cat([weights[key].flatten().float() for key in sorted(weights) if "lora_B" in key])

    finish_alone("one")
    torchrun(2, job("two", out_of_memory_at=3), job("moved", stop_at=2))
    assert saved_step(tmp_path / "moved") == 2
    torchrun(4, job("four"), job("moved", stop_at=4))
    assert saved_step(tmp_path / "moved") == 4
    finish_alone("moved")
    finish_alone("other_seed", seed=1)
    apart = {
        name: float((learnt(name) - learnt("one")).norm() / learnt("one").norm())
        for name in ("two", "four", "moved", "other_seed")
    }
    assert max(apart["two"], apart["four"], apart["moved"]) < 0.001 < 0.3 < apart["other_seed"]
