"""How near some pictures are to the user's own, on the same prompts and seeds."""

from dataclasses import dataclass

import torch
from torch import Tensor

from .faults import seed_pairs
from .metrics import Estimate, is_clearly_above, kernel_spread, mean_of, paired_kernel_terms

LEAST_FOR_KID = 8
# KID's time grows with the square of a set, so a larger one is scored in parts.
PART = 1000
# The cosine distance between two seeds of a prompt: one that is assumed where there is no pair, and the least that
# is used, since an edit or an upscale draws nearly the same picture on every seed.
USUAL_SEED_DISTANCE, LEAST_SEED_DISTANCE = 0.3, 0.1
# KID is blind to some faults, so the look of pictures with any named fault loses this much.
FAULT_PENALTY = 15
# Rows that draw nearly the same pictures have so small an error that an invisible gap would pass it.
VISIBLE_GAP = 2


def _kid(terms: Tensor) -> Estimate:
    """The mean of a U-statistic's rows, with its jackknife error."""
    count = len(terms)
    return Estimate(float(terms.mean()), float(2 * terms.std() * (count - 1) / (count - 2) / count**0.5))


@dataclass(frozen=True)
class Score:
    likenesses: Tensor
    """For each picture: 100 if it is the user's on its seed, and 0 if it is as different as another seed's."""
    kid_terms: Tensor | None = None
    """None for too few pictures."""
    spread: float = 1.0
    """How far the user's own pictures are from one another, in KID's units."""
    faults: tuple[str, ...] = ()

    @classmethod
    def of(cls, features: Tensor, own: Tensor, prompts: int = 1, faults: tuple[str, ...] = ()) -> "Score":
        """Picture i has prompt i % `prompts`."""
        distances = 1 - torch.cosine_similarity(*seed_pairs(own, prompts))
        seed_distance = max(float(distances.mean()), LEAST_SEED_DISTANCE) if len(distances) else USUAL_SEED_DISTANCE
        likenesses = 100 * (1 - (1 - torch.cosine_similarity(features, own)) / seed_distance)
        if len(own) < LEAST_FOR_KID:
            return cls(likenesses, faults=faults)
        parts = -(-len(own) // PART)
        terms = map(paired_kernel_terms, features.tensor_split(parts), own.tensor_split(parts))
        return cls(likenesses, torch.cat(list(terms)), max(kernel_spread(own[:PART]), 1e-12), faults)

    @property
    def kid(self) -> Estimate | None:
        return None if self.kid_terms is None else _kid(self.kid_terms)

    @property
    def likeness(self) -> Estimate:
        return mean_of(self.likenesses)

    def look_at(self, errors: float) -> float:
        """The look, were KID so many standard errors better than measured."""
        assert self.kid
        kid = max(0.0, max(0.0, self.kid.value) - errors * self.kid.error)
        return 100 * (1 - (kid / self.spread) ** 0.5) - (FAULT_PENALTY if self.faults else 0)

    @property
    def look(self) -> Estimate | None:
        """KID on a scale that suits any model: 100 is the same, and 0 as far as two of the user's pictures are."""
        if self.kid is None:
            return None
        low, look, high = (max(0.0, self.look_at(errors)) for errors in (-1, 0, 1))
        return Estimate(look, max(high - look, look - low))

    @property
    def rank(self) -> tuple[float, float]:
        """Lower is better."""
        return -self.look_at(0) if self.kid else 0, -self.likeness.value

    def beats(self, other: "Score") -> bool:
        """Visibly, and beyond the error of the difference. Both drew the same seeds, so much of their luck cancels."""
        if self.kid_terms is None or other.kid_terms is None or self.look_at(0) < other.look_at(0) + VISIBLE_GAP:
            return False
        if other.faults and self.look_at(-2) > other.look_at(2):
            return True
        return is_clearly_above(_kid(other.kid_terms - self.kid_terms), len(self.kid_terms))
