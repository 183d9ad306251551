"""What offloading asks of a card, as far as a CPU can show it."""

from contextlib import contextmanager

import comfy.model_management as memory
import torch
from comfy.quant_ops import QUANT_ALGOS, QuantizedTensor
from fewstep.host.network import offload
from fewstep.run.memory.settings import Limits, choose
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode


class Driver:
    """CUDA's two calls under ComfyUI's own `pin_memory`."""

    def __init__(self):
        self.pinned = {}

    def cudaHostRegister(self, address, size, _flags):
        self.pinned[address] = size
        return 0

    def cudaHostUnregister(self, address):
        del self.pinned[address]
        return 0


def test_no_more_is_pinned_than_comfyui_allows_and_all_is_unpinned(monkeypatch):
    driver, blocks = Driver(), [nn.Linear(256, 256, bias=False) for _ in range(8)]
    monkeypatch.setattr(torch.cuda, "cudart", lambda: driver)
    monkeypatch.setattr(torch.cuda, "Stream", lambda: None)
    monkeypatch.setattr(memory, "MAX_PINNED_MEMORY", 2.5 * blocks[0].weight.nbytes)
    offloader = offload.Offloader(nn.Sequential(*blocks), blocks, torch.device("cuda"))
    for _ in range(2):
        offloader.place(1.0)
        assert list(driver.pinned) == [block.weight.data_ptr() for block in blocks[:2]]
    del offloader
    assert (driver.pinned, memory.TOTAL_PINNED_MEMORY) == ({}, 0)


def test_a_model_that_nearly_fits_is_never_offloaded_whole():
    tried = []

    def peak(fit):
        tried.append(fit.offload)
        return 20 * (1 - fit.offload) + 3 * fit.images

    assert choose(24, peak, Limits(1, 1), block_bytes=20).offload == 0.2
    assert max(tried) < 0.6


class Transfers(TorchDispatchMode):
    """Whether each copy to the device waits, and whether it was on the second stream."""

    def __init__(self):
        super().__init__()
        self.seen, self.aside = [], False

    def __torch_dispatch__(self, operator, _types, args=(), kwargs=None):
        result = operator(*args, **(kwargs or {}))
        if (
            isinstance(result, torch.Tensor)
            and result.is_meta
            and operator.__name__.startswith(("copy", "_to_", "empty"))
        ):
            self.seen.append((operator.__name__.partition(".")[0], args[2:] == (True,), self.aside))
        return result


def test_a_quantised_weight_is_allocated_on_the_main_stream_and_copied_aside_without_waiting(monkeypatch):
    layout = QUANT_ALGOS["float8_e4m3fn"]["comfy_tensor_layout"]
    weight = QuantizedTensor.from_float(torch.randn(32, 32), layout, scale=torch.tensor(0.1))
    block, transfers = nn.Module(), Transfers()
    block.weight = nn.Parameter(weight, requires_grad=False)
    offloader = offload.Offloader(block, [block], torch.device("meta"))
    offloader.place(1.0)

    @contextmanager
    def aside():
        transfers.aside = True
        yield
        transfers.aside = False

    offloader._stream = "a stream"
    monkeypatch.setattr(offloader, "_transferring", aside)
    with transfers:
        offloader._prefetch(block)
    assert transfers.seen == [("empty_like", False, False)] * 2 + [("copy_", True, True)] * 2
    [arrived] = offloader._ahead[block]
    assert isinstance(arrived, QuantizedTensor) and arrived.is_meta and arrived.shape == (32, 32)
