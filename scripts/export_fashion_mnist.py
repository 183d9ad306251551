"""Writes Fashion-MNIST (Zalando Research, MIT) as the tar shards that the demo configs and the benchmark read."""

import argparse
import gzip
import io
import tarfile
from pathlib import Path

from PIL import Image

CLASSES = ("t-shirt", "trouser", "pullover", "dress", "coat", "sandal", "shirt", "sneaker", "bag", "ankle boot")
DEBIAN_FOLDER = Path("/usr/share/datasets/fashion-mnist")
SHARD = 10_000


def write_shard(source: Path, split: str, numbers: range, path: Path) -> None:
    pixels = gzip.decompress((source / f"{split}-images-idx3-ubyte.gz").read_bytes())[16:]
    labels = gzip.decompress((source / f"{split}-labels-idx1-ubyte.gz").read_bytes())[8:]
    path.parent.mkdir(parents=True, exist_ok=True)
    with tarfile.open(path, "w") as shard:
        for number in numbers:
            picture, png = Image.frombytes("L", (28, 28), pixels[number * 784 : (number + 1) * 784]), io.BytesIO()
            picture.resize((112, 112), Image.Resampling.NEAREST).save(png, "PNG", compress_level=1)
            for suffix, content in (("png", png.getvalue()), ("txt", CLASSES[labels[number]].encode())):
                member = tarfile.TarInfo(f"{number:05}.{suffix}")
                member.size = len(content)
                shard.addfile(member, io.BytesIO(content))


def export(source: Path, target: Path) -> None:
    if not (source / "train-images-idx3-ubyte.gz").is_file():
        raise SystemExit(f"{source} lacks the Fashion-MNIST idx files. On Debian, install dataset-fashion-mnist.")
    for shard in range(6):
        write_shard(source, "train", range(shard * SHARD, (shard + 1) * SHARD), target / "train" / f"{shard}.tar")
    write_shard(source, "t10k", range(5000), target / "test.tar")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--source", type=Path, default=DEBIAN_FOLDER, help="the folder of the four idx.gz files")
    parser.add_argument("--output", type=Path, default=Path("runs/fashion"))
    arguments = parser.parse_args()
    export(arguments.source, arguments.output)
