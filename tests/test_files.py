"""Reading safetensors files, against the library's own reader and while a run replaces them."""

import os
import shutil
import threading

import pytest
import torch
from fewstep.errors import FewStepError
from fewstep.files import read_metadata, read_tensors, write_tensors
from safetensors.torch import load_file


def test_tensors_of_any_type_and_shape_read_as_safetensors_reads_them(tmp_path):
    values = torch.randn(3, 5, generator=torch.Generator().manual_seed(0)) * 9
    types = (torch.float64, torch.bfloat16, torch.float8_e4m3fn, torch.int64, torch.uint8, torch.bool)
    tensors = {f"é {kind}": values.to(kind) for kind in types} | {"one": torch.tensor(7), "none": torch.empty(0, 2)}
    write_tensors(path := tmp_path / "all.safetensors", tensors, {})
    found, wanted = read_tensors(path), load_file(path)
    assert list(found) == sorted(wanted)
    for name, tensor in wanted.items():
        assert (found[name].dtype, found[name].shape) == (tensor.dtype, tensor.shape)
        assert torch.equal(found[name].double(), tensor.double())
    assert read_tensors(path, ["one"]) == {"one": 7}


@pytest.mark.parametrize("damage", [(b"[4]", b"[5]"), (b"F32", b"Q32"), (b"[0,16]", b"[1,17]"), (b"[0,16]", b"[16,0]")])
def test_a_header_that_does_not_fit_its_data_is_called_damaged(damage, tmp_path):
    write_tensors(path := tmp_path / "bad.safetensors", {"a": torch.ones(4)}, {})
    path.write_bytes(path.read_bytes().replace(*damage))
    with pytest.raises(FewStepError, match=r"bad\.safetensors is truncated or is not"):
        read_tensors(path)


@pytest.mark.skipif(os.name == "nt", reason="Windows does not replace an open file")
def test_a_file_that_is_being_replaced_reads_as_the_old_or_the_new_one(tmp_path):
    sizes, path, done = (10, 5000), tmp_path / "state.safetensors", threading.Event()
    for size in sizes:
        write_tensors(tmp_path / str(size), {"a": torch.full([size], size)}, {"size": str(size)})
    shutil.copy(tmp_path / "10", path)

    def keep_saving():
        while not done.is_set():
            for size in sizes:
                os.link(tmp_path / str(size), tmp_path / "next")
                os.replace(tmp_path / "next", path)

    (saver := threading.Thread(target=keep_saving)).start()
    try:
        seen = []
        while len(seen) < 500 or len(set(seen)) < len(sizes):
            values = read_tensors(path)["a"]
            assert (values == len(values)).all()
            seen.append(int(read_metadata(path)["size"]))
    finally:
        done.set()
        saver.join()
