"""The scores hold at small samples, and the verdict claims no more than they show."""

import re

import pytest
import torch
from fewstep.evaluation import metrics
from fewstep.evaluation.judge import ImageBatch, Judge, SamplerSetup
from fewstep.evaluation.score import Score
from fewstep.evaluation.verdict import verdict


def score(teacher, shift):
    return Score.of(0.8 * teacher + 0.6 * torch.randn_like(teacher) + shift, teacher)


@pytest.mark.parametrize("shift", [0, 0.5])
def test_paired_kid_is_unbiased_and_its_error_covers_its_spread(shift):
    torch.manual_seed(0)
    # Of two unit Gaussians in 8 dimensions, from their first three moments.
    square = 8 * shift**2
    truth = 3 * square / 8 + 3 * square**2 / 8**2 + (square**3 + 3 * (8 + 2) * square + 6 * square**2) / 8**3
    values, errors = torch.tensor([score(torch.randn(32, 8).double(), shift).kid for _ in range(300)]).T
    assert values.mean() == pytest.approx(truth, rel=0.1, abs=0.02)
    assert 0.9 < errors.mean() / values.std() < 1.6


def test_an_equal_seldom_wins_by_chance():
    torch.manual_seed(0)
    features = torch.randn(32, 8).double()
    assert sum(score(features, 0.3).beats(score(features, 0.3)) for _ in range(200)) <= 10


def test_the_work_of_scoring_grows_in_proportion(monkeypatch):
    torch.manual_seed(0)
    pairs, sums = [], metrics._kernel_sums
    monkeypatch.setattr(metrics, "_kernel_sums", lambda a, b: (pairs.append(len(a) * len(b)), sums(a, b))[1])
    small = score(torch.randn(2000, 8).double(), 0.5).kid
    work, pairs[:] = sum(pairs), []
    assert score(torch.randn(8000, 8).double(), 0.5).kid.value == pytest.approx(small.value, abs=3 * small.error)
    assert sum(pairs) <= 4 * work


def setup(name, steps, shift, passes=1):
    """Its pictures are Gaussian features, moved by `shift`. It yields the odd ones first."""

    def draw(count):
        values = torch.randn(128, 1, 1, 1, 64, generator=torch.Generator().manual_seed(0)).double()[:count] + shift
        for first in (1, 0):
            yield ImageBatch(range(first, count, 2), values[first::2], "", steps * passes)

    return SamplerSetup(name, steps, draw, "euler", passes)


@pytest.mark.parametrize(
    ("adapter", "plain", "rival", "count", "said"),
    [
        (0.02, {2: 2, 4: 1}, None, 32, "Good. 4 steps look like your 30, and are 15 times faster."),
        (0.02, {2: 2, 4: 1}, 0.02, 32, "Good. 4 steps look like .* It is not clearly better than lightning."),
        (0.5, {2: 2, 4: 1}, None, 32, "Better than without it. 4 steps are 15 times faster .*Train longer.*"),
        (0.5, {2: 2, 4: 1}, 0.1, 32, "Worse than lightning. Use that file.*"),
        (1, {2: 2, 4: 0.3}, None, 32, "Little better than without it. With no adapter, 4 steps .* 2.0 times the.*"),
        (3, {2: 2, 4: 1}, None, 32, "No better than without it. It does not beat 2 steps of euler.*Train longer.*"),
        (3, {2: 0.02, 4: 0}, None, 8, "No better than without it.* you need no adapter."),
        (2, {2: 2, 4: 1}, None, 32, "No better than without it.*"),
        (2, {2: 2, 4: 1}, None, 8, "Too few pictures to judge. Raise count to 32."),
        (0, {2: 2, 4: 1}, None, 4, "Too few pictures to judge. Raise count to 32."),
    ],
)
def test_the_verdict_says_what_to_do(adapter, plain, rival, count, said):
    progress = []
    judge = Judge(count, 3, {"values": lambda pictures: pictures.flatten(1)}, lambda *pair: progress.append(pair))
    comparison = judge.compare(
        setup("own", 30, 0, passes=2),
        lambda steps: [setup("worse", steps, 5, 2), setup("plain", steps, plain[steps], 2)],
        [setup("adapter", 4, adapter)],
        [] if rival is None else [setup("lightning", 4, rival)],
    )
    assert re.fullmatch(said, str(verdict(comparison, comparison.judged[0], "count")))
    assert "worse" not in [row.setup.name for row in comparison.rows]
    assert torch.equal(torch.stack(comparison.own.shown).flatten(1), comparison.own.features["values"][:3])
    assert len({total for _, total in progress}) == 1
    assert progress[-1][0] == progress[-1][1]
