"""The trainer ends by itself when its job is gone, and sets up the card as the server's child or as a command."""

import json
import os
import subprocess
import sys

import pytest
from fewstep.cli.main import set_environment
from harness import ROOT

CHILD = """
import pathlib, signal, sys, threading, time
sys.path.append(sys.argv[1])
import pack
pack.load_pack()
from fewstep.cli import parent
parent.SECONDS_BETWEEN_REQUESTS, parent.SECONDS_TO_STOP = 0.05, 0.2
job = pathlib.Path("job.json")
parent.Parent(job).follow()
if sys.argv[2] == "training":
    signal.signal(signal.SIGINT, lambda *_: None)
    job.unlink()
    time.sleep(1)
    pathlib.Path("saved").touch()
    sys.exit(0)
job.unlink()
while True:
    try:
        threading.Event().wait()
    except BaseException:
        pass
"""


@pytest.mark.parametrize(("state", "status"), [("blocked", 130), ("training", 0)])
def test_a_blocked_node_is_ended_and_an_update_gets_time_to_save(state, status, tmp_path):
    (tmp_path / "job.json").write_text(json.dumps({"parent": os.getpid(), "settings": {}, "inputs": "", "server": {}}))
    child = subprocess.run([sys.executable, "-c", CHILD, ROOT / "scripts", state], cwd=tmp_path, timeout=60)
    assert (child.returncode, (tmp_path / "saved").exists()) == (status, state == "training")


@pytest.mark.parametrize(
    ("given", "kept"),
    [("backend:cudaMallocAsync", ""), ("max_split_size_mb:64,backend:cudaMallocAsync", "max_split_size_mb:64")],
)
def test_the_servers_allocator_is_dropped_and_a_radeon_gets_its_attention(given, kept, monkeypatch):
    monkeypatch.setattr(os, "environ", {"PYTORCH_CUDA_ALLOC_CONF": given})
    set_environment()
    assert os.environ == {"PYTORCH_CUDA_ALLOC_CONF": kept, "TORCH_ROCM_AOTRITON_ENABLE_EXPERIMENTAL": "1"}
