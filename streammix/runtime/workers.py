"""Make a run's batches in a DataLoader's workers."""

import os
import traceback
import weakref
from collections.abc import Callable, Iterator, Mapping
from functools import partial
from typing import Any

import torch
from torch.utils.data import DataLoader, IterableDataset, get_worker_info

from streammix.errors import ConfigError, StreamMixError
from streammix.hashing import derive
from streammix.internals.pytorch import pinned, stop_workers
from streammix.runtime.devices import DevicePrefetcher, as_current, checked_device, has_streams
from streammix.runtime.run import BatchMessage, Run
from streammix.shared_memory.dev_shm import explaining_no_space_for_locks
from streammix.shared_memory.handover import Handover
from streammix.shared_memory.memfiles import unmap_batches
from streammix.storage.arena import keep_freed_batches

_REFUSED = {
    "batch_size": "the mix makes whole batches; its counts set their size",
    "batch_sampler": "the mix makes whole batches",
    "sampler": "the mix chooses the samples",
    "shuffle": "the sources shuffle themselves",
    "drop_last": "the mix decides how an epoch ends",
    "collate_fn": "pass it to the mix",
    "generator": "pass seed= to the mix",
}


def checked_options(given: Mapping[str, Any]) -> dict[str, Any]:
    """The `device`, and all the arguments for the DataLoader."""
    options = dict(given)
    device = checked_device(options.pop("device", None))
    if has_streams(device):
        options.setdefault("pin_memory", True)
    for option, why in _REFUSED.items():
        if options.pop(option, None) not in (None, False):
            raise ConfigError(f"Loader takes no {option}=: {why}.")
    if not options.get("in_order", True):
        raise ConfigError("Loader takes no in_order=False: the order of batches would depend on timing.")
    options.pop("persistent_workers", None)  # the Loader starts and stops them itself
    if options.get("timeout") and not options.get("num_workers"):
        raise ConfigError("timeout= is for waiting on workers. Set num_workers, or leave it out.")
    options |= {"batch_size": None, "collate_fn": _unchanged}
    try:
        DataLoader([], **options)  # type: ignore[arg-type]
    except (TypeError, ValueError) as error:
        raise ConfigError(f"The DataLoader refuses its options: {error}") from None
    return options | {"device": device}


def lead_of(options: Mapping[str, Any]) -> int:
    """How many batches may have been begun beyond those that were received."""
    lead = int(options.get("num_workers", 0) * (options.get("prefetch_factor") or 2))
    if options["device"]:
        lead += 1  # the batch that is being copied to it
    return lead


class Workers:
    """A DataLoader that makes the run's batches from its state on. `receive()` gives them in order."""

    def __init__(self, run: Run, options: Mapping[str, Any]) -> None:
        keep_freed_batches()
        options = dict(options)
        device = options.pop("device")
        with as_current(device), explaining_no_space_for_locks():
            iterator = _deliveries(run, options)
        # Held from outside: collected within a cycle, its queues would close before the workers heard of it.
        self.close = weakref.finalize(self, _shut_down, iterator, os.getpid())
        self.receive: Callable[[], BatchMessage | None] = partial(_receive, iterator)  # None once all lanes have ended
        if device:
            self.receive = DevicePrefetcher(self.receive, device).receive


def _deliveries(run: Run, options: Mapping[str, Any]) -> Iterator[Any]:
    if not (options.get("num_workers") or options.get("pin_memory")):
        return iter(_RunDataset(run))  # a DataLoader would add nothing but a quarter to the cost of a light batch
    state = run.state()
    # It seeds the workers. Without a generator of their own, starting them would draw from the trainer's.
    generator = torch.Generator().manual_seed(derive(state.seed, "workers", state.batch, run.topology.rank))
    return iter(DataLoader(_RunDataset(run), generator=generator, **options))


def _receive(iterator: Iterator[Any]) -> BatchMessage | None:
    delivery: Delivery | _Failure | None = next(iterator, None)
    if isinstance(delivery, _Failure):
        raise delivery.error from _WorkerTraceback(delivery.trace)
    if delivery is None:
        return None
    return delivery.message


class Delivery:
    """Wraps a message, so that the DataLoader pins its batch and leaves the rest alone."""

    def __init__(self, message: BatchMessage) -> None:
        self.message = message

    def pin_memory(self) -> "Delivery":
        return Delivery(self.message._replace(batch=pinned(self.message.batch)))


class _Failure:
    """Our own error, sent as a value because torch would rebuild it with another message."""

    def __init__(self, error: StreamMixError) -> None:
        self.error = error
        self.trace = "".join(traceback.format_exception(error))


class _WorkerTraceback(Exception):
    pass


class _RunDataset(IterableDataset[Any]):
    def __init__(self, run: Run) -> None:
        self._run = run

    def __iter__(self) -> Iterator[Any]:
        info = get_worker_info()
        if info is None:
            yield from map(Delivery, self._run.batches(0))
            return
        deliveries = map(Delivery, self._run.batches(info.id))
        handover = Handover()
        try:
            yield from map(handover.send, deliveries)
        except StreamMixError as error:
            yield _Failure(error)


def _shut_down(iterator: Any, owner: int) -> None:
    if owner == os.getpid() and stop_workers(iterator):
        unmap_batches()


def _unchanged(item: Any) -> Any:
    return item
