"""Turns a full disk and a lack of memory into errors that name their cures."""

import sqlite3
from collections.abc import Iterator
from contextlib import contextmanager

from ...errors import FewStepError
from ...training.config import Config
from ...training.data.cache import CACHE_NAME
from ...training.passes import is_out_of_memory


@contextmanager
def explaining_failures(config: Config, typed: frozenset[str] = frozenset()) -> Iterator[None]:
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
        remedies = "\n  ".join(memory_remedies(config, typed))
        raise FewStepError(
            f"Out of memory. The run resumes with any of these. Try, in this order:\n  {remedies}"
        ) from error


def memory_remedies(config: Config, typed: frozenset[str]) -> list[str]:
    """Only what the trainer may not change by itself."""
    remedies = {
        "gradient_checkpointing: true": "gradient_checkpointing" in typed and not config.gradient_checkpointing,
        "offload: auto": config.offload not in ("auto", 1),
        "fp8_base: true": not config.fp8_base and not config.from_scratch,
        "precision: auto": config.precision == "fp32",
        f"rank: {config.rank // 2}": config.rank > 8,
        f"fewer frames than {config.frames}": config.frames > 1,
        "smaller sizes" if config.sizes else f"a resolution below {config.resolution}": True,
    }
    return [remedy for remedy, applies in remedies.items() if applies]
