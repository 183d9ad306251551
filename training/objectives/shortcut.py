"""The default Shortcut targets: any two points of a teacher rollout give the exact target of a jump."""

from collections.abc import Iterable
from dataclasses import replace
from itertools import pairwise
from typing import Any

import torch
from pydantic import model_validator
from torch import Tensor, nn

from ...errors import FewStepError
from ...samplers.corrections import Corrections, corrected
from ...samplers.noise import Stream, to_device
from ...samplers.placement import FEWEST_STEPS
from ...samplers.schedule import embedded_jump, per_row, velocity_to_data
from ..contract import Denoiser, drop_captions, pick, put, rows_where, take, trained_positions
from ..rollouts import RolloutPool, guided_velocity
from ..settings import PerPhase
from .distillation import Jumps
from .steps import StepSettings, draw_steps

UNGUIDED_SHARE = NEGATIVE_SHARE = 0.5
# The weight of the previous step's prediction that a run starts with, about that of a second-order solver.
HISTORY = 0.3
# With more steps than one, DMD doubles the cost of an update for little gain.
DMD_FOR_ONE_STEP = (0.0, 10.0, 10.0, 10.0)


class ShortcutSettings(StepSettings):
    perceptual: PerPhase = (2.5, 2.5, 2.5, 2.5)
    dmd: PerPhase = (0.0, 0.0, 0.0, 0.0)

    default_counts = (2, 3, 4, 8)
    # Guidance acts most at high noise, and every later step builds on the first one's error.
    first_share, plain_share = 0.15, 0.03
    evens_rows = True

    @model_validator(mode="after")
    def _default_dmd(self) -> Any:
        if "dmd" not in self.model_fields_set and 1 in self.for_steps:
            # The settings are frozen only for their users.
            vars(self)["dmd"] = DMD_FOR_ONE_STEP
        return self


class LearntCorrections:
    def __init__(self, net: Denoiser, counts: Iterable[int]) -> None:
        steps = [(count, jump) for count in counts for jump in pairwise(trained_positions(net, count).tolist())]
        self.table = Corrections(tuple(jump for _, jump in steps))
        # In the last of two steps, history leaves grain. The last entry serves all other jumps.
        learns = [(True, count > FEWEST_STEPS) for count, _ in steps] + [(True, True)]
        first = 0.0 if net.path.is_distilled else HISTORY
        values = [(0.0, first * (count > FEWEST_STEPS)) for count, _ in steps] + [(0.0, first)]
        self._learns = torch.tensor(learns, device=net.device)
        # Flat, so that Muon leaves it to AdamW.
        self.weights = nn.Parameter(torch.tensor(values, device=net.device).flatten())

    def values(self, entries: Tensor) -> Tensor:
        return take(self._all_values(), entries)

    def _all_values(self) -> Tensor:
        gain, history = self.weights.view(-1, 2).unbind(1)
        # A negative history would copy the previous prediction, which in training is the teacher's own.
        values = torch.stack([gain, history.clamp(min=0)], 1)
        return torch.where(self._learns, values, values.detach())

    def export(self) -> Corrections:
        return replace(self.table, values=tuple(map(tuple, self._all_values().tolist())))

    @torch.no_grad()
    def load(self, earlier: Corrections) -> None:
        """Starts from an earlier adapter's values. A third-party LoRA has none, so its are zeros."""
        entries = earlier.entry(*torch.tensor(self.table.jumps).unbind(1)).tolist()
        self.weights.copy_(torch.tensor(earlier.values)[[*entries, -1]].flatten())


class RolloutJumps:
    def __init__(self, net: Denoiser, settings: ShortcutSettings, pool: RolloutPool) -> None:
        if net.path.adds_noise:
            raise FewStepError(
                "method: this teacher's sampler adds fresh noise at each step, so it has no path for Shortcut to "
                "follow. Use method flash.",
                key="method",
            )
        self.net, self.settings, self.pool = net, settings, pool
        self.corrections = LearntCorrections(net, settings.counts)

    def __call__(self, step: int, phase: int, stream: Stream) -> Jumps:
        net, rollout = self.net, self.pool.for_step(step)
        count = len(rollout.guidance)
        steps = draw_steps(net, self.settings, stream, count)
        earlier, level, next_level = map(net.schedule.level, (steps.before, steps.start, steps.stop))
        size, x = embedded_jump(net.schedule, level, next_level), rollout.at(level)
        velocity = (x - rollout.at(next_level)) / per_row(level - next_level, x)

        # At the finest step size users may apply CFG themselves, which needs the unguided velocity of both prompts.
        unguided = (size == 0) & (stream.uniform(count) < UNGUIDED_SHARE) & (not net.takes_guidance)
        guidance = torch.where(unguided, 1.0, rollout.guidance)
        conditions = drop_captions(rollout.conditions, unguided & (stream.uniform(count) < NEGATIVE_SHARE))
        if len(rows := rows_where(size == 0)):
            plain = guided_velocity(net, take(x, rows), level[rows], pick(conditions, rows), guidance[rows])
            put(velocity, rows, plain)

        arriving = (rollout.at(earlier) - x) / per_row((earlier - level).clamp(min=1e-6), x)
        before, entries = velocity_to_data(x, arriving, level), self.corrections.table.entry(steps.start, steps.stop)
        applies = to_device(torch.stack([size > 0, (size > 0) & (earlier > level)], 1), net.device)
        kept = net.kept_by_mask(rollout.conditions)

        def correct(data: Tensor, rows: slice) -> Tensor:
            return corrected(data, before[rows], self.corrections.values(entries[rows]) * applies[rows], kept[rows])

        # A run for one step spends DMD on the counts that need it.
        matched = (size == level) & ((steps.count <= FEWEST_STEPS) | (1 not in self.settings.counts))
        return Jumps(x, level, size, conditions, guidance, velocity_to_data(x, velocity, level), matched, correct)
