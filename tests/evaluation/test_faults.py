"""Planted faults are named, sound pictures are not faulted, and the report shows where to look."""

import pytest
import torch
from fewstep.evaluation.judge import ImageBatch, Judge, SamplerSetup
from fewstep.evaluation.report import CROP_SIDE, report_page, worst_pairs
from fewstep.evaluation.verdict import Verdict
from PIL import Image
from torch.nn import functional
from torchvision.transforms.functional import adjust_saturation, gaussian_blur

PROMPTS, COUNT, SIDE = 8, 16, 96


def scene(prompt, seed, frames=1, speed=2, side=SIDE):
    """Flat tiles of random widths that slide sideways. Their colours follow the prompt, and their places the seed."""
    chance = torch.Generator().manual_seed(100 * seed + prompt)
    tint = torch.rand(3, 3, 3, generator=torch.Generator().manual_seed(prompt)).kron(torch.ones(1, 4, 4)) * 100
    tiles = torch.rand(3, 12, 12, generator=chance) * 30 + torch.rand(12, 12, generator=chance) * 70 + tint + 20
    rows, columns = (torch.randint(12, (side + 40,), generator=chance).sort().values for _ in range(2))
    whole = tiles[:, rows][:, :, columns]
    return torch.stack([whole[:, :side, speed * frame :][..., :side] for frame in range(frames)])


def features(pictures):
    small = functional.adaptive_avg_pool2d(pictures.movedim(-1, 1).double(), 3).flatten(1)
    return small - small.mean(1, keepdim=True)


def measured(draw_one, own=None, count=COUNT):
    def draw(count):
        for number in range(count):
            pixels = draw_one(number % PROMPTS, number // PROMPTS).round().clamp(0, 255).byte().movedim(1, -1)
            yield ImageBatch(range(number, number + 1, PROMPTS), pixels[None], "", 1)

    torch.manual_seed(0)
    return Judge(count, count, {"small": features}, lambda *_: None).measure(SamplerSetup("", 1, draw), own)


@pytest.mark.parametrize(
    ("fault", "draw"),
    [
        ("blur", lambda *which: gaussian_blur(scene(*which), 5, 0.7)),
        ("grain", lambda *which: scene(*which) + 3 * torch.randn(SIDE, SIDE)),
        ("a grid", lambda *which: scene(*which) + 3 * (torch.arange(SIDE) % 8 == 0)),
        ("burnt colour", lambda *which: 255 * adjust_saturation(scene(*which) / 255, 1.15)),
        ("faded colour", lambda *which: 255 * adjust_saturation(scene(*which) / 255, 0.8)),
        ("harsh contrast", lambda *which: 1.2 * scene(*which) - 25),
        ("weak contrast", lambda *which: 0.8 * scene(*which) + 25),
        ("lost variety between seeds", lambda prompt, _: scene(prompt, 0)),
        ("an ignored prompt", lambda prompt, seed: scene(prompt + PROMPTS, seed)),
    ],
)
def test_a_fault_in_pictures_is_named_and_costs_the_ranking(fault, draw):
    own = measured(scene)
    faulty = measured(draw, own).score
    assert fault in faulty.faults
    assert own.score.beats(faulty)


def test_sound_pictures_on_other_seeds_are_not_faulted():
    own = measured(scene)
    rows = [measured(lambda prompt, seed, more=more: scene(prompt, seed + more), own) for more in range(2, 22, 2)]
    assert [row.score.faults for row in rows] == [()] * 10


def test_lost_motion_and_flicker_are_named_in_clips():
    own = measured(lambda *which: scene(*which, frames=9), count=8)
    assert "lost motion" in measured(lambda *which: scene(*which, frames=9, speed=1), own, 8).score.faults
    flickering = measured(lambda *which: scene(*which, frames=9) * (1 + 0.03 * torch.randn(9, 1, 1, 1)), own, 8)
    assert "flicker" in flickering.score.faults


def test_the_report_shows_the_worst_pair_with_a_full_size_crop_and_the_rounds():
    def spoilt(prompt, seed):
        picture = scene(prompt, seed, side=512)
        if prompt == 5:
            picture[..., 400:, :100] = 255
        return picture

    own = measured(lambda *which: scene(*which, side=512), count=6)
    row = measured(spoilt, own, 6)
    worst = worst_pairs(own, row, "abcdefgh")
    assert worst[0]["caption"] == "f"
    assert worst[0]["crops"][1].tobytes() == row.shown[5][-CROP_SIDE:, :CROP_SIDE].numpy().tobytes()
    points = [{"step": 80 * n, "seconds": 60.0 * n, "distance": 0.3 / n, "error": 0.1 / n} for n in (1, 2)]
    parts = {"picture": Image.new("RGB", (1, 1)), "verdict": Verdict("Good."), "usage": {}, "teacher": {}}
    page = report_page({}, {}, points, outlook="<Little more>", worst=worst, captions=[], **parts)
    assert page.count('class="crop"') == 6
    assert all(part in page for part in ('cx="300.0" cy="62.5"', "0 to 2.0 minutes", "&lt;Little more&gt;"))
