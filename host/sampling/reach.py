"""Calls a student at the level that it was trained to be called at, under any sampler."""

from collections.abc import Callable
from typing import Any

from comfy.patcher_extension import WrappersMP
from torch import Tensor

from ...samplers.placement import Placement, as_if_at
from ...samplers.schedule import per_row
from ..models.model_schedule import schedule_of

KEY = "fewstep_reach"

JumpAt = Callable[[Tensor, dict[str, Any]], Tensor | None]
"""From a call's sigmas and transformer options to its jumps. None is a jump to the end."""


def limit_reach(clone: Any, placement: Placement, jump_at: JumpAt = lambda *_: None) -> None:
    """Attach it after any wrapper that must see the true sigma."""
    if placement.reach is None:
        return
    schedule = schedule_of(clone.get_model_object("model_sampling"))

    def call_model(executor: Any, x: Tensor, sigma: Tensor, *args: Any, **inputs: Any) -> Tensor:
        level, jump = schedule.to_level(sigma), jump_at(sigma, args[3])
        lower = placement.call_level(level, level if jump is None else jump)
        scale = per_row(schedule.input_scale(lower) / schedule.input_scale(level), x)
        lowered = as_if_at(x, level, lower) * scale
        return executor(lowered, schedule.to_sigma(lower), *args, **inputs)

    clone.add_wrapper_with_key(WrappersMP.APPLY_MODEL, KEY, call_model)
