"""Whether the judge can be believed: faults planted in photographs and clips, and Compare's ranking over many seeds."""

import random
import tempfile
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from functools import cache
from itertools import permutations
from pathlib import Path
from typing import Any

import av
import numpy as np
import torch
from built_in import generator_of
from fewstep.evaluation.faults import changes_between_seeds, named_faults
from fewstep.evaluation.judge import ImageBatch, Judge, SamplerSetup, ScoredSetup
from fewstep.evaluation.metrics import Dino, is_clearly_above, mean_of
from fewstep.evaluation.score import Score
from fewstep.host.sampling.drawing import ImageGenerator
from fewstep.host.sampling.solvers import Solver
from fewstep.tensor_cache import TensorCache
from PIL import Image, ImageOps
from torch import Tensor
from torchvision.transforms.functional import adjust_saturation, gaussian_blur

from .common import OUTPUT, Options, table

# The packages that docs/benchmark.md names are unpacked here.
MEDIA = OUTPUT / "media"
PHOTOGRAPHS = ["Bridge", "Dragonfly", "Kleiber", "Picture_0B", "Picture_1A", "Wine", "aitzgorri", "friends", "life"]
PHOTOGRAPHS += ["picosdeeuropa", "seeding", "sunset"]
VIDEOS = ["bikes.mp4", "bigbuckbunny.mp4", "vtest.avi", "Megamind.avi"]
SEEDS, SIDE, STRIP, FRAMES, TRIALS = 4, 512, 1280, 17, 100
# A student draws nearly its teacher's picture. Here it is moved by so many pixels, or frames.
NUDGE_PIXELS, NUDGE_FRAMES = 32, 2
# Stock samplers stand for adapters of graded quality, so the ranking's figures hold whichever adapters are shipped.
CONTENDERS = {"euler": (3, 4, 8), "dpmpp_2m": (4,), "euler_ancestral": (4, 8)}
RANKING_SEEDS, RANKING_COUNTS = 20, (32, 16, 8)


def _grid(pixels: Tensor) -> Tensor:
    lines = torch.arange(SIDE) % 8 == 0
    return pixels + 3 * (lines[:, None] | lines)


# Each changes (frames, 3, height, width) pixels from 0 to 255.
IN_PICTURES: dict[str, Callable[[Tensor], Tensor]] = {
    "blur": lambda pixels: gaussian_blur(pixels, [5, 5], [0.7, 0.7]),
    "grain": lambda pixels: pixels + 3 * torch.randn_like(pixels[:, :1]),
    "a grid": _grid,
    "burnt colour": lambda pixels: 255 * adjust_saturation(pixels / 255, 1.15),
}
PLANTED = {
    "blur": "A Gaussian blur of 0.7 pixels",
    "grain": "Grain of 3 grey levels",
    "a grid": "An 8-pixel grid of 3 grey levels",
    "burnt colour": "15% more saturation",
    "lost variety between seeds": "One picture for all seeds",
    "an ignored prompt": "Swapped prompts",
    "lost motion": "Halved motion",
    "flicker": "Brightness that varies by 3% a frame",
}


def _flicker(pixels: Tensor) -> Tensor:
    return pixels * (1 + 0.03 * torch.randn(len(pixels), 1, 1, 1))


@cache
def _dino(size: int = 224) -> Dino:
    dino = Dino(torch.device("cpu"))
    dino.size = size
    return dino


def _measured(clips: Sequence[Tensor], change: Callable[[Tensor], Tensor] = lambda pixels: pixels) -> ScoredSetup:
    """Of (frames, height, width, 3) clips, each prompt's seeds in a row."""

    def draw(_count: int) -> Iterator[ImageBatch]:
        for number, clip in enumerate(clips):
            changed = change(clip.movedim(-1, 1).float()).round().clamp(0, 255).byte().movedim(1, -1)
            yield ImageBatch(range(number, number + 1), changed[None], "", 1)

    return Judge(len(clips), 0, {"dino": _dino()}, lambda *_: None).measure(SamplerSetup("", 1, draw))


def strip_of(path: Path) -> Tensor:
    strip = ImageOps.fit(Image.open(path).convert("RGB"), (STRIP, SIDE), Image.Resampling.LANCZOS)
    return torch.from_numpy(np.array(strip))


@cache
def _vae() -> Any:
    from diffusers import AutoencoderKL

    vae = AutoencoderKL.from_pretrained("stabilityai/sd-vae-ft-mse", torch_dtype=torch.bfloat16)
    return vae.to(memory_format=torch.channels_last)


@torch.no_grad()
def _through_vae(name: str) -> Tensor:
    kept = OUTPUT / "through_vae" / f"{name}.png"
    if not kept.exists():
        pixels = strip_of(next(MEDIA.glob(f"usr/share/backgrounds/{name}*.jpg"))).movedim(-1, 0)[None]
        decoded = _vae()((pixels / 127.5 - 1).bfloat16()).sample[0].float()
        kept.parent.mkdir(exist_ok=True)
        Image.fromarray(((decoded + 1) * 127.5).round().clamp(0, 255).byte().movedim(0, -1).numpy()).save(kept)
    return torch.from_numpy(np.array(Image.open(kept)))


def picture_rows(strips: Sequence[Tensor]) -> dict[str, ScoredSetup]:
    def crops(nudge: int) -> list[Tensor]:
        return [strip[None, :, 240 * seed + nudge :][:, :, :SIDE] for strip in strips for seed in range(SEEDS)]

    rows = {"own": _measured(crops(0)), "sound": _measured(crops(NUDGE_PIXELS))}
    rows |= {fault: _measured(crops(NUDGE_PIXELS), change) for fault, change in IN_PICTURES.items()}
    return rows | dict.fromkeys(("lost variety between seeds", "an ignored prompt"), rows["sound"])


def clip_rows(names: Sequence[str]) -> dict[str, ScoredSetup]:
    videos = []
    for name in names:
        with av.open(str(next(MEDIA.rglob(name)))) as video:
            frames = [frame.to_ndarray(format="rgb24") for frame in video.decode(video=0)]
        videos.append(torch.from_numpy(np.stack(frames[:250])))

    def clips(nudge: int, stride: int) -> list[Tensor]:
        """A sound clip takes every second frame, so that one of every frame has half its motion."""
        starts = [(video, (len(video) - 40) * seed // (SEEDS - 1)) for video in videos for seed in range(SEEDS)]
        return [video[start + nudge :: stride][:FRAMES] for video, start in starts]

    rows = {"own": _measured(clips(0, 2)), "sound": _measured(clips(NUDGE_FRAMES, 2))}
    rows["lost motion"] = _measured(clips(NUDGE_FRAMES, 1))
    return rows | {"flicker": _measured(clips(NUDGE_FRAMES, 2), _flicker)}


def trial(rows: dict[str, ScoredSetup], fault: str, on_other_seeds: bool, chance: random.Random) -> dict[str, Tensor]:
    """The changes that the judge finds, with two seeds of each prompt."""
    own, row = rows["own"], rows[fault]
    prompts = len(own.features["dino"]) // SEEDS
    seeds = torch.tensor([chance.sample(range(SEEDS), SEEDS) for _ in range(prompts)]).T + SEEDS * torch.arange(prompts)
    theirs, ours = seeds[:2], seeds[2:] if on_other_seeds else seeds[:2]
    if fault == "lost variety between seeds":
        ours = ours[[0, 0]]
    elif fault == "an ignored prompt":
        ours = ours.roll(chance.randrange(1, prompts), 1)
    theirs, ours = theirs.flatten(), ours.flatten()
    changes = {name: values[ours] - own.measures[name][theirs] for name, values in row.measures.items()}
    return changes | changes_between_seeds(row.features["dino"][ours], own.features["dino"][theirs], prompts)


def faults(_options: Options) -> str:
    torch.manual_seed(0)
    chance, lines = random.Random(0), []
    sets = {"pictures": picture_rows([_through_vae(name) for name in PHOTOGRAPHS]), "clips": clip_rows(VIDEOS)}
    for kind, rows in sets.items():
        for fault in [name for name in (*PLANTED, "sound") if name in rows]:
            counts = []
            for on_other_seeds in (False, True):
                found = [named_faults(trial(rows, fault, on_other_seeds, chance)) for _ in range(TRIALS)]
                counts.append(sum(bool(names) if fault == "sound" else fault in names for names in found))
            lines.append([PLANTED.get(fault, f"Nothing, in {kind}"), fault if fault in PLANTED else "any", *counts])
    return table(["Planted", "Named as", f"Of {TRIALS} trials on the same seeds", "On other seeds"], lines)


def contenders(generator: ImageGenerator) -> list[SamplerSetup]:
    return [
        generator.solver(Solver(name, "simple"), steps, name) for name, counts in CONTENDERS.items() for steps in counts
    ]


def scores_on(seed: int) -> dict[int, dict[str, Score]]:
    """By the number of pictures in a row, on the prompts of demo_compare."""
    generator = generator_of("demo", ["sneaker", "bag", "coat", "dress"], 1000 * (seed + 1))
    with tempfile.TemporaryDirectory() as folder:
        judge = Judge(max(RANKING_COUNTS), 0, {"dino": _dino(56)}, lambda *_: None, store=TensorCache(Path(folder)))
        own, setups = judge.measure(generator.own()), contenders(generator)
        return {count: {str(it): judge.measure(it, own, count).score for it in setups} for count in RANKING_COUNTS}


def ranking_table(seeds: Sequence[dict[int, dict[str, Score]]]) -> str:
    """One row is clearly worse than another if its KID is higher over all the seeds, by a t-test."""
    largest = [scores[max(RANKING_COUNTS)] for scores in seeds]
    kids = {name: torch.tensor([row[name].kid for row in largest])[:, 0] for name in largest[0]}
    pairs = [(a, b) for a, b in permutations(kids, 2) if is_clearly_above(mean_of(kids[b] - kids[a]), len(seeds))]
    lines = []
    for count in RANKING_COUNTS:
        calls: Counter[str] = Counter()
        for row in (scores[count] for scores in seeds):
            calls["right"] += sum(row[better].beats(row[worse]) for better, worse in pairs)
            calls["wrong"] += sum(row[worse].beats(row[better]) for better, worse in pairs)
        lines.append([count, calls["right"], len(pairs) * len(seeds) - calls.total(), calls["wrong"]])
    return table(
        ["Pictures in a row", "The better is called best", "Too close to call", "The worse is called best"], lines
    )


def ranking(_options: Options) -> str:
    return ranking_table([scores_on(seed) for seed in range(RANKING_SEEDS)])


SECTIONS = {"faults": faults, "ranking": ranking}
