"""The loader that a trainer iterates, saves and resumes."""

import math
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, Literal, Self, overload

import torch

from streammix.checkpoint import stored
from streammix.checkpoint.state import State
from streammix.errors import ConfigError
from streammix.mixing.quota import ONE
from streammix.mixing.weights import Amounts, shares_of
from streammix.plan import Topology
from streammix.runtime.batch_stream import BatchStream, job_of, length_of
from streammix.runtime.iteration import Iterations
from streammix.runtime.job_store import DEFAULT_WAIT_SECONDS
from streammix.runtime.local_lane import LocalLaneFactory
from streammix.runtime.position import Position, RunOptions
from streammix.runtime.rank_checks import RankChecks
from streammix.runtime.receiver import Receiver
from streammix.runtime.stats import Origin
from streammix.runtime.workers import checked_options, lead_of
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
        gather_state: `state_dict()` is a collective call, which all ranks must make together. It is for jobs of
            thousands of ranks, and for one state of all ranks under `pad=False`.
        wait_seconds: how long a rank waits for the others: for their positions when it saves, and at the end of
            its epoch or its data for one to have begun.
        device: batches arrive there. The next one is copied meanwhile, through pinned memory on a side stream.
        dataloader_options: for torch's DataLoader, such as `num_workers`, `pin_memory` and `prefetch_factor`.
    """

    def __init__(
        self,
        mix: BatchStream,
        *,
        gather_state: bool = False,
        wait_seconds: float = DEFAULT_WAIT_SECONDS,
        device: torch.device | str | int | None = None,
        **dataloader_options: Any,
    ) -> None:
        if not isinstance(mix, BatchStream):
            raise ConfigError(f"Loader takes a Mix, but got a {type(mix).__name__}. Wrap it: Mix([source], [count]).")
        if type(wait_seconds) not in (int, float) or not 0 < wait_seconds < math.inf:
            raise ConfigError(f"wait_seconds must be a finite number above 0, but is {wait_seconds!r}.")
        workers = max(1, whole_number("num_workers", dataloader_options.get("num_workers", 0), 0))
        self._job = job_of(mix)
        self._options = checked_options(dataloader_options | {"device": device})
        self._wait_seconds = float(wait_seconds)
        run_options = RunOptions(workers, lead_of(self._options), gather_state, self._wait_seconds)
        self._position = Position(self._job, run_options)
        self._receiver = Receiver(self._job, self._position, self._options, self._wait_seconds)
        keeps_workers = dataloader_options.get("persistent_workers", True)
        self._iterations = Iterations(self._position, self._receiver, keeps_workers)
        self._stats = self._receiver.stats
        self._mix_repr = repr(mix)
        self._position.plan.lane_count(Topology(workers=workers))  # for its refusals

    def __repr__(self) -> str:
        return f"Loader({self._mix_repr}, num_workers={self._options.get('num_workers', 0)})"

    def __len__(self) -> int:
        """The batches that each rank gets in an epoch."""
        return length_of(self._position.plan, self._position.topology)

    def __iter__(self) -> Iterator[Any]:
        # A generator, so that an iter() that is never used, as Lightning makes, changes nothing.
        self._check_ranks()
        checks = RankChecks(self._position.plan, self._position.topology, self._wait_seconds)
        yield from self._iterations.batches(checks)
        checks.note_end()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    @property
    def accumulation_steps(self) -> int:
        """The batches that this rank takes for one optimizer step. It is 1 unless the mix has `global_batch_size`.

        >>> from streammix import Mix
        >>> Loader(Mix([range(100)], [2], global_batch_size=16, rank=0, world_size=2)).accumulation_steps
        4
        """
        return self._position.plan.accumulation_steps(self._position.topology.world_size)

    def set_epoch(self, epoch: int) -> None:
        """Have a new loader begin with this epoch.

        The first call also moves one that has served only a part of an earlier epoch, as by a look at one batch.
        Otherwise it does not move one that has served a batch, loaded a state or been moved by `seek`: epochs then
        advance by themselves. Under until="once" it chooses the order of the passes from the next one on.
        """
        has_moved = self._position.name_epoch(whole_number("epoch", epoch, 0))
        if has_moved:
            self.close()

    def seek(self, step: int) -> None:
        """Go to a step without a state: exactly for computable sources, while the others begin a fresh pass."""
        self._go_to(whole_number("step", step, 0))

    def skip(self, steps: int) -> None:
        """Go exactly so many steps on, as if their batches had been thrown away. Every rank calls it at the same step.

        No batch is made. A computable mix gets there at once, and any other runs its stages up to there.

        >>> from streammix import Mix
        >>> loader = Loader(Mix([range(100)], [4], collate_fn=list))
        >>> fourth = list(loader)[3]
        >>> loader.reset()
        >>> loader.skip(3)
        >>> next(iter(loader)) == fourth
        True
        """
        if whole_number("steps", steps, 0):
            self._check_ranks()
            self._iterations.skip(int(steps) * self.accumulation_steps)

    def set_weights(self, amounts: Amounts) -> int:
        """Change the mix while it runs. Every rank calls it at the same step with the same amounts.

        Returns the step from which they hold, past what may be prefetched: `num_workers * prefetch_factor` ahead, and
        one more with a `device`. Under `global_batch_size` it is the next optimizer step to begin after those batches.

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
        factory = self._job.lane_factory
        if not isinstance(factory, LocalLaneFactory):
            raise ConfigError(
                "A RemoteMix cannot change its weights: the service makes batches ahead of any limit that the client "
                "could know. Use a Schedule at the server, or a local Mix."
            )
        if factory.plan.until == "once":
            raise ConfigError('until="once" serves each sample once, so it has no weights to change.')
        plan = factory.plan
        shares = shares_of(plan.weight_schedule.names, amounts, *factory.terms)
        if plan.global_batches and factory.terms.what == "count" and sum(shares) != plan.batch_size * ONE:
            raise ConfigError(
                f"Under global_batch_size every batch has {plan.batch_size} samples, but these counts add up to "
                f"{sum(shares) // ONE}. Keep their sum."
            )
        return self._position.change_weights(shares)

    def state_dict(self) -> dict[str, Any]:
        """The position after the last batch that was received, as plain JSON data.

        In a job with a process group it is the whole job's, and any rank may call this alone. Without one, and under
        `pad=False`, it is this rank's own.
        """
        return stored.save(self._position.whole_state.get())

    def load_state_dict(self, state: Mapping[str, Any] | Sequence[Mapping[str, Any]]) -> None:
        """Go on from a state, or from a list of every rank's own."""
        self._go_to(stored.load(state))

    def stats(self) -> dict[str, int | float]:
        """This rank's figures since the loader was made, as a flat dict for any logger.

        For each source: `NAME/samples` served, `NAME/passes` begun (over the whole run), `NAME/rejected` by filters,
        `NAME/skipped`, `NAME/length` served (tokens packed, or by `sort_by`), `NAME/bytes` fetched,
        `NAME/retries`, `NAME/seconds/read` and `NAME/seconds/STAGE`.
        `wait_seconds` is how long the trainer waited for batches.
        """
        return self._stats.flat()

    @overload
    def origins(self, *, documents: Literal[False] = False) -> list[Origin]: ...

    @overload
    def origins(self, *, documents: Literal[True]) -> list[list[Origin]]: ...

    def origins(self, *, documents: bool = False) -> list[Origin] | list[list[Origin]]:
        """`(source, url, key)` of each sample of the batch just received, whatever the stages made of it.

        Args:
            documents: give a list for each sample, of all the documents in it, in the order of its `document_ids`.
        """
        if documents:
            return self._stats.origins_of_documents()
        return self._stats.origins()

    def skips(self) -> list[Skip]:
        """The latest 1,000 skips on this rank, each with its `source`, `url`, `key` and `why`."""
        return list(self._stats.skips)

    def reset(self) -> None:
        """Go back to step 0."""
        self.close()
        self._position.reset()
        self._iterations.note_placed(finishes_epoch=False)

    def close(self) -> None:
        """Stop the workers and free their buffers. The position is kept, and iterating starts them again."""
        self._receiver.close()

    def _go_to(self, start: State | int) -> None:
        self._position.go_to(start)
        self.close()
        self._iterations.note_placed(finishes_epoch=True)

    def _check_ranks(self) -> None:
        self._job.ranks.check()
        began = self._position.run.topology
        now = self._position.topology
        if began != now:
            raise ConfigError(
                f"This loader began as rank {began.rank} of {began.world_size}, and is now rank {now.rank} of "
                f"{now.world_size}. Start the process group before the first batch, or call loader.reset() after it."
            )
