"""One lane: the samples of every `lanes`th batch."""

from collections.abc import Mapping
from contextlib import nullcontext
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

from msgspec.structs import replace

from streammix import randomness
from streammix.errors import placed
from streammix.pipeline.feed import Ending, Feed, Source
from streammix.pipeline.items import Picked
from streammix.pipeline.ledger import Skip, Tally
from streammix.pipeline.pool import Pool
from streammix.plan.blueprint import Blueprint
from streammix.plan.deal import Cursor
from streammix.plan.order import derive
from streammix.plan.portions import Portions
from streammix.plan.quota import ONE
from streammix.plan.recipe import Terms
from streammix.plan.state import State
from streammix.plan.steering import Change
from streammix.readers.crew import Crew
from streammix.readers.reader import Seat
from streammix.run.batching import Batcher

Names = tuple[list[str | None], list[Any]]  # the urls and the keys of one source's samples


class Drawn(NamedTuple):
    samples: dict[str, list[Any]]  # in source order, without the sources whose count is 0
    cursors: dict[str, Cursor]  # of every source, after this batch
    tallies: dict[str, Tally]  # since the lane was opened
    names: dict[str, Names]
    skips: list[Skip]  # since the batch before
    ended: bool = False  # the lane has no more batches


class Lane(Protocol):
    def draw(self) -> Drawn: ...

    def close(self) -> None: ...


class SteeredLane(Lane, Protocol):
    def steer(self, change: Change, origin: State) -> None: ...


class Supply(Protocol):
    """Where a run's lanes come from: this process, or a service."""

    @property
    def blueprint(self) -> Blueprint: ...

    def blueprint_for(self, saved: State) -> Blueprint:
        """The blueprint under a saved state's choice of what is counted, and of how a pass ends."""

    def open(self, state: State, crew: Crew) -> Lane:
        """The lane that holds `state.batch`, from there on."""


@dataclass(frozen=True)
class LocalSupply:
    sources: Mapping[str, Source]
    blueprint: Blueprint
    terms: Terms = Terms()  # noqa: RUF009 (it is frozen)
    alone: bool = False  # one source, outside a mix

    def __repr__(self) -> str:
        recipe = self.blueprint.recipe
        counts = {name: share / ONE for name, share in zip(recipe.names, recipe.shares[0], strict=True)}
        listed = ", ".join(f"{name}: {counts[name]:.4g} of {source!r}" for name, source in self.sources.items())
        return listed + ", by a schedule" * (len(recipe.steps) > 1)

    def blueprint_for(self, saved: State) -> Blueprint:
        blueprint = self.blueprint.as_saved(saved)
        facts, pads_again = dict(blueprint.sources), blueprint.pad != self.blueprint.pad
        for name, source in saved.sources.items():
            if name in facts and (pads_again or source.layout.data_kind != facts[name].kind):
                with placed(name):
                    adopted = self.sources[name].facts(source.layout.data_kind == "counted")
                facts[name] = replace(adopted, samples=adopted.samples or facts[name].samples)
        return replace(blueprint, sources=facts)

    def open(self, state: State, crew: Crew) -> Lane:
        return _LocalLane(self, state, crew, self._ending())

    def _ending(self) -> Ending:
        if self.alone:
            return "trimmed"
        if self.blueprint.until != "once":
            return "endless"
        return "marked" if self.blueprint.marks_repeats else "whole"


class _LocalLane:
    def __init__(self, supply: LocalSupply, state: State, crew: Crew, ending: Ending) -> None:
        self._batch, self._lanes, lane = state.batch, state.lanes, state.batch % state.lanes
        self._draws = any(source.draws for source in supply.sources.values())
        self._names = {name: None if supply.alone else name for name in supply.sources}
        self._portions, self._spread = Portions(supply.blueprint, state), state.spread
        self._feeds: dict[str, Feed | Pool] = {}
        for name, source in supply.sources.items():
            seat = Seat(self._names[name], derive(state.seed, name), lane, state.sources[name], crew)
            longest = supply.blueprint.batch_length
            self._feeds[name] = (
                Pool(source, seat, ending, longest) if source.pipeline.pool else Feed(source, seat, ending)
            )
            if self._portions.is_active(name, self._batch):
                self._feeds[name].start()
        self._batcher = Batcher(supply.blueprint, supply.sources, self._feeds, self._portions, self._names)
        self._used = [name for name in supply.sources if supply.blueprint.recipe.largest_share(name)]
        self._tallies = {name: feed.tally() for name, feed in self._feeds.items()}
        self._cursors = {name: feed.cursor for name, feed in self._feeds.items()}
        # A source whose cursor was not saved is replayed from the first batch of its deal.
        self._lost = {name: one.deal.spans[0].batch for name, one in state.sources.items() if lane not in one.cursors}

    def steer(self, change: Change, origin: State) -> None:
        self._portions.steer(change, origin)

    def draw(self) -> Drawn:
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
        debts = self._portions.debts
        cursors = {
            name: at if at.debt == debts[name] else replace(at, debt=debts[name]) for name, at in self._cursors.items()
        }
        ended = all(self._feeds[name].ended for name in self._used)
        return Drawn(samples, cursors, dict(self._tallies), names, skips, ended)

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
            if count := self._portions.quotas[name].count(batch):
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
