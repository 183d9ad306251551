"""What the train node makes of its inputs, before any trainer starts."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import folder_paths
import pytest
import torch
from data_folders import write_clean
from fewstep.errors import FewStepError
from fewstep.nodes import train_cache
from fewstep.nodes.child import python_command
from fewstep.nodes.train_data import data_choices, data_path
from fewstep.nodes.train_folder import RunFolder
from fewstep.nodes.train_job import Inputs, job_settings, source_files
from fewstep.nodes.train_wording import reworded
from fewstep.training.config_file import build_config
from harness import ROOT
from safetensors.torch import save_file

USUAL = {"model": "demo", "method": "shortcut", "data": "demo", "steps": 0, "batch_size": 0, "resolution": 0}


@pytest.fixture(autouse=True)
def inputs(tmp_path, monkeypatch):
    for name in ("input", "output"):
        (tmp_path / name).mkdir()
        monkeypatch.setattr(folder_paths, f"{name}_directory", str(tmp_path / name))
    return tmp_path / "input"


def scratch():
    return Path(folder_paths.get_output_directory())


def settings(output_name="run", **values):
    return job_settings(Inputs(output_name=output_name, **USUAL | values), RunFolder(output_name), scratch())


REFUSED = [
    ({"output_name": "a" * 70}, "64 characters"),
    ({"output_name": "a "}, "end with a space"),
    ({"output_name": "a\n"}, "letters, digits"),
    ({"output_name": ""}, "empty"),
    ({"output_name": "CON"}, "Windows"),
    ({"output_name": "lpt1"}, "Windows"),
    ({"data": "absent"}, "no 'absent' in ComfyUI's input folder. Put it there"),
    ({"data": "a" * 5000}, "Put it there"),
    ({"data": "a\0"}, "names nothing"),
    ({"config": "loras: /a.safetensors"}, "may not set loras. Wire Load LoRA"),
    ({"config": "Workflow: /a.png"}, "may not set workflow"),
    ({"config": "lr:1e-4\nrank: 4"}, "config box, line 1: .*lr: 1e-4"),
]


@pytest.mark.parametrize(("values", "message"), REFUSED, ids=[message for _, message in REFUSED])
def test_a_mistake_is_named(values, message):
    with pytest.raises(FewStepError, match=message):
        settings(**values)


@pytest.mark.parametrize("name", ["a" * 64, "my run-2", "console", "模型"])
def test_good_names(name):
    assert Path(settings(name)["output"]).name == name


def test_a_lora_is_no_model(tmp_path, monkeypatch):
    save_file({"lora_unet_a.lora_up.weight": torch.zeros(1)}, tmp_path / "style.safetensors")
    monkeypatch.setitem(folder_paths.folder_names_and_paths, "checkpoints", ([str(tmp_path)], {".safetensors"}))
    with pytest.raises(FewStepError, match="is a LoRA.*Choose the checkpoint"):
        settings(model="style.safetensors")


def test_a_key_left_empty_takes_its_default():
    config = build_config(settings(steps=7, config="negative_prompt:\nsteps:"))
    assert (config.negative_prompt, config.steps) == ("", 7)


def test_batch_size_is_images_per_update_unless_the_box_or_a_saved_run_accumulates():
    def images(**values):
        config = build_config(settings(batch_size=3, **values))
        return config.batch_size * config.accumulation

    assert (images(), images(config="accumulation: 2")) == (3, 6)
    run = RunFolder("run")
    run.path.mkdir(parents=True)
    header = '{"format_version": 1, "identity": {"batch_size": 3, "accumulation": 4}}'
    save_file({"step": torch.tensor(1)}, run.state, {"fewstep_run": header})
    assert images() == 12


def test_the_step_of_a_format_1_save_is_read():
    run = RunFolder("run")
    run.path.mkdir(parents=True)
    shutil.copy(ROOT / "tests/fixtures/run_format_1.safetensors", run.state)
    assert run.saved_run()["step"] > 0


@pytest.mark.parametrize(("values", "every"), [({}, 50), ({"steps": 100}, 25), ({"config": "preview_every: 0"}, 0)])
def test_previews_are_on_by_default(values, every):
    assert build_config(settings(**values)).preview_every == every


def test_the_users_own_demo_folder_and_the_input_folder_itself_are_data(inputs):
    assert data_path("demo") is data_path(" ") is None
    (inputs / "demo").mkdir()
    assert (data_path("demo"), data_path(".")) == (inputs / "demo", inputs)


def test_the_picker_offers_data_and_neither_captions_nor_ways_out(inputs, tmp_path):
    write_clean(inputs / "sets/cats")
    (inputs / "way_out").symlink_to(write_clean(tmp_path / "private"))
    for name in ("Prompts.TXT", "photo.png", "photo.png.txt", ".hidden.txt", "sets/0.tar"):
        (inputs / name).touch()
    assert data_choices() == ["Prompts.TXT", "sets", "sets/0.tar", "sets/cats"]


@pytest.mark.parametrize("change", [lambda path: path.write_text("longer than before"), Path.unlink])
def test_a_result_is_reused_until_a_file_changes(inputs, change):
    folder, name = write_clean(inputs / "set"), str(inputs)
    before = train_cache.changes(name), train_cache.changes(None)
    train_cache.remember(name, train_cache.stamps(source_files(settings(data="set"), scratch())))
    assert (train_cache.changes(name), train_cache.changes(None)) == before
    change(folder / "0.txt")
    assert (train_cache.changes(name), train_cache.changes(None)) == (before[0] + 1, before[1] + 1)


@pytest.mark.parametrize("no_user_site", [0, 1])
def test_the_child_keeps_the_launchers_s(monkeypatch, no_user_site):
    flags = type("Flags", (), {"no_user_site": no_user_site, "ignore_environment": 0})
    with monkeypatch.context() as patch:
        patch.setattr(sys, "flags", flags)
        command = python_command()
    environment = {name: value for name, value in os.environ.items() if name != "PYTHONNOUSERSITE"}
    printed = subprocess.check_output([*command, "-c", "import sys; print(sys.flags.no_user_site)"], env=environment)
    assert int(printed) == no_user_site


def test_the_prompts_box_replaces_data_and_is_named_in_messages():
    job = settings(data="absent", prompts="bag\n\u732b")
    assert Path(job["data"]).read_text(encoding="utf-8") == "bag\n\u732b"
    assert Path(job["data"]) not in source_files(job, scratch())
    assert reworded(f"Fix these:\n  {job['data']}, line 2: no") == "Fix these:\n  the prompts box, line 2: no"
