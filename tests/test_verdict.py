"""The scores hold at small samples, and the verdict claims no more than they show."""

import pytest
import torch
from fewstep.evaluation.metrics import kernel_distance
from fewstep.evaluation.verdict import Score, verdict


def score(teacher, shift, seconds=1.0):
    return Score.of(0.8 * teacher + 0.6 * torch.randn_like(teacher) + shift, teacher, seconds)


@pytest.mark.parametrize("shift", [0, 0.5])
def test_paired_kid_is_unbiased_and_its_error_covers_its_spread(shift):
    torch.manual_seed(0)
    truth = kernel_distance(torch.randn(3000, 8).double() + shift, torch.randn(3000, 8).double()).value
    values, errors = torch.tensor([score(torch.randn(32, 8).double(), shift).kid for _ in range(300)]).T
    assert values.mean() == pytest.approx(truth, rel=0.1, abs=0.02)
    assert 0.9 < errors.mean() / values.std() < 1.6


def test_the_verdict_says_what_the_samples_can_and_cannot_tell():
    torch.manual_seed(0)
    features = torch.randn(32, 8).double()
    teacher, student = Score.of(features, features, 11.0), score(features, 0.7)
    assert teacher.kid == (0, 0)
    assert verdict(4, student, {4: score(features, 2), 6: student, 9: student, 14: teacher}, teacher, 32) == (
        "At 4 steps the adapter beats the teacher's best untrained solver at 4 steps, cannot be told from it at 6 to 9 "
        "steps with 32 samples, is worse than it at 14 steps, and runs at 11.0 times the speed of the teacher at 32 "
        "steps."
    )
    assert "is worse than the teacher's best untrained solver at 4" in verdict(4, student, {4: teacher}, teacher, 32)
    assert sum(score(features, 0.3).beats(score(features, 0.3)) for _ in range(200)) <= 10
