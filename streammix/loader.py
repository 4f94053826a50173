"""The loader that a trainer iterates, saves and resumes."""

import time
import warnings
from collections.abc import Iterator, Mapping, Sequence
from functools import reduce
from typing import Any, Self

import torch.distributed as dist

from streammix.errors import ConfigError
from streammix.pipeline.ledger import Tally
from streammix.plan.blueprint import Topology
from streammix.plan.state import State, load_state, seal
from streammix.run.iterable import BatchStream, job_of
from streammix.run.ranks import has_process_group
from streammix.run.run import Run
from streammix.run.workers import Workers, checked_options
from streammix.settings import whole_number


class Loader:
    """Runs a mix on a DataLoader's workers, with a state that resumes on any number of ranks and workers.

    Each `iter()` yields `len(loader)` batches from where the stream stands. Only the first after loading a state that
    was saved within an epoch finishes that epoch instead.

    >>> from streammix import Mix
    >>> mix = Mix({"a": range(100), "b": range(100, 110)}, {"a": 3, "b": 1}, collate_fn=list)
    >>> loader, resumed = Loader(mix), Loader(mix)
    >>> batches = iter(loader)
    >>> first = next(batches)
    >>> resumed.load_state_dict(loader.state_dict())
    >>> next(iter(resumed)) == next(batches)
    True

    Args:
        gather_state: `state_dict()` collects every rank's cursors, so all ranks must call it together.
        dataloader_options: for torch's DataLoader, such as `num_workers`, `pin_memory` and `prefetch_factor`.
    """

    def __init__(self, mix: BatchStream, *, gather_state: bool = False, **dataloader_options: Any) -> None:
        if not isinstance(mix, BatchStream):
            raise ConfigError(f"Loader takes a Mix, but got a {type(mix).__name__}. Wrap it: Mix([source], [count]).")
        self._job, self._gather_state = job_of(mix), gather_state
        self._blueprint = self._job.supply.blueprint
        self._workers = max(1, whole_number("num_workers", dataloader_options.get("num_workers", 0), 0))
        self._options = checked_options(dataloader_options)
        self._live: Workers | None = None
        self._loaded: State | None = None
        self._run: Run | None = None
        self._finishes_epoch = self._warned = False
        self._tallies: dict[int, dict[str, Tally]] = {}  # by lane; -1 holds those of workers that were closed
        self._waited = 0.0
        self._blueprint.lane_count(Topology(workers=self._workers))

    def __len__(self) -> int:
        """The batches that each rank gets in an epoch."""
        return self._blueprint.epoch_length(self._topology())

    def __iter__(self) -> Iterator[Any]:
        # A generator, so that an iter() that is never used, as Lightning makes, changes nothing.
        once = self._blueprint.until == "once"
        done = self._current().state().epoch_step if self._finishes_epoch else 0
        if once and not done:
            self.reset()
        self._finishes_epoch = False
        if not done:
            self._current().begin_epoch()
        for _ in range(done, len(self)):
            yield self._next()
        if once:
            self.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_live": None}

    def set_epoch(self, epoch: int) -> None:
        """Accepted for the trainers that call it. Epochs advance by themselves, and this never rewinds."""

    def state_dict(self) -> dict[str, Any]:
        """The position after the last batch that was received, as plain JSON data."""
        state = self._current().state()
        if state.world_size == 1:
            return seal(state)
        if self._gather_state:
            if not has_process_group():
                raise ConfigError("gather_state=True needs torch.distributed. Call init_process_group first.")
            states: list[Any] = [None] * dist.get_world_size()
            dist.all_gather_object(states, seal(state))
            return seal(load_state(states))
        if not self._warned and (names := self._job.supply.blueprint_for(state).needs_all_ranks(state)):
            self._warned = True
            warnings.warn(
                f"This state has only this rank's cursors for {names}. Keep every rank's state, or use "
                "Loader(gather_state=True); with one rank's alone, a resume has to replay, and cannot change ranks.",
                stacklevel=2,
            )
        return seal(state)

    def load_state_dict(self, state: Mapping[str, Any] | Sequence[Mapping[str, Any]]) -> None:
        """Go on from one rank's state, a gathered state, or a list of every rank's."""
        run = self._plan(loaded := load_state(state))
        self.close()
        self._loaded, self._run, self._finishes_epoch = loaded, run, True

    def stats(self) -> dict[str, int | float]:
        """This rank's figures since the loader was made, as a flat dict for any logger.

        For each source: `NAME/samples` served, `NAME/passes` begun (over the whole run), `NAME/skipped`, `NAME/bytes`
        fetched and `NAME/retries`. `wait_seconds` is how long the trainer waited for batches.
        """
        flat = {
            f"{name}/{figure}": value
            for name, tally in self._totals().items()
            for figure, value in tally._asdict().items()
        }
        return flat | {"wait_seconds": self._waited}

    def reset(self) -> None:
        """Go back to step 0."""
        self.close()
        self._loaded = self._run = None
        self._finishes_epoch = False

    def close(self) -> None:
        """Stop the workers and free their buffers. The position is kept, and iterating starts them again."""
        live, self._live = self._live, None
        self._tallies = {-1: self._totals()}
        if live:
            live.close()

    def _totals(self) -> dict[str, Tally]:
        return {
            name: reduce(Tally.plus, (tallies[name] for tallies in self._tallies.values()), Tally())
            for name in self._blueprint.sources
        }

    def _topology(self) -> Topology:
        return Topology(*self._job.ranks.current(), self._workers)

    def _plan(self, saved: State | None) -> Run:
        supply, topology = self._job.supply, self._topology()
        state = supply.blueprint_for(saved).resume(saved, topology) if saved else self._blueprint.start(topology)
        return Run(supply, state, topology, self._job.collator)

    def _current(self) -> Run:
        """Planned as late as possible, since a loader is often made before the process group."""
        if self._run is None or (not self._run.steps and self._run.topology != self._topology()):
            self._run = self._plan(self._loaded)
        return self._run

    def _next(self) -> Any:
        began, run = time.perf_counter(), self._current()
        try:
            self._live = self._live or Workers(run, self._options)
            parcel = self._live.receive()
            self._job.layouts.check(parcel.layouts)
        except BaseException:
            self.close()  # the position still stands after the last good batch
            raise
        run.advance(parcel)
        self._tallies[parcel.lane] = parcel.drawn.tallies
        self._waited += time.perf_counter() - began
        return parcel.batch
