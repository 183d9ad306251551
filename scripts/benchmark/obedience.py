"""Whether cifar10_text's pictures show their prompts' subjects, by a classifier that made none of its captions."""

from collections.abc import Sequence
from functools import cache
from itertools import cycle, islice
from typing import Any

import torch
from fewstep.evaluation.metrics import IMAGENET_DEVIATION, IMAGENET_MEAN
from text_teacher.captions import SUBJECTS, classify
from torch import Tensor

CLASSIFIER, SIDE = "microsoft/resnet-50", 128
SUBJECT_OF_WORD = {
    word: index for index, (name, (_, others)) in enumerate(SUBJECTS.items()) for word in (name, *others)
}


@cache
def _classifier() -> Any:
    from transformers import ResNetForImageClassification

    return ResNetForImageClassification.from_pretrained(CLASSIFIER).eval()


def share_obeyed(pictures: Tensor, prompts: Sequence[str]) -> float:
    """`pictures` run from 0 to 255, as (rows, height, width, 3), and take the prompts in turn."""
    subjects = [next(SUBJECT_OF_WORD[word] for word in each.split() if word in SUBJECT_OF_WORD) for each in prompts]
    pixels = (pictures / 255 - torch.tensor(IMAGENET_MEAN)) / torch.tensor(IMAGENET_DEVIATION)
    found = classify(_classifier(), pixels.movedim(-1, 1), SIDE).argmax(1)
    return float((found == torch.tensor(list(islice(cycle(subjects), len(found))))).float().mean())
