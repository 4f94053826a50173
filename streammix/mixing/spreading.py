"""The counts of an until="once" pass in which all ranks take equal steps, and no sample is repeated.

Each source gives its usual count until it has given all its samples. If that leaves some ranks without a batch in the
last step, the samples of the last steps are spread evenly over all their batches. So 258 samples on 4 ranks of 32 are:

    step 0:  32 32 32 32
    step 1:  17 17 16 16
    step 2:  16 16 16 16

Only if there are fewer samples than batches is a source asked for more than it has. Those are the marked repeats.
"""

from bisect import bisect_left, bisect_right
from collections.abc import Sequence
from functools import lru_cache
from typing import NamedTuple

from streammix.errors import ConfigError
from streammix.mixing.quota import ONE, CountSpan, Quota, spans_from
from streammix.mixing.weights import WeightSchedule, apportioned


class SpreadPass(NamedTuple):
    steps: int
    spans: dict[str, tuple[CountSpan, ...]]


@lru_cache(16)
def spread_pass(weight_schedule: WeightSchedule, samples: tuple[int, ...], world_size: int, lanes: int) -> SpreadPass:
    """`samples` has the size of each source."""
    sizes = [
        size if weight_schedule.largest_share(name) else 0
        for name, size in zip(weight_schedule.names, samples, strict=True)
    ]
    spans, batches = _until_all_are_served(weight_schedule, sizes, world_size, lanes)
    steps = -(-batches // world_size)
    if batches % world_size:
        spans = _with_last_steps_spread(spans, sizes, steps, world_size, lanes)
    return SpreadPass(
        steps, {name: spans_from(tuple(one), 0) for name, one in zip(weight_schedule.names, spans, strict=True)}
    )


def _until_all_are_served(
    weight_schedule: WeightSchedule, sizes: Sequence[int], world_size: int, lanes: int
) -> tuple[list[list[CountSpan]], int]:
    """Each source's spans, and the number of batches. None of those is empty."""
    spans: list[list[CountSpan]] = [[] for _ in sizes]
    left, batch = list(sizes), 0
    while any(left):
        entry = bisect_right(weight_schedule.steps, batch // world_size) - 1
        current = _side_by_side(_shares_of_unfinished(weight_schedule, entry, left), batch)
        quotas = [Quota((span,), lanes) for span in current]
        # These counts hold until a source gives its last sample, or the schedule's next entry begins.
        ends = [quota.batch_of(rest - 1) for quota, rest in zip(quotas, left, strict=True) if quota.limit is None]
        if entry + 1 < len(weight_schedule.steps):
            ends.append(weight_schedule.steps[entry + 1] * world_size - 1)
        last = min(ends)
        for place, quota in enumerate(quotas):
            left[place] -= quota.total(last)
            count = min(left[place], quota.count(last))
            left[place] -= count
            if last > batch:
                spans[place].append(current[place])
            spans[place].append(_whole(last, count))
        batch = last + 1
    return [[*one, _whole(batch, 0)] for one in spans], batch


def _shares_of_unfinished(weight_schedule: WeightSchedule, entry: int, left: Sequence[int]) -> Sequence[int]:
    """They add up to a sample at least. An entry of the schedule that has only finished sources is passed over."""
    for shares in weight_schedule.shares[entry:]:
        unfinished = [share if rest else 0 for share, rest in zip(shares, left, strict=True)]
        if sum(unfinished) >= ONE:
            return unfinished
        if any(unfinished):
            return apportioned(unfinished, ONE)
    name = next(name for name, rest in zip(weight_schedule.names, left, strict=True) if rest)
    raise ConfigError(f'until="once" cannot serve all of {name!r}: its count falls to 0 before that.')


def _side_by_side(shares: Sequence[int], batch: int) -> list[CountSpan]:
    spans, taken = [], 0
    for share in shares:
        low = taken % ONE if share % ONE else 0
        spans.append(CountSpan(batch, low, low + share))
        taken += share
    return spans


def _with_last_steps_spread(
    spans: list[list[CountSpan]], sizes: Sequence[int], steps: int, world_size: int, lanes: int
) -> list[list[CountSpan]]:
    quotas = [Quota(tuple(one), lanes) for one in spans]

    def left_at(step: int) -> list[int]:
        return [size - quota.total(step * world_size) for size, quota in zip(sizes, quotas, strict=True)]

    def leaves_too_few(step: int) -> bool:
        return sum(left_at(step)) < (steps - step) * world_size

    first_step = max(0, bisect_left(range(steps), True, key=leaves_too_few) - 1)
    start, batches = first_step * world_size, (steps - first_step) * world_size
    amounts = left_at(first_step)
    repeats = max(0, batches - sum(amounts))
    amounts[amounts.index(max(amounts))] += repeats

    spread, turn = [], 0  # the batches take turns at getting one sample more
    for one, amount in zip(spans, amounts, strict=True):
        each, extra = divmod(amount, batches)
        kept = [span for span in one if span.batch < start]
        for edge in sorted({0, turn, (turn + extra) % batches}):
            gets_extra = (edge - turn) % batches < extra
            kept.append(_whole(start + edge, each + gets_extra))
        spread.append([*kept, _whole(start + batches, 0)])
        turn = (turn + extra) % batches
    return spread


def _whole(batch: int, count: int) -> CountSpan:
    return CountSpan(batch, 0, count * ONE)
