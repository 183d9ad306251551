"""Machines unlike the one that a run began on: other folders, little RAM or disk, and an unusable proxy."""

import json
import os
import shutil
from types import SimpleNamespace

import huggingface_hub
import psutil
import pytest
import tiny
from data_folders import write_clean
from fewstep.errors import FewStepError
from fewstep.files import read_metadata, tensor_names
from fewstep.host.builtin import cifar10, demo
from fewstep.run import run
from fewstep.run.setup import preflight
from fewstep.run.storage.folder import RunFolder
from fewstep.run.storage.moving import recorded_settings
from fewstep.training.config_file import build_config
from graphs import ksampler, saving
from harness import Node
from safetensors.torch import save_file


def write_sparse_model(path, size):
    entry = {"dtype": "U8", "shape": [size // 1024, 1024], "data_offsets": [0, size]}
    header = json.dumps({"__metadata__": {"a": "b"}, "weight": entry}).encode()
    path.write_bytes(len(header).to_bytes(8, "little") + header)
    os.truncate(path, 8 + len(header) + size)
    return path


@pytest.mark.skipif(os.name == "nt", reason="NTFS would fill the file")
def test_the_header_of_a_file_larger_than_memory_is_read(tmp_path):
    size = 2 * (psutil.virtual_memory().total + psutil.swap_memory().total)
    path = write_sparse_model(tmp_path / "large.safetensors", size)
    assert (read_metadata(path), tensor_names(path)) == ({"a": "b"}, ["weight"])
    os.truncate(path, size // 2)
    with pytest.raises(FewStepError, match="large.safetensors is truncated"):
        tensor_names(path)
    path.unlink()


def test_a_cached_teacher_needs_no_working_proxy(tmp_path, monkeypatch):
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", str(tmp_path))
    for name in ("ALL_PROXY", "HTTPS_PROXY", "all_proxy", "https_proxy"):
        monkeypatch.setenv(name, "socks://127.0.0.1:1")  # A scheme that is refused before any connection.
    for name in ("NO_PROXY", "no_proxy"):
        monkeypatch.delenv(name, raising=False)
    huggingface_hub.close_session()
    with pytest.raises(FewStepError, match="any proxy"):
        cifar10.download()
    cached = tmp_path / f"models--{cifar10.REPOSITORY.replace('/', '--')}"
    for path, text in ((cached / "refs/main", "1" * 40), (cached / "snapshots" / ("1" * 40) / cifar10.WEIGHTS, "")):
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(text)
    assert cifar10.download() == path


@pytest.mark.skipif(os.name == "nt", reason="NTFS would fill the file")
@pytest.mark.parametrize("in_graph", [False, True])
def test_a_lack_of_ram_is_told_before_anything_loads(models, tmp_path, monkeypatch, caplog, in_graph):
    def check(size):
        write_sparse_model(models / "checkpoints/large.safetensors", size // 1024 * 1024)
        (tmp_path / "a.json").write_text(json.dumps(graph_on(Node("CheckpointLoaderSimple", ckpt_name=name))))
        teacher = {"workflow": str(tmp_path / "a.json")} if in_graph else {"model": name}
        preflight.check_machine(build_config({"method": "flash", "output": str(tmp_path), "rank": 1} | teacher))

    name = "large.safetensors"
    with pytest.raises(FewStepError, match=r"large.safetensors is \d+ GB, and this machine has .* fp8 or GGUF"):
        check(2 * (psutil.virtual_memory().total + psutil.swap_memory().total))
    (tmp_path / "memory.max").write_text("1000000000\n")
    monkeypatch.setattr(preflight, "CONTAINER_LIMIT", tmp_path / "memory.max")
    check(600_000_000)
    assert "RAM" not in caplog.text
    monkeypatch.setenv("LOCAL_WORLD_SIZE", "4")
    check(600_000_000)
    assert "up to 2 GB of RAM, and 1 GB are free" in caplog.text


def test_a_lack_of_disk_is_told_before_anything_loads(tmp_path, monkeypatch, caplog):
    model = write_sparse_model(tmp_path / "a.safetensors", 1024 * 1024)
    config = build_config({"method": "flash", "model": str(model), "output": str(tmp_path / "new/run"), "rank": 1000})
    monkeypatch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(free=5e7))
    preflight.check_machine(config)
    assert "Saves and adapters take about 0.1 GB" in caplog.text
    monkeypatch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(free=1e7))
    with pytest.raises(FewStepError, match="Free some space"):
        run.train(config)


def graph_on(loader, *loras):
    model = loader
    for name in loras:
        model = Node("LoraLoaderModelOnly", model=model, lora_name=name, strength_model=0.5)
    return saving(ksampler(model, loader[1], 112, negative="", steps=12), loader[2]).graph()


def test_a_runs_folder_says_all_that_it_lacks_on_another_machine_and_then_goes_on(models, tmp_path):
    home, rented = tmp_path / "home", tmp_path / "rented"
    photos = write_clean(home / "photos", ["bag", "coat"])
    loras = [models / "loras/first.safetensors", models / "loras/second.safetensors", home / "third.safetensors"]
    for seed, path in enumerate(loras):
        save_file(tiny.style_lora(demo.load_demo(), seed), path)
    graph = graph_on(Node("FewStepDemoLoader"), loras[0].name, loras[1].name)
    (home / "liked.json").write_text(json.dumps(graph))
    (home / "held.txt").write_text("sandal")
    files = {"workflow": home / "liked.json", "data": photos, "validation": home / "held.txt", "loras": loras[2]}
    settings = {"method": "flash", "steps": 1, "batch_size": 1, "rank": 2, "report_samples": 0, "preview_every": 0}
    settings |= {"check_teacher": False, "output": str(home / "run")}
    run.train(build_config(settings | {key: str(path) for key, path in files.items()}))
    listed = json.loads((home / "run/needs.json").read_text())["files"]
    assert {os.path.basename(name): size for name, size in listed.items()}.items() > {
        path.name: path.stat().st_size for path in loras
    }.items()

    (home / "run").rename(rented)
    for path in loras[:2]:
        path.rename(home / path.name)
    left = home.rename(tmp_path / "left at home")
    with pytest.raises(FewStepError) as caught:
        run.dry_run(build_config(recorded_settings(rented)))
    for name in (*(path.name for path in loras), str(rented / "run_inputs/photos")):
        assert name in str(caught.value)
    assert "held.txt" not in str(caught.value)

    for path in loras:
        (left / path.name).rename(models / "loras" / path.name)
    (left / "photos").rename(rented / "run_inputs/photos")
    run.train(build_config(recorded_settings(rented) | {"steps": 2}))
    assert RunFolder(rented).state().step == 2
    with pytest.raises(FewStepError, match="holds no run"):
        recorded_settings(left)
