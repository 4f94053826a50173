"""A lane that reads the sources and runs their stages in this process."""

from collections.abc import Mapping, Sequence
from contextlib import closing, nullcontext
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from msgspec.structs import replace

from streammix import randomness
from streammix.batching.batcher import Batcher
from streammix.batching.counts import BatchCounts
from streammix.batching.padding import Padding
from streammix.batching.raw_batch import RawBatch
from streammix.checkpoint.resume import plan_as_saved
from streammix.checkpoint.state import State
from streammix.errors import SampleError, placed
from streammix.hashing import derive
from streammix.media.batch_allocator import no_allocator
from streammix.mixing.live_weights import WeightChange
from streammix.mixing.quota import ONE
from streammix.mixing.weights import Terms
from streammix.order.cursor import Cursor
from streammix.plan import MixPlan, Topology
from streammix.readers.lane_stores import LaneStores
from streammix.readers.reader import LaneContext
from streammix.readers.thread_pools import ThreadPools
from streammix.runtime.changed_data import on_present_data, with_tables
from streammix.runtime.function_digest import digest_in_this_process
from streammix.runtime.lane import Lane
from streammix.runtime.source_infos import fair_on
from streammix.stages.barren import one_whole_pass
from streammix.stages.ending import Ending
from streammix.stages.feed import Feed, open_feed
from streammix.stages.items import Picked
from streammix.stages.ledger import Skip, Tally
from streammix.stages.pool import Pool
from streammix.stages.source import Source


@dataclass(frozen=True)
class LocalLaneFactory:
    sources: Mapping[str, Source]
    plan: MixPlan
    terms: Terms = Terms()  # noqa: RUF009 (it is frozen)
    alone: bool = False  # one source, outside a mix

    def __repr__(self) -> str:
        weights = self.plan.weight_schedule
        shares = dict(zip(weights.names, weights.shares[0], strict=True))
        listed = ", ".join(f"{name}: {shares[name] / ONE:.4g} of {source!r}" for name, source in self.sources.items())
        if len(weights.steps) > 1:
            return f"{listed}, by a schedule"
        return listed

    def plan_for(self, saved: State) -> MixPlan:
        plan = plan_as_saved(self.plan, saved)
        infos = dict(plan.sources)
        pads_again = plan.pad != self.plan.pad
        for name, source in saved.sources.items():
            kind = source.layout.data_kind
            if name in infos and (pads_again or kind != infos[name].kind):
                with placed(name):
                    adopted = self.sources[name].info(kind == "counted")
                infos[name] = replace(adopted, samples=adopted.samples or infos[name].samples)
        plan = replace(plan, sources=infos)
        if saved.pads_until_all_end and plan.may_end_early:
            return plan.until_all_end()
        return plan

    def plan_on(self, topology: Topology) -> MixPlan:
        return fair_on(self.plan.lane_count(topology), self.plan, self.sources)

    def on_present_data(self, plan: MixPlan, saved: State) -> State:
        return on_present_data(plan, self.sources, saved)

    def with_tables(self, state: State) -> State:
        return with_tables(self.sources, state)

    def open(self, state: State, thread_pools: ThreadPools) -> Lane:
        is_new_run = not state.step and state.batch < state.lanes  # a stored state goes on as it is
        if is_new_run:
            for name, source in state.sources.items():
                self.plan.check_fair(name, source.layout, state.lanes)
        return _LocalLane(self, state, thread_pools, self._ending(state))

    def stage_names(self) -> list[list[str]]:
        return [source.pipeline.labels for source in self.sources.values()]

    @cached_property
    def signature(self) -> str:
        """Taken once, since what a function holds may change as it runs."""
        return digest_in_this_process(list(self.sources.values()))

    def _ending(self, state: State) -> Ending:
        if self.alone:
            return "trimmed"
        if self.plan.until != "once":
            return "endless"
        if self.plan.marks_repeats and not state.pads_until_all_end:
            return "marked"
        return "whole"


class _LocalLane:
    def __init__(self, factory: LocalLaneFactory, state: State, thread_pools: ThreadPools, ending: Ending) -> None:
        plan = factory.plan
        lane = state.batch % state.lanes
        self._batch = state.batch  # its next one
        self._lanes = state.lanes
        self._spread = state.spread
        self._factory = factory
        self._ending = ending
        self._needs_every_batch = state.clock.batches > 1  # to keep in step with other ranks, or with the optimizer
        self._uses_global_generators = any(source.draws for source in factory.sources.values())
        self._counts = BatchCounts(plan, state)

        names_in_errors = {name: None if factory.alone else name for name in factory.sources}
        self._stores = {name: LaneStores(in_lane=True) for name in factory.sources}
        self._contexts: dict[str, LaneContext] = {}
        self._feeds: dict[str, Feed | Pool] = {}
        for name in factory.sources:
            seed = derive(state.seed, name)
            self._contexts[name] = LaneContext(
                names_in_errors[name],
                seed,
                lane,
                state.sources[name],
                thread_pools,
                self._stores[name],
                tables=state.tables.get(name, ""),
                on_change=plan.on_change,
            )
            self._feeds[name] = self._open_feed(name, self._contexts[name])
            if self._counts.is_active(name, self._batch):
                self._feeds[name].start()
        self._is_alone = factory.alone
        self._batcher = Batcher(plan, factory.sources, self._feeds, self._counts, names_in_errors)
        self._padding = Padding(self._find_spare) if state.pads_until_all_end else None

        self._in_use = [name for name in factory.sources if plan.weight_schedule.largest_share(name)]
        self._tallies = {name: feed.tally() for name, feed in self._feeds.items()}
        self._cursors = {name: feed.cursor for name, feed in self._feeds.items()}
        # A source whose cursor was not saved is replayed from the first batch of its assignment.
        self._to_replay = {
            name: source.assignment.counts.spans[0].batch
            for name, source in state.sources.items()
            if lane not in source.cursors
        }

    def change_weights(self, change: WeightChange, batch_offset: int) -> None:
        self._counts.change_weights(change, batch_offset)

    def draw(self) -> RawBatch:
        with randomness.borrowed() if self._uses_global_generators else nullcontext():
            while self._to_replay:
                self._replay(*self._to_replay.popitem())
            asked = self._batcher.take(self._batch)
        if self._spread:
            asked = self._without_repeats(asked)
        self._batch += self._lanes

        is_padding = False
        if self._padding:
            is_padding = not any(picked.samples for picked in asked.values())
            asked = self._padding.filled(asked, self._batcher.wanted)
        samples = {name: self._with_files_read(name, one.samples) for name, one in asked.items() if one.samples}
        skips = [skip for name in asked for skip in self._note_progress(name)]
        names = {name: (asked[name].urls, asked[name].keys) for name in samples}
        ended = all(self._feeds[name].ended for name in self._in_use)
        documents = {name: asked[name].documents for name in samples if asked[name].documents}
        cursors = self._cursors_with_deficits()
        return RawBatch(samples, cursors, dict(self._tallies), names, skips, ended, documents, is_padding)

    def close(self) -> None:
        for feed in self._feeds.values():
            feed.close()
        for stores in self._stores.values():
            stores.close()

    def _with_files_read(self, name: str, samples: Sequence[Any]) -> Sequence[Any]:
        stores = self._stores[name]
        if not stores.has_lazy_files:
            return samples
        if self._is_alone:  # its batch is no unit to the user, so each sample's files are read as it is yielded
            stores.raise_lazy_fault()
            return samples
        with placed(name):
            return stores.with_files_read(samples)

    def _tally(self, name: str) -> Tally:
        tally = self._feeds[name].tally()
        stores = self._stores[name]
        if not stores.is_used:
            return tally
        return tally.plus(Tally(bytes=stores.fetched, retries=stores.retries))

    def _open_feed(self, name: str, context: LaneContext) -> Feed | Pool:
        source = self._factory.sources[name]
        if source.pipeline.pool:
            return Pool(source, context, self._ending, self._factory.plan.batch_length)
        return open_feed(source, context, self._ending)

    def _find_spare(self, name: str) -> Picked:
        """The first sample of this lane's share or, if that has none, of the whole pass."""
        own = self._contexts[name]
        own = own._replace(state=replace(own.state, cursors={}))
        for context in own, one_whole_pass(own):
            with closing(self._open_feed(name, context)) as feed, randomness.borrowed(), no_allocator():
                batcher = Batcher(self._factory.plan, self._factory.sources, {name: feed}, self._counts, {name: name})
                picked = batcher.take_from(name, 1, batch=0)
            if picked.samples:
                return picked
        raise SampleError(f"{name}: its stages keep no sample, so there is none to pad with. Check its filters.")

    def _cursors_with_deficits(self) -> dict[str, Cursor]:
        cursors = dict(self._cursors)
        for name, deficit in self._counts.deficits.items():
            if cursors[name].deficit != deficit:
                cursors[name] = replace(cursors[name], deficit=deficit)
        return cursors

    def _without_repeats(self, asked: dict[str, Picked]) -> dict[str, Picked]:
        """A `map` that drops samples has them replaced from the next pass.

        One repeat stays if the batch would be empty and cannot be left out.
        """
        kept = {name: len(picked.samples) - picked.repeats for name, picked in asked.items()}
        if self._needs_every_batch and kept and not any(kept.values()):
            kept[next(iter(kept))] = 1
        trimmed = {}
        for name, (samples, urls, keys, _, documents) in asked.items():
            count = kept[name]
            trimmed[name] = Picked(samples[:count], urls[:count], keys[:count], documents=documents[:count])
            self._feeds[name].ledger.served -= len(samples) - count
        return trimmed

    def _replay(self, name: str, first_batch: int) -> None:
        own_first = first_batch + (self._batch - first_batch) % self._lanes
        for batch in range(own_first, self._batch, self._lanes):
            count = self._counts.quotas[name].count(batch)
            if count:
                self._batcher.take_from(name, count, batch)
        ledger = self._feeds[name].ledger
        ledger.served = ledger.length = 0
        self._note_progress(name)

    def _note_progress(self, name: str) -> list[Skip]:
        """Returns the source's skips since the last call."""
        feed = self._feeds[name]
        self._tallies[name] = self._tally(name)
        self._cursors[name] = feed.cursor
        skips = list(feed.ledger.skips)
        feed.ledger.skips.clear()
        return skips
