"""Samples the Shortcut paper's models as students, with the step input that they were trained with."""

from pathlib import Path
from typing import Any

from torch import Tensor

from ...adapter_file import AdapterInfo
from ...errors import FewStepError
from ...samplers.schedule import FINEST_STEPS
from ..models.paper import EMBEDDER, NAME, PaperClip, load_paper
from .student import Student

# The paper's models have their guidance built in, so they take no guidance input.
INFO = AdapterInfo(
    method="shortcut", family=NAME, fingerprint={}, shift=None, guidance=(1, 1), default_guidance=1, task="text",
    prediction="flow", embedder=EMBEDDER,
)  # fmt: skip


def load_paper_student(path: Path) -> tuple[Any, PaperClip]:
    model, clip, offsets = load_paper(path)

    def embedding(jumps: Tensor, _guidance: Tensor) -> Tensor:
        halvings = -jumps.clamp(min=1 / FINEST_STEPS).log2()
        if (halvings - halvings.round()).abs().max() > 0.05:
            raise FewStepError(
                f"{path.name} was trained for 1, 2, 4, 8, 16, 32, 64 or 128 even steps. Set one of those, with denoise "
                "1 or 0.5, and no ModelSampling node."
            )
        return offsets[halvings.round().long()]

    Student(name=path.name, method="shortcut", info=INFO, is_built_in=True, embedding=embedding).attach_to(model)
    return model, clip
