"""The memory of the device that a run trains on, in the same terms for CUDA, XPU, MPS and the CPU."""

import gc
import sys
import time
from collections.abc import Callable

import psutil
import torch

# A run may take this share of the free memory. Libraries load kernels later, outside torch's allocator.
ALLOWED_SHARE = 0.97


def release(device: torch.device) -> None:
    gc.collect()
    if device.type != "cpu":
        torch.get_device_module(device).empty_cache()


def seconds_of(work: Callable[[], object], device: torch.device) -> float:
    wait = torch.get_device_module(device).synchronize
    wait()
    started = time.perf_counter()
    work()
    wait()
    return time.perf_counter() - started


def capacity_and_taken(device: torch.device) -> tuple[int, int]:
    """The card's bytes, and those that other programs and the driver hold, where it tells."""
    if device.type == "mps":
        return torch.mps.recommended_max_memory(), 0
    if device.type == "xpu":
        return torch.xpu.get_device_properties().total_memory, 0
    free, capacity = torch.cuda.mem_get_info()
    return capacity, max(0, capacity - free - torch.cuda.memory_reserved())


def forbid_spilling(device: torch.device) -> None:
    """Windows' driver would go on in system memory, many times slower. Past this limit torch raises an error."""
    if device.type == "cuda":
        capacity, taken = capacity_and_taken(device)
        torch.cuda.set_per_process_memory_fraction(ALLOWED_SHARE * (capacity - taken) / capacity)


def reset_peak(device: torch.device) -> None:
    release(device)
    if device.type in ("cuda", "xpu"):
        torch.get_device_module(device).reset_peak_memory_stats()


def peak_bytes(device: torch.device) -> int:
    """The peak memory since `reset_peak`. On a CPU it is the whole process's, and on MPS what the driver holds."""
    if device.type == "cpu":
        return _process_peak()
    if device.type == "mps":
        return torch.mps.driver_allocated_memory()
    return torch.get_device_module(device).max_memory_allocated()


def _process_peak() -> int:
    if sys.platform == "win32":
        return psutil.Process().memory_info().peak_wset
    import resource

    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
