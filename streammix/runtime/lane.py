"""One lane: the samples of every `lanes`th batch."""

from collections.abc import Mapping
from contextlib import nullcontext
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

from msgspec.structs import replace

from streammix import randomness
from streammix.batching.batcher import Batcher
from streammix.batching.counts import BatchCounts
from streammix.checkpoint.state import State
from streammix.errors import placed
from streammix.mixing.live_weights import WeightChange
from streammix.mixing.quota import ONE
from streammix.mixing.weights import Terms
from streammix.order.assignment import Cursor
from streammix.order.permutations import derive
from streammix.plan import MixPlan
from streammix.readers.reader import LaneContext
from streammix.readers.thread_pools import ThreadPools
from streammix.stages.feed import Ending, Feed, Source
from streammix.stages.items import Picked
from streammix.stages.ledger import Skip, Tally
from streammix.stages.pool import Pool

Names = tuple[list[str | None], list[Any]]  # the urls and the keys of one source's samples


class RawBatch(NamedTuple):
    samples: dict[str, list[Any]]  # in source order, without the sources whose count is 0
    cursors: dict[str, Cursor]  # of every source, after this batch
    tallies: dict[str, Tally]  # since the lane was opened
    names: dict[str, Names]
    skips: list[Skip]  # since the batch before
    ended: bool = False  # the lane has no more batches


class Lane(Protocol):
    def draw(self) -> RawBatch: ...

    def close(self) -> None: ...


class ReweightableLane(Lane, Protocol):
    def steer(self, change: WeightChange, origin: State) -> None: ...


class LaneFactory(Protocol):
    """Where a run's lanes come from: this process, or a service."""

    @property
    def plan(self) -> MixPlan: ...

    def plan_for(self, saved: State) -> MixPlan:
        """The blueprint under a saved state's choice of what is counted, and of how a pass ends."""

    def open(self, state: State, thread_pools: ThreadPools) -> Lane:
        """The lane that holds `state.batch`, from there on."""


@dataclass(frozen=True)
class LocalLaneFactory:
    sources: Mapping[str, Source]
    plan: MixPlan
    terms: Terms = Terms()  # noqa: RUF009 (it is frozen)
    alone: bool = False  # one source, outside a mix

    def __repr__(self) -> str:
        weight_schedule = self.plan.weight_schedule
        counts = {
            name: share / ONE for name, share in zip(weight_schedule.names, weight_schedule.shares[0], strict=True)
        }
        listed = ", ".join(f"{name}: {counts[name]:.4g} of {source!r}" for name, source in self.sources.items())
        return listed + ", by a schedule" * (len(weight_schedule.steps) > 1)

    def plan_for(self, saved: State) -> MixPlan:
        plan = self.plan.as_saved(saved)
        info, pads_again = dict(plan.sources), plan.pad != self.plan.pad
        for name, source in saved.sources.items():
            if name in info and (pads_again or source.layout.data_kind != info[name].kind):
                with placed(name):
                    adopted = self.sources[name].info(source.layout.data_kind == "counted")
                info[name] = replace(adopted, samples=adopted.samples or info[name].samples)
        return replace(plan, sources=info)

    def open(self, state: State, thread_pools: ThreadPools) -> Lane:
        return _LocalLane(self, state, thread_pools, self._ending())

    def _ending(self) -> Ending:
        if self.alone:
            return "trimmed"
        if self.plan.until != "once":
            return "endless"
        return "marked" if self.plan.marks_repeats else "whole"


class _LocalLane:
    def __init__(self, lane_factory: LocalLaneFactory, state: State, thread_pools: ThreadPools, ending: Ending) -> None:
        self._batch, self._lanes, lane = state.batch, state.lanes, state.batch % state.lanes
        self._draws = any(source.draws for source in lane_factory.sources.values())
        self._names = {name: None if lane_factory.alone else name for name in lane_factory.sources}
        self._batch_counts, self._spread = BatchCounts(lane_factory.plan, state), state.spread
        self._feeds: dict[str, Feed | Pool] = {}
        for name, source in lane_factory.sources.items():
            lane_context = LaneContext(
                self._names[name], derive(state.seed, name), lane, state.sources[name], thread_pools
            )
            longest = lane_factory.plan.batch_length
            self._feeds[name] = (
                Pool(source, lane_context, ending, longest)
                if source.pipeline.pool
                else Feed(source, lane_context, ending)
            )
            if self._batch_counts.is_active(name, self._batch):
                self._feeds[name].start()
        self._batcher = Batcher(lane_factory.plan, lane_factory.sources, self._feeds, self._batch_counts, self._names)
        self._used = [name for name in lane_factory.sources if lane_factory.plan.weight_schedule.largest_share(name)]
        self._tallies = {name: feed.tally() for name, feed in self._feeds.items()}
        self._cursors = {name: feed.cursor for name, feed in self._feeds.items()}
        # A source whose cursor was not saved is replayed from the first batch of its deal.
        self._lost = {
            name: one.assignment.spans[0].batch for name, one in state.sources.items() if lane not in one.cursors
        }

    def steer(self, change: WeightChange, origin: State) -> None:
        self._batch_counts.steer(change, origin)

    def draw(self) -> RawBatch:
        with randomness.borrowed() if self._draws else nullcontext():
            while self._lost:
                self._replay(*self._lost.popitem())
            asked = self._batcher.take(self._batch)
        if self._spread:
            asked = self._without_repeats(asked)
        self._batch += self._lanes
        skips = [skip for name in asked for skip in self._note(name)]
        samples = {name: picked.samples for name, picked in asked.items() if picked.samples}
        names = {name: (asked[name].urls, asked[name].keys) for name in samples}
        deficits = self._batch_counts.deficits
        cursors = {
            name: at if at.deficit == deficits[name] else replace(at, deficit=deficits[name])
            for name, at in self._cursors.items()
        }
        ended = all(self._feeds[name].ended for name in self._used)
        return RawBatch(samples, cursors, dict(self._tallies), names, skips, ended)

    def _without_repeats(self, asked: dict[str, Picked]) -> dict[str, Picked]:
        """A `map` that drops samples has them replaced from the next pass. One stays if the batch would be empty."""
        kept = {name: len(picked.samples) - picked.repeats for name, picked in asked.items()}
        if kept and not any(kept.values()):
            kept[next(iter(kept))] = 1
        trimmed = {}
        for name, (samples, urls, keys, _) in asked.items():
            count = kept[name]
            trimmed[name] = Picked(samples[:count], urls[:count], keys[:count])
            self._feeds[name].ledger.served -= len(samples) - count
        return trimmed

    def _replay(self, name: str, first: int) -> None:
        for batch in range(first + (self._batch - first) % self._lanes, self._batch, self._lanes):
            if count := self._batch_counts.quotas[name].count(batch):
                self._batcher.part(name, count, batch)
        self._feeds[name].ledger.served = self._feeds[name].ledger.length = 0
        self._note(name)

    def _note(self, name: str) -> list[Skip]:
        feed = self._feeds[name]
        self._tallies[name], self._cursors[name], skips = feed.tally(), feed.cursor, list(feed.ledger.skips)
        feed.ledger.skips.clear()
        return skips

    def close(self) -> None:
        for feed in self._feeds.values():
            feed.close()
