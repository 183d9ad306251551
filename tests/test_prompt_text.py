"""A template keeps every tag and trigger of a prompt, and none of its subject."""

import random

import pytest
from fewstep.prompt_text import SLOT, fill_template, template_from

KEPT = ["score_9", "(masterpiece:1.2)", "(best quality, 8k)", "embedding:glow", "ohwx man", "Highly Detailed"]
SUBJECTS = ["a red fox", "(on a beach:1.3)", "a safe in a bank", "ein großes Haus", "1girl", r"ganyu \(genshin\)"]


@pytest.mark.parametrize("seed", range(20))
def test_any_order_and_separator(seed):
    chance = random.Random(seed)
    kept, subjects = chance.sample(KEPT, chance.randint(0, 4)), chance.sample(SUBJECTS, chance.randint(0, 3))
    parts = chance.sample(kept + subjects, len(kept + subjects))
    prompt = "".join(part + chance.choice([",", " , ", "\n", ". ", " BREAK "]) for part in parts) + "<lora:x:0.8>"
    template = template_from(prompt, ["ohwx man"])
    assert template.count(SLOT) == 1 and template.endswith(" <lora:x:0.8>")
    words = template.removesuffix(" <lora:x:0.8>").replace(SLOT, "").split(", ")
    assert ", ".join(filter(None, words)) == ", ".join(part for part in parts if part in kept)
    filled = fill_template(template, "a boat")
    assert filled == template.replace(SLOT, "a boat")
