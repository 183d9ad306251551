"""The training objectives. Each knows a model only through the Denoiser contract."""

from ..contract import Objective
from ..optimizers import Average
from ..teacher import Examples
from .consistency import SelfConsistency
from .flash import Flash
from .flow import FlowMatching
from .shortcut import RolloutShortcut


def build_objective(examples: Examples, average: Average) -> Objective:
    config = examples.config
    if config.method == "flow":
        return FlowMatching(examples)
    if config.method == "flash":
        return Flash(examples)
    return RolloutShortcut(examples) if config.targets == "rollouts" else SelfConsistency(examples, average)
