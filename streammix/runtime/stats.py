"""What a loader can tell of the batches that it has received."""

from collections import deque
from collections.abc import Iterable, Mapping, Sequence
from functools import reduce
from typing import Any, NamedTuple

from streammix.batching.raw_batch import RawBatch
from streammix.stages.items import Names
from streammix.stages.ledger import SKIPS_KEPT, Skip, Tally

_CLOSED = -1  # stands for all the lanes that were closed


class Origin(NamedTuple):
    """Where a sample of a batch came from."""

    source: str
    url: str | None
    key: Any


class Stats:
    def __init__(self, sources: Iterable[str]) -> None:
        self._tallies: dict[int, dict[str, Tally]] = {_CLOSED: dict.fromkeys(sources, Tally())}  # by lane
        self._names: dict[str, Names] = {}  # of the last batch's samples
        self._documents: Mapping[str, Sequence[Names]] = {}  # in those samples
        self.skips: deque[Skip] = deque(maxlen=SKIPS_KEPT)
        self.waited = 0.0

    def note(self, lane: int, raw: RawBatch) -> None:
        self._tallies[lane] = raw.tallies
        if raw.names:
            self._names = raw.names
            self._documents = raw.documents
        self.skips += raw.skips

    def close_lanes(self) -> None:
        """Lanes that are opened later count from 0 again."""
        self._tallies = {_CLOSED: self._totals()}

    def origins(self) -> list[Origin]:
        origins = []
        for source, names in self._names.items():
            origins += _origins_of(source, names)
        return origins

    def origins_of_documents(self) -> list[list[Origin]]:
        """A sample that is no row of documents is its own only document."""
        origins = []
        for source, names in self._names.items():
            if source in self._documents:
                origins += [_origins_of(source, in_row) for in_row in self._documents[source]]
            else:
                origins += [[origin] for origin in _origins_of(source, names)]
        return origins

    def flat(self) -> dict[str, int | float]:
        flat: dict[str, int | float] = {}
        for name, tally in self._totals().items():
            counts = tally._asdict()
            seconds = {f"seconds/{stage}": spent for stage, spent in counts.pop("seconds").items()}
            flat |= {f"{name}/{figure}": value for figure, value in (counts | seconds).items()}
        return flat | {"wait_seconds": self.waited}

    def _totals(self) -> dict[str, Tally]:
        totals = {}
        for name in self._tallies[_CLOSED]:
            totals[name] = reduce(Tally.plus, (of_lane[name] for of_lane in self._tallies.values()))
        return totals


def _origins_of(source: str, names: Names) -> list[Origin]:
    return [Origin(source, url, key) for url, key in zip(*names, strict=True)]
