"""Random streams that are named, not global, so that any draw can be made again."""

import hashlib
from dataclasses import dataclass

import torch
from torch import Tensor


def to_device(values: Tensor, device: torch.device) -> Tensor:
    """Does not wait for a CUDA card. MPS would read the source later, when it may be gone."""
    return values.to(device, non_blocking=device.type == "cuda")


class Stream:
    """Draws on the CPU from a generator that depends on `name` alone."""

    def __init__(self, *name: int | str) -> None:
        self.name = name
        digest = hashlib.sha256(repr(name).encode()).digest()
        self.generator = torch.Generator().manual_seed(int.from_bytes(digest[:8], "little"))

    def uniform(self, count: int, low: float = 0.0, high: float = 1.0) -> Tensor:
        return low + (high - low) * torch.rand(count, generator=self.generator)

    def choice(self, weights: Tensor, count: int) -> Tensor:
        return torch.multinomial(weights, count, replacement=True, generator=self.generator)

    def below(self, bound: int) -> int:
        return int(torch.randint(bound, (), generator=self.generator))

    def permutation(self, count: int) -> Tensor:
        return torch.randperm(count, generator=self.generator)

    def normal(self, shape: tuple[int, ...], device: torch.device) -> Tensor:
        return to_device(torch.randn(shape, generator=self.generator), device)

    def normal_like(self, like: Tensor) -> Tensor:
        return self.normal(tuple(like.shape), like.device).to(like.dtype)


class RowStreams:
    """A stream for each of some rows of a batch, so a row draws the same whichever rows are beside it."""

    def __init__(self, batch: Stream, purpose: str, rows: Tensor) -> None:
        self.streams = [Stream(*batch.name, purpose, row) for row in rows.tolist()]

    def uniform(self) -> Tensor:
        return torch.cat([stream.uniform(1) for stream in self.streams])

    def below(self, bound: int) -> Tensor:
        return torch.tensor([stream.below(bound) for stream in self.streams])

    def normal_like(self, like: Tensor) -> Tensor:
        rows = [torch.randn(like.shape[1:], generator=stream.generator) for stream in self.streams]
        return to_device(torch.stack(rows), like.device).to(like.dtype)


@dataclass(frozen=True)
class Streams:
    """The streams of a training run, the same in each of its processes."""

    seed: int

    def __call__(self, purpose: str, number: int) -> Stream:
        return Stream(purpose, self.seed, 0, number)  # The zero keeps the draws of saved runs.


class ImageNoise:
    """Fresh noise with one stream per image, so an image is the same alone as in its batch.

    ComfyUI tells a sampler nothing of `batch_index`, but it shapes the first noise, so that names the stream.
    """

    def __init__(self, first_noise: Tensor, seed: int) -> None:
        heads = first_noise.flatten(1)[:, :8].float().cpu()
        self.streams = [
            Stream("image", seed, head.numpy().tobytes().hex() if head.any() else row) for row, head in enumerate(heads)
        ]

    def __call__(self, like: Tensor) -> Tensor:
        return torch.stack([stream.normal_like(image) for stream, image in zip(self.streams, like, strict=True)])
