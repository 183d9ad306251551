"""Shares each update's images between the processes of a run, so that their number changes only its speed.

Every process makes the same draws for all the rows, and runs the model on its own. No row depends on another, so
they meet only to add up gradients, and one that runs out of memory can begin again by itself.
"""

import os
from collections import Counter
from dataclasses import dataclass, replace
from datetime import timedelta
from typing import Any, TypeVar

import torch
from torch import Tensor, distributed

from ..errors import FewStepError
from .contract import Batch, Batches, Condition

T = TypeVar("T")


def join_processes(device: torch.device) -> None:
    """Meets the other processes, if torchrun started several."""
    if int(os.environ.get("WORLD_SIZE", 1)) > 1 and not distributed.is_initialized():
        # Torch would choose NCCL for cards, which Windows lacks.
        backend = "gloo" if os.name == "nt" or device.type == "cpu" else None
        # The others wait while the first process encodes the data, which can take hours.
        distributed.init_process_group(backend, timeout=timedelta(days=1))


def process_count() -> int:
    return distributed.get_world_size() if distributed.is_available() and distributed.is_initialized() else 1


def process_rank() -> int:
    return distributed.get_rank() if process_count() > 1 else 0


def own_rows(count: int) -> range:
    if (processes := process_count()) == 1:
        return range(count)
    if processes > count:
        raise FewStepError(
            f"{processes} processes cannot share an update of {count} images. Start at most {count}, "
            "or raise accumulation.",
            key="accumulation",
        )
    rank = process_rank()
    return range(count * rank // processes, count * (rank + 1) // processes)


@dataclass(frozen=True)
class Elsewhere:
    """The condition of a row that another process computes."""

    row: Condition

    @property
    def negative(self) -> "Elsewhere":
        return Elsewhere(self.row.negative)


def shared_out(batches: Batches) -> Batches:
    def read(number: int) -> Batch:
        batch = batches(number)
        own = own_rows(len(batch.conditions))
        rows = [row if index in own else Elsewhere(row) for index, row in enumerate(batch.conditions)]
        return replace(batch, conditions=rows)

    return batches if process_count() == 1 else read


def from_each(value: T) -> list[T]:
    """Every process must call this at the same point."""
    values: list[Any] = [value] * process_count()
    if len(values) > 1:
        distributed.all_gather_object(values, value)
    return values


def wait_for_all() -> None:
    from_each(None)


def agreed(value: T) -> T:
    """The first process's. Cards round differently, and a run must not take two paths."""
    return from_each(value)[0]


def any_process(flag: bool) -> bool:
    return any(from_each(flag))


def add_up(gradient: Tensor) -> None:
    if process_count() > 1:
        distributed.all_reduce(gradient)


def summed(shares: dict[str, float]) -> dict[str, float]:
    """A loss that applies to some rows only is absent from a process that has none of them."""
    total: Counter[str] = Counter()
    for own in from_each(shares):
        total.update(own)
    return dict(total)
