"""One lane: the samples of every `lanes`th batch."""

from collections.abc import Mapping
from contextlib import nullcontext
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

from msgspec.structs import replace

from streammix import randomness
from streammix.errors import placed
from streammix.pipeline.feed import Ending, Feed, Source
from streammix.pipeline.items import Item
from streammix.pipeline.ledger import Skip, Tally
from streammix.plan.blueprint import Blueprint
from streammix.plan.deal import Cursor
from streammix.plan.order import derive
from streammix.plan.quota import ONE, Quota
from streammix.plan.state import State
from streammix.readers.crew import Crew
from streammix.readers.reader import Seat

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


class Supply(Protocol):
    """Where a run's lanes come from: this process, or a service."""

    @property
    def blueprint(self) -> Blueprint: ...

    def blueprint_for(self, saved: State) -> Blueprint:
        """The blueprint under a saved state's choice of what is counted."""

    def open(self, state: State, crew: Crew) -> Lane:
        """The lane that holds `state.batch`, from there on."""


@dataclass(frozen=True)
class LocalSupply:
    sources: Mapping[str, Source]
    blueprint: Blueprint
    alone: bool = False  # one source, outside a mix

    def __repr__(self) -> str:
        recipe = self.blueprint.recipe
        counts = {name: share / ONE for name, share in zip(recipe.names, recipe.shares[0], strict=True)}
        listed = ", ".join(f"{name}: {counts[name]:.4g} of {source!r}" for name, source in self.sources.items())
        return listed + ", by a schedule" * (len(recipe.steps) > 1)

    def blueprint_for(self, saved: State) -> Blueprint:
        facts = dict(self.blueprint.sources)
        for name, source in saved.sources.items():
            if name in facts and source.layout.kind != facts[name].kind:
                with placed(name):
                    adopted = self.sources[name].facts(source.layout.kind == "counted")
                facts[name] = replace(adopted, samples=adopted.samples or facts[name].samples)
        return replace(self.blueprint, sources=facts)

    def open(self, state: State, crew: Crew) -> Lane:
        ending: Ending = "endless" if self.blueprint.until != "once" else "marked" if self.blueprint.pad else "whole"
        return _LocalLane(self, state, crew, "trimmed" if self.alone else ending)


class _LocalLane:
    def __init__(self, supply: LocalSupply, state: State, crew: Crew, ending: Ending) -> None:
        self._batch, self._lanes, lane = state.batch, state.lanes, state.batch % state.lanes
        self._draws = any(source.draws for source in supply.sources.values())
        self._names = {name: None if supply.alone else name for name in supply.sources}
        self._quotas = {name: Quota(state.sources[name].deal.spans, state.lanes) for name in supply.sources}
        self._feeds = {
            name: Feed(
                source, Seat(self._names[name], derive(state.seed, name), lane, state.sources[name], crew), ending
            )
            for name, source in supply.sources.items()
        }
        self._tallies = {name: feed.tally() for name, feed in self._feeds.items()}
        self._skips: list[Skip] = []
        # A source whose cursor was not saved is replayed from the first batch of its deal.
        self._lost = {name: one.deal.spans[0].batch for name, one in state.sources.items() if lane not in one.cursors}
        for name, feed in self._feeds.items():
            if self._quotas[name].is_active(self._batch):
                feed.start()

    def draw(self) -> Drawn:
        with randomness.borrowed() if self._draws else nullcontext():
            while self._lost:
                name, first = self._lost.popitem()
                for batch in range(first + (self._batch - first) % self._lanes, self._batch, self._lanes):
                    self._take(name, batch)
                self._feeds[name].ledger.served, self._skips = 0, []
            items = {name: taken for name in self._feeds if (taken := self._take(name, self._batch))}
        self._batch += self._lanes
        samples = {name: [item.value for item in taken] for name, taken in items.items()}
        names = {name: ([item.url for item in taken], [item.key for item in taken]) for name, taken in items.items()}
        cursors, skips, self._skips = {name: feed.cursor for name, feed in self._feeds.items()}, self._skips, []
        ended = all(feed.ended or self._quotas[name].limit == 0 for name, feed in self._feeds.items())
        return Drawn(samples, cursors, dict(self._tallies), names, skips, ended)

    def _take(self, name: str, batch: int) -> list[Item]:
        if not (count := self._quotas[name].count(batch)):
            return []
        with placed(self._names[name]):
            taken = (feed := self._feeds[name]).take(count, batch)
        self._tallies[name] = feed.tally()
        self._skips += feed.ledger.skips
        feed.ledger.skips.clear()
        return taken

    def close(self) -> None:
        for feed in self._feeds.values():
            feed.close()
