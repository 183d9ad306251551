"""A run's place in ComfyUI's queue. It gives way by queueing its own job again, behind all other work."""

import uuid
from typing import Any

from ...graph import upstream
from ...host.capture.choice import TRAIN_NODE
from ..common import queued_jobs, running_server

RUN_KEY = "fewstep_run"
# Jobs run in the order of their numbers. Runs that gave way come last, and keep their order among themselves.
LAST = 10**12


def is_waiting(name: str) -> bool:
    return any(job[3].get(RUN_KEY) == name for job in queued_jobs()[1])


def queued_inputs(name: str) -> list[dict[str, Any]]:
    """The inputs of each train node that is queued to train the run of this name."""
    running, waiting = queued_jobs()
    nodes = [job[2][key] for job in running + waiting for key in job[4]]
    inputs = [node["inputs"] for node in nodes if node["class_type"] == TRAIN_NODE]
    return [each for each in inputs if each.get("output_name") == name and not each.get("check_only")]


def withdraw(name: str) -> None:
    running_server().prompt_queue.delete_queue_item(lambda job: job[3].get(RUN_KEY) == name)


def has_given_way() -> bool:
    """Whether the running job is one that `give_way` queued."""
    return any(RUN_KEY in job[3] for job in queued_jobs()[0])


def must_give_way() -> bool:
    running, waiting = queued_jobs()
    return any(other[0] < _place(job) for job in running for other in waiting)


def give_way(name: str, node_id: str) -> None:
    """The new job has only the outputs that waited for this node."""
    [job], _ = queued_jobs()
    _, _, graph, extra, outputs, secrets = job
    outputs = [output for output in outputs if node_id in upstream(graph, [output])]
    running_server().prompt_queue.put(
        (_place(job), str(uuid.uuid4()), graph, extra | {RUN_KEY: name}, outputs, secrets)
    )


def _place(job: Any) -> float:
    return job[0] if RUN_KEY in job[3] else LAST + job[0]
