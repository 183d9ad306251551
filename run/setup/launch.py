"""Joins the other processes of a run that torchrun started."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import timedelta

from comfy.model_management import get_torch_device
from torch import distributed

from ...training.processes import from_each


def join_processes() -> bool:
    """Returns whether this is the main process, which alone writes and reports."""
    if int(os.environ.get("WORLD_SIZE", 1)) == 1:
        return True
    if not distributed.is_initialized():
        # Torch would choose NCCL for cards, which Windows lacks.
        backend = "gloo" if os.name == "nt" or get_torch_device().type == "cpu" else None
        # The others wait while the main process encodes the data, which can take hours.
        distributed.init_process_group(backend, timeout=timedelta(days=1))
    return distributed.get_rank() == 0


@contextmanager
def main_process_first(is_main: bool) -> Iterator[None]:
    if not is_main:
        from_each(None)
    yield
    if is_main:
        from_each(None)
