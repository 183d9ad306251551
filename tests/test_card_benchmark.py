"""The parts of the benchmark that stand on the trainer, and the report that a user pastes."""

import math
from operator import attrgetter

import pytest
import tiny
import torch
from benchmark import agreement
from benchmark.card_report import Part, Report
from benchmark.counter import CARD
from benchmark.counts import Card, CountedRehearsal
from benchmark.meta_card import meta_card
from benchmark.update_parts import Parts, training_on


def test_a_run_is_counted_with_its_offloaded_blocks_off_the_card(tmp_path):
    settings = {"resolution": 64, "rank": 4, "precision": "bf16", "fp8_base": False}
    with meta_card() as counter:
        training = training_on(CARD, tiny.Files("flux"), tmp_path, **settings)
        rehearsal = CountedRehearsal(training, counter)
        assert rehearsal.fit_to(Card("large", 1, 1, 1, 1)) > counter.live
        assert (training.pace.fit.images, training.net.offload) == (4, 0)
        parts = Parts.of(training, rehearsal.count)
        flops = parts.per_update(training, attrgetter("flops"))
        assert math.isinf(rehearsal.fit_to(Card("too small", 1e-6, 1, 1, 1)))
        waiting = [weight for weight in training.base.model.parameters() if not weight.is_meta]
        assert sum(weight.nbytes for weight in waiting) == training.net.block_bytes
    rest = flops - 12 / 4 * parts.teacher_step.flops - parts.optimiser.flops
    assert parts.pass_without_dmd.flops < rest < parts.pass_with_dmd.flops


def test_a_device_is_held_to_the_error_of_its_precision(monkeypatch):
    check = ("flux", torch.device("cpu"), agreement.VARIANTS["fp8, offloaded"]._replace(precision="bf16"))
    assert all(0 < float(error) < 0.05 for error in agreement.disagreement(*check).split("/"))
    monkeypatch.setitem(agreement.LIMITS, torch.bfloat16, 1e-6)
    with pytest.raises(ArithmeticError, match="is beyond 1e-06"):
        agreement.disagreement(*check)


def test_the_report_goes_on_past_a_failure_and_leaves_out_what_would_take_too_long(tmp_path):
    def breaking():
        yield ["first"]
        raise RuntimeError("no | luck\ntoday")

    parts = {"broken": (breaking, 0), "long": (breaking, 1000), "last": (lambda: iter([["done"]]), 0)}
    report = Report(tmp_path / "card.md", tidy=lambda: None)
    report.run({name: Part(name, ["Result"], rows, 0, work) for name, (rows, work) in parts.items()}, 1e12, 600)
    lines = report.path.read_text(encoding="utf-8").splitlines()
    assert [line for line in lines if line.startswith(("| f", "| *", "| d", "Left"))] == [
        "| first |",
        "| **failed**: RuntimeError: no / luck today |",
        "Left out for time. `--only long` runs it.",
        "| done |",
    ]
