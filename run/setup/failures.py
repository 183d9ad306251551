"""Turns a lack of memory, and a model that cannot be trained, into errors that name their cures."""

from collections.abc import Iterator
from contextlib import contextmanager

import comfy.model_management

from ...errors import FewStepError
from ...host.capture.teacher import Teacher
from ...host.models.storage import is_quantised
from ...training.config import Config
from ...training.microbatches import is_out_of_memory
from .blame import UnsoundTeacher
from .plan import Plan


@contextmanager
def explaining_failures(config: Config, plan: Plan | None = None) -> Iterator[None]:
    try:
        yield
    except (RuntimeError, MemoryError) as error:
        if _is_compilers(error):
            raise FewStepError(f"compile: torch.compile fails here. Remove the key. {error}", key="compile") from error
        if not is_out_of_memory(error):
            raise
        remedies = "\n  ".join(memory_remedies(config, plan))
        raise FewStepError(
            f"Out of memory. The run resumes with any of these. Try, in this order:\n  {remedies}"
        ) from error


@contextmanager
def explaining_the_model(teacher: Teacher) -> Iterator[None]:
    """Around the first calls of a model that we may never have met, with patches that we may never have met."""
    try:
        yield
    except (RuntimeError, TypeError, AttributeError, LookupError, AssertionError, SystemExit) as error:
        if isinstance(error, RuntimeError) and (is_out_of_memory(error) or _is_compilers(error)):
            raise
        problem = f"This {teacher.family.name} teacher cannot be trained ({type(error).__name__}: {error})."
        raise UnsoundTeacher(teacher, {"crash": problem}, "Please report this with your graph.") from error


def _is_compilers(error: Exception) -> bool:
    return type(error).__module__.startswith(("torch._dynamo", "torch._inductor")) and not is_out_of_memory(error)


def memory_remedies(config: Config, plan: Plan | None) -> list[str]:
    """Only what the trainer may not change by itself."""
    user_set_keys = plan.user_set_keys if plan else config.model_fields_set
    is_small = config.fp8_base or (plan and is_quantised(plan.teacher.patcher.model.diffusion_model))
    has_fp8 = comfy.model_management.get_torch_device().type != "mps"
    latent = plan.teacher.own.latent if plan else None
    remedies = []
    if "gradient_checkpointing" in user_set_keys and not config.gradient_checkpointing:
        remedies.append("gradient_checkpointing: true")
    if config.offload not in ("auto", 1) and not config.from_scratch:
        remedies.append("offload: auto")
    if has_fp8 and not is_small and not config.from_scratch:
        remedies.append("fp8_base: true")
    if config.precision == "fp32":
        remedies.append("precision: bf16")
    if config.rank > 8:
        remedies.append(f"rank: {config.rank // 2}")
    if config.frames > 1 or (latent is not None and latent.ndim == 5 and latent.shape[2] > 1):
        remedies.append("fewer frames")
    return [*remedies, "smaller sizes" if config.sizes else f"a resolution below {config.resolution}"]
