"""Counts, weights and schedules, checked and brought into one form."""

import sys
from bisect import bisect_right
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from difflib import get_close_matches
from numbers import Real
from typing import Any, NamedTuple, Self, cast

import msgspec

from streammix.errors import ConfigError
from streammix.hashing import digest
from streammix.mixing.quota import ONE, CountSpan, Quota, spans_from
from streammix.settings import whole_number

Amounts = Mapping[str, float] | Sequence[float]

_LARGEST_BATCH = 10_000_000


@dataclass(frozen=True)
class Schedule:
    """Counts or weights that change at given steps. A source left out of an entry gets 0.

    A step is one batch on every rank, or under `global_batch_size` one optimizer step. Steps count on across epochs
    and resumes. With `ramp`, weights move linearly from each entry to the next.

    >>> warm_up = Schedule({0: {"web": 126}, 1000: {"web": 84, "books": 42}})
    """

    entries: Mapping[int, Amounts]
    ramp: bool = False

    def __post_init__(self) -> None:
        if not isinstance(self.ramp, bool):
            raise ConfigError(f"ramp must be True or False, but is {self.ramp!r}.")
        if not isinstance(self.entries, Mapping):
            raise ConfigError(f"A Schedule takes a dict of step to counts, but got {self.entries!r}.")
        entries = {whole_number("A Schedule's step", step, 0): amounts for step, amounts in self.entries.items()}
        if 0 not in entries:
            raise ConfigError(f"A Schedule must begin at step 0, but has the steps {sorted(entries)}. Add an entry.")
        object.__setattr__(self, "entries", dict(sorted(entries.items())))


class Terms(NamedTuple):
    """In which a mix's amounts are given."""

    what: str = "count"  # or "weight"
    size: int | None = None  # what they are shares of, or must add up to


class WeightSchedule(msgspec.Struct, frozen=True, omit_defaults=True):
    """From each of `steps` on, each source's share of a batch, in multiples of 1 / ONE."""

    names: tuple[str, ...]
    steps: tuple[int, ...]
    shares: tuple[tuple[int, ...], ...]
    ramp: bool = False
    has_counts: bool = False  # and not weights
    amounts: tuple[str, ...] = ()  # by source, a digest of its counts or weights as they were given

    @classmethod
    def of(
        cls,
        names: Sequence[str],
        counts: Amounts | Schedule | None,
        weights: Amounts | Schedule | None = None,
        batch_size: int | None = None,
    ) -> Self:
        """From the public arguments."""
        given, what = (weights, "weight") if counts is None else (counts, "count")
        if given is None or (counts is not None and weights is not None):
            raise ConfigError("Give either counts, or weights with batch_size.")
        if counts is None and batch_size is None:
            raise ConfigError("weights need batch_size=, the samples in one rank's batch.")
        size = None if batch_size is None else whole_number("batch_size", batch_size, 1)
        ramp = isinstance(given, Schedule) and given.ramp
        if isinstance(given, Schedule):
            entries = [(step, one, f" at step {step}") for step, one in given.entries.items()]
        else:
            entries = [(0, given, "")]
        if ramp and counts is not None:
            raise ConfigError("ramp=True makes shares that are not whole. Pass the Schedule as weights=.")
        steps = tuple(step for step, _, _ in entries)
        table = [_checked(names, one, what, where) for _, one, where in entries]
        shares = tuple(_shares(row, what, size, where) for row, (_, _, where) in zip(table, entries, strict=True))
        amounts = tuple(digest(what, ramp, _turning_points(steps, column)) for column in zip(*table, strict=True))
        return cls(tuple(names), steps, shares, ramp, counts is not None, amounts)

    def at(self, step: int) -> tuple[int, ...]:
        number = max(0, bisect_right(self.steps, step) - 1)
        if not self.ramp or number + 1 == len(self.steps):
            return self.shares[number]
        gone = step - self.steps[number]
        left = self.steps[number + 1] - step
        before, after = self.shares[number : number + 2]
        return apportioned([one * left + other * gone for one, other in zip(before, after, strict=True)], sum(before))

    def spans(self, name: str, step: int, batch: int, world_size: int) -> tuple[CountSpan, ...]:
        """A source's spans from now on, where `step` begins with `batch`."""
        place = self.names.index(name)
        spans = []
        for number in range(bisect_right(self.steps, step) - 1, len(self.steps)):
            shares = self.shares[number]
            low = sum(shares[:place]) % ONE if shares[place] % ONE else 0
            spans.append(CountSpan(batch + max(0, self.steps[number] - step) * world_size, low, low + shares[place]))
        return spans_from(tuple(spans), batch)

    def largest_share(self, name: str) -> float:
        place = self.names.index(name)
        return max(shares[place] for shares in self.shares) / ONE

    def epoch_length(self, samples: Mapping[str, int], world_size: int, until: str, lanes: int = 1) -> int:
        """The steps that one pass over the longest or shortest source takes at the first entry's shares.

        Under "once", the steps after which every source has served all its samples.
        """
        if until != "once":
            lengths = [
                # A share that is not whole may have been rounded up by one unit.
                samples[name] * ONE // (max(1, share - bool(share % ONE)) * world_size)
                for name, share in zip(self.names, self.shares[0], strict=True)
                if share
            ]
            if until == "longest":
                return max(1, *lengths)
            return max(1, min(lengths))
        last = 0
        for name in filter(self.largest_share, self.names):
            quota = Quota(self.spans(name, 0, 0, world_size), lanes)
            if quota.limit is not None and quota.limit < samples[name]:
                raise ConfigError(f'until="once" cannot serve all of {name!r}: its count falls to 0 before that.')
            last = max(last, quota.batch_of(samples[name] - 1))
        return last // world_size + 1


def shares_of(names: Sequence[str], amounts: object, what: str, size: int | None, where: str = "") -> tuple[int, ...]:
    """From a user's counts or weights. `where` names a Schedule's entry, which may leave sources out."""
    return _shares(_checked(names, amounts, what, where), what, size, where)


def _checked(names: Sequence[str], amounts: object, what: str, where: str) -> list[float]:
    listed = _in_order(names, amounts, what, where)
    return [_amount(what, name, amount, where) for name, amount in zip(names, listed, strict=True)]


def _turning_points(steps: Sequence[int], amounts: Sequence[float]) -> list[tuple[int, float]]:
    """One source's entries of a schedule, without those that are there only for the other sources."""
    return [
        (step, amounts[place]) for place, step in enumerate(steps) if place == 0 or amounts[place] != amounts[place - 1]
    ]


def _shares(amounts: Sequence[float], what: str, size: int | None, where: str) -> tuple[int, ...]:
    ratios = [amount.as_integer_ratio() for amount in amounts]
    scale = max(below for _, below in ratios)  # they are powers of two
    exact = [above * scale // below for above, below in ratios]
    total = sum(exact)
    if not total:
        raise ConfigError(f"Every {what}{where} is 0, so a batch would be empty. Raise at least one.")
    if what == "count" and size not in (None, total):
        raise ConfigError(f"The counts{where} add up to {total}, but batch_size is {size}. Leave it out.")
    if (size or total) > _LARGEST_BATCH:
        raise ConfigError(f"A batch holds at most {_LARGEST_BATCH:,} samples, not {size or total}.")
    return apportioned(exact, (size or total) * ONE)


def _in_order(names: Sequence[str], amounts: object, what: str, where: str) -> list[object]:
    if isinstance(amounts, Mapping):
        for name in amounts.keys() - set(names):
            near = get_close_matches(str(name), names, 1)
            fix = f"Did you mean {near[0]!r}?" if near else f"The sources are {list(names)}."
            raise ConfigError(f"There is a {what}{where} for {name!r}, but no source of that name. {fix}")
        missing = [name for name in names if name not in amounts]
        if missing and not where:
            raise ConfigError(f"The source {missing[0]!r} has no {what}. Give it one; 0 is allowed.")
        return [amounts.get(name, 0) for name in names]
    if isinstance(amounts, str) or not hasattr(amounts, "__iter__"):
        raise ConfigError(f"The {what}s{where} must be a dict by source name or a list, but are {amounts!r}.")
    listed = list(amounts)
    if len(listed) != len(names):
        raise ConfigError(f"There are {len(names)} sources but {len(listed)} {what}s{where}. Give one for each.")
    return listed


def _amount(what: str, name: str, amount: Any, where: str) -> float:
    if what == "weight" and type(amount) in (int, float) and 0 <= amount < 1e300:
        return float(amount)
    label = f"The {what} of {name!r}{where}"
    if getattr(amount, "shape", None) == ():  # a tensor's element
        amount = amount.item()
    if what == "count":
        if isinstance(amount, float) and not amount.is_integer():
            raise ConfigError(f"{label} is {amount}. For shares that are not whole, use weights= with batch_size=.")
        return whole_number(label, int(amount) if isinstance(amount, float) else amount, 0)
    if isinstance(amount, bool) or not isinstance(amount, Real) or not 0 <= cast(float, amount) <= sys.float_info.max:
        raise ConfigError(f"{label} must be a finite number, 0 or more, but is {amount!r}.")
    return float(amount)


def apportioned(amounts: list[int], total: int) -> tuple[int, ...]:
    """By largest remainder, which keeps the sum, and keeps a share whole that floats have left a hair short of it."""
    whole = sum(amounts)
    rounded = [amount * total // whole for amount in amounts]
    remainders = [amount * total % whole for amount in amounts]
    for place in sorted(range(len(amounts)), key=remainders.__getitem__, reverse=True)[: total - sum(rounded)]:
        rounded[place] += 1
    return tuple(rounded)
