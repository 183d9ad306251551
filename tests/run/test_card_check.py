"""The card check and the counted benchmark, on models of their kind that a CPU can run."""

import logging
import math
import re

import pytest
import torch
from benchmark import counts
from fewstep.cli.main import main
from fewstep.host.models import full_size
from fewstep.host.network.offload import Offloader
from fewstep.run.card_check import check_card

SMALL_SDXL = {"model_channels": 32, "channel_mult": [1, 2], "num_res_blocks": [1, 1], "transformer_depth": [0, 1]}
SMALL_SDXL |= {"transformer_depth_output": [0, 0, 1, 1], "transformer_depth_middle": 1}
SMALL_FLUX = {"hidden_size": 128, "num_heads": 1, "depth": 2, "depth_single_blocks": 2}
QUICK = {"rank": 2, "accumulation": 2, "teacher_steps": 2, "precision": "fp32"}


@pytest.fixture(autouse=True)
def small_models(monkeypatch):
    for name, changes in (("sdxl", SMALL_SDXL), ("flux", SMALL_FLUX)):
        shape = full_size.MODELS[name]
        small = shape._replace(settings=shape.settings | changes, text=(8, shape.text[1]), parameters=1e6, side=64)
        monkeypatch.setitem(full_size.MODELS, name, small)


def pasted(caplog):
    return re.search(r"```text\n(.*)\n```", caplog.messages[-1], re.DOTALL)[1]


def test_both_models_are_captured_checked_and_timed(caplog):
    assert check_card(["sdxl", "flux"], 0.01, QUICK)
    assert pasted(caplog).count("The gradient predicts") == 6
    for words in ("differs from its sampler", "s an update with", "first round", "a peak of", "gradient by 0.0e+00"):
        assert pasted(caplog).count(words) == 2, words
    assert logging.getLogger("fewstep").level == logging.INFO


def test_it_goes_on_past_a_failure_and_sees_a_weight_that_arrives_wrong(caplog, monkeypatch):
    def spoil(self, block, prefetch=Offloader._prefetch):
        prefetch(self, block)
        self._ahead[block][0].data.neg_()

    monkeypatch.setitem(full_size.MODELS, "sdxl", full_size.MODELS["sdxl"]._replace(text=(8, 3)))
    monkeypatch.setattr(Offloader, "_prefetch", spoil)
    assert not check_card(["sdxl", "flux"], 0.01, QUICK)
    assert re.search(r"(?s)== sdxl.*FAILED.*== flux.*s an update.*FAILED.*Offloading changed", pasted(caplog))


@pytest.mark.skipif(torch.cuda.is_available(), reason="it would start")
def test_without_a_card_it_says_so(capsys, monkeypatch):
    for name in ("handlers", "propagate"):  # The command takes the log over.
        monkeypatch.setattr(log := logging.getLogger("fewstep"), name, getattr(log, name))
    assert main(["check"]) == 1
    assert "torch sees no GPU" in capsys.readouterr().err


def test_a_run_is_counted_with_its_offloaded_blocks_off_the_card():
    with counts.counted_run("flux", fp8_base=False, rank=4) as probe:
        run = probe.run
        assert probe.fit_to(counts.Card("large", 1, 1, 1, 1)) > probe.counter.live
        assert (run.memory.fit.images, run.net.offloader.share) == (4, 0)
        parts, settings = probe.parts(), run.plan.config.objective
        share = settings.steps_of(run.net.path) / settings.reuse_of(run.net.path)
        assert parts.rollouts.flops == pytest.approx(share * parts.teacher_step.flops)
        assert 2 < parts.passes.flops / parts.teacher_step.flops < 8
        assert math.isinf(probe.fit_to(counts.Card("too small", 1e-6, 1, 1, 1)))
        waiting = [weight for weight in run.net.model.parameters() if not weight.is_meta]
        assert sum(weight.nbytes for weight in waiting) == run.net.offloader.block_bytes
