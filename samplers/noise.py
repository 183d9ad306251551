"""Random streams that are named, not global, so that any draw can be made again."""

import hashlib
from dataclasses import dataclass

import torch
from torch import Tensor


class Stream:
    """Draws on the CPU from a generator that depends on `name` alone."""

    def __init__(self, *name: int | str) -> None:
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
        return torch.randn(shape, generator=self.generator).to(device, non_blocking=True)

    def normal_like(self, like: Tensor) -> Tensor:
        return self.normal(tuple(like.shape), like.device).to(like.dtype)


@dataclass(frozen=True)
class Streams:
    """The streams of one process of a training run."""

    seed: int
    process_index: int = 0

    def __call__(self, purpose: str, number: int) -> Stream:
        return Stream(purpose, self.seed, self.process_index, number)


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
