"""What is cached comes back only in its own scope, and the oldest entries make room."""

import os

import torch
from fewstep.tensor_cache import TensorCache


def test_an_entry_is_found_only_in_its_scope(tmp_path):
    TensorCache(tmp_path / "a/b", "one")["name"] = {"value": torch.tensor(7)}
    assert TensorCache(tmp_path / "a/b", "one").get("name") == {"value": 7}
    assert "name" not in TensorCache(tmp_path / "a/b", "other")


def test_only_our_oldest_entries_are_removed_past_the_limit(tmp_path):
    (tmp_path / "mine.txt").write_bytes(bytes(9000))
    cache = TensorCache(tmp_path, most_bytes=9000)
    for name in "abcd":
        for path in tmp_path.iterdir():
            os.utime(path, (0, path.stat().st_mtime - 10))
        cache[name] = {"value": torch.zeros(1000)}
    assert [name for name in "abcd" if name in cache] == ["c", "d"]
    assert (tmp_path / "mine.txt").exists()


def test_a_folder_that_cannot_be_written_keeps_nothing_and_stops_nothing(tmp_path):
    (tmp_path / "file").touch()
    cache = TensorCache(tmp_path / "file")
    cache["name"] = {"value": torch.tensor(7)}
    assert "name" not in cache
