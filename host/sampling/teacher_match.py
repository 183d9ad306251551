"""Compares a model with what an adapter records of its teacher: the prediction type and the LoRAs."""

import math
from typing import Any

from ...adapter_file import AdapterInfo
from ...errors import FewStepError
from ..models.model_schedule import prediction_type


def prediction_of(patcher: Any) -> str:
    return prediction_type(patcher.get_model_object("model_sampling"))


def require_same_prediction(patcher: Any, name: str, trained: str | None) -> None:
    if trained is not None and trained != (found := prediction_of(patcher)):
        raise FewStepError(
            f"{name} was trained on a model that predicts {trained}, and this one predicts {found}. Load the "
            "checkpoint that it was trained on, and add or remove ModelSampling nodes to match the teacher's."
        )


def missing_loras(patcher: Any, info: AdapterInfo) -> str | None:
    """A note, since a LoRA may be merged into the checkpoint or come later. Patches keep a strength but no name."""
    strengths = {patch[0] for patches in patcher.patches.values() for patch in patches}
    missing = [
        f"{name} at {strength:g}"
        for name, strength in info.loras.items()
        if strength and not any(math.isclose(strength, found, abs_tol=0.005) for found in strengths)
    ]
    if not missing:
        return None
    return f"Trained with {', '.join(missing)}, which the model here lacks. Add Load LoRA before this node."
