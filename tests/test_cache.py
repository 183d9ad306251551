"""The cache holds only sound encodings of what the run reads, and runs can share it."""

import logging
import sqlite3
from collections import Counter

import pytest
import torch
from checked_data import checked
from data_folders import picture, write_clean
from fewstep.errors import FewStepError
from fewstep.training.data import cache
from fewstep.training.data.order import Order


class Encoder:
    def __init__(self, before_each=lambda: None):
        self.calls, self.before_each = Counter(), before_each

    def encode_text(self, caption):
        self.before_each()
        self.calls["text"] += 1
        return {"embedding": torch.full((25_000,), float(len(caption)))}

    def encode_pictures(self, pictures):
        self.before_each()
        self.calls["pictures"] += 1
        return {"latent": pictures["image"].mean()}


@pytest.fixture
def data(tmp_path):
    return write_clean(tmp_path / "set")


@pytest.fixture
def path(tmp_path):
    return tmp_path / "cache.sqlite"


@pytest.fixture
def prompts(tmp_path):
    (tmp_path / "prompts.txt").write_text("\n".join(f"prompt {number}" for number in range(200)))
    return tmp_path / "prompts.txt"


def encode(data, path, version="v1"):
    """How many captions and pictures a new run encodes."""
    checked(data, cache_at=path, version=version).encode(encoder := Encoder())
    return encoder.calls["text"], encoder.calls["pictures"]


def test_the_cache_encodes_once_and_follows_changes(data, path):
    assert [encode(data, path), encode(data, path)] == [(4, 3), (0, 0)]
    picture(9).save(data / "0.png")
    (data / "1.txt").write_text("new")
    assert [encode(data, path), encode(data, path, "v2")] == [(1, 1), (4, 3)]


def test_one_flipped_bit_in_any_entry_is_repaired(data, path):
    dataset = checked(data, cache_at=path)
    dataset.encode(Encoder())
    digest, items = dataset.digest(), [dataset.item(number) for number in (1, 2, 3)]
    with sqlite3.connect(path) as db:
        for key, entry in db.execute("SELECT * FROM encoded").fetchall():
            flipped = bytearray(entry)
            flipped[-6] ^= 1
            db.execute("UPDATE encoded SET tensors = ? WHERE key = ?", (flipped, key))
    with pytest.raises(FewStepError, match=r"no sound entry for .*\.png. Run again"):
        dataset.item(1)
    assert encode(data, path) == (4, 3)
    assert [dataset.item(number) for number in (1, 2, 3)] == items
    assert checked(data, cache_at=path).digest() == digest


def test_a_nan_names_its_image_and_is_not_kept(data, path):
    class BadVae(Encoder):
        def encode_pictures(self, pictures):
            return {"latent": 1 / pictures["image"].sum() * 0}

    picture(0).point(lambda _: 0).save(data / "1.png")
    with pytest.raises(FewStepError, match=r"VAE gave NaN .*1\.png"):
        checked(data, cache_at=path).encode(BadVae())
    dataset = checked(data, cache_at=path)
    dataset.encode(encoder := Encoder())
    assert encoder.calls["text"] == 0
    assert all(dataset.item(number)[2]["latent"].isfinite() for number in (1, 2, 3))


@pytest.mark.parametrize("change", [picture(9).save, lambda file: file.unlink(), lambda file: file.write_text("x")])
def test_an_image_that_changes_after_the_check_is_named(data, change):
    dataset = checked(data)
    change(data / "1.png")
    with pytest.raises(FewStepError, match="1.png changed or vanished"):
        dataset.encode(Encoder())


@pytest.mark.parametrize("write_after", [0, 10**9])
def test_a_run_holds_no_lock_while_it_encodes(data, path, monkeypatch, write_after):
    monkeypatch.setattr(cache, "WRITE_EVERY_BYTES", write_after)
    first, second = checked(data, cache_at=path), checked(data, cache_at=path, version="v2")
    second.db.execute("PRAGMA busy_timeout = 0")

    def other_run():
        second.encoder_version += "+"
        second.encode(Encoder())

    first.encode(Encoder(other_run))
    next(reading := first.captions()), next(reading), first.item(1), other_run()
    assert encode(data, path) == encode(data, path, second.encoder_version) == (0, 0)


@pytest.mark.parametrize(("draws", "processes"), [(1, 1), (4, 2), (33, 2), (500, 1)])
def test_only_what_the_run_reads_is_encoded(prompts, draws, processes):
    dataset = checked(prompts, sizes=[(64, 64), (48, 80)])
    orders = [Order(list(dataset.buckets().values()), 3, 5, rank, processes) for rank in range(processes)]
    read = {item for order in orders for draw in range(draws) for item in order.items(draw)}
    assert orders[0].items_read(draws) == read
    dataset.encode(encoder := Encoder(), read)
    texts = {"", *(dataset.item(number)[0] for number in read)}
    assert encoder.calls == {"text": len(texts)}
    assert all(dataset.text(text)["embedding"][0] == len(text) for text in texts)


def test_the_disk_that_it_takes_is_told_beforehand(prompts, path, caplog):
    dataset = checked(prompts, cache_at=path)
    estimate = dataset.encoding_cost(encoder := Encoder()).bytes
    assert encoder.calls["text"] <= 8
    with caplog.at_level(logging.INFO, "fewstep"):
        dataset.encode(encoder)
    assert "Encoding 193 captions takes about 19.3MB" in caplog.text
    assert path.stat().st_size == pytest.approx(estimate, rel=0.05)
    assert dataset.encoding_cost(encoder) == (0, 0)


def test_data_that_will_not_fit_is_refused_early(prompts, path, monkeypatch):
    monkeypatch.setattr(cache.Cache, "free_bytes", lambda _: 10**7)
    with pytest.raises(FewStepError, match="20.1MB, and the disk of .* has 10.0MB free"):
        checked(prompts, cache_at=path).encode(encoder := Encoder())
    assert encoder.calls["text"] <= 8


def test_a_cache_that_names_a_file_is_refused(prompts, tmp_path):
    with pytest.raises(FewStepError, match="cache: cannot use .*prompts.txt as a folder"):
        cache.cache_file(checked(prompts, cache=str(prompts)).config)
    assert cache.cache_file(checked(prompts, cache=str(tmp_path / "a/b")).config).parent.is_dir()
