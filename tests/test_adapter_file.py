"""A damaged or edited adapter gives a clear error, never a picture or a traceback."""

import json
import random

import pytest
import torch
from fewstep.adapter_file import METADATA_KEY, read_adapter_info, write_adapter
from fewstep.errors import FewStepError
from fewstep.files import read_metadata, read_tensors
from fewstep.host.builtin import demo
from fewstep.host.sampling.adapters import apply_adapter
from harness import ROOT
from safetensors.torch import save_file

BASE = demo.load_demo()


@pytest.fixture(params=["flash", "shortcut"])
def method(request):
    return request.param


@pytest.fixture
def old(method):
    """Format 1 has no checksum, so every fault must be found in the values."""
    return ROOT / f"tests/fixtures/{method}_format_1.safetensors"


@pytest.fixture
def new(old, method, tmp_path):
    write_adapter(path := tmp_path / "new.safetensors", read_tensors(old), read_adapter_info(old))
    assert apply_adapter(BASE, path, 1, method).patches
    return path


@pytest.fixture
def refused(method, tmp_path):
    def check(content, metadata=None):
        path = tmp_path / "bad.safetensors"
        if metadata is None:
            path.write_bytes(content)
        else:
            save_file(content, path, metadata)
        with pytest.raises(FewStepError, match="bad.safetensors|step embedding") as caught:
            apply_adapter(BASE, path, 1, method)
        assert len(str(caught.value)) < 1000

    return check


def test_any_flipped_bit_in_the_weights_and_any_missing_module(new, refused):
    chance, whole = random.Random(0), new.read_bytes()
    start = 8 + int.from_bytes(whole[:8], "little")
    for _ in range(15):
        flipped = bytearray(whole)
        flipped[chance.randrange(start, len(whole))] ^= 1 << chance.randrange(8)
        refused(flipped)
        tensors = read_tensors(new)
        module = chance.choice([name for name in tensors if name.endswith(".alpha")]).removesuffix("alpha")
        refused({name: value for name, value in tensors.items() if not name.startswith(module)}, read_metadata(new))


def test_a_download_that_stopped(old, new, refused):
    chance = random.Random(1)
    for whole in (old.read_bytes(), new.read_bytes()):
        for kept in [len(whole) // 2, *(chance.randrange(len(whole) // 2) for _ in range(5))]:
            refused(whole[:kept])
            refused(whole[:kept].ljust(len(whole), b"\0"))


def test_an_embedding_that_never_trained_is_not_damage(tmp_path):
    """A run at guidance 1 leaves that output layer at zero."""
    old, name = ROOT / "tests/fixtures/shortcut_format_1.safetensors", "step_embedding.guidance.out.weight"
    tensors = read_tensors(old)
    save_file(tensors | {name: 0 * tensors[name]}, tmp_path / "a.safetensors", read_metadata(old))
    assert apply_adapter(BASE, tmp_path / "a.safetensors", 1, "shortcut").patches


def test_tensors_that_make_no_sense(old, refused):
    chance, tensors = random.Random(2), read_tensors(old)
    modules = [name.removesuffix("alpha") for name in tensors if name.endswith(".alpha")]
    for module in chance.sample(modules, 3):
        down, up, alpha = (module + part for part in ("lora_A.weight", "lora_B.weight", "alpha"))
        edits = [
            {down: tensors[down][:0], up: tensors[up][:, :0]},
            {down: torch.tensor(1.0)},
            {up: tensors[up].flatten()},
            {up: torch.full_like(tensors[up], 6e4)},
            {up: torch.full_like(tensors[up], 500)},
            *({alpha: torch.tensor(value)} for value in ([1.0, 2.0], [], -1.0, 0.0, 1e12, torch.nan)),
        ]
        for edit in edits:
            refused(tensors | edit, read_metadata(old))


def test_metadata_that_makes_no_sense(old, refused):
    tensors, values = read_tensors(old), json.loads(read_metadata(old)[METADATA_KEY])
    wrong = {
        "shift": [0, -1, torch.nan, 1e300, "x"],
        "format_version": [0, torch.inf, None, 99],
        "guidance": [[4, 1], [1], [1, torch.inf]],
        "default_guidance": [-1, 1e9],
        "fingerprint": [{key: row[:3] for key, row in values["fingerprint"].items()}, {"x": [1.0] * 64}, 7],
        "placement": [{"top": 0}, {"top": 2}, {"reach": -1}, {"reach": torch.nan}, []],
        "method": ["other", None],
        "family": ["SDXL", 1],
    }
    for key, options in wrong.items():
        for value in options:
            refused(tensors, {METADATA_KEY: json.dumps(values | {key: value})})
    for text in ("[" * 100_000, "", "null", "[]", "{}"):
        refused(tensors, {METADATA_KEY: text})
