import gc
import logging
import shutil
import sys
from contextlib import ExitStack
from functools import partial
from pathlib import Path

import pytest

TESTS = Path(__file__).resolve().parent
sys.path += [str(TESTS / "helpers"), str(TESTS.parent / "scripts")]


def pytest_addoption(parser):
    parser.addoption("--comfyui", type=Path, help="the ComfyUI to test against")
    parser.addoption("--full", action="store_true", help="also run the tests that are marked slow")


def pytest_collection_modifyitems(config, items):
    if not config.getoption("--full"):
        items[:] = [item for item in items if not item.get_closest_marker("slow")]


def pytest_collection_finish():
    # A run collects garbage several times, and would otherwise walk every library that the tests import.
    gc.freeze()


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


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    """ComfyUI's model folders, with a stand-in checkpoint for each tiny model."""
    import folder_paths
    import tiny

    root = tmp_path_factory.mktemp("models")
    with pytest.MonkeyPatch.context() as patch:
        for kind in ("checkpoints", "diffusion_models", "text_encoders", "vae", "loras", "embeddings", "controlnet"):
            (root / kind).mkdir()
            patch.setitem(folder_paths.folder_names_and_paths, kind, ([str(root / kind)], {".safetensors"}))
        patch.setattr(folder_paths, "cached_filename_list_", lambda _: None)
        patch.setattr(folder_paths, "filename_list_cache", {})
        for name in tiny.MODELS:
            tiny.write_stand_in(name, root / "checkpoints")
        yield root
    shutil.rmtree(root)


@pytest.fixture(autouse=True)
def no_report_fails_unseen(caplog):
    """A run outlives a failed report, so nothing else would notice. A test that wants one clears the log."""
    yield
    assert not [record.getMessage() for record in caplog.get_records("call") if "report failed" in str(record.msg)]


@pytest.fixture
def unreported(monkeypatch):
    """For tests of all that comes before the report, which is most of a short run's time."""
    monkeypatch.setattr("fewstep.run.run.finish", lambda *_: None)


@pytest.fixture
def open_training(tmp_path, monkeypatch):
    """Opens a run with the real builder. A checkpoint that `tiny.write_stand_in` wrote loads as that tiny model."""
    import comfy.sd
    import tiny
    from fewstep.run.setup.builder import open_run
    from fewstep.training.config_file import build_config

    usual = comfy.sd.load_checkpoint_guess_config
    monkeypatch.setattr(comfy.sd, "load_checkpoint_guess_config", partial(tiny.load_checkpoint, usual))
    (tmp_path / "prompts.txt").write_text("bag\nankle boot\n")

    def open_with(**settings):
        values = {"method": "shortcut", "data": str(tmp_path / "prompts.txt"), "output": str(tmp_path)}
        values |= {"batch_size": 2, "accumulation": 1, "precision": "fp32", "rank": 4, "teacher_steps": 3}
        values |= {"check_teacher": False} | (
            {} if settings.get("targets") == "paper" else {"adversarial": 0, "dmd": 0}
        )
        return runs.enter_context(open_run(build_config(values | settings)))

    with ExitStack() as runs:
        yield open_with


@pytest.fixture
def make_training(open_training, tmp_path):
    """A run on a tiny model of one of `tiny.MODELS`."""
    import tiny

    def make(name, **settings):
        values = {"model": str(tiny.write_stand_in(name, tmp_path)), "resolution": tiny.side(name)}
        return open_training(**values | ({"frames": 5} if name.startswith("wan") else {}) | settings)

    return make
