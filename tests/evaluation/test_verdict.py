"""The scores hold at small samples, and the verdict claims no more than they show."""

import re
from dataclasses import replace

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


def setup(name, steps, shift, passes=1, other=0.0):
    """Its pictures are Gaussian features, moved by `shift`, with `other` of their variance from another seed."""

    def draw(count):
        values, others = torch.randn(2, 128, 1, 8, 8, 1, generator=torch.Generator().manual_seed(0)).double()[:, :count]
        values = (1 - other) ** 0.5 * values + other**0.5 * others + shift
        for first in (1, 0):
            yield ImageBatch(range(first, count, 2), values[first::2], "", steps * passes)

    return SamplerSetup(name, steps, draw, "euler", passes)


def compared(
    adapter, plain=(2, 1), rival=None, untrained=4, count=32, on_progress=lambda *_: None, is_stochastic=False
):
    """`plain` has the shifts at 2 and 4 steps."""
    return Judge(count, 3, {"values": lambda pictures: pictures.flatten(1)}, on_progress).compare(
        replace(setup("own", 30, 0, passes=2), adds_noise=is_stochastic),
        lambda steps: [setup("worse", steps, 5, 2), setup("plain", steps, plain[steps // 4], 2)],
        [adapter],
        [] if rival is None else [setup("lightning", 4, rival)],
        untrained=[setup("Untrained", 4, untrained)],
    )


@pytest.mark.parametrize(
    ("shift", "given", "said"),
    [
        (0.02, {}, r"Good\.\nSame picture: yes .*\nAs good: yes .*\nSpeed: 15.0 times faster, in 4 steps for your 30."),
        (0.02, {"rival": 0.02}, "Good.*Training has changed nothing since lightning."),
        (0.5, {}, "Better than without it, but not as good.*As good: no .*Train on."),
        (0.5, {"rival": 0.1}, "Worse than lightning.*Use that file.*"),
        (1, {"plain": (2, 0.3)}, "Little better than without it.*in 2.0 times the time: plain, 4 steps.*"),
        (3, {}, "No better than without it.*plain, 2 steps of euler.*Train on."),
        (1, {"untrained": 0.4}, "No better than without it.*Untrained, 4 steps.*"),
        (1, {"untrained": 1.001}, "Training changed nothing.*"),
        (3, {"plain": (0.02, 0)}, "You need no adapter.*"),
        (0, {"count": 8}, "Too few pictures to judge.\nRaise count to 32."),
    ],
)
def test_the_verdict_says_what_to_do(shift, given, said):
    progress = []
    comparison = compared(setup("adapter", 4, shift), **given, on_progress=lambda *pair: progress.append(pair))
    found = verdict(comparison, comparison.judged[0], "count", ["Train on."])
    assert re.fullmatch(said, str(found), re.DOTALL)
    assert found.is_good == said.startswith("Good")
    assert "worse" not in [row.setup.name for row in comparison.rows]
    assert torch.equal(torch.stack(comparison.own.shown).flatten(1), comparison.own.features["values"][:3])
    assert len({total for _, total in progress}) == 1
    assert progress[-1][0] == progress[-1][1]


@pytest.mark.parametrize("whose", [None, "its", "your"])
def test_other_pictures_that_are_as_good_pass_only_if_a_sampler_adds_noise(whose):
    adapter = replace(setup("adapter", 4, 0, other=0.7), adds_noise=whose == "its")
    comparison = compared(adapter, count=128, is_stochastic=whose == "your")
    found = verdict(comparison, comparison.judged[0], "count")
    assert found.lines[1].startswith("As good: yes")
    assert (f"Seeds draw other pictures, since {whose} sampler" if whose else "Same picture: no (") in found.lines[0]
    assert found.is_good == (found.headline == "Good.") == bool(whose)


def test_a_ranking_is_sure_only_of_a_visible_gap():
    for rival, leaders in ((0.201, {"adapter", "lightning"}), (0.6, {"adapter"})):
        assert {row.setup.name for row in compared(setup("adapter", 4, 0.2), rival=rival).leaders()} == leaders
