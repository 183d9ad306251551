"""The Fashion demo's judge: a small classifier of real garments, taught to ignore the speckle that DINOv2 sees first.

Run this file to train it again, on the training split of Fashion-MNIST (Zalando Research, MIT).
"""

import argparse
import gzip
from pathlib import Path

import torch
from safetensors.torch import load_file, save_file
from torch import Tensor, nn
from torch.nn import functional

WEIGHTS = Path(__file__).with_suffix(".safetensors")
DEBIAN_FOLDER = Path("/usr/share/datasets/fashion-mnist")
SIDE, FEATURES, UPDATES, BATCH = 28, 64, 2000, 64
MOST_SPECKLE = 0.08


class Garments(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.body = nn.Sequential(
            nn.Conv2d(1, 16, 3, padding=1), nn.SiLU(),
            nn.Conv2d(16, 32, 4, stride=2, padding=1), nn.SiLU(),
            nn.Conv2d(32, 32, 4, stride=2, padding=1), nn.SiLU(),
            nn.Flatten(), nn.Linear(32 * 7 * 7, FEATURES), nn.LayerNorm(FEATURES, elementwise_affine=False),
        )  # fmt: skip
        self.head = nn.Sequential(nn.SiLU(), nn.Linear(FEATURES, 10))

    @classmethod
    def trained(cls) -> "Garments":
        judge = cls().requires_grad_(False)
        judge.load_state_dict(load_file(WEIGHTS))
        return judge

    def features(self, pictures: Tensor) -> Tensor:
        """Of 8-bit pictures of shape (rows, height, width, channels)."""
        grey = functional.adaptive_avg_pool2d(pictures.float().mean(-1)[:, None], SIDE)
        return self.body(grey / 127.5 - 1)


def read_split(source: Path, split: str) -> tuple[Tensor, Tensor]:
    def read(name: str, header: int) -> Tensor:
        return torch.frombuffer(bytearray(gzip.decompress((source / name).read_bytes())[header:]), dtype=torch.uint8)

    pictures = read(f"{split}-images-idx3-ubyte.gz", 16).view(-1, SIDE, SIDE, 1)
    return pictures, read(f"{split}-labels-idx1-ubyte.gz", 8).long()


def train(source: Path) -> None:
    torch.manual_seed(0)
    judge, (pictures, labels) = Garments(), read_split(source, "train")
    optimizer = torch.optim.AdamW(judge.parameters())
    rates = torch.optim.lr_scheduler.OneCycleLR(optimizer, 4e-3, total_steps=UPDATES)
    for rows in torch.randint(len(labels), (UPDATES, BATCH)):
        speckle = 255 * MOST_SPECKLE * torch.rand(BATCH, 1, 1, 1) * torch.randn(BATCH, SIDE, SIDE, 1)
        optimizer.zero_grad()
        scores = judge.head(judge.features((pictures[rows] + speckle).clamp(0, 255)))
        functional.cross_entropy(scores, labels[rows]).backward()
        optimizer.step()
        rates.step()
    save_file({name: weight.half() for name, weight in judge.state_dict().items()}, WEIGHTS)
    judge, (pictures, labels) = Garments.trained(), read_split(source, "t10k")
    named = torch.cat([judge.head(judge.features(part)).argmax(1) for part in pictures.split(500)])
    print(f"It names {(named == labels).float().mean():.1%} of the test split.")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--source", type=Path, default=DEBIAN_FOLDER, help="the folder of the four idx.gz files")
    train(parser.parse_args().source)
