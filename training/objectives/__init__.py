"""The training objectives. Each owns its settings, and knows a model only through the Denoiser contract."""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from dataclasses import replace

import torch

from ...adapter_file import Method
from ...errors import FewStepError
from ...samplers.noise import Stream, Streams
from ..contract import Batch, Batches, Denoiser, GuidanceRange, Objective
from ..processes import shared_out
from ..rollouts import RolloutPool, RolloutSettings, RolloutStore, real_latents
from ..settings import PHASES, ObjectiveSettings, lowered
from .consistency import ConsistencySettings, ScratchSettings, SelfConsistency
from .distillation import Distillation, DrawJumps, all_finishing
from .flash import FlashSettings, PaperFlashSettings, RolloutEnds, SolvedEnds
from .flow import FlowMatching, FlowSettings
from .realism import Realism, build_discriminator
from .shortcut import LearntCorrections, RolloutJumps, ShortcutSettings
from .steps import StepSettings

SETTINGS = (ShortcutSettings, FlashSettings, PaperFlashSettings, ConsistencySettings, ScratchSettings, FlowSettings)
OBJECTIVE_KEYS = tuple(dict.fromkeys(key for settings in SETTINGS for key in settings.model_fields))


def settings_class(method: Method, targets: object, from_scratch: bool) -> type[ObjectiveSettings]:
    if method == "flow":
        return FlowSettings
    if method == "flash":
        return PaperFlashSettings if lowered(targets) == "paper" else FlashSettings
    if from_scratch:
        return ScratchSettings
    return ConsistencySettings if lowered(targets) == "paper" else ShortcutSettings


def build_objective(
    net: Denoiser,
    settings: ObjectiveSettings,
    batches: Batches,
    streams: Streams,
    guidance: GuidanceRange,
    ema_weights: Callable[[], AbstractContextManager[None]],
    store: RolloutStore,
    steps: int,
) -> Objective:
    batches, settings = shared_out(batches), settings.on(net.path)
    if isinstance(settings, ConsistencySettings | PaperFlashSettings) and (
        net.path.is_distilled or net.path.levels[-1]
    ):
        raise FewStepError(
            "targets: the papers' recipes need a many-step teacher that ends at a picture. Remove the key or preset.",
            key="targets",
        )
    pool = None
    if isinstance(settings, RolloutSettings):
        pool = RolloutPool(net, settings, batches, streams.seed, guidance, store, steps)
    real = real_latents(batches, pool)
    if isinstance(settings, ConsistencySettings | ScratchSettings):
        return SelfConsistency(net, settings, real, streams, guidance, ema_weights)
    if isinstance(settings, FlowSettings):
        return FlowMatching(net, settings, real, streams)
    assert isinstance(settings, StepSettings | PaperFlashSettings) and pool is not None
    discriminator = build_discriminator(net, batches(0)) if any(settings.adversarial) else None
    draw_jumps: DrawJumps
    if isinstance(settings, PaperFlashSettings):
        draw_jumps = SolvedEnds(net, settings, real, guidance)
    elif isinstance(settings, ShortcutSettings):
        draw_jumps = RolloutJumps(net, settings, pool)
    else:
        draw_jumps = RolloutEnds(net, settings, pool)
    return Distillation(net, settings, draw_jumps, Realism(net, settings, real, discriminator), streams)


def corrections_of(objective: Objective) -> LearntCorrections | None:
    jumps = objective.draw_jumps if isinstance(objective, Distillation) else None
    return jumps.corrections if isinstance(jumps, RolloutJumps) else None


def heaviest_objective(
    net: Denoiser, settings: ObjectiveSettings, phase: int, batch: Batch, guidance: GuidanceRange
) -> Objective:
    """Needs as much memory on `batch` as any update from `phase` on can, and spends little time on the teacher."""
    values = settings.model_dump()
    terms = {
        term: (max(values[term][phase:]),) * PHASES for term in values.keys() & {"perceptual", "adversarial", "dmd"}
    }
    if isinstance(settings, PaperFlashSettings):
        terms["teacher_steps"] = 2  # type: ignore[assignment]
    # Any path needs as much memory as the teacher's, so the pool is given one of noise.
    noise = Stream("probe").normal((2, *batch.shape), torch.device("cpu"))
    store = {"training_0": {"levels": net.path.levels[[0, -1]], "differences": noise, "predictions": noise[:1]}}
    settings = settings.model_copy(update=terms)
    objective = build_objective(net, settings, lambda _: batch, Streams(0), guidance, nullcontext, store, 1)
    if isinstance(objective, Distillation):
        return replace(objective, draw_jumps=all_finishing(objective.draw_jumps))
    return objective
