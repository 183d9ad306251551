"""Model-labelled captions: an ImageNet classifier names the subject, and the pixels give its colour and setting."""

import math
import random
from typing import Any, NamedTuple

import torch
from kornia.color import rgb_to_hsv
from torch import Tensor
from torch.nn import functional

CAPTIONER = "google/vit-base-patch16-224"
# Each subject's ImageNet classes, and then the other words for it.
SUBJECTS: dict[str, tuple[list[int], list[str]]] = {
    "airplane": ([404, 405, 812, 895, 908], ["plane", "jet"]),
    "car": ([436, 468, 479, 511, 581, 609, 627, 656, 661, 751, 817], ["automobile"]),
    "bird": ([*range(7, 25), *range(80, 101), *range(127, 147)], []),
    "cat": ([*range(281, 288)], ["kitten"]),
    "deer": ([*range(349, 354)], []),
    "dog": ([*range(151, 269)], ["puppy"]),
    "frog": ([*range(25, 33)], ["toad"]),
    "horse": ([339, 603], ["pony"]),
    "ship": ([403, 472, 484, 510, 554, 576, 625, 628, 724, 780, 814, 833, 871, 914], ["boat"]),
    "truck": ([407, 555, 569, 675, 717, 734, 757, 864, 867], ["lorry"]),
}
COLOURS = ("red", "brown", "yellow", "green", "blue", "black", "grey", "white")
# By the colour of the picture's border.
SETTINGS = {
    "green": ["on grass", "in a green field", "in a forest"],
    "blue": ["against a blue sky", "by the blue sea", "on a blue background"],
    "brown": ["on sand", "in the desert", "on dry ground"],
    "black": ["at night", "in the dark", "on a black background"],
    "grey": ["on a street", "in the fog", "on a grey background"],
    "white": ["in the snow", "on a white background"],
}
OPENINGS = ("{a} {words}", "{a} {words}", "a photo of {a} {words}", "a picture of {a} {words}", "{words}")
# A small patch of a strong colour names a subject, while most pixels of any picture are dull.
SALIENCE = torch.tensor([3.0, 1.0, 3.0, 1.3, 1.8, 0.8, 0.6, 1.3])
CLEAR_PROBABILITY = 0.6


class Label(NamedTuple):
    subject: str
    colour: str | None
    setting: str | None
    is_clear: bool
    """Whether the classifier is sure of the subject."""


def subject_scores(logits: Tensor) -> Tensor:
    """A subject with many ImageNet classes would otherwise win by their number."""
    groups = [classes for classes, _ in SUBJECTS.values()]
    return torch.stack([logits[:, each].logsumexp(1) - math.log(len(each)) / 2 for each in groups], 1)


@torch.no_grad()
def classify(classifier: Any, pictures: Tensor, side: int, **options: Any) -> Tensor:
    """Each subject's probability in each picture, which is already normalised for `classifier`."""
    parts = (functional.interpolate(part, side, mode="bicubic").to(classifier.dtype) for part in pictures.split(16))
    return subject_scores(torch.cat([classifier(part, **options).logits.float() for part in parts])).softmax(1)


def _colour_names(pictures: Tensor) -> Tensor:
    """One-hot over COLOURS, as (rows, height, width, colours)."""
    hue, saturation, value = rgb_to_hsv(pictures / 2 + 0.5).transpose(0, 1).contiguous()
    by_hue = torch.tensor([0, 1, 2, 3, 4, 0])[torch.bucketize(hue.rad2deg(), torch.tensor([14, 45, 62, 170, 290]))]
    by_hue = torch.where((by_hue == 0) & (saturation < 0.45), 1, by_hue)
    by_hue = torch.where((by_hue == 2) & ((saturation < 0.5) | (value < 0.6)), 3, by_hue)
    by_value = 5 + torch.bucketize(value, torch.tensor([0.24, 0.76]))
    return functional.one_hot(torch.where((saturation < 0.2) | (value < 0.18), by_value, by_hue), len(COLOURS)).float()


def colour_shares(pictures: Tensor) -> tuple[Tensor, Tensor]:
    """How strongly each colour marks the middle of each picture, and its share of the border."""
    names, offsets = _colour_names(pictures), torch.linspace(-1, 1, pictures.shape[-1])
    middle = torch.exp(-(offsets[:, None].square() + offsets.square()) / 0.3)
    border = (torch.maximum(offsets[:, None].abs(), offsets.abs()) > 0.75).float()
    inner, outer = (torch.einsum("bhwc,hw->bc", names, weights / weights.sum()) for weights in (middle, border))
    return SALIENCE * (inner - 0.7 * outer), outer


def label_pictures(pictures: Tensor) -> list[Label]:
    """A colour or a setting that does not stand out is left unnamed."""
    from transformers import ViTForImageClassification

    captioner = ViTForImageClassification.from_pretrained(CAPTIONER).bfloat16().eval()
    subjects, labels = classify(captioner, pictures, 144, interpolate_pos_encoding=True), []
    for chances, inner, outer in zip(subjects, *colour_shares(pictures), strict=True):
        subject, colour, setting = list(SUBJECTS)[chances.argmax()], COLOURS[inner.argmax()], COLOURS[outer.argmax()]
        has_colour, has_setting = inner.max() > 0.17, outer.max() > 0.42 and setting in SETTINGS
        is_clear = bool(chances.max() > CLEAR_PROBABILITY)
        labels.append(Label(subject, colour if has_colour else None, setting if has_setting else None, is_clear))
    return labels


def caption(label: Label, chance: random.Random) -> str:
    """One of the many ways to say it."""
    noun = chance.choice([label.subject, label.subject, *SUBJECTS[label.subject][1]])
    setting = label.setting and chance.choice(SETTINGS[label.setting])
    words = " ".join(word for word in (label.colour, noun, setting) if word)
    return chance.choice(OPENINGS).format(a="an" if words[0] in "aeiou" else "a", words=words)
