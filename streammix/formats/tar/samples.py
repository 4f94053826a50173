"""Group a tar's members into samples, by webdataset's rules."""

import re
import sys
from collections.abc import Callable
from itertools import islice
from typing import Any

from streammix.errors import ShardError
from streammix.formats.expanding import Damage
from streammix.formats.protocol import Parsed, Problem
from streammix.formats.protocol import Sample as Sample
from streammix.formats.tar.headers import Buffer, decode_name
from streammix.formats.tar.walk import Boundary, Files, Unreadable, Upcoming, Walker, ZeroedRange
from streammix.settings import Limits
from streammix.storage.files import printable

# A key is the path up to the first dot of the base name. Names without a field, hidden files and `__meta__` give "".
_NAME = re.compile(r"(?!__[^/\0]*__[/\0])((?:[^/\0]*+/)*+[^./\0]++)\.([^/\0]*+)\0|[^\0]*+\0")
_NOT_MARKS = bytes(set(range(256)) - set(b"./\0"))
_BUILT_IN = ("__key__", "__url__")
_COMPARED = 8  # sound samples, whose fields one next to damage must have


class SampleParser:
    """Feed it a shard's bytes in chunks of any size, and `take` the finished samples.

    A field that lies within a chunk that is a memoryview is a view too.

    Args:
        offset: where in the shard the first member starts.
        entered: that member may be in the middle of a sample.
        remember: how many keys to keep, to notice one that comes back.
        elsewhere: gives sound samples of the shard, should there be damage and none at hand to compare with.
    """

    def __init__(
        self,
        url: str,
        limits: Limits,
        *,
        offset: int = 0,
        entered: bool = False,
        remember: int = sys.maxsize,
        elsewhere: Callable[[], list[Sample]] = list,
    ) -> None:
        self.parsed = Parsed([], [], [])
        self._url = url
        self._shown = printable(url)
        self.walker = Walker(self._shown, offset, limits)
        self._entered = entered
        self._remember = remember
        self._fields: dict[str, str] = {}
        self._key: str | None = None  # of the open sample, which is the last entry
        self._doubted: set[int] = set()
        self._usual: set[str] = set()
        self._elsewhere = elsewhere
        self._flaws: dict[int, str] = {}
        self._boundaries: set[int] = set()
        self._seen: dict[str, tuple[str, ...]] = {}

    @property
    def finished(self) -> int:
        """How many entries can no longer grow."""
        return len(self.parsed.entries) - (self._key is not None)

    def feed(self, chunk: Buffer, skip: int = 0) -> None:
        for event in self.walker.feed(chunk, skip):
            if isinstance(event, Files):
                self._add(event)
            elif isinstance(event, Upcoming):
                if split_names(event.name + b"\0")[0][0] not in ("", self._key):
                    self._key = None
            elif isinstance(event, Unreadable):
                self._add_unreadable(event)
            elif isinstance(event, Boundary):
                self._key = None
                self._boundaries.add(len(self.parsed.entries))
            else:
                self.damaged(event)

    def finish(self) -> None:
        """The shard ends here."""
        if damage := self.walker.finish():
            self.damaged(damage)
        self.close()

    def close(self) -> None:
        """A sample ends here."""
        self._key = None

    def damaged(self, damage: Damage) -> None:
        count, cut = len(self.parsed.entries), self.walker.upcoming
        if cut and self._key is not None and split_names(cut + b"\0")[0][0] == self._key:
            self.parsed.entries[-1] = None
        if isinstance(damage, ZeroedRange) and self._key is not None and _ends_in_zero(self.parsed.entries[-1]):
            self.parsed.entries[-1] = None  # the zeros may have begun within it
        # The open sample may have lost its end, the next member its long name, and the next sample its start.
        self._doubted |= {count + 1, count + 2} | ({count - 1} if self._key is not None else set())
        self._key = None
        problem = Problem(f"{self._shown} {damage.what}. {damage.remedy}")
        self._append(problem, damage.offset, damage.offset + 1)

    def take(self, last: bool = False) -> Parsed:
        """Remove the finished entries and return them. `last` says that no other call follows."""
        count = self.finished
        taken = Parsed(*(column[:count] for column in self.parsed))  # type: ignore[arg-type]
        for column in self.parsed:
            del column[:count]
        for place in self._flaws.keys() & range(count) if self._flaws else ():
            taken.entries[place] = Problem(self._flaws[place])
        self._settle_doubts(taken.entries)
        self._check_order(taken, last)
        self._flaws = {place - count: text for place, text in self._flaws.items() if place >= count}
        self._doubted = {place - count for place in self._doubted if place >= count}
        self._boundaries = {place - count for place in self._boundaries if place >= count}
        self._entered = self._entered and not count
        return taken

    def _append(self, entry: Sample | Problem, start: int, end: int) -> None:
        self.parsed.entries.append(entry)
        self.parsed.starts.append(start)
        self.parsed.ends.append(end)

    def _add(self, files: Files) -> None:
        keys, suffixes = split_names(files.run.names)
        # Nearly always, the samples between a run's first and last all have the same fields.
        first = next_key(keys, 0)
        width = max(1, next_key(keys, first) - first)
        last = max(first, len(keys) - 1 - (len(keys) - 1 - first) % width)
        self._add_each(files, keys, suffixes, slice(0, first))
        alike = last > first and self._add_alike(files, keys, suffixes, first, last, width)
        self._add_each(files, keys, suffixes, slice(last if alike else first, None))

    def _add_alike(self, files: Files, keys: list[str], suffixes: list[str], first: int, last: int, width: int) -> bool:
        """The hot path: samples of `width` members each, built field by field. False if they are not like that."""
        data, base, _, run = files
        heads, url = keys[first:last:width], self._url
        fields = alike_fields(keys, suffixes, first, last, width, {self._key or ""})
        if fields is None:
            return False
        samples: list[Sample] = [{"__key__": key, "__url__": url} for key in heads]
        for at, field in enumerate(fields, first):
            for sample, start, stop in zip(samples, run.starts[at:last:width], run.stops[at:last:width], strict=True):
                sample[field] = data[start:stop]
        edges = [base + end for end in run.ends[first - 1 : last : width]]
        self.parsed.entries.extend(samples)
        self.parsed.starts.extend(edges[:-1])
        self.parsed.ends.extend(edges[1:])
        self._key = heads[-1]
        return True

    def _add_each(self, files: Files, keys: list[str], suffixes: list[str], part: slice) -> None:
        data, base, start, run = files
        start = base + run.ends[part.start - 1] if part.start else start
        entries, starts, ends = self.parsed
        url, fields, current = self._url, self._fields, self._key
        sample: Any = entries[-1] if current is not None else None
        members = zip(keys[part], suffixes[part], run.starts[part], run.stops[part], run.ends[part], strict=True)
        for key, suffix, at, stop, end in members:
            end += base
            if key:
                field = fields.get(suffix) or self._field(suffix)
                if key != current:
                    current = key
                    sample = {"__key__": key, "__url__": url}
                    entries.append(sample)
                    starts.append(start)
                    ends.append(end)
                else:
                    ends[-1] = end
                if field in sample:
                    self._flaw(f"{key}.{suffix}", start, "occurs twice in its sample. Write the shard with one of them")
                else:
                    sample[field] = data[at:stop]
            start = end
        self._key = current

    def _field(self, suffix: str) -> str:
        if len(self._fields) > 1000:  # names with a dot before their number make every suffix a new one
            self._fields.clear()
        return self._fields.setdefault(suffix, sys.intern(suffix.lower()))

    def _add_unreadable(self, member: Unreadable) -> None:
        [key], _ = split_names(member.name + b"\0")
        if key:
            if key != self._key:
                self._append({"__key__": key}, member.start, member.end)
            self._key, self.parsed.ends[-1] = key, member.end
            self._flaw(decode_name(member.name), member.start, member.why)

    def _flaw(self, name: str, offset: int, why: str) -> None:
        text = f"{self._shown}: member {printable(name)} at byte {offset:,} {why}"
        self._flaws.setdefault(len(self.parsed.entries) - 1, text)

    def _settle_doubts(self, entries: list[Sample | Problem | None]) -> None:
        """Keep a sample next to damage only if it has every field that sound ones have."""
        undoubted = (entries[at] for at in reversed(range(self._entered, len(entries))) if at not in self._doubted)
        self._usual = set().union(*islice((one for one in undoubted if type(one) is dict), _COMPARED)) or self._usual
        for place in self._doubted:
            if place < len(entries) and type(entry := entries[place]) is dict:
                self._usual = self._usual or set().union(*self._elsewhere()[:_COMPARED])
                entries[place] = entry if self._usual and self._usual <= entry.keys() else None

    def _check_order(self, taken: Parsed, final: bool) -> None:
        seen, boundaries, most = self._seen, self._boundaries, self._remember
        if not most:
            return
        if not boundaries and (final or len(seen) >= most):
            keys = [entry["__key__"] for entry in taken.entries if type(entry) is dict]
            if len(set(keys)) == len(keys) and seen.keys().isdisjoint(keys):
                return
        last: tuple[str, ...] = ()
        for place, entry in enumerate(taken.entries):
            if place in boundaries:
                seen.clear()
            if type(entry) is not dict:
                continue
            key, fields = entry["__key__"], tuple(entry)
            if key in seen and set(seen[key]).intersection(fields).issubset(_BUILT_IN):
                raise ShardError(
                    f"{self._shown} is not sorted by sample: key {printable(key)} comes back at byte "
                    f"{taken.starts[place]:,} with other fields, so its samples would be read in halves. Write it "
                    "again with `streammix shard`, or with `tar --sort=name`."
                )
            if len(seen) < most:
                seen[key] = last = last if fields == last else fields


def _ends_in_zero(sample: Any) -> bool:
    last_member = next(reversed(sample.values()))
    return bool(last_member[-1:] == b"\0")


def split_names(names: bytes) -> tuple[list[str], list[str]]:
    """The keys and the suffixes. Where each name has one dot, and that in a plain base name, a split is enough."""
    marks = names.translate(None, _NOT_MARKS)
    plain = marks.count(b".") == marks.count(b".\0") == marks.count(0)
    if plain and not any(odd in b"\0" + names for odd in (b"\0.", b"/.", b"\0__")):
        parts = decode_name(names).replace(".", "\0").split("\0")
        return parts[:-1:2], parts[1::2]
    pairs = _NAME.findall(decode_name(names))
    return [key for key, _ in pairs], [suffix for _, suffix in pairs]


def next_key(keys: list[str], at: int) -> int:
    """The first member after `at` that has another key, or the end."""
    return next((later for later in range(at + 1, len(keys)) if keys[later] != keys[at]), len(keys))


def alike_fields(
    keys: list[str], suffixes: list[str], first: int, last: int, width: int, others: set[str]
) -> list[str] | None:
    """The fields, if these members are sound samples that all have the same, and keys of their own."""
    heads, pattern = keys[first:last:width], suffixes[first : first + width]
    fields, unique = [sys.intern(suffix.lower()) for suffix in pattern], set(heads)
    sound = (
        len(unique) == len(heads)
        and unique.isdisjoint({"", *others})
        and len({*_BUILT_IN, *fields}) == width + len(_BUILT_IN)
        and suffixes[first:last] == pattern * len(heads)
        and all(keys[at:last:width] == heads for at in range(first + 1, first + width))
    )
    return fields if sound else None
