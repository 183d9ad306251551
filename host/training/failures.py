"""Turns a full disk and a lack of memory into errors that name their cures."""

import sqlite3
from collections.abc import Iterator
from contextlib import contextmanager

import comfy.model_management

from ...errors import FewStepError
from ...training.config import Config
from ...training.data.cache import CACHE_NAME
from ...training.passes import is_out_of_memory
from .plan import Plan


@contextmanager
def explaining_failures(config: Config, plan: Plan | None = None) -> Iterator[None]:
    try:
        yield
    except sqlite3.Error as error:
        raise FewStepError(
            f"The cache in {config.cache or config.output} failed: {error}. If the disk is full, free some space; "
            f"otherwise delete {CACHE_NAME}. Then run again."
        ) from error
    except (RuntimeError, MemoryError) as error:
        if not is_out_of_memory(error):
            raise
        remedies = "\n  ".join(memory_remedies(config, plan))
        raise FewStepError(
            f"Out of memory. The run resumes with any of these. Try, in this order:\n  {remedies}"
        ) from error


def memory_remedies(config: Config, plan: Plan | None) -> list[str]:
    """Only what the trainer may not change by itself."""
    typed = plan.typed if plan else config.model_fields_set
    is_quantised = config.fp8_base or (plan and plan.family.is_quantised)
    has_fp8 = comfy.model_management.get_torch_device().type != "mps"
    remedies = {
        "gradient_checkpointing: true": "gradient_checkpointing" in typed and not config.gradient_checkpointing,
        "offload: auto": config.offload not in ("auto", 1) and not config.from_scratch,
        "fp8_base: true": has_fp8 and not is_quantised and not config.from_scratch,
        "precision: bf16": config.precision == "fp32",
        f"rank: {config.rank // 2}": config.rank > 8,
        f"fewer frames than {config.frames}": config.frames > 1,
        "smaller sizes" if config.sizes else f"a resolution below {config.resolution}": True,
    }
    return [remedy for remedy, applies in remedies.items() if applies]
