"""A Loader that writes down what its rank trains on, for tests that run an example as a user would."""

import hashlib
import json
import os
import signal
import threading
from pathlib import Path

import torch.distributed as dist
from torch.optim.optimizer import register_optimizer_step_post_hook

from streammix.internals.pytorch import default_store
from streammix.loader import Loader
from tests.examples.trainers.hard_mix import steer

IS_HARD_MIX = bool(os.environ.get("HARD_MIX"))
RESTARTS = int(os.environ.get("TORCHELASTIC_RESTART_COUNT", 0))


class RecordingLoader(Loader):
    """Appends a line to RECORD_TO/RESTARTS-RANK.jsonl for each optimizer step. `run_recorded` sets the variables."""

    def __init__(self, *args, **options):
        super().__init__(*args, **options)
        self._taken = []
        self._loaded_step = 0
        self._steps = 0
        self._hook = None

    def load_state_dict(self, state):
        super().load_state_dict(state)
        self._loaded_step = state["step"]

    def __iter__(self):
        if self._position.plan.until == "once":  # an evaluation
            yield from super().__iter__()
            return
        self._hook = self._hook or register_optimizer_step_post_hook(self._after_step)
        for batch in super().__iter__():
            line = {"batch": [(source, key) for source, _, key in self.origins()]}
            if IS_HARD_MIX:
                line["numbers"] = batch["number"].tolist()
            self._taken.append(line)
            yield batch

    def _after_step(self, optimizer, *_):
        # Any other number means that the framework prefetched or replayed batches.
        assert len(self._taken) == 1, f"{len(self._taken)} batches were taken for one step"
        _write(self._taken.pop() | {"weights": _digest_of_weights(optimizer)})
        self._steps += 1
        if IS_HARD_MIX:
            steer(self, self._loaded_step + self._steps)

        if not RESTARTS and int(os.environ["CRASH_AFTER"]):
            if self._steps == int(os.environ["CRASH_AFTER"]):
                _crash()
        elif self._steps == int(os.environ["HANG_AFTER"]):
            threading.Event().wait()


def _digest_of_weights(optimizer):
    digest = hashlib.sha256()
    for group in optimizer.param_groups:
        for parameter in group["params"]:
            own_part = parameter.to_local() if hasattr(parameter, "to_local") else parameter
            digest.update(own_part.detach().numpy().tobytes())
    return digest.hexdigest()


def _write(line):
    rank = dist.get_rank() if dist.is_initialized() else 0
    with Path(os.environ["RECORD_TO"], f"{RESTARTS}-{rank}.jsonl").open("a") as record:
        print(json.dumps(line), file=record)


def _crash():
    """The last rank dies, and the others wait for torchrun to end them."""
    dist.barrier()  # all have written their line
    if dist.get_rank() == dist.get_world_size() - 1:
        _forget_gloos_addresses()
        os.kill(os.getpid(), signal.SIGKILL)
    threading.Event().wait()


def _forget_gloos_addresses():
    """torchrun keeps its store, where a restarted rank may find a dead one's address. The loaders' entries stay."""
    store = default_store()
    for key in store.list_keys():
        if "streammix" not in key:
            assert store.delete_key(key)
