"""The pool of the teacher's paths, on a teacher whose path has a closed form."""

from collections import Counter
from dataclasses import replace
from types import SimpleNamespace

import pytest
import torch
from fewstep.samplers.noise import Stream
from fewstep.training import rollouts
from fewstep.training.contract import Batch
from gaussians import CONDITIONAL, EPSILON, LINEAR, Gaussians, objective_for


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
        assert Counter(pool.number_at(step) for step in steps) == dict.fromkeys(range(count), 160 // count)
    scales = torch.stack([pool.get(number).guidance[0] for number in range(20)])
    assert torch.histc(scales, 4, 3, 7).min() >= 4


@pytest.mark.parametrize("count", [1, 3, 4, 10])
def test_an_update_mixes_whole_rows_of_rollouts_of_one_shape_and_solves_none_early(count):
    def batches(number):
        rows = [SimpleNamespace(**vars(CONDITIONAL), origin=(number, row)) for row in range(count)]
        return Batch(rows, (count, 1, 2, 2 + number % 2), None)

    pool, mixed = replace(pool_of(Gaussians(), teacher_steps=2, steps=160, guidance=[3, 7]), batches=batches), []
    for step in range(20):
        update = pool.for_step(step)
        assert len(pool.store) == step + 1
        numbers, rows = zip(*(each.origin for each in update.conditions), strict=True)
        assert numbers[0] == pool.number_at(step) and rows == tuple(range(count))
        for row, source in enumerate(map(pool.get, numbers)):
            assert torch.equal(update.states[:, row], source.states[:, row])
            assert torch.equal(update.end[row], source.end[row]) and update.guidance[row] == source.guidance[row]
        mixed.append(len(update.guidance.unique()))
    assert (mixed[0], mixed[-1]) == (1, min(count, rollouts.MIXED_ROLLOUTS))


def test_large_rollouts_are_replayed_while_they_fit(monkeypatch):
    monkeypatch.setattr(rollouts, "POOL_BYTES", 3 * 2 * 4 * 32)
    pool = pool_of(Gaussians(), teacher_steps=2, steps=72, guidance=[3, 7])
    numbers = [pool.number_at(step) for step in range(72)]
    assert Counter(numbers) == dict.fromkeys(range(9), 8)
    assert [set(numbers[first : first + 24]) for first in (0, 24, 48)] == [{0, 1, 2}, {3, 4, 5}, {6, 7, 8}]
    assert set(pool.for_step(24).guidance.tolist()) == set(pool.get(numbers[24]).guidance.tolist())
