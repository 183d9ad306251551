"""Data as people keep it gives what its clean twin gives, or a message that names the file."""

import io
import json
import struct
import tarfile
import zlib
from collections import Counter

import numpy as np
import pytest
import torch
from data_folders import CAPTIONS, picture, write_clean
from fewstep.errors import FewStepError
from fewstep.training.config_file import build_config
from fewstep.training.data.dataset import Dataset
from fewstep.training.data.images import open_picture
from fewstep.training.data.order import Order
from fewstep.training.data.sources import Blob
from fewstep.training.data.text import decode
from PIL import Image


def write_messy(folder, captions=CAPTIONS):
    inner = folder / "1_things"
    (folder / "__MACOSX").mkdir(parents=True)
    inner.mkdir()
    sideways = Image.Exif()
    sideways[0x0112] = 6
    picture(0).transpose(Image.Transpose.ROTATE_90).save(inner / "Z photo.v2.PNG", exif=sideways)
    (inner / "z PHOTO.v2.TXT").write_bytes(f"{captions[0]}\r\n".encode("cp1252"))
    junk_under_alpha = np.array(picture(1).convert("RGBA"))
    junk_under_alpha[:8] = (12, 200, 7, 0)
    Image.fromarray(junk_under_alpha).save(inner / "b.png")
    (inner / "b.png.txt").write_bytes(captions[1].encode("utf-16"))
    picture(2).save(folder / "a.WEBP", lossless=True)
    (folder / "a.caption").write_bytes(f"\n  {captions[2]}\n\n".encode("utf-8-sig"))
    for stray in ("Thumbs.db", ".DS_Store", "._a.WEBP", "__MACOSX/b.png", "notes.pdf"):
        (folder / stray).write_bytes(b"\0junk")
    return folder


def checked(data, **settings):
    values = {"method": "flash", "model": "m", "data": str(data), "output": "o", "resolution": 64} | settings
    dataset = Dataset(build_config(values), ":memory:", "v1")
    dataset.check(quiet=True)
    return dataset


@pytest.fixture
def clean(tmp_path):
    return write_clean(tmp_path / "clean")


def test_a_messy_folder_is_its_clean_twin(clean, tmp_path):
    messy = checked(write_messy(tmp_path / "messy"))
    assert messy.digest() == checked(clean).digest()
    assert sorted(messy.captions()) == sorted(["", *CAPTIONS])
    assert messy.findings.skipped == [str(tmp_path / "messy/notes.pdf")]


def test_a_messy_folder_trains_the_same_adapter(tmp_path, make_trainer):
    adapters = []
    for write in (write_clean, write_messy):
        bench, trainer = make_trainer("sd3", data=str(write(tmp_path / write.__name__)), targets="paper", device="cpu")
        trainer.update()
        trainer.update()
        adapters.append(bench.export(tmp_path).read_bytes())
        (tmp_path / "cache.sqlite").unlink()
    assert adapters[0] == adapters[1]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "cp1252"])
@pytest.mark.parametrize("text", [*CAPTIONS, "é", "a", "naïve œuvre — 5°", ""])
def test_encodings_read_alike(text, encoding):
    assert decode(text.encode(encoding)) == text


@pytest.mark.parametrize("separator", [",", ";", "\t"])
def test_a_csv_table(clean, separator):
    expected = checked(clean).digest()
    rows = [f'.\\{number}.PNG{separator} "{caption}"{separator}7' for number, caption in enumerate(CAPTIONS)]
    lines = ["My pictures", "", f"File Name{separator}Caption{separator}score", rows[0], separator * 2, *rows[1:], ""]
    (clean / "Metadata.CSV").write_bytes("\r\n".join(lines).encode("cp1252"))
    for caption_file in clean.glob("*.txt"):
        caption_file.unlink()
    assert checked(clean).digest() == expected


def test_a_jsonl_table_and_its_bad_lines(clean):
    expected = checked(clean).digest()
    lines = [json.dumps({"file_name": f"{number}.png", "text": caption}) for number, caption in enumerate(CAPTIONS)]
    (clean / "metadata.jsonl").write_text("\n\n".join(lines))
    assert checked(clean).digest() == expected
    (clean / "metadata.jsonl").write_text("\n".join([*lines, "{oops", '{"file_name": "gone.png"}']))
    with pytest.raises(FewStepError, match=r"(?s)line 4.*line 5: gone.png does not exist"):
        checked(clean)


def test_images_that_a_table_leaves_out_are_named(clean):
    (clean / "metadata.csv").write_text("file_name,text\n0.png,a\n2.PNG,b")
    assert checked(clean).findings.skipped == [str(clean / "1.png")]


def test_images_of_one_stem_keep_their_own_captions(tmp_path):
    for number, name in enumerate(("a.png", "a.bmp")):
        picture(number).save(tmp_path / name)
        (tmp_path / f"{name}.txt").write_text(name)
    assert sorted(checked(tmp_path).captions()) == ["", "a.bmp", "a.png"]


def test_an_unquoted_comma_is_not_cut_off(clean):
    (clean / "metadata.csv").write_text("file_name,text\n0.png,a cat, on a mat\n")
    with pytest.raises(FewStepError, match="line 2: more cells than columns"):
        checked(clean)


def test_shard_members_may_come_in_any_order_but_not_stop_short(clean, tmp_path):
    with tarfile.open(tmp_path / "a.tar", "w") as shard:
        for name in ("2.txt", "0.png", "1.txt", "2.png", "1.png", "0.txt"):
            shard.add(clean / name, f"./x/{name}")
    assert checked(tmp_path / "a.tar").digest() == checked(clean).digest()
    with tarfile.open(tmp_path / "a.tar") as shard:
        last = shard.getmembers()[-1]
    for length in (last.offset, last.offset - 700):
        (tmp_path / "cut.tar").write_bytes((tmp_path / "a.tar").read_bytes()[:length])
        with pytest.raises(FewStepError, match="cut.tar: not a whole"):
            checked(tmp_path / "cut.tar")


def test_kohya_folders_repeat_and_name_their_images(tmp_path):
    folder = tmp_path / "set/10_blue bag"
    folder.mkdir(parents=True)
    picture(0).save(folder / "a.JPG", "JPEG")
    for data in (folder, folder.parent):
        dataset = checked(data)
        assert (len(dataset), list(dataset.captions())) == (10, ["", "blue bag"])


def test_every_unreadable_file_is_named(clean):
    (clean / "0.png").write_bytes((clean / "0.png").read_bytes()[:200])
    (clean / "empty.jpg").touch()
    with pytest.raises(FewStepError, match=r"(?s)0.png: .*truncated.*empty.jpg: not a readable image"):
        checked(clean)


@pytest.mark.parametrize("side", [13_000, 60_000])
def test_a_huge_image_is_refused_from_its_header(clean, side):
    png = io.BytesIO()
    picture(0).save(png, "PNG")
    header = b"IHDR" + struct.pack(">II", side, side) + png.getvalue()[24:29]
    (clean / "0.png").write_bytes(
        png.getvalue()[:12] + header + struct.pack(">I", zlib.crc32(header)) + png.getvalue()[33:]
    )
    with pytest.raises(FewStepError, match="0.png: over the limit of 160 megapixels"):
        checked(clean)


def test_sixteen_bit_depth_maps_keep_their_greys(tmp_path):
    Image.fromarray(np.array([[0, 32768, 65535]], np.uint16)).save(tmp_path / "d.png")
    assert np.asarray(open_picture(Blob("d", str(tmp_path / "d.png"))))[0, :, 0].tolist() == [0, 128, 255]


def test_data_that_cannot_teach_is_refused(clean, tmp_path):
    (tmp_path / "prompts.txt").write_text("a cat\n\n a dog \n")
    assert list(checked(tmp_path / "prompts.txt").captions()) == ["", "a cat", "a dog"]
    with pytest.raises(FewStepError, match="need images, not prompts alone"):
        checked(tmp_path / "prompts.txt", method="flow")
    with pytest.raises(FewStepError, match=r"0.png: task depth needs a \.control\.png"):
        checked(clean, task="depth", control="c")
    (clean / "0.txt").unlink()
    assert checked(clean).findings.uncaptioned == [str(clean / "0.png")]
    for caption_file in clean.glob("*.txt"):
        caption_file.unlink()
    with pytest.raises(FewStepError, match="has a caption"):
        checked(clean)


def test_the_cache_encodes_once_and_follows_changes(clean, tmp_path):
    calls = Counter()

    class Encoder:
        def encode_text(self, caption):
            calls["text"] += 1
            return {"length": torch.tensor(len(caption))}

        def encode_pictures(self, pictures):
            calls["pictures"] += 1
            return {"latent": pictures["image"].mean()}

    def encode(version):
        calls.clear()
        dataset = Dataset(checked(clean).config, tmp_path / "cache.sqlite", version)
        dataset.check(quiet=True)
        dataset.encode(Encoder())
        return calls["text"], calls["pictures"]

    assert [encode("v1"), encode("v1")] == [(4, 3), (0, 0)]
    picture(9).save(clean / "0.png")
    (clean / "1.txt").write_text("new")
    assert [encode("v1"), encode("v2")] == [(1, 1), (4, 3)]


def test_buckets_follow_the_shape(clean):
    picture(7, (40, 71)).save(clean / "tall.png")
    assert {size: len(items) for size, items in checked(clean, resolution=1024).buckets().items()} == {
        (768, 1344): 1,
        (1280, 832): 3,
    }


@pytest.mark.parametrize("seed", range(4))
def test_an_epoch_sees_every_item_and_processes_share_it_out(seed):
    buckets = [range(1, 8), range(8, 9), range(9, 21)]
    first, second = (Order(buckets, 3, seed, rank, 2) for rank in (0, 1))
    batches = [order.items(draw) for draw in range(4) for order in (first, second)]
    assert {item for batch in batches for item in batch} == set(range(1, 21))
    assert all(any(set(batch) <= set(bucket) for bucket in buckets) for batch in batches)
    assert first.items(50) == Order(buckets, 3, seed, 0, 2).items(50)
