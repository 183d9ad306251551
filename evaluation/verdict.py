"""Scores against the teacher's pictures of the same prompts and seeds, and the sentence that they support."""

from collections.abc import Mapping
from dataclasses import dataclass

import torch
from torch import Tensor

from .metrics import Estimate, paired_kernel_terms

# In standard errors. Chance alone gives a larger gap in a given direction about one time in forty.
CLEAR_GAP = 2
LEAST_SAMPLES = 4


def _kid(terms: Tensor) -> Estimate:
    """The mean of a U-statistic's rows, with its jackknife error."""
    count = len(terms)
    return Estimate(float(terms.mean()), float(2 * terms.std() * (count - 1) / (count - 2) / count**0.5))


def mean_of(values: Tensor) -> Estimate:
    return Estimate(float(values.mean()), float(values.std() / len(values) ** 0.5))


@dataclass(frozen=True)
class Score:
    kid_terms: Tensor
    cosines: Tensor
    seconds: float
    """For one image."""

    @classmethod
    def of(cls, features: Tensor, teacher: Tensor, seconds: float) -> "Score":
        return cls(paired_kernel_terms(features, teacher), torch.cosine_similarity(features, teacher), seconds)

    @property
    def kid(self) -> Estimate:
        return _kid(self.kid_terms)

    @property
    def likeness(self) -> Estimate:
        return mean_of(100 * self.cosines)

    def beats(self, other: "Score") -> bool:
        """By KID, beyond the error of the difference. Both drew the same seeds, so much of their luck cancels."""
        gap = _kid(other.kid_terms - self.kid_terms)
        return gap.value > CLEAR_GAP * gap.error


def _steps(count: int) -> str:
    return f"{count} step{'s' * (count != 1)}"


def verdict(steps: int, student: Score, solvers: Mapping[int, Score], teacher: Score, teacher_steps: int) -> str:
    """`solvers` holds the best untrained solver by its number of steps."""
    beaten = max((count for count, solver in solvers.items() if student.beats(solver)), default=0)
    better = min((count for count, solver in solvers.items() if count > beaten and solver.beats(student)), default=0)
    level = [count for count in sorted(solvers) if count > beaten and not 0 < better <= count]
    samples, rival = len(student.cosines), "the teacher's best untrained solver"
    claims = []
    if beaten:
        claims.append(f"beats {rival} at {_steps(beaten)}")
    if level:
        span = f"{level[0]} to " * (len(level) > 1) + _steps(level[-1])
        claims.append(f"cannot be told from {'it' if claims else rival} at {span} with {samples} samples")
    if better:
        claims.append(f"is worse than {'it' if claims else rival} at {_steps(better)}")
    speed = f"runs at {teacher.seconds / student.seconds:.1f} times the speed of the teacher at {teacher_steps} steps"
    return f"At {_steps(steps)} the adapter {', '.join(claims)}, and {speed}."
