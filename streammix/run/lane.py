"""One lane: the samples of every `lanes`th batch."""

from collections.abc import Mapping
from contextlib import nullcontext
from typing import Any, NamedTuple, Protocol

from streammix import randomness
from streammix.plan.deal import Cursor
from streammix.plan.order import derive
from streammix.plan.quota import Quota
from streammix.plan.state import State
from streammix.readers.crew import Crew
from streammix.sources.feed import Tally
from streammix.sources.source import Seat, Source, naming


class Drawn(NamedTuple):
    samples: dict[str, list[Any]]  # in source order, without the sources whose count is 0
    cursors: dict[str, Cursor]  # of every source, after this batch
    tallies: dict[str, Tally]  # since the lane was opened


class Lane(Protocol):
    def draw(self) -> Drawn: ...

    def close(self) -> None: ...


class LocalLane:
    """Draws the lane's batches from `state.first_batch(lane)` on."""

    def __init__(self, sources: Mapping[str, Source], state: State, lane: int, crew: Crew, once: bool) -> None:
        self._batch, self._lanes = state.first_batch(lane), state.lanes
        self._custom = any(source._is_custom for source in sources.values())
        self._quotas = {name: Quota(state.sources[name].deal.spans, state.lanes) for name in sources}
        self._feeds = {
            name: source._open(Seat(name, derive(state.seed, name), lane, state.sources[name], crew, mark_repeats=once))
            for name, source in sources.items()
        }
        self._cursors = {name: feed.cursor() for name, feed in self._feeds.items()}
        self._tallies = dict.fromkeys(sources, Tally())
        # A source whose cursor was not saved is replayed from the first batch of its deal.
        self._lost = {
            name: source.deal.spans[0].batch for name, source in state.sources.items() if lane not in source.cursors
        }
        for name, feed in self._feeds.items():
            if self._quotas[name].is_active(self._batch):
                feed.start()

    def draw(self) -> Drawn:
        with randomness.borrowed() if self._custom else nullcontext():
            while self._lost:
                name, first = self._lost.popitem()
                for batch in range(first + (self._batch - first) % self._lanes, self._batch, self._lanes):
                    self._take(name, batch)
                self._feeds[name].forget_served()
            samples = {name: taken for name in self._feeds if (taken := self._take(name, self._batch))}
        self._batch += self._lanes
        return Drawn(samples, dict(self._cursors), dict(self._tallies))

    def _take(self, name: str, batch: int) -> list[Any]:
        if not (count := self._quotas[name].count(batch)):
            return []
        feed = self._feeds[name]
        with naming(name):
            taken = feed.take(count, batch)
        self._cursors[name], self._tallies[name] = feed.cursor(), feed.tally()
        return taken

    def close(self) -> None:
        for feed in self._feeds.values():
            feed.close()
