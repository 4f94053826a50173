"""What a loader can tell of the batches that it has received."""

from collections import deque
from collections.abc import Iterable
from functools import reduce
from typing import Any, NamedTuple

from streammix.runtime.lane import Names, RawBatch
from streammix.stages.ledger import SKIPS_KEPT, Skip, Tally


class Origin(NamedTuple):
    source: str
    url: str | None
    key: Any


class Stats:
    def __init__(self, sources: Iterable[str]) -> None:
        self._tallies: dict[int, dict[str, Tally]] = {-1: dict.fromkeys(sources, Tally())}  # by lane; -1: closed ones
        self._names: dict[str, Names] = {}
        self.skips: deque[Skip] = deque(maxlen=SKIPS_KEPT)
        self.waited = 0.0

    def note(self, lane: int, drawn: RawBatch) -> None:
        self._tallies[lane] = drawn.tallies
        self._names = drawn.names or self._names
        self.skips += drawn.skips

    def close_lanes(self) -> None:
        """Lanes that are opened later count from 0 again."""
        self._tallies = {-1: self._totals()}

    def origins(self) -> list[Origin]:
        return [Origin(name, *pair) for name, names in self._names.items() for pair in zip(*names, strict=True)]

    def flat(self) -> dict[str, int | float]:
        flat: dict[str, int | float] = {}
        for name, tally in self._totals().items():
            counts = tally._asdict()
            seconds = {f"seconds/{stage}": spent for stage, spent in counts.pop("seconds").items()}
            flat |= {f"{name}/{figure}": value for figure, value in (counts | seconds).items()}
        return flat | {"wait_seconds": self.waited}

    def _totals(self) -> dict[str, Tally]:
        return {name: reduce(Tally.plus, (lane[name] for lane in self._tallies.values())) for name in self._tallies[-1]}
