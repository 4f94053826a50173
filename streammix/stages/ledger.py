"""Count what one lane serves and skips of one source, and hold it to the ceiling on skips."""

import logging
from collections import deque
from collections.abc import Mapping
from typing import Any, NamedTuple

from streammix.errors import SampleError
from streammix.settings import Limits
from streammix.stages.items import Gap

SKIPS_KEPT = 1000
_SKIPS_LOGGED = 5

log = logging.getLogger("streammix")


class Tally(NamedTuple):
    samples: int = 0
    passes: int = 0
    skipped: int = 0
    bytes: int = 0
    retries: int = 0
    rejected: int = 0
    length: float = 0
    seconds: Mapping[str, float] = {}  # by stage, and for reading

    def plus(self, other: "Tally") -> "Tally":
        seconds = {key: self.seconds.get(key, 0) + other.seconds.get(key, 0) for key in (*self.seconds, *other.seconds)}
        sums: list[Any] = list(map(sum, zip(self[:-1], other[:-1], strict=True)))
        return Tally(*sums)._replace(passes=max(self.passes, other.passes), seconds=seconds)


class Skip(NamedTuple):
    source: str | None
    url: str | None
    key: Any  # None for damage that cannot be put down to one sample
    why: str


class Ledger:
    """Without `limits` it only counts."""

    def __init__(self, name: str | None, lane: int, limits: Limits | None) -> None:
        self._name, self._lane, self._limits = name, lane, limits
        self.served = self.seen = self._skipped = self._rejected = 0
        self.length: float = 0  # of what was served
        self.skips: deque[Skip] = deque(maxlen=SKIPS_KEPT)  # that were not reported yet
        self._last_skip = ""

    def tally(self, passes: int, fetched: int, retries: int, seconds: dict[str, float]) -> Tally:
        return Tally(self.served, passes, self._skipped, fetched, retries, self._rejected, self.length, seconds)

    def note(self, gap: Gap, url: str | None, key: Any) -> None:
        if gap.error and not gap.skip:
            raise gap.error
        self.seen += not gap.error or isinstance(gap.error, SampleError)
        if not gap.skip:
            self._rejected += 1
            return
        self.skips.append(Skip(self._name, url, key, gap.skip))
        self._skipped, self._last_skip = (skipped := self._skipped + 1), gap.skip
        if not (limits := self._limits):
            return
        if skipped <= _SKIPS_LOGGED or str(skipped).rstrip("0") == "1":
            later = " Further skips are logged at each power of ten." if skipped == _SKIPS_LOGGED else ""
            log.warning("%s: skip %d in lane %d: %s%s", self._name or "Shards", skipped, self._lane, gap.skip, later)
        if skipped > max(limits.skip_count, limits.skip_share * self.seen):
            raise SampleError(
                f"{skipped:,} skips in {self.seen:,} samples are past the ceiling. Mend the data, leave such samples "
                f"out with select, or raise the shards' Limits(skip_count={limits.skip_count}, "
                f"skip_share={limits.skip_share}). The last: {gap.skip}"
            )

    def barren(self, what: str) -> SampleError:
        if not (self.seen or self._skipped):
            return SampleError("it holds no sample. `streammix check` tells what the shards hold.")
        last = f" The last skip: {self._last_skip}" if self._skipped else ""
        return SampleError(
            f"all of {what or f'its {self.seen:,} samples'} were filtered out or skipped ({self._skipped:,} skips), so "
            f"its count cannot be filled. Check the stages.{last}"
        )
