"""The loader that a trainer iterates, saves and resumes."""

import time
import warnings
from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import count
from typing import Any, Self

import torch

from streammix.checkpoint.resume import needs_all_ranks, resume, stored
from streammix.checkpoint.state import State, load_state, seal
from streammix.errors import ConfigError
from streammix.mixing.weights import Amounts, shares_of
from streammix.plan import Topology
from streammix.runtime.batch_stream import BatchStream, job_of, length_of
from streammix.runtime.lane import LocalLaneFactory
from streammix.runtime.ranks import gathered
from streammix.runtime.run import BatchMessage, Run
from streammix.runtime.stats import Origin, Stats
from streammix.runtime.workers import Workers, checked_options, lead_of
from streammix.settings import whole_number
from streammix.stages.ledger import Skip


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
        device: batches arrive there. The next one is copied meanwhile, through pinned memory on a side stream.
        dataloader_options: for torch's DataLoader, such as `num_workers`, `pin_memory` and `prefetch_factor`.
    """

    def __init__(
        self,
        mix: BatchStream,
        *,
        gather_state: bool = False,
        device: torch.device | str | int | None = None,
        **dataloader_options: Any,
    ) -> None:
        if not isinstance(mix, BatchStream):
            raise ConfigError(f"Loader takes a Mix, but got a {type(mix).__name__}. Wrap it: Mix([source], [count]).")
        self._job, self._gather_state = job_of(mix), gather_state
        self._plan = self._job.lane_factory.plan
        self._workers = max(1, whole_number("num_workers", dataloader_options.get("num_workers", 0), 0))
        self._options = checked_options(dataloader_options | {"device": device})
        self._keeps_workers = dataloader_options.get("persistent_workers", True)
        self._live: Workers | None = None
        self._start: State | int = 0  # a loaded state, or a step
        self._run: Run | None = None
        self._named_epoch: int | None = None  # by set_epoch
        self._first_epoch = 0  # where it begins, unless it has loaded a state or was moved by seek
        self._first_shares: tuple[int, ...] | None = None  # from set_weights, before the first batch
        self._finishes_epoch = self._warned = self._placed = False
        self._figures, self._shown = Stats(self._plan.sources), repr(mix)
        self._plan.lane_count(Topology(workers=self._workers))

    def __repr__(self) -> str:
        return f"Loader({self._shown}, num_workers={self._options.get('num_workers', 0)})"

    def __len__(self) -> int:
        """The batches that each rank gets in an epoch."""
        return length_of(self._plan, self._topology())

    def __iter__(self) -> Iterator[Any]:
        # A generator, so that an iter() that is never used, as Lightning makes, changes nothing.
        self._check_ranks()
        state = self._current().state()
        done = state.epoch_step if self._finishes_epoch else 0
        self._finishes_epoch = False
        if self._plan.until == "once":
            yield from self._one_pass(state, done)
            return
        if not done:
            self._current().begin_epoch()
        if not self._keeps_workers:
            self.close()  # those of an epoch that was left early
        yield from self._batches(range(done, len(self)))
        if not self._keeps_workers:
            self.close()

    def _one_pass(self, state: State, done: int) -> Iterator[Any]:
        """Under until="once": the rest of a loaded pass, or else a whole one."""
        is_fresh = not done
        if done:
            yield from self._batches(count() if state.ends else range(done, state.epoch_length))
            was_finished = self._current().state().epoch_step == done
            is_fresh = was_finished and state.is_of_another_epoch(self._named_epoch)
        if is_fresh:
            state = self._plan.again(state, self._topology(), self._named_epoch)
            self.reset()
            self._run = self._new_run(state)
            yield from self._batches(count() if state.ends else range(state.epoch_length))
        self.close()

    def _batches(self, steps: Iterable[int]) -> Iterator[Any]:
        for _ in steps:
            if (message := self._next()) is None:
                break
            if not message.is_empty:
                yield message.batch
            del message  # or the batch would outlive its use

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_live": None}

    def set_epoch(self, epoch: int) -> None:
        """Have a new loader begin with this epoch.

        It does not move one that has served a batch, loaded a state or been moved by `seek`: epochs then advance by
        themselves.
        """
        self._named_epoch = whole_number("epoch", epoch, 0)

    def seek(self, step: int) -> None:
        """Go to a step without a state: exactly for computable sources, while the others begin a fresh pass."""
        self._go_to(whole_number("step", step, 0))

    def set_weights(self, amounts: Amounts) -> int:
        """Change the mix while it runs. Every rank calls it at the same step with the same amounts.

        Returns the step from which they hold, past what may be prefetched: `num_workers * prefetch_factor` ahead, and
        one more with a `device`.

        >>> from streammix import Mix
        >>> loader = Loader(Mix({"a": range(100), "b": range(100, 200)}, weights=[3, 1], batch_size=4))
        >>> loader.set_weights({"a": 0, "b": 1})
        0
        >>> bool(next(iter(loader)).min() >= 100)
        True

        Args:
            amounts: a weight for every source, or a count if the mix was given only counts. They replace the rest of
                a `Schedule`.
        """
        lane_factory = self._job.lane_factory
        if not isinstance(lane_factory, LocalLaneFactory):
            raise ConfigError(
                "A RemoteMix cannot change its weights: the service makes batches ahead of any limit that the client "
                "could know. Use a Schedule at the server, or a local Mix."
            )
        if self._plan.until == "once":
            raise ConfigError('until="once" serves each sample once, so it has no weights to change.')
        run = self._current()
        shares = shares_of(self._plan.weight_schedule.names, amounts, *lane_factory.terms)
        step = run.steer(shares)
        if not self._placed:
            self._first_shares = shares
        self._start = self._start if run.steps else run.state()  # in case it is planned again
        return step

    def state_dict(self) -> dict[str, Any]:
        """The position after the last batch that was received, as plain JSON data."""
        self._current().recover_cursors()
        plan = self._job.lane_factory.plan_for(state := self._current().state())
        state = stored(plan, state)
        if state.world_size == 1:
            return seal(state)
        if self._gather_state:
            return seal(stored(plan, gathered(state)))
        if not self._warned and (names := needs_all_ranks(plan, state)):
            self._warned = True
            warnings.warn(
                f"This state has only this rank's cursors for {names}. Keep every rank's state, or use "
                "Loader(gather_state=True); with one rank's alone, a resume has to replay or is refused, "
                "and cannot change ranks.",
                stacklevel=2,
            )
        return seal(state)

    def load_state_dict(self, state: Mapping[str, Any] | Sequence[Mapping[str, Any]]) -> None:
        """Go on from one rank's state, a gathered state, or a list of every rank's."""
        self._go_to(load_state(state))

    def stats(self) -> dict[str, int | float]:
        """This rank's figures since the loader was made, as a flat dict for any logger.

        For each source: `NAME/samples` served, `NAME/passes` begun (over the whole run), `NAME/rejected` by filters,
        `NAME/skipped`, `NAME/length` served (tokens packed, or by `sort_by`), `NAME/bytes` fetched,
        `NAME/retries`, `NAME/seconds/read` and `NAME/seconds/STAGE`.
        `wait_seconds` is how long the trainer waited for batches.
        """
        return self._figures.flat()

    def origins(self) -> list[Origin]:
        """`(source, url, key)` of each sample of the batch just received, whatever the stages made of it."""
        return self._figures.origins()

    def skips(self) -> list[Skip]:
        """The latest 1,000 skips on this rank, each with its `source`, `url`, `key` and `why`."""
        return list(self._figures.skips)

    def reset(self) -> None:
        """Go back to step 0."""
        self.close()
        self._first_epoch, self._first_shares = 0, None
        if self._plan.until != "once":
            self._named_epoch = 0
        self._start, self._run, self._finishes_epoch = 0, None, False

    def close(self) -> None:
        """Stop the workers and free their buffers. The position is kept, and iterating starts them again."""
        live, self._live = self._live, None
        self._figures.close_lanes()
        if live:
            live.close()

    def _topology(self) -> Topology:
        return Topology(*self._job.ranks.current(), self._workers)

    def _check_ranks(self) -> None:
        self._job.ranks.check()
        began, now = self._current().topology, self._topology()
        if began != now:
            raise ConfigError(
                f"This loader began as rank {began.rank} of {began.world_size}, and is now rank {now.rank} of "
                f"{now.world_size}. Start the process group before the first batch, or call loader.reset() after it."
            )

    def _go_to(self, start: State | int) -> None:
        run = self._plan(start)
        self.close()
        self._first_epoch, self._first_shares = 0, None
        if isinstance(start, State) and self._plan.until == "once":
            self._plan = self._job.lane_factory.plan_for(start)  # later passes end as the loaded one does
        self._start, self._run, self._finishes_epoch, self._placed = start, run, True, True

    def _plan(self, start: State | int) -> Run:
        if isinstance(start, int):
            return self._new_run(self._plan.seek(self._topology(), start))
        return self._new_run(resume(self._job.lane_factory.plan_for(start), start, self._topology()))

    def _new_run(self, state: State) -> Run:
        return Run(self._job.lane_factory, state, self._topology(), self._job.collator, lead_of(self._options))

    def _current(self) -> Run:
        """Planned as late as possible, since a loader is often made before the process group."""
        is_stale = self._run is not None and not self._run.steps and self._run.topology != self._topology()
        epoch = self._epoch_to_begin_with()
        if epoch != self._first_epoch or (epoch and is_stale):
            self._begin_with(epoch)
        elif is_stale:
            self._run = None
        if self._run is None:
            self._run = self._plan(self._start)
        return self._run

    def _epoch_to_begin_with(self) -> int:
        if self._placed or self._plan.until == "once":
            return self._first_epoch
        if self._named_epoch is not None:
            return self._named_epoch
        return self._job.epochs.chosen or 0

    def _begin_with(self, epoch: int) -> None:
        step = epoch * len(self)
        run = self._plan(step)
        self._start, self._run, self._first_epoch = step, run, epoch
        if self._first_shares is not None:
            run.steer(self._first_shares)
            self._start = run.state()

    def _next(self) -> BatchMessage | None:
        began, run = time.perf_counter(), self._current()
        try:
            if self._live is None:
                self._live, self._placed = Workers(run, self._options), True
            if (message := self._live.receive()) is None:
                return None
            self._job.layouts.check(message.layouts)
        except BaseException:
            self.close()  # the position still stands after the last good batch
            raise
        run.advance(message)
        self._figures.note(message.lane, message.drawn)
        self._figures.waited += time.perf_counter() - began
        return message
