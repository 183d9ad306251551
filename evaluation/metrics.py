"""KID, FD-DINOv2, recall and CLIP score. They judge a model, so nothing here may feed a loss."""

import os
import time
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from scipy.special import stdtrit
from torch import Tensor
from torch.nn import functional
from torchvision.transforms.functional import normalize

from ..downloads import downloaded
from ..errors import FewStepError

BATCH = 50
DOWNLOAD_SECONDS = 600
# Recall's time grows with the square of a set, so a larger one is thinned.
MOST_FOR_RECALL = 5000
DINO = "facebook/dinov2-small"
IMAGENET_MEAN, IMAGENET_DEVIATION = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)


def _fetched(name: str, download: Callable[[], Any], seconds: float | None = None) -> Any:
    seconds = DOWNLOAD_SECONDS if seconds is None else seconds
    deadline = time.monotonic() + seconds

    def check() -> None:
        if time.monotonic() > deadline:
            raise FewStepError(f"{name} did not arrive within {seconds} seconds. Check the connection.")

    return downloaded(name, download, check)


def _pretrained(kind: Any, name: str, seconds: float | None = None, **options: Any) -> Any:
    """The cache comes first, so that a model that is here needs no network and no working proxy."""
    try:
        return kind.from_pretrained(name, local_files_only=True, **options)
    except (OSError, ValueError):
        return _fetched(name, lambda: kind.from_pretrained(name, **options), seconds)


def judged_size(picture_side: int) -> int:
    """DINOv2's usual 224 pixels, or less for the built-in models, whose pictures are enlarged from tiny ones."""
    return 56 if picture_side <= 112 else 112 if picture_side <= 256 else 224


class Dino:
    """The pooled output of DINOv2-small, on 8-bit pictures of shape (rows, height, width, 3)."""

    def __init__(self, device: torch.device, seconds: float | None = None) -> None:
        """`seconds` limits the wait for a download."""
        # Not AutoModel, which asks the hub for an adapter even when told to use the cache.
        from transformers import Dinov2Model

        self.model = _pretrained(Dinov2Model, DINO, seconds, use_safetensors=True).to(device).eval()
        self.device = device
        self.size: int | None = None
        """At which it sees all pictures. The first ones set it."""

    @torch.no_grad()
    def __call__(self, pictures: Tensor) -> Tensor:
        self.size = self.size or judged_size(max(pictures.shape[1:3]))
        small = functional.interpolate(pictures.movedim(-1, 1), (self.size, self.size), mode="bicubic", antialias=True)
        pixels = normalize(small.to(self.device) / 255, IMAGENET_MEAN, IMAGENET_DEVIATION)
        return torch.cat([self.model(part).pooler_output.cpu() for part in pixels.split(BATCH)]).double()


def pixel_features(pictures: Tensor) -> Tensor:
    """Thumbnails, which stand in for DINOv2 where only the pictures are wanted. They miss blur, so show no score."""
    return functional.adaptive_avg_pool2d(pictures.movedim(-1, 1).double() / 127.5 - 1, 32).flatten(1)


class Inception:
    """The features of the original FID, from torch-fidelity, on 8-bit pictures of shape (rows, height, width, 3)."""

    def __init__(self, device: torch.device) -> None:
        try:
            from torch_fidelity.feature_extractor_inceptionv3 import FeatureExtractorInceptionV3
        except ImportError as error:
            raise FewStepError("Inception FID needs a library: pip install torch-fidelity") from error
        # The library's weights are a .pth file. This lets torch read tensors from it, and never run code.
        os.environ["TORCH_FORCE_WEIGHTS_ONLY_LOAD"] = "1"
        self.model = _fetched("Inception", lambda: FeatureExtractorInceptionV3("inception", ["2048"])).to(device)
        self.device = device

    @torch.no_grad()
    def __call__(self, pictures: Tensor) -> Tensor:
        parts = pictures.movedim(-1, 1).split(BATCH)
        return torch.cat([self.model(part.contiguous().to(self.device))[0].cpu() for part in parts]).double()


def frechet_distance(first: Tensor, second: Tensor) -> float:
    """Between the Gaussians that fit two sets of features."""
    a, b = first.T.cov(), second.T.cov()
    values, vectors = torch.linalg.eigh(a)
    root = vectors * values.clamp(min=0).sqrt() @ vectors.T
    cross = torch.linalg.eigvalsh(root @ b @ root).clamp(min=0).sqrt().sum()
    return float((first.mean(0) - second.mean(0)).square().sum() + a.trace() + b.trace() - 2 * cross)


class Estimate(NamedTuple):
    value: float
    error: float
    """One standard error."""

    def __format__(self, style: str) -> str:
        return f"{self.value:{style or '.2f'}} ± {self.error:{style or '.2f'}}"


def mean_of(values: Tensor) -> Estimate:
    return Estimate(float(values.mean()), float(values.std() / len(values) ** 0.5) if len(values) > 1 else 0.0)


def is_clearly_above(gap: Estimate, count: int, chance: float = 0.025) -> bool:
    """A one-sided t-test that `gap`, from `count` pictures, is above zero."""
    return count > 1 and bool(gap.value > stdtrit(count - 1, 1 - chance) * gap.error)


def _kernel_sums(first: Tensor, second: Tensor) -> Tensor:
    """For each row of `first`, its cubic kernel summed over `second`."""
    return torch.cat([((part @ second.T / first.shape[1] + 1) ** 3).sum(1) for part in first.split(1000)])


def paired_kernel_terms(first: Tensor, second: Tensor) -> Tensor:
    """Each row's part of KID (arXiv 1801.01401), where row i of both sets shares a prompt and a seed.

    Their mean is the distance. It leaves out the pairs of a row with its own partner (Gretton et al. 2012, lemma 6),
    so it stays unbiased, and the luck of the draw that both sets share cancels.
    """

    def with_others(own: Tensor, other: Tensor) -> Tensor:
        return _kernel_sums(own, other) - ((own * other).mean(1) + 1) ** 3

    terms = with_others(first, first) - with_others(first, second)
    return (terms + with_others(second, second) - with_others(second, first)) / (len(first) - 1)


def kernel_spread(features: Tensor) -> float:
    """Half the mean KID between one row and another."""
    count, with_self = len(features), (features.square().mean(1) + 1) ** 3
    return float(with_self.mean() - (_kernel_sums(features, features) - with_self).sum() / (count * (count - 1)))


def recall(samples: Tensor, reference: Tensor) -> float:
    """The share of the reference within some sample's distance to its third-nearest fellow (arXiv 1904.06991)."""
    samples, reference = (rows[:: -(-len(rows) // MOST_FOR_RECALL)] for rows in (samples, reference))
    radii = torch.cat([torch.cdist(part, samples).kthvalue(1 + 3).values for part in samples.split(1000)])
    covered = [(torch.cdist(part, samples) <= radii).any(1) for part in reference.split(1000)]
    return float(torch.cat(covered).double().mean())


class ClipScore:
    """100 times the cosine between a picture and its caption."""

    def __init__(self, name: str) -> None:
        from transformers import CLIPModel, CLIPProcessor

        self.model = _pretrained(CLIPModel, name, use_safetensors=True).eval()
        self.processor = _pretrained(CLIPProcessor, name)

    @torch.no_grad()
    def __call__(self, pictures: Tensor, captions: list[str]) -> list[float]:
        most = self.model.config.text_config.max_position_embeddings
        words = self.processor.tokenizer(captions, return_tensors="pt", padding=True, truncation=True, max_length=most)
        pixels = self.processor.image_processor(list(pictures.numpy()), return_tensors="pt")
        output = self.model(**words, **pixels)
        return (100 * torch.cosine_similarity(output.image_embeds, output.text_embeds).clamp(min=0)).tolist()
