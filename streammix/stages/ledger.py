"""Count what one lane serves and skips of one source, and hold it to the ceiling on skips."""

import logging
from collections import deque
from collections.abc import Mapping
from typing import Any, NamedTuple

from streammix.errors import SampleError
from streammix.settings import Limits
from streammix.stages.items import Gap

SKIPS_KEPT = 1000
_SKIPS_LOGGED = 5  # and then one at each power of ten

log = logging.getLogger("streammix")


class Tally(NamedTuple):
    """The figures behind `stats()`, for one source."""

    samples: int = 0
    passes: int = 0
    skipped: int = 0
    bytes: int = 0
    retries: int = 0
    rejected: int = 0
    length: float = 0
    seconds: Mapping[str, float] = {}  # by stage, and for reading

    def plus(self, other: "Tally") -> "Tally":
        seconds = dict(self.seconds)
        for label, spent in other.seconds.items():
            seconds[label] = seconds.get(label, 0) + spent
        return Tally(
            samples=self.samples + other.samples,
            passes=max(self.passes, other.passes),
            skipped=self.skipped + other.skipped,
            bytes=self.bytes + other.bytes,
            retries=self.retries + other.retries,
            rejected=self.rejected + other.rejected,
            length=self.length + other.length,
            seconds=seconds,
        )


class Skip(NamedTuple):
    source: str | None
    url: str | None
    key: Any  # None for damage that cannot be put down to one sample
    why: str


class Ledger:
    """Without `limits` it only counts: it logs nothing and has no ceiling."""

    def __init__(self, name: str | None, lane: int, limits: Limits | None) -> None:
        self._name = name
        self._lane = lane
        self._limits = limits
        self.seen = 0  # samples that came out of the stages, or were rejected or skipped there
        self.served = 0
        self.length: float = 0  # of what was served
        self.skips: deque[Skip] = deque(maxlen=SKIPS_KEPT)  # that were not reported yet
        self._skipped = 0
        self._rejected = 0
        self._last_skip = ""

    def tally(self, passes: int, fetched: int, retries: int, seconds: dict[str, float]) -> Tally:
        return Tally(self.served, passes, self._skipped, fetched, retries, self._rejected, self.length, seconds)

    def note(self, gap: Gap, url: str | None, key: Any) -> None:
        """Count a gap as a rejection or a skip, or raise its error."""
        if gap.error and not gap.skip_message:
            raise gap.error
        if not gap.is_damage:
            self.seen += 1
        if not gap.skip_message:
            self._rejected += 1
            return
        self.skips.append(Skip(self._name, url, key, gap.skip_message))
        self._skipped += 1
        self._last_skip = gap.skip_message
        if self._limits is not None:
            self._log_skip()
            self._check_ceiling(self._limits)

    def barren_error(self, what: str) -> SampleError:
        """For a source of which nothing was kept. `what` names all that was looked through."""
        if not self.seen and not self._skipped:
            return SampleError("it holds no sample. `streammix check` tells what the shards hold.")
        text = (
            f"all of {what} were filtered out or skipped ({self._skipped:,} skips), so its count cannot be filled. "
            "Check the stages."
        )
        if self._skipped:
            text += f" The last skip: {self._last_skip}"
        return SampleError(text)

    def _log_skip(self) -> None:
        is_power_of_ten = str(self._skipped).rstrip("0") == "1"
        if self._skipped > _SKIPS_LOGGED and not is_power_of_ten:
            return
        text = self._last_skip
        if self._skipped == _SKIPS_LOGGED:
            text += " Further skips are logged at each power of ten."
        log.warning("%s: skip %d in lane %d: %s", self._name or "Shards", self._skipped, self._lane, text)

    def _check_ceiling(self, limits: Limits) -> None:
        if self._skipped > max(limits.skip_count, limits.skip_share * self.seen):
            raise SampleError(
                f"{self._skipped:,} skips in {self.seen:,} samples are past the ceiling. Mend the data, leave such "
                f"samples out with select, or raise the shards' Limits(skip_count={limits.skip_count}, "
                f"skip_share={limits.skip_share}). The last: {self._last_skip}"
            )
