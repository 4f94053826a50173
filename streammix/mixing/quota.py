"""How many samples a source gives to each batch, and closed forms for the running totals.

The sources' shares lie side by side on a line as long as the batch. Batch `m` shifts the line by a phase in [0, 1),
and a source gets the whole numbers that fall in its part. So every batch is full, and a count is its share rounded
down or up. The phase advances by a fixed step, chosen to spread evenly over all batches and over each lane's.

Shares of 2.5 and 1.5 lie at 0..2.5 and 2.5..4. Phase 0.2 gives counts of 2 and 2, and phase 0.8 gives 3 and 1.
A *draw* is one sample that a source gives.
"""

from bisect import bisect_left, bisect_right
from typing import Any, NamedTuple

import numpy as np

from streammix.integers import Numbers
from streammix.mixing.phases import ONE as ONE
from streammix.mixing.phases import phase_step


class CountSpan(NamedTuple):
    """From `batch` until the next span, the source's part of the line is `low` to `high`."""

    batch: int
    low: int
    high: int


def spans_from(spans: tuple[CountSpan, ...], batch: int) -> tuple[CountSpan, ...]:
    """The spans from `batch` on, in a form that is equal whenever the counts are."""
    kept: list[CountSpan] = []
    for span in spans[max(0, bisect_right(spans, batch, key=lambda span: span.batch) - 1) :]:
        if not kept or span[1:] != kept[-1][1:]:
            kept.append(span._replace(batch=max(batch, span.batch)))
    return tuple(kept)


def spans_before(spans: tuple[CountSpan, ...], batch: int) -> tuple[CountSpan, ...]:
    return tuple(span for span in spans if span.batch < batch)


def even_spans(batch: int) -> tuple[CountSpan, ...]:
    """Counts under which all lanes get equal shares."""
    return (CountSpan(batch, 0, ONE),)


def _floor_sum(count: Any, step: int, offset: Any) -> Any:
    """The sum of `(offset + k * step) // ONE` over `k < count`, by Euclid's algorithm. Takes integers or arrays."""
    total, modulus = 0, ONE
    while True:
        total = total + count * (count - 1) // 2 * (step // modulus) + count * (offset // modulus)
        step, offset = step % modulus, offset % modulus
        if not step or (type(count) is int and not count):
            return total
        count, offset = divmod(step * count + offset, modulus)
        modulus, step = step, modulus


class Quota:
    """One source's draws, numbered from the first span on in batch order. Batch `m` is in lane `m % lanes`."""

    def __init__(self, spans: tuple[CountSpan, ...], lanes: int) -> None:
        self._spans = spans
        self._starts = [span.batch for span in spans]
        self._lanes = lanes
        has_fractions = any((span.high - span.low) % ONE for span in spans)
        self._step = phase_step(lanes) if has_fractions else 0
        self._totals = [0]  # at each span's start
        for span, stop in zip(spans, self._starts[1:], strict=False):
            self._totals.append(self._totals[-1] + self._sum(span, span.batch, stop - span.batch, 1))
        self._lane_totals = [np.zeros(lanes, np.int64)]  # the same for each lane, filled on demand
        self.limit = self._totals[-1] if spans[-1].low == spans[-1].high else None  # all draws, if they ever end

    def _span_at(self, batch: int) -> int:
        return bisect_right(self._starts, batch) - 1

    def _sum(self, span: CountSpan, first: Any, count: Any, stride: int) -> Any:
        """The draws in `count` batches, `stride` apart."""
        whole, part = divmod(span.high - span.low, ONE)
        if not part:
            return count * whole
        periods, rest = divmod(count, ONE)
        low = span.low % ONE + first % ONE * self._step % ONE
        step = stride * self._step % ONE
        return count * whole + periods * part + _floor_sum(rest, step, low + part) - _floor_sum(rest, step, low)

    def is_active(self, batch: int) -> bool:
        span = self._spans[self._span_at(batch)]
        return span.high > span.low

    def count(self, batch: int) -> int:
        span = self._spans[self._span_at(batch)]
        phase = batch * self._step % ONE
        return (span.high + phase) // ONE - (span.low + phase) // ONE

    def total(self, batch: int) -> int:
        """The draws before `batch`."""
        number = self._span_at(batch)
        span = self._spans[number]
        return int(self._totals[number] + self._sum(span, span.batch, batch - span.batch, 1))

    def totals(self, batches: Numbers) -> Numbers:
        """`total` of many batches at once. Those before the first span give 0."""
        totals = np.zeros_like(batches)
        numbers = np.searchsorted(self._starts, batches, "right") - 1
        for number in range(max(0, int(numbers.min())), int(numbers.max()) + 1):
            span = self._spans[number]
            inside = numbers == number
            totals[inside] = self._totals[number] + self._sum(span, span.batch, batches[inside] - span.batch, 1)
        return totals

    def lane_total(self, lane: Any, batch: int) -> Any:
        """The draws of a lane, or of an array of lanes, before `batch`."""
        number = self._span_at(batch)
        for known in range(len(self._lane_totals), number + 1):
            more = self._lane_sum(self._spans[known - 1], np.arange(self._lanes), self._starts[known])
            self._lane_totals.append(self._lane_totals[-1] + more)
        return self._lane_totals[number][lane] + self._lane_sum(self._spans[number], lane, batch)

    def _lane_sum(self, span: CountSpan, lane: Any, stop: int) -> Any:
        first = span.batch + (lane - span.batch) % self._lanes
        return self._sum(span, first, (stop - first + self._lanes - 1) // self._lanes, self._lanes)

    def batch_of(self, draw: int) -> int:
        """The batch that holds `draw`, which is below `limit`."""
        number = bisect_right(self._totals, draw) - 1
        span = self._spans[number]
        guess = span.batch + (draw - self._totals[number]) * ONE // (span.high - span.low)
        reach = 1
        while self.total(max(span.batch, guess - reach)) > draw or self.total(guess + reach) <= draw:
            reach *= 4
        around = range(max(span.batch, guess - reach), guess + reach + 1)
        return around[bisect_right(around, draw, key=self.total) - 1]

    def by_lane(self, draws: int) -> Numbers:
        """How many of the first `draws` draws fall to each lane."""
        if self.limit is not None and draws >= self.limit:
            return np.asarray(self.lane_total(np.arange(self._lanes), self._starts[-1]))
        batch = self.batch_of(draws)
        counts = np.asarray(self.lane_total(np.arange(self._lanes), batch))
        counts[batch % self._lanes] += draws - self.total(batch)
        return counts

    def draw_of(self, lane: int, number: int) -> int | None:
        """Which draw the lane's `number`th is, or None if it has no more."""
        if self.limit is not None and self.lane_total(lane, self._starts[-1]) <= number:
            return None
        reach = self._lanes
        while self.lane_total(lane, self._starts[0] + reach) <= number:
            reach *= 4
        batches = range(self._starts[0], self._starts[0] + reach + 1)
        batch = batches[bisect_left(batches, number + 1, key=lambda batch: self.lane_total(lane, batch)) - 1]
        return self.total(batch) + number - int(self.lane_total(lane, batch))
