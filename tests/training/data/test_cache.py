"""The cache holds only sound encodings of what the run reads, and runs can share it."""

import sqlite3
from types import SimpleNamespace

import pytest
from checked_data import Encoder, checked
from data_folders import picture, write_clean
from fewstep.errors import FewStepError
from fewstep.training.data import cache
from fewstep.training.data.order import Order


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


def with_images(data, path=":memory:", encoder=None):
    return checked(data, cache_at=path, encoder=encoder, method="flow")


def encode(data, path, version="v1"):
    """How many captions and pictures a new run encodes."""
    with_images(data, path, encoder := Encoder(version)).encode()
    return encoder.calls["prompts"], encoder.calls["images"]


def entries(dataset):
    keys = [key for number in range(1, len(dataset) + 1) for key in dataset.keys(number)]
    return [tensor.sum().item() for key in keys for tensor in dataset.read(key).values()]


def test_the_cache_encodes_once_and_follows_changes(data, path):
    assert [encode(data, path), encode(data, path)] == [(3, 3), (0, 0)]
    picture(9).save(data / "0.png")
    (data / "1.txt").write_text("new")
    assert [encode(data, path), encode(data, path, "v2")] == [(1, 1), (3, 3)]


def test_a_damaged_entry_is_named_and_deleting_the_file_cures_it(data, path):
    dataset = with_images(data, path)
    dataset.encode()
    sound = entries(dataset)
    with sqlite3.connect(path) as db:
        db.execute("UPDATE entries SET value = substr(value, 1, 20)")
    with pytest.raises(FewStepError, match="cache.sqlite is damaged. Delete it"):
        entries(dataset)
    path.unlink()
    assert encode(data, path) == (3, 3)
    assert entries(with_images(data, path)) == sound


def test_a_nan_names_its_image_and_is_not_kept(data, path):
    class BadVae(Encoder):
        def encode_image(self, image):
            return {"latent": 1 / image.sum() * 0}

    picture(0).point(lambda _: 0).save(data / "1.png")
    with pytest.raises(FewStepError, match=r"VAE gave NaN .*1\.png"):
        with_images(data, path, BadVae()).encode()
    dataset = with_images(data, path, encoder := Encoder())
    dataset.encode()
    assert encoder.calls["prompts"] == 0
    assert all(dataset.read(dataset.keys(number)[1])["latent"].isfinite() for number in (1, 2, 3))


@pytest.mark.parametrize("change", [picture(9).save, lambda file: file.unlink(), lambda file: file.write_text("x")])
def test_an_image_that_changes_after_the_check_is_named(data, change):
    dataset = with_images(data)
    change(data / "1.png")
    with pytest.raises(FewStepError, match="1.png changed or vanished"):
        dataset.encode()


def test_a_run_holds_no_lock_while_it_encodes(data, path):
    def other_run():
        second.version += "+"
        second.encode()

    first, second = with_images(data, path, Encoder(before_each=other_run)), with_images(data, path)
    second.cache.db.execute("PRAGMA busy_timeout = 0")
    first.encode()
    entries(first), other_run()
    assert encode(data, path) == encode(data, path, second.version) == (0, 0)


@pytest.mark.parametrize("draws", [1, 8, 66, 500])
def test_only_what_the_run_reads_is_encoded(prompts, draws):
    dataset = checked(prompts, sizes=[(64, 64), (48, 80)])
    order = Order(list(dataset.buckets().values()), 3, 5)
    read = {item for draw in range(draws) for item in order.items(draw)}
    assert order.items_read(draws) == read
    dataset.encode(read)
    assert dataset.encoder.calls == {"prompts": len(read)}
    assert all(dataset.read(dataset.keys(item)[0])["embedding"][0] == len(dataset.caption(item)) for item in read)


def test_the_disk_that_it_takes_is_told_beforehand(prompts, path, caplog):
    dataset = checked(prompts, cache_at=path)
    estimate, measured = dataset.encoding_cost().bytes, dataset.encoder.calls["prompts"]
    assert measured <= 12
    dataset.encode()
    assert f"Encoding {200 - measured} prompts takes about {(200 - measured) / 10}MB" in caplog.text
    assert path.stat().st_size == pytest.approx(estimate, rel=0.05)
    assert dataset.encoding_cost() == (0, 0)


def test_data_that_will_not_fit_is_refused_early(prompts, path, monkeypatch):
    monkeypatch.setattr("shutil.disk_usage", lambda _: SimpleNamespace(free=10**7))
    with pytest.raises(FewStepError, match="20.0MB, and the disk of .* has 10.0MB free"):
        checked(prompts, cache_at=path, encoder=(encoder := Encoder())).encode()
    assert encoder.calls["prompts"] <= 12


def test_a_cache_that_names_a_file_is_refused(prompts, tmp_path):
    with pytest.raises(FewStepError, match="cache: cannot use .*prompts.txt as a folder"):
        cache.cache_file(checked(prompts, cache=str(prompts)).config)
    assert cache.cache_file(checked(prompts, cache=str(tmp_path / "a/b")).config).parent.is_dir()
