"""Data as people keep it gives what its clean twin gives, or a message that names the file."""

import io
import json
import os
import shutil
import struct
import tarfile
import zlib

import numpy as np
import pytest
from checked_data import captions, captions_in, checked
from data_folders import CAPTIONS, picture, write_clean
from fewstep.errors import FewStepError
from fewstep.training.data.images import open_picture
from fewstep.training.data.order import Order
from fewstep.training.data.sources import Blob
from fewstep.training.data.text import decode
from PIL import Image, ImageCms, ImageOps, PngImagePlugin
from safetensors.torch import load_file
from support import exported


def write_messy(folder):
    inner = folder / "1_things"
    (folder / "__MACOSX").mkdir(parents=True)
    inner.mkdir()
    sideways = Image.Exif()
    sideways[0x0112] = 6
    picture(0).transpose(Image.Transpose.ROTATE_90).save(inner / "Z photo.v2.PNG", exif=sideways)
    (inner / "z PHOTO.v2.TXT").write_bytes(f"{CAPTIONS[0]}\r\n".encode())
    junk_under_alpha = np.array(picture(1).convert("RGBA"))
    junk_under_alpha[:8] = (12, 200, 7, 0)
    Image.fromarray(junk_under_alpha).save(inner / "b.png")
    (inner / "b.png.txt").write_bytes(CAPTIONS[1].encode("utf-16"))
    picture(2).save(folder / "a.WEBP", lossless=True)
    (folder / "a.caption").write_bytes(f"\n  {CAPTIONS[2]}\n\n".encode("utf-8-sig"))
    for stray in ("Thumbs.db", ".DS_Store", "._a.WEBP", "__MACOSX/b.png", "notes.pdf"):
        (folder / stray).write_bytes(b"\0junk")
    return folder


@pytest.fixture
def clean(tmp_path):
    return write_clean(tmp_path / "clean")


def test_a_messy_folder_is_its_clean_twin(clean, tmp_path):
    messy = checked(write_messy(tmp_path / "messy"))
    assert messy.digest() == checked(clean).digest()
    assert captions_in(messy) == sorted(CAPTIONS)
    assert messy.findings.skipped == [str(tmp_path / "messy/notes.pdf")]


def test_a_messy_folder_trains_the_same_adapter(tmp_path, make_training):
    adapters = []
    for write in (write_clean, write_messy):
        training = make_training("sd3", data=str(write(tmp_path / write.__name__)), targets="paper", device="cpu")
        training.trainer.update()
        training.trainer.update()
        adapters.append({name: value.tolist() for name, value in load_file(exported(training, tmp_path)).items()})
        shutil.rmtree(tmp_path / "encoded_data")
    assert adapters[0] == adapters[1]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize("text", [*CAPTIONS, "é", "a", "naïve œuvre — 5°", "", "„Größe ß“", "ação «é» hää"])
def test_encodings_read_alike(text, encoding):
    assert decode(text.encode(encoding)) == text


@pytest.mark.parametrize("separator", [",", ";", "\t"])
def test_a_csv_table(clean, separator):
    expected = checked(clean).digest()
    rows = [f'.\\{number}.PNG{separator} "{caption}"{separator}7' for number, caption in enumerate(CAPTIONS)]
    lines = ["My pictures", "", f"File Name{separator}Caption{separator}score", rows[0], separator * 2, *rows[1:], ""]
    (clean / "Metadata.CSV").write_bytes("\r\n".join(lines).encode("utf-8-sig"))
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
    assert captions(tmp_path) == ["a.bmp", "a.png"]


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
        assert (len(dataset), captions_in(dataset)) == (10, ["blue bag"])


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
    assert captions(tmp_path / "prompts.txt") == ["a cat", "a dog"]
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


def test_buckets_follow_the_shape(clean):
    picture(7, (40, 71)).save(clean / "tall.png")
    assert {size: len(items) for size, items in checked(clean, resolution=1024).buckets().items()} == {
        (768, 1344): 1,
        (1280, 832): 3,
    }


@pytest.mark.parametrize("seed", range(4))
def test_an_epoch_sees_every_item(seed):
    buckets = [range(1, 8), range(8, 9), range(9, 21)]
    order = Order(buckets, 3, seed)
    batches = [order.items(draw) for draw in range(8)]
    assert {item for batch in batches for item in batch} == set(range(1, 21))
    assert all(any(set(batch) <= set(bucket) for bucket in buckets) for batch in batches)
    assert order.items(50) == Order(buckets, 3, seed).items(50)


def test_digests_are_those_that_format_1_saved(tmp_path):
    """The values come from the first release. The shapes sort one way by bucket and another by size."""
    for number, size in enumerate([(52, 76), (50, 75), (40, 96), (44, 88), (45, 88), (76, 52), (75, 50), (9, 9)] * 2):
        Image.new("RGB", size, (number, 0, 0)).save(tmp_path / f"{number}.png")
        (tmp_path / f"{number}.txt").write_text(f"café {number}", encoding="utf-8")
    assert checked(tmp_path, resolution=1024).digest() == "16 items, b3fbd9620f082b8a"
    assert checked(tmp_path / "0.txt").digest() == "1 items, ec499de776743299"


@pytest.mark.parametrize("size", [(832, 1216), (1216, 832), (896, 1152), (768, 1344), (704, 1408), (1536, 640)])
@pytest.mark.parametrize("shrink", [1, 4])
def test_a_picture_of_a_native_shape_is_not_cropped(tmp_path, size, shrink):
    Image.new("RGB", (size[0] // shrink, size[1] // shrink)).save(tmp_path / "a.png")
    assert list(checked(tmp_path, resolution=1024, task="upscale").buckets()) == [size]


def test_an_image_takes_the_nearest_of_the_given_sizes(clean):
    assert checked(clean, sizes=[(64, 64), (80, 48), (48, 80)]).buckets() == {(80, 48): range(1, 4)}


@pytest.mark.parametrize("name", ["100_FUJI", "101_PANA", "512_crops", "128_Crops", "768_portraits", "12_2024"])
def test_other_numbered_folders_are_not_kohyas(clean, name):
    (clean / name).mkdir()
    picture(5).save(clean / name / "a.png")
    dataset = checked(clean)
    assert (len(dataset), dataset.findings.uncaptioned) == (4, [str(clean / name / "a.png")])


def test_side_files_of_other_trainers_are_not_pictures(clean):
    expected = checked(clean).digest()
    picture(5).save(clean / "0.mask.png")
    with_mask = checked(clean, task="inpaint").digest()
    (clean / "0.mask.png").rename(clean / "0-masklabel.png")
    (clean / "_controls").mkdir()
    for name in ("0-condlabel.png", "_controls/0.depth.jpg"):
        picture(6).save(clean / name)
    assert (checked(clean).digest(), checked(clean, task="inpaint").digest()) == (expected, with_mask)


@pytest.mark.parametrize(("output", "written"), [("run", "run"), (".", "."), ("new", "earlier")])
def test_a_runs_own_pictures_are_not_data(clean, output, written):
    expected = checked(clean).digest()
    (clean / written / "previews").mkdir(parents=True)
    for name in ("previews/0000250.png", "comparison.png"):
        picture(5).save(clean / written / name)
    if output != written:
        (clean / written / "state.safetensors").touch()
    assert checked(clean, output=str(clean / output)).digest() == expected


@pytest.mark.parametrize("orientation", range(1, 9))
@pytest.mark.parametrize("suffix", ["jpg", "png", "tif", "webp"])
def test_every_orientation_is_pillows(tmp_path, orientation, suffix):
    exif = Image.Exif()
    exif[0x0112] = orientation
    picture(0).save(path := tmp_path / f"a.{suffix}", exif=exif)
    with path.open("rb") as file:
        assert np.array_equal(open_picture(Blob.of_file(path)), ImageOps.exif_transpose(Image.open(file)))


@pytest.mark.filterwarnings("ignore:Corrupt EXIF")
def test_odd_exif_data_does_not_stop_a_picture(tmp_path):
    orientation, resolution_as_text = struct.pack("<HHII", 0x112, 3, 1, 6), struct.pack("<HHI4s", 0x11A, 2, 3, b"72")
    exif = b"Exif\0\0II*\0" + struct.pack("<IH", 8, 2) + orientation + resolution_as_text + bytes(4)
    picture(0).save(tmp_path / "a.jpg", exif=exif)
    assert open_picture(Blob.of_file(tmp_path / "a.jpg")).size == (32, 48)
    for junk in (b"junk, not a TIFF header", b"II*\0", b"II*\0\xff\xff\xff\x7f"):
        picture(0).save(tmp_path / "a.png", exif=junk)
        assert np.array_equal(open_picture(Blob.of_file(tmp_path / "a.png")), picture(0))


@pytest.mark.parametrize("suffix", ["png", "tif", "webp"])
def test_a_picture_with_a_colour_profile_trains_as_it_is_shown(tmp_path, suffix):
    def opened(stored, profile):
        stored.save(path := tmp_path / f"a.{suffix}", icc_profile=profile, lossless=True)
        return np.asarray(open_picture(Blob.of_file(path))).astype(int)

    srgb = ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes()
    green_for_red = srgb.replace(b"rXYZ", b"....").replace(b"gXYZ", b"rXYZ").replace(b"....", b"gXYZ")
    clean = np.asarray(picture(0))
    assert abs(opened(Image.fromarray(clean[..., [1, 0, 2]]), green_for_red) - clean).max() <= 1
    assert np.array_equal(opened(picture(0), srgb), clean)
    assert np.array_equal(opened(picture(0), srgb[:200]), clean)


def test_a_picture_with_megabytes_of_xmp_is_its_clean_twin(clean):
    expected, text = checked(clean).digest(), PngImagePlugin.PngInfo()
    text.add_itxt("XML:com.adobe.xmp", "<rdf:li>edit</rdf:li>" * 80_000, zip=True)
    picture(0).save(clean / "0.png", pnginfo=text)
    assert checked(clean).digest() == expected


def test_float_depth_maps_keep_their_greys(tmp_path):
    def greys(*values):
        Image.fromarray(np.array([values], np.float32)).save(tmp_path / "d.tif")
        return np.asarray(open_picture(Blob.of_file(tmp_path / "d.tif")))[0, :, 0].tolist()

    assert greys(0, 0.7, 1.01) == greys(0, 178, 255) == [0, 178, 255]
    for values in ((0.5, 7.25), (0, np.nan)):
        with pytest.raises(FewStepError, match="Scale them"):
            greys(*values)


def test_a_list_in_a_cell_is_several_captions(clean):
    (clean / "metadata.jsonl").write_text('{"file_name": "0.png", "text": ["bag", "coat"]}')
    assert (len(checked(clean)), captions(clean)) == (2, ["bag", "coat"])


def test_pictures_below_a_table_that_it_leaves_out_are_named(clean):
    (clean.parent / "metadata.csv").write_text("file_name,text\nclean/0.png,a\nclean/2.png,b")
    assert checked(clean.parent).findings.skipped == [str(clean / "1.png")]


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("metadata.csv", b"file_name,label\n0.png,a", "text or caption or prompt. It has file_name, label"),
        ("metadata.jsonl", b'{"file_name": "0.png", "label": "a"}', "text or caption or prompt"),
        ("metadata.jsonl", b'{"file_name": "0.png", "text": {"en": "a"}}', "line 1: a caption must be text"),
        ("metadata.jsonl", b'{"file_name": "0.png", "text": "a \\ud83d"}', "line 1: .*half an emoji"),
        ("0.json", b'{"caption": "a \\ud83d"}', "0.json: .*half an emoji"),
        ("0.txt", "一只红色的包".encode("gbk"), "0.txt: .*UTF-8"),
        ("0.txt", "a bag\nžlutá taška".encode("cp1250"), "0.txt: line 2 is not UTF-8"),
        ("0.txt", "café".encode("cp1252"), "0.txt: .*UTF-8"),
        ("0.txt", "a 包".encode("gbk"), "0.txt: .*UTF-8"),
        ("0.txt", "красная сумка".encode("cp1251"), "0.txt: .*UTF-8"),
        ("0.txt", "赤いバッグ".encode("shift_jis"), "0.txt: .*UTF-8"),
        ("0.txt", "빨간 가방".encode("euc_kr"), "0.txt: .*UTF-8"),
        ("0.txt", "cafés\n".encode() + "cafés".encode("cp1252"), "0.txt: .*UTF-8"),
        ("0.txt", b"bag\n" + "coat".encode("utf-16-le"), "0.txt: .*UTF-8"),
    ],
    ids=lambda value: ascii(value)[:20],
)
def test_a_caption_that_would_be_misread_names_its_file(clean, name, content, message):
    (clean / "0.txt").unlink()
    (clean / name).write_bytes(content)
    with pytest.raises(FewStepError, match=message):
        checked(clean)


def test_an_unreadable_folder_is_named(clean, monkeypatch):
    def listdir(folder, real=os.listdir):
        """Permissions do not bind root, who runs the tests in containers."""
        if folder != clean:
            raise PermissionError(13, "Permission denied")
        return real(folder)

    monkeypatch.setattr(os, "listdir", listdir)
    (clean / "lost+found").mkdir()
    assert checked(clean).findings.skipped == [str(clean / "lost+found")]
    (clean / "private").mkdir()
    with pytest.raises(FewStepError, match="private: Permission denied"):
        checked(clean)


def test_many_problems_are_counted(clean):
    (clean / "metadata.csv").write_text("file_name,text\n" + "".join(f"gone{n}.png,a\n" for n in range(500)))
    with pytest.raises(FewStepError, match=r"(?s)gone0.png.*gone19.png does not exist\n  and 480 more$"):
        checked(clean)


@pytest.mark.parametrize("name", ["a.txt", "a.csv", "a.jsonl", "a.json"])
def test_a_huge_list_is_refused_unread(tmp_path, name):
    (tmp_path / name).touch()
    os.truncate(tmp_path / name, 2 << 30)
    with pytest.raises(FewStepError, match=f"{name}: .*over the limit of 512 MB"):
        checked(tmp_path / name)
    (tmp_path / name).unlink()
