"""Whether cifar10_text's pictures show their prompts' subjects, by a classifier that made none of its captions."""

from collections.abc import Sequence
from functools import cache
from itertools import cycle
from statistics import fmean
from typing import Any

import torch
from fewstep.evaluation.metrics import IMAGENET_DEVIATION, IMAGENET_MEAN
from text_teacher.captions import SUBJECTS, classify
from torch import Tensor

CLASSIFIER, SIDE = "microsoft/resnet-50", 128
SUBJECT_OF_WORD = {word: name for name, (_, others) in SUBJECTS.items() for word in (name, *others)}


@cache
def _classifier() -> Any:
    from transformers import ResNetForImageClassification

    return ResNetForImageClassification.from_pretrained(CLASSIFIER).eval()


def subjects_seen(pictures: Tensor) -> list[str]:
    """`pictures` run from 0 to 255, as (rows, height, width, 3)."""
    pixels = (pictures / 255 - torch.tensor(IMAGENET_MEAN)) / torch.tensor(IMAGENET_DEVIATION)
    return [list(SUBJECTS)[index] for index in classify(_classifier(), pixels.movedim(-1, 1), SIDE).argmax(1)]


def share_obeyed(pictures: Tensor, prompts: Sequence[str]) -> float:
    """The pictures take the prompts in turn."""
    asked = [next(SUBJECT_OF_WORD[word] for word in each.split() if word in SUBJECT_OF_WORD) for each in prompts]
    return fmean(seen == wanted for seen, wanted in zip(subjects_seen(pictures), cycle(asked)))
