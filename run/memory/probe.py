"""Tries a run's heaviest update and a preview's decoding before step 1, and chooses the settings that fit the card."""

import logging
import math
from collections.abc import Callable
from dataclasses import replace
from functools import cache, partial

import torch

from ...host.network import card
from ...training.contract import Batch, Passes
from ...training.microbatches import is_out_of_memory
from ...training.objectives import heaviest_objective
from ...training.rollouts import guided_velocity
from ...training.settings import PHASES, phase_of
from ...training.trainer import Trainer
from .manager import MemoryManager
from .settings import OFFLOAD_STEP, MemorySettings, choose

log = logging.getLogger("fewstep")
FP32_BYTES = 4


class MemoryProbe:
    """Changes no weight, and no draw."""

    def __init__(self, memory: MemoryManager, trainer: Trainer, copies: Callable[[int], Batch]) -> None:
        """`copies` gives a batch of so many of the heaviest item that the run reads."""
        self.memory, self.trainer, self.copies = memory, trainer, copies
        self.config, self.device = trainer.config, memory.net.device
        self._update_peak = cache(lambda fit: self._peak(fit, self.update))
        self._teacher_peak = cache(lambda fit: self._peak(fit, self.teach))

    def fit_to_card(self, decodes: bool) -> None:
        if self.device.type == "cpu":
            self._try_later_phases()
        else:
            self._choose_by_peaks(decodes)

    def _choose_by_peaks(self, decodes: bool) -> None:
        memory, device = self.memory, self.device
        card.release(device)
        card.forbid_spilling(device)
        capacity, taken = card.capacity_and_taken(device)
        log.info("Trying the heaviest update, to choose settings for %.1f GiB of memory.", (capacity - taken) / 2**30)
        blocks = memory.net.offloader.block_bytes
        fit = choose(capacity, self.peak_bytes, memory.limits, blocks, taken, self.seconds_per_image)
        if math.isinf(peak := self.peak_bytes(fit)):
            raise MemoryError(f"The heaviest update does not fit, even with {fit}.")
        if decodes and memory.limits.offload is None:
            count = math.ceil((1 - fit.offload) / OFFLOAD_STEP)
            roomier = (replace(fit, offload=min(1.0, fit.offload + more * OFFLOAD_STEP)) for more in range(count + 1))
            # Any peak will do, since ComfyUI decodes in tiles when it must. If all fail, only the pictures are lost.
            fit = next((each for each in roomier if math.isfinite(self._peak(each, self.decode))), fit)
        memory.apply(fit)
        card.reset_peak(device)
        log.info("  chosen: %s. Peak: %.1f GiB", fit, peak / 2**30)

    def update(self, fit: MemorySettings) -> None:
        trainer, config, batch = self.trainer, self.config, self.copies(fit.images)
        phase = phase_of(trainer.progress)
        objective = heaviest_objective(self.memory.split_net, config.objective, phase, batch, config.guidance)
        objective.backward(0, trainer.progress, Passes(fit.images, trainer.loss_scale.value))

    def teach(self, fit: MemorySettings) -> None:
        batch, ones = self.copies(fit.teacher_images), torch.ones(fit.teacher_images)
        x, guidance = torch.zeros(batch.shape, device=self.device), ones * self.config.guidance[1]
        guided_velocity(self.memory.split_net, x, ones / 2, batch.conditions, guidance, "student")

    def decode(self, _: MemorySettings) -> None:
        batch = self.copies(1)
        self.memory.net.decode(torch.zeros(batch.shape, device=self.device), batch.conditions[0])

    def peak_bytes(self, fit: MemorySettings) -> float:
        peak = self._update_peak(replace(fit, teacher_images=fit.images))
        return max(peak, self._teacher_peak(fit)) if fit.teacher_images > fit.images else peak

    def seconds_per_image(self, fit: MemorySettings) -> float:
        self.memory.apply(fit)
        return self._measured(lambda: card.seconds_of(partial(self.update, fit), self.device)) / fit.images

    def _peak(self, fit: MemorySettings, work: Callable[[MemorySettings], None]) -> float:
        def trial() -> float:
            self.memory.apply(fit)
            card.reset_peak(self.device)
            _ballast = torch.empty(self._bytes_to_come(), dtype=torch.uint8, device=self.device)
            work(fit)
            return card.peak_bytes(self.device)

        return self._measured(trial)

    def _measured(self, measure: Callable[[], float]) -> float:
        """Infinite where memory runs out."""
        try:
            return measure()
        except (RuntimeError, MemoryError) as error:
            if not is_out_of_memory(error):
                raise
        card.release(self.device)
        return math.inf

    def _try_later_phases(self) -> None:
        """A CPU keeps the config's values, so that a run repeats exactly. A lack of memory still shows at once."""
        phases = range(phase_of(self.trainer.progress), PHASES)
        has_other_work = len(set(map(self.config.objective.work_in, phases))) > 1
        while has_other_work and math.isinf(self.seconds_per_image(self.memory.fit)):
            if not self.memory.step_down():
                raise MemoryError(f"The heaviest update does not fit, even with {self.memory.fit}.")
        log.info("  chosen: %s", self.memory.fit)

    def _bytes_to_come(self) -> int:
        """The optimisers' moments, which are made in the first update."""
        values = sum(
            weight.numel() * (2 if isinstance(optimizer, torch.optim.AdamW) else 1)
            for optimizer in self.trainer.optimizers.values()
            if not optimizer.state
            for weight in optimizer.param_groups[0]["params"]
        )
        return FP32_BYTES * values
