"""The server makes room for the trainer, and samples as before afterwards."""

import tiny
import torch
from fewstep.host.models.loading import free_servers_card
from support import stock_sample


def test_a_model_that_highvram_keeps_on_the_card_leaves_it(monkeypatch):
    model, moves = tiny.build("sd3"), []
    before = stock_sample(model, (1, 16, 8, 8), 1)
    with monkeypatch.context() as patch:
        patch.setattr(model, "offload_device", torch.device("cuda"))
        patch.setattr(model.model, "to", lambda device: moves.append(device.type))
        free_servers_card()
    assert moves == ["cuda", "cpu"]
    assert torch.equal(stock_sample(model, (1, 16, 8, 8), 1), before)
