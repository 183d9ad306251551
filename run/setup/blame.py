"""Finds the node that makes a teacher fail a check, by opening the run again with suspects bypassed."""

import gc
import logging
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from typing import Any, TypeVar

from ...errors import FewStepError
from ...graph import label, links, upstream
from ...host.capture.packs import output_types
from ...host.capture.teacher import Teacher
from ...training.config import Config
from ...training.processes import process_count

log = logging.getLogger("fewstep")
T = TypeVar("T")
Opener = Callable[..., AbstractContextManager[T]]


class UnsoundTeacher(FewStepError):
    def __init__(self, teacher: Teacher, problems: dict[str, str], cure: str) -> None:
        """`problems` are by the name of their check. `cure` is for when no node is at fault."""
        self.checks, self.problem, self.cure = set(problems), "\n".join(problems.values()), cure
        super().__init__(f"{self.problem}\n{cure}")
        graph, nodes = teacher.graph, []
        for key in upstream(graph, [teacher.sampler]) - {teacher.sampler}:
            kind = graph[key]["class_type"]
            # The nodes that config keys add have ids of their own, which skip cannot name.
            if key.startswith("fewstep") or not links(graph, key) or "MODEL" not in output_types(kind):
                continue
            # A LoRA only changes weights, which can spoil the picture but no other check.
            if "denoising" in problems or key in teacher.patch_nodes or "lora" not in kind.lower():
                nodes.append(key)
        nodes.sort(key=lambda key: (key not in teacher.patch_nodes, key))
        self.suspects = {key: label(graph, key) for key in nodes}
        """By node id, the likeliest first."""


def naming_the_node(open_run: Opener[T]) -> Opener[T]:
    """Decorates `open_run`. The search costs a load for each suspect, and only a refused run pays it."""

    @contextmanager
    def opened(config: Config, *args: Any, **kwargs: Any) -> Iterator[T]:
        with ExitStack() as stack:
            try:
                run = stack.enter_context(open_run(config, *args, **kwargs))
            except UnsoundTeacher as error:
                if not error.suspects or process_count() > 1:
                    raise
                # Its traceback and its causes would keep the failed model in memory.
                failure = error.with_traceback(None)
                failure.__cause__ = failure.__context__ = None
            else:
                yield run
                return
        skipped = list(config.skip)
        for key, name in failure.suspects.items():
            log.info("%s Trying without %s.", failure.problem, name)
            skipped.append(key)
            gc.collect()
            trial = open_run(config.model_copy(update={"skip": tuple(skipped)}), *args, **kwargs | {"is_trial": True})
            if _passes(trial, failure.checks):
                cure = f"Change that node, or leave it out with skip: [{', '.join([*config.skip, key])}]."
                raise FewStepError(f"{failure.problem}\nThe cause is {name}. {cure}", key="skip", node=key)
        raise FewStepError(f"{failure.problem}\nBypassing the model's nodes does not help. {failure.cure}")

    return opened


def _passes(trial: AbstractContextManager[Any], checks: set[str]) -> bool:
    """Another check may fail, since a bypassed node may be one that the model needs."""
    log.disabled = True
    try:
        with trial:
            return True
    except FewStepError as error:
        return isinstance(error, UnsoundTeacher) and not error.checks & {*checks, "crash"}
    finally:
        log.disabled = False
