"""Trains full-size models with random weights on this machine, and writes one block to paste into an issue."""

import json
import logging
import platform
import tempfile
import time
import traceback
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import comfy.model_management
import psutil
import torch
from comfyui_version import __version__ as comfyui

from ..host.models.full_size import MODELS, full_size_graph
from ..host.network import card
from ..training.config_file import build_config
from ..training.rounds import round_end
from .costs import seconds_per_update
from .setup.builder import Run, open_run
from .setup.checks import require_sound

log = logging.getLogger("fewstep")
GIB, SPARE_RAM = 2**30, 4e9
# Attention's backward pass adds in no fixed order. A weight that arrived late would change far more.
MOST_CHANGE = 0.1


class Report(logging.Handler):
    def __init__(self) -> None:
        super().__init__()
        self.lines: list[str] = []
        self.started, self.has_failed = time.monotonic(), False

    def emit(self, record: logging.LogRecord) -> None:
        text = record.getMessage().replace(str(Path.home()), "~")  # It is for pasting in public.
        self.lines.append(f"{time.monotonic() - self.started:4.0f} s  {text}")

    def attempt(self, work: Callable[..., object], *args: Any) -> None:
        try:
            work(*args)
        except Exception as error:
            traceback.print_exc()
            place = traceback.extract_tb((error.__cause__ or error).__traceback__)[-1]
            log.error("FAILED in %s:%s: %.600r", Path(place.filename).name, place.lineno, error)
            self.has_failed = True


def check_card(names: Sequence[str], seconds: float, settings: dict[str, Any]) -> bool:
    """Whether all went well. Updates are timed for about `seconds`, and `settings` are config keys."""
    device, level = comfy.model_management.get_torch_device(), log.level
    log.addHandler(report := Report())
    log.setLevel(logging.DEBUG)
    sizes = (comfy.model_management.get_total_memory(each) / GIB for each in (device, torch.device("cpu")))
    log.info("%s, %.0f GiB; %.0f GiB of RAM", comfy.model_management.get_torch_device_name(device), *sizes)
    versions = platform.system(), platform.python_version(), comfyui, torch.__version__
    log.info("%s, Python %s, ComfyUI %s, torch %s", *versions)
    for name in names:
        report.attempt(_check_model, report, name, seconds, settings)
        card.reset_peak(device)
    log.removeHandler(report)
    log.setLevel(level)
    log.info("\nPlease paste this into an issue:\n\n```text\n%s\n```", "\n".join(report.lines))
    return not report.has_failed


def _check_model(report: Report, name: str, seconds: float, settings: dict[str, Any]) -> None:
    room = (psutil.virtual_memory().available - SPARE_RAM) / MODELS[name].parameters
    if room < 1:
        return log.info("== %s is left out: even in fp8 it does not fit the free RAM.", name)
    weights = "fp8 weights" if room < 2 else "weights"
    log.info("== %s at full size, with random %s and no real text encoder", name, weights)
    # What the checks find should not stop the timing.
    check = partial(report.attempt, partial(require_sound, is_random=True))
    with tempfile.TemporaryDirectory() as scratch:
        (graph := Path(scratch, "graph.json")).write_text(json.dumps(full_size_graph(name, fp8=room < 2)))
        config = build_config({"method": "shortcut"} | settings | {"workflow": str(graph), "output": scratch})
        with open_run(config, is_trial=True, check=check) as run:
            log.info("Ready for its first update, with fp8_base: %s.", run.plan.config.fp8_base)
            report.attempt(_time_updates, run, seconds)
            report.attempt(_compare_offloaded, run)


def _time_updates(run: Run, seconds: float) -> None:
    update, steps = seconds_per_update(run, seconds), run.plan.config.steps
    log.info("Measured: %.2f s an update with its rollouts.", update)
    for name, count in (("first round", round_end(0, steps)), ("limit", steps)):
        log.info("  So the %d updates of a run's %s take %.0f minutes.", count, name, update * count / 60)
    peaks = (card.peak_bytes(device) / GIB for device in (run.net.device, torch.device("cpu")))
    log.info("Measured: a peak of %.1f GiB on the device in these updates, and %.1f GiB of RAM so far.", *peaks)


def _compare_offloaded(run: Run) -> None:
    """Shows that no kernel runs before its weights have arrived. Only a real card copies them in the background."""
    probe, gradient, found = run.probe, run.trainer.gradients["student"], []
    for offload in (run.memory.fit.offload, min(1.0, run.memory.fit.offload + 0.5)):
        gradient.zero_()
        seconds = probe.seconds_per_image(replace(run.memory.fit, images=1, checkpointing=True, offload=offload))
        log.info("Measured: %.2f s for one image's heaviest update with %.0f%% offloaded.", seconds, 100 * offload)
        found.append(gradient.to("cpu", copy=True))
    change = float((found[1] - found[0]).norm() / found[0].norm())
    if not change <= MOST_CHANGE:
        raise ArithmeticError(f"Offloading changed the gradient by {change:.2g} of its length.")
    log.info("Offloading changed the gradient by %.1e of its length.", change)
