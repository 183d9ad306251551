"""Trains each given config under torchrun. The second process stops a run, or runs out of memory, where it is told."""

import json
import os
import signal
import sys

import torch
from pack import load_pack

load_pack()

from fewstep.cli.main import STOPPED, main  # noqa: E402
from fewstep.training.trainer import Trainer  # noqa: E402

update, is_second = Trainer.update, os.environ["RANK"] == "1"


def run_out_once(weight):
    def fail(_):
        hook.remove()
        raise torch.OutOfMemoryError

    hook = weight.register_hook(fail)


def watched_update(self):
    if is_second and self.step + 1 == job.get("stop_at"):
        signal.raise_signal(signal.SIGTERM)
    if is_second and self.step == job.get("out_of_memory_at"):
        run_out_once(next(iter(self.networks["student"].values())))
    return update(self)


Trainer.update = watched_update
for job in json.loads(sys.argv[1]):
    assert main(["train", job["config"], *sys.argv[2:]]) == (STOPPED if "stop_at" in job else 0)
    torch.distributed.barrier()
