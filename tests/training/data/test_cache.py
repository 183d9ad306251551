"""The cache holds only sound encodings of what the run reads, and runs can share it."""

from types import SimpleNamespace

import pytest
from checked_data import Encoder, checked
from data_folders import picture, write_clean
from fewstep.errors import FewStepError
from fewstep.training.data.order import Order


@pytest.fixture
def data(tmp_path):
    return write_clean(tmp_path / "set")


@pytest.fixture
def path(tmp_path):
    return tmp_path / "cache"


@pytest.fixture
def prompts(tmp_path):
    (tmp_path / "prompts.txt").write_text("\n".join(f"prompt {number}" for number in range(200)))
    return tmp_path / "prompts.txt"


def with_images(data, path=None, encoder=None):
    return checked(data, cache_at=path, encoder=encoder, method="flow")


def everything(dataset):
    return range(1, len(dataset) + 1)


def encode_all(dataset):
    dataset.encode(everything(dataset))


def encode(data, path, version="v1"):
    """How many captions and pictures a new run encodes."""
    encode_all(with_images(data, path, encoder := Encoder(version)))
    return encoder.calls["prompts"], encoder.calls["images"]


def entries(dataset):
    keys = [key for number in range(1, len(dataset) + 1) for key in dataset.keys(number)]
    return [tensor.sum().item() for key in keys for tensor in dataset.read(key).values()]


def test_the_cache_encodes_once_and_follows_changes(data, path):
    assert [encode(data, path), encode(data, path)] == [(3, 3), (0, 0)]
    picture(9).save(data / "0.png")
    (data / "1.txt").write_text("new")
    assert [encode(data, path), encode(data, path, "v2")] == [(1, 1), (3, 3)]


def test_a_damaged_entry_is_named_and_the_next_run_encodes_it_again(data, path):
    encode_all(dataset := with_images(data, path))
    sound = entries(dataset)
    for file in (min(path.glob("*.cached")), path / "pictures.json"):
        file.write_bytes(file.read_bytes()[:-3])
    with pytest.raises(FewStepError, match="removed or damaged. Run again"):
        entries(dataset)
    assert sum(encode(data, path)) == 1
    assert entries(with_images(data, path)) == sound


def test_a_picture_is_decoded_only_for_the_first_check(data, path, monkeypatch):
    expected = with_images(data, path).digest()
    monkeypatch.setattr("fewstep.training.data.dataset.open_picture", lambda _: 1 / 0)
    assert with_images(data, path).digest() == expected


def test_a_nan_names_its_image_and_is_not_kept(data, path):
    class BadVae(Encoder):
        def encode_image(self, image):
            return {"latent": 1 / image.sum() * 0}

    picture(0).point(lambda _: 0).save(data / "1.png")
    with pytest.raises(FewStepError, match=r"VAE gave NaN .*1\.png"):
        encode_all(with_images(data, path, BadVae()))
    dataset = with_images(data, path, encoder := Encoder())
    encode_all(dataset)
    assert encoder.calls["prompts"] == 0
    assert all(dataset.read(dataset.keys(number)[1])["latent"].isfinite() for number in (1, 2, 3))


@pytest.mark.parametrize("change", [picture(9).save, lambda file: file.unlink(), lambda file: file.write_text("x")])
def test_an_image_that_changes_after_the_check_is_named(data, change):
    dataset = with_images(data)
    change(data / "1.png")
    with pytest.raises(FewStepError, match="1.png changed or vanished"):
        encode_all(dataset)


def test_two_runs_may_encode_into_one_cache_at_once(data, path):
    encode_all(first := with_images(data, path, Encoder(before_each=lambda: encode(data, path))))
    assert len(entries(first)) == 6 and encode(data, path) == (0, 0)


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
    estimate, measured = dataset.encoding_cost(everything(dataset)).bytes, dataset.encoder.calls["prompts"]
    assert measured <= 12
    encode_all(dataset)
    assert f"takes about {(200 - measured) / 10}MB" in caplog.text
    assert sum(file.stat().st_size for file in path.iterdir()) == pytest.approx(estimate, rel=0.05)
    assert dataset.encoding_cost(everything(dataset)) == (0, 0)


def test_data_that_will_not_fit_is_refused_early(prompts, path, monkeypatch):
    monkeypatch.setattr("shutil.disk_usage", lambda _: SimpleNamespace(free=10**7))
    with pytest.raises(FewStepError, match="20.0MB, and the disk of .* has 10.0MB free"):
        encode_all(checked(prompts, cache_at=path, encoder=(encoder := Encoder())))
    assert encoder.calls["prompts"] <= 12


def test_a_cache_that_names_a_file_is_refused(open_training, tmp_path):
    with pytest.raises(FewStepError, match="cache: .*prompts.txt is a file"):
        open_training(model="demo", cache=str(tmp_path / "prompts.txt"))
    open_training(model="demo", cache=str(tmp_path / "a/b"))
    assert any((tmp_path / "a/b/encoded_data").iterdir())
