"""The benchmark's counter, against closed forms."""

import pytest
import torch
from benchmark.counter import CARD
from benchmark.meta_card import meta_card
from torch.nn import functional
from torch.utils.checkpoint import checkpoint


def test_bytes_are_held_from_allocation_to_the_last_view():
    with meta_card(capacity=16_384) as card, card.counting() as count:
        first = torch.zeros(1024).to(CARD)
        view = (first + 1)[:3]
        first.mul_(2)
        assert card.live == 2 * 4096
        waiting = first.cpu()
        del first
        assert (card.live, waiting.device.type) == (4096, "cpu")
        with pytest.raises(torch.OutOfMemoryError):
            view.repeat(2000)
        del view
        assert card.live == 0
    assert (count.peak, count.launches, count.fetched, count.flops) == (2 * 4096, 3, 4096, 0)


@pytest.mark.parametrize(("recomputed", "products"), [(False, 3), (True, 4)])
def test_a_layer_costs_one_product_forward_and_two_backward(recomputed, products):
    def layer(x, weight):
        return functional.linear(x, weight).tanh()

    with meta_card() as card, card.counting() as count:
        inputs = [torch.empty(rows, 64, device=CARD, requires_grad=True) for rows in (8, 32)]
        output = checkpoint(layer, *inputs, use_reentrant=False) if recomputed else layer(*inputs)
        output.sum().backward()
    assert count.flops == products * 2 * 8 * 64 * 32


def test_attention_is_one_kernel_that_holds_no_scores_until_the_card_is_left():
    heads, tokens, width = 2, 4096, 64
    with meta_card() as card:
        x = torch.empty(1, heads, tokens, width, device=CARD, dtype=torch.bfloat16, requires_grad=True)
        with card.counting() as forward:
            output = functional.scaled_dot_product_attention(x, x, x)
        with card.counting() as backward:
            output.backward(x)
    product = 2 * heads * tokens**2 * width
    assert (forward.launches, forward.flops, backward.flops) == (1, 2 * product, 5 * product)
    assert backward.peak < 8 * x.nbytes < heads * tokens**2
    assert "Flash" not in functional.scaled_dot_product_attention(x, x, x).grad_fn.name()
