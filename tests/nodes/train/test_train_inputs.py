"""What the train node makes of its inputs, before any trainer starts."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import folder_paths
import pytest
from data_folders import write_clean
from fewstep.errors import FewStepError
from fewstep.nodes.train.child import python_command
from fewstep.nodes.train.data import data_choices, data_files, data_path
from fewstep.nodes.train.job import Job
from fewstep.nodes.train.routes import save_config
from fewstep.nodes.train.runs import NamedRun, keep_snapshot, stamp_of
from fewstep.nodes.train.status import describe
from fewstep.training.config_file import build_config, read_settings
from harness import ROOT
from quick_runs import saved_step

USUAL = {"model": "demo", "method": "shortcut", "data": "demo", "steps": 0, "batch_size": 0, "resolution": 0}


@pytest.fixture(autouse=True)
def inputs(tmp_path, monkeypatch):
    for name in ("input", "output"):
        (tmp_path / name).mkdir()
        monkeypatch.setattr(folder_paths, f"{name}_directory", str(tmp_path / name))
    return tmp_path / "input"


def scratch():
    return Path(folder_paths.get_output_directory())


def graph_of(output_name="run", **values):
    return {"7": {"class_type": "FewStepTrain", "inputs": USUAL | values | {"output_name": output_name}}}


def job(*name, others=None, **values):
    graph = graph_of(*name, **values)
    return Job.of(graph | (others or {}), "7")


def settings(*name, **values):
    made = job(*name, **values)
    return made.settings(scratch(), NamedRun(made.values["output_name"]).path)


REFUSED = [
    ({"output_name": "a" * 70}, "64 characters"),
    ({"output_name": "a "}, "no space at either end"),
    ({"output_name": "\U00020000" * 64}, "192 bytes"),
    ({"output_name": "a\n"}, "letters, digits"),
    ({"output_name": ""}, "not ''"),
    ({"output_name": "CON"}, "Windows"),
    ({"output_name": "lpt1"}, "Windows"),
    ({"data": "absent"}, "no 'absent' inside ComfyUI's input folder. Put it there"),
    ({"data": "a" * 5000}, "Put it there"),
    ({"data": "a\0"}, "pick from the list"),
    ({"config": "loras: /a.safetensors"}, "may not set loras. Wire Load LoRA"),
    ({"config": "Workflow: /a.png"}, "may not set workflow"),
    ({"config": "Output: elsewhere\ncache: elsewhere"}, "may not set cache, output"),
    ({"config": "init: ../a\nvalidation: ../b"}, "may not set init, validation"),
    ({"config": "rnak: 4"}, "Did you mean rank"),
    ({"config": "steps: 9", "steps": 2}, "Both the config box and the node's inputs set steps"),
    ({"data": "../output"}, "no '../output' inside ComfyUI's input folder"),
    ({"output_name": "../x"}, "may hold letters"),
    ({"output_name": "a$(touch b)"}, r"not 'a\$\(touch b\)'"),
    ({"model": "../x.safetensors"}, "There is no ../x.safetensors"),
    ({"init": "../x.safetensors"}, "no ../x.safetensors in ComfyUI's models/loras"),
    ({"export": "kohya"}, "Set method to flash"),
    ({"teacher_vae": ["1", 2]}, "teacher_vae is wired, but teacher is not"),
    ({"config": "lr:1e-4\nrank: 4"}, "config box, line 1: .*lr: 1e-4"),
]


@pytest.mark.parametrize(("values", "message"), REFUSED, ids=[message for _, message in REFUSED])
def test_a_mistake_is_named(values, message):
    with pytest.raises(FewStepError, match=message):
        settings(**values)


@pytest.mark.parametrize("name", ["a" * 64, "my run-2", "console", "模型"])
def test_good_names(name):
    assert Path(settings(name)["output"]).name == name


def test_a_key_left_empty_takes_its_default():
    config = build_config(settings(steps=7, config="negative_prompt:\nsteps:"))
    assert (config.negative_prompt, config.steps) == ("", 7)


def test_batch_size_is_images_per_update_unless_the_box_accumulates():
    def images(**values):
        config = build_config(settings(batch_size=3, **values))
        return config.batch_size * config.accumulation

    assert (images(), images(config="accumulation: 2")) == (3, 6)


def test_the_pickers_name_their_files_unless_a_socket_replaces_them(models):
    files = {"model": "checkpoints/a", "text_encoder": "text_encoders/b", "text_encoder_3": "text_encoders/c"}
    files |= {"vae": "vae/d", "control": "controlnet/e"}
    paths = {name: models / f"{file}.safetensors" for name, file in files.items()}
    for path in paths.values():
        path.touch()
    picked = {name: path.name for name, path in paths.items()} | {"text_encoder_2": "none", "task": "canny"}
    config = build_config(settings(**picked))
    assert (config.model, config.vae, config.control) == tuple(str(paths[name]) for name in ("model", "vae", "control"))
    assert (config.text_encoder, config.task) == ((str(paths["text_encoder"]), str(paths["text_encoder_3"])), "canny")
    wired = build_config(settings(**picked, teacher=["1", 0], teacher_clip=["1", 1], teacher_vae=["1", 2]))
    assert (wired.model, wired.text_encoder, wired.vae, wired.control) == (None, (), None, config.control)
    with pytest.raises(FewStepError, match="no b.safetensors in ComfyUI's models/vae"):
        settings(vae="b.safetensors")


def test_hours_and_the_template_are_keys_and_the_word_none_is_a_prompt():
    config = build_config(settings(hours=1.5, prompt_template="mychar, {prompt}"))
    assert (config.hours, config.prompt_template) == (1.5, "mychar, {prompt}")
    assert Path(settings(prompts="none")["data"]).read_text() == "none"


def test_the_teacher_of_a_fast_graph_is_the_original():
    original = {"class_type": "KSampler", "inputs": {"cfg": 7}}
    fast = {
        "1": {"class_type": "SamplerCustom", "inputs": {"cfg": 1}, "_meta": {"fewstep_original": original}},
        "fewstep_0": {"class_type": "FewStepShortcutPatch", "inputs": {}, "_meta": {"fewstep_original": None}},
    }
    assert job(others=fast).graph == graph_of() | {"1": original}


def test_the_state_of_a_run_comes_from_its_folder():
    run = NamedRun("run")
    assert describe(run)["state"] == "new"
    run.path.mkdir(parents=True)
    shutil.copy(ROOT / "tests/fixtures/run_format_1.safetensors", run.save)
    assert describe(run)["headline"].startswith(f"Interrupted. Saved at step {saved_step(run.path)} of ")
    for hold in ("paused", "stopped"):
        run.set_hold(hold)
        assert describe(run)["state"] == hold
    with run.claimed():
        assert describe(run)["state"] == "elsewhere"


def test_only_a_snapshot_that_exists_is_kept():
    run = NamedRun("run")
    run.path.mkdir(parents=True)
    for step in (1, 2):
        run.copy(ROOT / "demo/demo_flash.safetensors", run.snapshot(step))
    for value in ("snapshots/run/step_0000001.safetensors", "snapshots/../../x.safetensors", "snapshots/", 3, None):
        keep_snapshot(value)
    for path in run.snapshots():
        run.remove(path)
    assert run.snapshots() == [run.snapshot(1)]
    assert list(scratch().parent.rglob("*.keep")) == [run.snapshot(1).with_suffix(".keep")]


@pytest.mark.parametrize(("node", "wanted"), [("5:7", "5:4"), ("7", "4"), ("8:7", "4")])
def test_the_sampler_is_found_by_the_id_that_the_user_sees(node, wanted):
    graph = {key: {"class_type": "KSampler", "inputs": {}} for key in ("4", "5:4")}
    graph[node] = graph_of(teacher=["1", 0], sampler="4")["7"]
    assert Job.of(graph, node).settings(scratch(), scratch())["sampler"] == wanted


@pytest.mark.parametrize(("key", "place"), [("output", "is output_name"), ("steps", "is steps"), ("lr", "config box")])
def test_a_cures_key_is_found_on_the_node(key, place):
    assert place in job().place_of(key)


def test_a_refused_config_leaves_no_folder():
    with pytest.raises(FewStepError, match="Did you mean rank"):
        save_config({"graph": graph_of(prompts="bag", config="rnak: 4"), "node": "7"})
    assert not list(scratch().glob("fewstep_configs/*"))


def test_a_saved_config_is_the_nodes_job_and_replaces_no_other(monkeypatch):
    values = {"teacher": ["1", 0], "prompts": "bag", "config": "lr: 1e-3\nnegative_prompt: 'no: \u732b'", "steps": 7}
    graph = graph_of(**values) | {"1": {"class_type": "FewStepDemoLoader", "inputs": {}}}
    places = [save_config({"graph": graph | {"9": graph["7"]}, "node": "7"}) for _ in range(2)]
    assert places == [f"output/fewstep_configs/{name}/config.yaml" for name in ("run", "run_2")]
    monkeypatch.chdir((scratch().parent / places[0]).parent)
    config = build_config(read_settings(Path("config.yaml")))
    assert (config.lr, config.negative_prompt, config.steps, config.output) == (1e-3, "no: \u732b", 7, "run")
    assert (config.data, Path(config.data).read_text()) == ("prompts.txt", "bag")
    assert json.loads(Path(config.workflow).read_text()) == graph


@pytest.mark.parametrize(("values", "every"), [({}, 40), ({"config": "preview_every: 0"}, 0)])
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
    folder, files = write_clean(inputs / "set"), data_files(job(data="set").data)
    before = stamp_of(files)
    assert stamp_of(files) == before
    change(folder / "0.txt")
    assert stamp_of(files) != before


@pytest.mark.parametrize("no_user_site", [0, 1])
def test_the_child_keeps_the_launchers_s(monkeypatch, no_user_site):
    flags = type("Flags", (), {"no_user_site": no_user_site, "ignore_environment": 0})
    with monkeypatch.context() as patch:
        patch.setattr(sys, "flags", flags)
        command = python_command()
    environment = {name: value for name, value in os.environ.items() if name != "PYTHONNOUSERSITE"}
    printed = subprocess.check_output([*command, "-c", "import sys; print(sys.flags.no_user_site)"], env=environment)
    assert int(printed) == no_user_site


def test_the_prompts_box_replaces_data():
    found = settings(data="absent", prompts="bag\n\u732b")
    assert Path(found["data"]).read_text(encoding="utf-8") == "bag\n\u732b"
