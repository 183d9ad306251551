"""Trains under torchrun, notes what each process saw, and can stop one of them."""

import hashlib
import json
import os
import signal
import sys

import conftest  # noqa: F401  (puts scripts/ on the path)
from pack import load_pack

load_pack()

from fewstep.cli.main import STOPPED, main  # noqa: E402
from fewstep.training.trainer import Trainer  # noqa: E402

update, seen = Trainer.update, {"weights": []}


def watched_update(self):
    process = self.accelerator.process_index
    if process == 1 and self.step == int(os.environ["STOP_AT"]):
        signal.raise_signal(signal.SIGTERM)
    losses = update(self)
    weights = b"".join(
        weight.detach().numpy().tobytes() for group in self.networks.values() for weight in group.values()
    )
    seen["weights"].append(hashlib.sha256(weights).hexdigest())
    seen["items"] = [int(row.inputs["y"].argmax()) for row in self.objective.draw_jumps.pool.batches(0).conditions]
    (self.config.folder / f"seen_by_{process}.json").write_text(json.dumps(seen))
    return losses


Trainer.update = watched_update
status = main(["train", *sys.argv[2:]])
# A stop that was asked for counts as success here, or torchrun would kill the other process before it has saved.
sys.exit(status != (STOPPED if int(os.environ["STOP_AT"]) >= 0 else 0))
