import logging
import sys
from pathlib import Path

import pytest

sys.path.append(str(Path(__file__).resolve().parent.parent / "scripts"))


def pytest_addoption(parser):
    parser.addoption("--comfyui", type=Path, help="the ComfyUI to test against")


def pytest_configure(config):
    import pack

    pack.start(config.getoption("--comfyui"))
    logging.getLogger("fewstep").setLevel(logging.INFO)


@pytest.fixture(scope="session")
def server(tmp_path_factory):
    from harness import Server

    with Server(tmp_path_factory.mktemp("comfyui")) as running:
        yield running


@pytest.fixture(scope="module")
def page(server):
    from browser import front_end

    with front_end(server) as opened:
        yield opened


@pytest.fixture(scope="session")
def sd15_checkpoint(server):
    import tiny

    return tiny.write_sd15_checkpoint(server.folder("models/checkpoints") / "random_sd15.safetensors")


@pytest.fixture
def make_training(tmp_path):
    """Assembles the real training parts around a tiny model."""
    import tiny
    import torch
    from fewstep.host.training.assembly import assemble
    from fewstep.host.training.base import load_base
    from fewstep.host.training.batches import open_dataset
    from fewstep.host.training.plan import plan_run
    from fewstep.host.training.run import make_accelerator
    from fewstep.training.config_file import build_config

    def make(name, on=None, **settings):
        prompts = tmp_path / "prompts.txt"
        prompts.write_text("bag\nankle boot\n")
        values = {"method": "shortcut", "model": "demo", "data": str(prompts), "output": str(tmp_path), "batch_size": 2}
        values |= {"accumulation": 1}
        values |= {"precision": "fp32", "fp8_base": False, "rank": 4, "teacher_steps": 3}
        values |= {} if settings.get("targets") == "paper" else {"adversarial": 0, "dmd": 0}
        files = tiny.Files(name)
        values |= {"resolution": tiny.side(name), "frames": 5 if name.startswith("wan") else 1}
        accelerator, plan = make_accelerator(), plan_run(build_config(values | settings), files)
        base = load_base(plan, torch.device(on or accelerator.device))
        dataset = open_dataset(plan.config, base, tmp_path / "cache.sqlite")
        dataset.encode(base.encoder)
        return assemble(plan, base, dataset, accelerator)

    return make
