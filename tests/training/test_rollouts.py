"""The pool of the teacher's paths, on a teacher whose path has a closed form."""

from collections import Counter

import pytest
import torch
from fewstep.samplers.noise import Stream
from fewstep.training import rollouts
from gaussians import EPSILON, LINEAR, Gaussians, objective_for


def pool_of(net, **settings):
    return objective_for(net, **{"method": "shortcut", "dmd": 0} | settings).draw_jumps.pool


@pytest.mark.parametrize("schedule", [LINEAR, EPSILON], ids=["flow", "epsilon"])
def test_a_stored_rollout_follows_the_exact_path_at_any_level(schedule):
    pool = pool_of(net := Gaussians(schedule=schedule))
    rollout, level = pool.get(0), schedule.level(Stream(1).uniform(8))
    assert torch.allclose(rollout.at(level), net.exact_state(pool.noise(0), level), atol=0.04)
    assert torch.allclose(rollout.at(torch.zeros(8)), rollout.end, atol=3e-3)


def test_a_round_replays_every_rollout_so_far_equally_across_the_slider():
    pool = pool_of(Gaussians(), teacher_steps=2, steps=320, guidance=[3, 7])
    for steps, count in ((range(160), 20), (range(160, 320), 40)):
        assert Counter(pool.for_step(step).number for step in steps) == dict.fromkeys(range(count), 160 // count)
    scales = torch.stack([pool.get(number).guidance[0] for number in range(20)])
    assert torch.histc(scales, 4, 3, 7).min() >= 4


def test_large_rollouts_are_replayed_while_they_fit(monkeypatch):
    monkeypatch.setattr(rollouts, "POOL_BYTES", 3 * 2 * 4 * 32)
    pool = pool_of(Gaussians(), teacher_steps=2, steps=72)
    numbers = [pool.for_step(step).number for step in range(72)]
    assert Counter(numbers) == dict.fromkeys(range(9), 8)
    assert [set(numbers[first : first + 24]) for first in (0, 24, 48)] == [{0, 1, 2}, {3, 4, 5}, {6, 7, 8}]
