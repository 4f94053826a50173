"""Group a tar's members into samples, by webdataset's rules.

The members `a17.jpg`, `a17.cls` and `a18.jpg` have the *keys* a17, a17 and a18, and the *suffixes* jpg, cls and jpg.
Neighbours with one key are a sample, whose fields are their suffixes in lower case.
"""

import re
import sys
from collections.abc import Callable, Iterable
from itertools import islice
from typing import Any

from streammix.errors import ShardError
from streammix.formats.expanding import Damage
from streammix.formats.protocol import Parsed, Problem, Sample
from streammix.formats.tar.headers import Buffer, decode_name
from streammix.formats.tar.walk import Boundary, Event, Files, Unreadable, Upcoming, Walker, ZeroedRange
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
        self._elsewhere = elsewhere
        self._fields: dict[str, str] = {}  # by suffix
        self._key: str | None = None  # of the open sample, which is the last entry
        self._usual: set[str] = set()  # the fields of sound samples
        self._seen: dict[str, tuple[str, ...]] = {}  # by key, its fields
        # By their places in `parsed`:
        self._doubted: set[int] = set()  # samples next to damage
        self._flaws: dict[int, str] = {}  # samples with a bad member, and the message
        self._boundaries: set[int] = set()  # the first entries of archives that were appended

    @property
    def finished(self) -> int:
        """How many entries can no longer grow."""
        if self._key is None:
            return len(self.parsed.entries)
        return len(self.parsed.entries) - 1

    def feed(self, chunk: Buffer, skip: int = 0) -> None:
        self._note(self.walker.feed(chunk, skip))

    def pass_payload(self) -> None:
        """Go on without the rest of the walker's `upcoming` member. Its field is cut short."""
        self._note(self.walker.pass_payload())

    def _note(self, events: Iterable[Event]) -> None:
        for event in events:
            if isinstance(event, Files):
                self._add(event)
            elif isinstance(event, Upcoming):
                if _key_of(event.name) not in ("", self._key):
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
        damage = self.walker.finish()
        if damage:
            self.damaged(damage)
        self.close()

    def close(self) -> None:
        """A sample ends here."""
        self._key = None

    def damaged(self, damage: Damage) -> None:
        """Add a problem, and drop or doubt the samples around it."""
        entries = self.parsed.entries
        count = len(entries)
        if self._key is not None:
            cut_member = self.walker.upcoming
            if cut_member and _key_of(cut_member) == self._key:
                entries[-1] = None
            elif isinstance(damage, ZeroedRange) and self._ends_in_zero(entries[-1]):
                entries[-1] = None  # the zeros may have begun within it
            self._doubted.add(count - 1)  # the open sample may have lost its end
        # The next member may have lost its long name, and the next sample its start.
        self._doubted |= {count + 1, count + 2}
        self._key = None
        problem = Problem(f"{self._shown} {damage.what}. {damage.remedy}")
        self._append(problem, damage.offset, damage.offset + 1)

    def take(self, last: bool = False) -> Parsed:
        """Remove the finished entries and return them. `last` says that no other call follows."""
        count = self.finished
        entries, starts, ends = self.parsed
        taken = Parsed(entries[:count], starts[:count], ends[:count])
        for column in self.parsed:
            del column[:count]
        for place, text in self._flaws.items():
            if place < count:
                taken.entries[place] = Problem(text)
        self._settle_doubts(taken.entries)
        self._check_order(taken, last)
        self._flaws = {place - count: text for place, text in self._flaws.items() if place >= count}
        self._doubted = {place - count for place in self._doubted if place >= count}
        self._boundaries = {place - count for place in self._boundaries if place >= count}
        if count:
            self._entered = False
        return taken

    def _ends_in_zero(self, sample: Any) -> bool:
        return self._last_byte(next(reversed(sample.values()))) == b"\0"

    def _last_byte(self, member: Any) -> bytes:
        return bytes(member[-1:])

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
        added = first
        if last > first and self._add_alike(files, keys, suffixes, first, last, width):
            added = last
        self._add_each(files, keys, suffixes, slice(added, None))

    def _add_alike(self, files: Files, keys: list[str], suffixes: list[str], first: int, last: int, width: int) -> bool:
        """The hot path: samples of `width` members each, built field by field. False if they are not like that."""
        data, base, _, run = files
        heads = keys[first:last:width]
        url = self._url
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
        """Add these members one by one, whatever they are like."""
        data, base, start, run = files
        if part.start:
            start = base + run.ends[part.start - 1]
        entries, starts, ends = self.parsed
        url = self._url
        fields = self._fields
        current = self._key
        sample: Any = None
        if current is not None:
            sample = entries[-1]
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
        key = _key_of(member.name)
        if key:
            if key != self._key:
                self._append({"__key__": key}, member.start, member.end)
            self._key = key
            self.parsed.ends[-1] = member.end
            self._flaw(decode_name(member.name), member.start, member.why)

    def _flaw(self, name: str, offset: int, why: str) -> None:
        text = f"{self._shown}: member {printable(name)} at byte {offset:,} {why}"
        self._flaws.setdefault(len(self.parsed.entries) - 1, text)

    def _settle_doubts(self, entries: list[Sample | Problem | None]) -> None:
        """Keep a sample next to damage only if it has every field that sound ones have."""
        first_whole = 1 if self._entered else 0
        undoubted = (entries[at] for at in reversed(range(first_whole, len(entries))) if at not in self._doubted)
        latest_sound = list(islice((entry for entry in undoubted if type(entry) is dict), _COMPARED))
        if latest_sound:
            self._usual = set().union(*latest_sound)

        for place in self._doubted:
            if place >= len(entries):
                continue
            entry = entries[place]
            if type(entry) is not dict:
                continue
            if not self._usual:
                self._usual = set().union(*self._elsewhere()[:_COMPARED])
            has_every_field = self._usual and self._usual <= entry.keys()
            if not has_every_field:
                entries[place] = None

    def _check_order(self, taken: Parsed, final: bool) -> None:
        """Refuse a shard in which a key comes back with other fields: its members are not sorted."""
        seen = self._seen
        boundaries = self._boundaries
        most = self._remember
        if not most:
            return
        # If no more keys need to be remembered, sets tell quickly that none comes back.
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
            key = entry["__key__"]
            fields = tuple(entry)
            if key in seen and set(seen[key]).intersection(fields).issubset(_BUILT_IN):
                raise ShardError(
                    f"{self._shown} is not sorted by sample: key {printable(key)} comes back at byte "
                    f"{taken.starts[place]:,} with other fields, so its samples would be read in halves. Write it "
                    "again with `streammix shard`, or with `tar --sort=name`."
                )
            if len(seen) < most:
                if fields != last:  # equal tuples are shared, to save memory
                    last = fields
                seen[key] = last


def _key_of(name: bytes) -> str:
    keys, _ = split_names(name + b"\0")
    return keys[0]


def split_names(names: bytes) -> tuple[list[str], list[str]]:
    """The keys and the suffixes. Where each name has one dot, and that in a plain base name, a split is enough."""
    marks = names.translate(None, _NOT_MARKS)  # only the dots, slashes and NULs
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
    heads = keys[first:last:width]
    unique = set(heads)
    pattern = suffixes[first : first + width]
    fields = [sys.intern(suffix.lower()) for suffix in pattern]
    sound = (
        len(unique) == len(heads)  # no key comes back
        and unique.isdisjoint({"", *others})
        and len({*_BUILT_IN, *fields}) == width + len(_BUILT_IN)  # no field occurs twice
        and suffixes[first:last] == pattern * len(heads)
        and all(keys[at:last:width] == heads for at in range(first + 1, first + width))
    )
    if sound:
        return fields
    return None
