"""Tries a run's heaviest update and a preview's decoding before step 1, and sets the pace that the card allows."""

import logging
import math
import time
from collections.abc import Callable
from dataclasses import replace
from functools import cache
from typing import TYPE_CHECKING

import torch

from ..host.network import card
from ..training.contract import Passes
from ..training.objectives import heaviest_objective
from ..training.passes import is_out_of_memory
from ..training.settings import PHASES, phase_of
from ..training.teacher import RolloutSettings, guided_velocity
from .fitting import OFFLOAD_STEP, Fit, choose

if TYPE_CHECKING:
    from .opening import Run

log = logging.getLogger("fewstep")
FP32_BYTES = 4


class Rehearsal:
    """Works on copies of the run's heaviest item. It changes no weight, and no draw."""

    def __init__(self, run: "Run", item: int) -> None:
        self.run, self.item = run, item
        self.config, self.device = run.plan.config, run.net.device
        self._update_peak = cache(lambda fit: self._peak(fit, self.update))
        self._teacher_peak = cache(lambda fit: self._peak(fit, self.teach))

    def update(self, fit: Fit) -> None:
        trainer, batch = self.run.trainer, self.run.collate([self.item] * fit.images)
        phase = phase_of(trainer.progress)
        objective = heaviest_objective(self.run.split_net, self.config.objective, phase, batch, self.config.guidance)
        objective.backward(0, trainer.progress, Passes(fit.images, trainer.loss_scale.value))

    def teach(self, fit: Fit) -> None:
        batch, ones = self.run.collate([self.item] * fit.teacher_images), torch.ones(fit.teacher_images)
        x, guidance = torch.zeros(batch.shape, device=self.device), ones * self.config.guidance[1]
        guided_velocity(self.run.split_net, x, ones / 2, batch.conditions, guidance, "student")

    def decode(self, _: Fit) -> None:
        batch = self.run.collate([self.item])
        self.run.decode(torch.zeros(batch.shape, device=self.device), batch)

    def peak_bytes(self, fit: Fit) -> float:
        peak = self._update_peak(replace(fit, teacher_images=fit.images))
        return max(peak, self._teacher_peak(fit)) if fit.teacher_images > fit.images else peak

    def can_decode(self, fit: Fit) -> bool:
        """Its peak does not count: ComfyUI decodes in tiles when the whole picture does not fit."""
        return math.isfinite(self._peak(fit, self.decode))

    def seconds_per_image(self, fit: Fit) -> float:
        self.run.pace.apply(fit)
        card.wait_for(self.device)
        started = time.perf_counter()
        fitted = self.survives(lambda: self.update(fit))
        card.wait_for(self.device)
        return (time.perf_counter() - started) / fit.images if fitted else math.inf

    def _peak(self, fit: Fit, work: Callable[[Fit], None]) -> float:
        def trial() -> None:
            self.run.pace.apply(fit)
            card.reset_peak(self.device)
            ballast = torch.empty(self._bytes_to_come(), dtype=torch.uint8, device=self.device)
            work(fit)
            del ballast

        return card.peak_bytes(self.device) if self.survives(trial) else math.inf

    def survives(self, work: Callable[[], None]) -> bool:
        try:
            work()
            return True
        except (RuntimeError, MemoryError) as error:
            if not is_out_of_memory(error):
                raise
        card.release(self.device)
        return False

    def _bytes_to_come(self) -> int:
        """The optimisers' moments and the rollout pool, which are made as the run goes."""
        config, settings, batch = self.config, self.config.objective, self.run.collate([self.item])
        values = sum(
            weight.numel() * (2 if isinstance(optimizer, torch.optim.AdamW) else 1)
            for optimizer in self.run.trainer.optimizers.values()
            if not optimizer.state
            for weight in optimizer.param_groups[0]["params"]
        )
        if isinstance(settings, RolloutSettings) and settings.needs_rollouts(batch.latents is not None):
            shape = (config.images_per_update, *batch.shape[1:])
            values += settings.live_rollouts(shape) * settings.rollout_values(shape)
        return FP32_BYTES * values


def fit_to_card(run: "Run", item: int, decodes: bool = True) -> None:
    """`item` is the heaviest that the run reads."""
    rehearsal, pace, device = Rehearsal(run, item), run.pace, run.net.device
    if device.type == "cpu":
        _rehearse_later_phases(rehearsal)
        return
    card.release(device)
    card.forbid_spilling(device)
    capacity, taken = card.capacity_and_taken(device)
    log.info("Trying the heaviest update, to choose settings for %.1f GiB of memory.", (capacity - taken) / 2**30)
    fit = choose(capacity, rehearsal.peak_bytes, pace.limits, run.net.block_bytes, taken, rehearsal.seconds_per_image)
    if math.isinf(peak := rehearsal.peak_bytes(fit)):
        raise MemoryError(f"The heaviest update does not fit, even with {fit}.")
    if decodes and pace.limits.offload is None:
        count = math.ceil((1 - fit.offload) / OFFLOAD_STEP)
        roomier = (replace(fit, offload=min(1.0, fit.offload + more * OFFLOAD_STEP)) for more in range(count + 1))
        # If none will do, only the pictures are lost.
        fit = next(filter(rehearsal.can_decode, roomier), fit)
    pace.apply(fit)
    card.reset_peak(device)
    log.info("  chosen: %s. Peak: %.1f GiB", fit, peak / 2**30)


def _rehearse_later_phases(rehearsal: Rehearsal) -> None:
    """A CPU keeps the config's values, so that a run repeats exactly. A lack of memory should still show at once."""
    pace, work_in = rehearsal.run.pace, rehearsal.config.objective.work_in
    if len({work_in(phase) for phase in range(phase_of(pace.trainer.progress), PHASES)}) > 1:
        while not rehearsal.survives(lambda: rehearsal.update(pace.fit)):
            if not pace.step_down():
                raise MemoryError(f"The heaviest update does not fit, even with {pace.fit}.")
    log.info("  chosen: %s", pace.fit)
