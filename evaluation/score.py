"""How near some pictures are to the user's own, on the same prompts and seeds."""

from dataclasses import dataclass

import torch
from torch import Tensor

from .metrics import Estimate, kernel_spread, paired_kernel_terms

# In standard errors. Chance alone gives a larger gap in a given direction about one time in forty.
CLEAR_GAP = 2
LEAST_FOR_KID = 8
# KID's time grows with the square of a set, so a larger one is scored in parts.
PART = 1000


def _kid(terms: Tensor) -> Estimate:
    """The mean of a U-statistic's rows, with its jackknife error."""
    count = len(terms)
    return Estimate(float(terms.mean()), float(2 * terms.std() * (count - 1) / (count - 2) / count**0.5))


def mean_of(values: Tensor) -> Estimate:
    return Estimate(float(values.mean()), float(values.std() / len(values) ** 0.5) if len(values) > 1 else 0.0)


@dataclass(frozen=True)
class Score:
    cosines: Tensor
    kid_terms: Tensor | None = None
    """None for too few pictures."""
    spread: float = 1.0
    """How far the user's own pictures are from one another, in KID's units."""

    @classmethod
    def of(cls, features: Tensor, own: Tensor) -> "Score":
        cosines, parts = torch.cosine_similarity(features, own), -(-len(own) // PART)
        if len(own) < LEAST_FOR_KID:
            return cls(cosines)
        terms = map(paired_kernel_terms, features.tensor_split(parts), own.tensor_split(parts))
        return cls(cosines, torch.cat(list(terms)), kernel_spread(own[:PART]))

    @property
    def kid(self) -> Estimate | None:
        return None if self.kid_terms is None else _kid(self.kid_terms)

    @property
    def likeness(self) -> Estimate:
        return mean_of(100 * self.cosines)

    @property
    def look(self) -> float | None:
        """KID on a scale that suits any model: 100 is the same, and 0 as far as two of the user's pictures are."""
        if self.kid is None:
            return None
        return 100 * max(0.0, 1 - (max(0.0, self.kid.value) / max(self.spread, 1e-12)) ** 0.5)

    @property
    def distance(self) -> float:
        """What rows are ranked by."""
        return self.kid.value if self.kid else -self.likeness.value

    def beats(self, other: "Score") -> bool:
        """By KID, beyond the error of the difference. Both drew the same seeds, so much of their luck cancels."""
        if self.kid_terms is None or other.kid_terms is None:
            return False
        gap = _kid(other.kid_terms - self.kid_terms)
        return gap.value > CLEAR_GAP * gap.error
