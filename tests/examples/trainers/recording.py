"""A Loader that writes down what its rank trains on, for tests that run an example as a user would."""

import hashlib
import json
import os
import threading
from pathlib import Path

import torch.distributed as dist
from torch.optim.optimizer import register_optimizer_step_post_hook

from streammix.loader import Loader


class RecordingLoader(Loader):
    """Appends a line to RECORD_TO/RANK.jsonl for each optimizer step, and hangs after HANG_AFTER of them."""

    def __init__(self, *args, **options):
        super().__init__(*args, **options)
        self._taken, self._steps, self._hook = [], 0, None

    def __iter__(self):
        trains = self._plan.until != "once"
        if trains and not self._hook:
            self._hook = register_optimizer_step_post_hook(self._record)
        for batch in super().__iter__():
            self._taken += [[(source, key) for source, _, key in self.origins()]] * trains
            yield batch

    def _record(self, optimizer, *_):
        # Any other number means that the framework prefetched or replayed batches.
        assert len(self._taken) == 1, f"{len(self._taken)} batches were taken for one step"
        weights = b"".join(
            parameter.detach().numpy().tobytes() for group in optimizer.param_groups for parameter in group["params"]
        )
        with Path(os.environ["RECORD_TO"], f"{dist.get_rank() if dist.is_initialized() else 0}.jsonl").open(
            "a"
        ) as record:
            print(json.dumps({"batch": self._taken.pop(), "weights": hashlib.sha256(weights).hexdigest()}), file=record)
        self._steps += 1
        if self._steps == int(os.environ["HANG_AFTER"]):
            threading.Event().wait()
