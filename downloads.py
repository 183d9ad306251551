"""Waits for a download in a way that can be given up."""

from collections.abc import Callable
from multiprocessing.pool import ThreadPool
from typing import Any

from .errors import FewStepError


def downloaded(name: str, download: Callable[[], Any], check: Callable[[], None]) -> Any:
    """`check` raises to end the wait. A stalled download cannot be stopped, so its thread is left behind."""
    with ThreadPool(1) as pool:
        result = pool.apply_async(download)
        while not result.ready():
            check()
            result.wait(0.2)
    try:
        return result.get()
    except Exception as error:  # The HTTP libraries' errors have no common class.
        cure = "Check the connection and any proxy, and run again."
        raise FewStepError(f"Could not download {name}. {cure} {error}") from error
