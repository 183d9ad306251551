"""The default recipe on a trained network, judged by the stock sampler's pictures on noise that it never met."""

import pytest
import torch
from fewstep.host.builtin import demo
from fewstep.training.generate import generate
from support import stock_noise, stock_sample

PROMPTS, EACH, GUIDANCE = ("shirt", "sandal"), 6, 4.0


@pytest.mark.parametrize(("rate", "learns"), [(None, True), (1e-12, False)], ids=["its own rate", "a rate of zero"])
def test_the_default_recipe_learns_guidance(rate, learns, open_training, tmp_path):
    (tmp_path / "two.txt").write_text("\n".join(PROMPTS))
    keys = {"model": "demo", "data": str(tmp_path / "two.txt"), "guidance": GUIDANCE, "saturation": 0, "lr": rate}
    keys |= {"for_steps": [], "steps": 60, "batch_size": 8, "rank": 16, "teacher_steps": 8, "rollout_reuse": 8}
    training, model, clip = open_training(**keys), demo.load_demo(), demo.DemoClip()
    while not training.trainer.is_finished:
        training.trainer.update()

    gaps = torch.zeros(2)
    for item, text in enumerate(PROMPTS):
        batch, net = training.collate([item] * EACH), training.net
        noise, corrections = stock_noise(batch.shape), training.trainer.corrections
        drawn = generate(net, "shortcut", noise, batch.conditions, 4, GUIDANCE, corrections=corrections)
        sides = [clip.encode_from_tokens_scheduled(clip.tokenize(each)) for each in (text, "")]
        for index, cfg in enumerate((GUIDANCE, 1.0)):
            stock = stock_sample(model, batch.shape, 8, cfg, *sides)
            gaps[index] += (drawn.clamp(-1, 1) - stock.clamp(-1, 1)).abs().mean()
    from_guided, from_unguided = gaps.tolist()
    assert (from_guided < 0.8 * from_unguided) == learns, gaps
