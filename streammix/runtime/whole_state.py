"""The state of the whole job, as one rank's loader can give it."""

import logging
from collections.abc import Sequence
from typing import Any

import torch.distributed as dist
from msgspec.structs import replace

from streammix.checkpoint.merge import merge, report_of, weights_differ
from streammix.checkpoint.state import State, Tracking
from streammix.checkpoint.stored import compact
from streammix.errors import ConfigError
from streammix.hashing import digest
from streammix.runtime.counterparts import Counterparts
from streammix.runtime.cursor_exchange import CursorExchange, ring_size
from streammix.runtime.job_store import JobStore
from streammix.runtime.ranks import has_process_group
from streammix.runtime.run import BatchMessage, Run

_log = logging.getLogger("streammix")

_MOST_RANKS_NAMED = 16


class WholeState:
    """Args:
    start: the whole job's state, from which this rank's `run` was started.
    gather: use a collective call, and not the job's store.
    """

    def __init__(self, start: State, run: Run, gather: bool, wait_seconds: float) -> None:
        self._start = start
        self._run = run
        self._gather = gather
        self._wait_seconds = wait_seconds
        self._exchange: CursorExchange | None = None
        self._ring = ring_size(start.accumulation_steps)
        self._unposted = 0  # steps that a skip went past. They take no slot, so a long skip overwrites nothing.
        self._has_tracked_sources = any(one.tracking != Tracking.BY_STEP for one in run.state().sources.values())
        # Under pad=False the ranks' steps differ, so each saves its own progress.
        self._uses_store = start.world_size > 1 and not (gather or start.ends)
        if (self._needs_other_ranks() or start.pads_until_all_end) and has_process_group():
            _ = run.lane_factory.signature  # now, before any function has run

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_exchange": None}

    def note(self, message: BatchMessage) -> None:
        """Call it when the run has advanced by this message."""
        self._unposted += 1
        exchange = self._needed_exchange()
        if exchange is not None:
            exchange.note(message.lane, message.raw.cursors)

    def post(self) -> None:
        """Call it after `note`, before the trainer can save."""
        self._unposted -= 1
        if self._exchange is not None:
            self._exchange.post(self._slot(), self._run.step, self._run.weights_at_last_batch)

    def counterparts(self) -> Counterparts | None:
        """None where there are no other ranks to be reached."""
        rank, world_size, _ = self._run.topology
        store = JobStore.of_process_group(rank, world_size)
        if store is None:
            return None
        start = compact(self._start)
        factory = self._run.lane_factory
        # Ranks that loaded their own states have other cursors, so those count only in the signature.
        group = digest(factory.plan, factory.stage_names(), report_of(start).run, start.step)
        return Counterparts(store, group, digest(factory.signature, start))

    def get(self) -> State:
        """Only this rank's own, where the others cannot be reached."""
        self._run.recover_cursors()
        own = self._run.state()
        if own.world_size == 1:
            return own
        if self._gather:
            return _gathered(own)
        if not self._run.steps and self._uses_store and has_process_group():
            return self._at_start(own)
        exchange = self._needed_exchange()
        if exchange is None:
            return own
        return self._collected(own, exchange)

    def _needed_exchange(self) -> CursorExchange | None:
        if self._exchange is None and self._needs_other_ranks():
            counterparts = self.counterparts()
            if counterparts is not None:
                self._exchange = CursorExchange(counterparts, self._run.state().cursors_by_lane())
        return self._exchange

    def _needs_other_ranks(self) -> bool:
        return self._uses_store and (self._has_tracked_sources or self._run.has_running_totals)

    def _at_start(self, own: State) -> State:
        """No lane has moved, so all ranks know as much as this one."""
        return replace(self._start, live_weights=own.live_weights, epoch_step=own.epoch_step)

    def _collected(self, own: State, exchange: CursorExchange) -> State:
        collected = exchange.collect(self._slot(), own.step, self._run.weights_at_last_batch, self._wait_seconds)
        if collected.other_weights:
            raise weights_differ(own.step)
        if collected.waiting_for:
            _log.warning(
                "The state of step %d has only rank %d's own position, since rank(s) %s did not report theirs within "
                "%g s. They have ended, are behind, or are over %d batches ahead. A resume needs every rank's state "
                "of this step, or else has to replay, which is not always possible.",
                own.step,
                self._run.topology.rank,
                _named(sorted(collected.waiting_for)),
                self._wait_seconds,
                self._ring - 1,
            )
            return own
        return own.with_cursors(collected.cursors)

    def _slot(self) -> int:
        """Of the present step, in the ring."""
        return (self._run.step - self._unposted) % self._ring


def _gathered(own: State) -> State:
    if not has_process_group():
        raise ConfigError("gather_state=True needs torch.distributed. Call init_process_group first.")
    reports: list[Any] = [None] * dist.get_world_size()
    dist.all_gather_object(reports, report_of(own))
    return merge(own, reports)


def _named(ranks: Sequence[int]) -> str:
    named = ", ".join(map(str, ranks[:_MOST_RANKS_NAMED]))
    if len(ranks) > _MOST_RANKS_NAMED:
        return f"{named} and {len(ranks) - _MOST_RANKS_NAMED:,} more"
    return named
