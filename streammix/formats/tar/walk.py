"""Follow a tar's chain of headers through bytes that arrive in chunks."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from streammix.errors import ShardError
from streammix.formats.expanding import Damage
from streammix.formats.impostors import impostor
from streammix.formats.tar.headers import (
    EXTENDED,
    RECORD,
    Buffer,
    Header,
    OrdinaryHeaders,
    Run,
    decode_name,
    hop,
    is_dense,
    padded,
    parse_header,
    parse_pax,
    with_magic,
)
from streammix.settings import Limits
from streammix.storage.files import printable

_ZEROS = bytes(RECORD)
# tar fills its last block with zeros, after an end marker of two records. A block has 20 records, unless `tar -b`
# chose another number. Any number up to 128 is believed, and so is a larger round one if the zeros end with its block.
USUAL_PADDING = (128 + 2) * RECORD
_LARGE_BLOCKS = (200, 256, 500, 512, 1000, 1024, 2000, 2048, 4096, 8192)  # records
_REGULAR = b"07\0"
_UNREADABLE = {
    b"1": "is a hard link, which holds no data. Write the shard again with `tar --hard-dereference`",
    b"2": "is a symbolic link, which holds no data. Write the shard again with `tar --dereference`",
    b"S": "is a sparse member. Write the shard again without `--sparse`",
}


class Files(NamedTuple):
    """Regular files that lie whole in `data`."""

    data: Buffer
    base: int  # the shard offset of data[0]
    start: int  # the shard offset of the first file's first header
    run: Run


class Unreadable(NamedTuple):
    """A member whose data the tar does not hold plainly, such as a link."""

    name: bytes
    start: int
    end: int
    why: str


class Upcoming(NamedTuple):
    """The next file's header has arrived, but not all of its payload."""

    name: bytes


class ZeroedRange(Damage):
    """Zeros where members should be, as a download into a preallocated file leaves when it is killed."""


class Boundary:
    """An end marker lies between the last member and the next, as `cat a.tar b.tar` gives."""


Event = Files | Unreadable | Upcoming | Damage | Boundary


class Walker:
    """Turns a shard's bytes, from the start of some member on, into events. After damage it finds the next header."""

    def __init__(self, shown: str, offset: int, limits: Limits) -> None:
        self.wanted = RECORD  # more bytes before anything new can be said
        self.landmark = -1  # a header's offset, set from outside...
        self.landed = False  # ...and whether the chain led to it
        self.upcoming: bytes | None = None  # the name of the member whose payload is awaited
        self._shown = shown
        self._limits = limits
        self._base = offset  # in the shard, of the first held byte
        self._held: list[Buffer] = []  # bytes that have arrived, and are not yet walked over
        self._member_start = offset  # in the shard, of the next member's first header
        self._extended: dict[bytes, bytes] = {}  # what extended headers have said of the next member
        self._zeros = 0  # records of them since the last member
        self._lost = False  # there was damage, and no sound header since

    def feed(self, chunk: Buffer, skip: int = 0) -> Iterator[Event]:
        """`skip` bytes of the first chunk lie before the walk's start."""
        self._held.append(chunk)
        self._base -= skip
        self.wanted -= len(chunk) - skip
        if self.wanted > 0 and not skip:
            return
        data = chunk
        if len(self._held) > 1:
            data = b"".join(self._held)
        self._held = []
        self.upcoming = None
        self.wanted = 0

        # Take a run of ordinary members at once, then one record of any kind, and so on.
        at = skip
        largest = self._limits.member_bytes
        ordinary: OrdinaryHeaders | None = None  # made once the members have proved small
        while not self.wanted:
            is_between_members = not (self._extended or self._zeros or self._lost)
            if is_between_members:
                run = None
                if ordinary is None:
                    run = hop(data, at, largest)
                    if run and is_dense(run):
                        ordinary = OrdinaryHeaders(data, with_magic(data))
                if ordinary is not None:
                    run = ordinary.run_from(at, largest) or run
                if run:
                    landmark_payload = self.landmark + RECORD - self._base
                    self.landed = self.landed or landmark_payload in reversed(run.starts)
                    yield Files(data, self._base, self._member_start, run)
                    at = run.ends[-1]
                    self._member_start = self._base + at
            events: list[Event] = []
            at = self._step(data, at, events)
            yield from events
        self._base += at
        if at < len(data):
            self._held.append(data[at:])

    def pass_payload(self) -> list[Event]:
        """Go on after the `upcoming` member without the rest of its payload. The events tell its true size."""
        data = b"".join(self._held)  # from its header on
        header = parse_header(data[:RECORD])
        assert header is not None
        end = len(data) + self.wanted
        events = self._events_of(header, data, 0, int(self._extended.get(b"size", header.size)), end)
        self._held = []
        self._base += end
        self.upcoming = None
        self.wanted = RECORD
        return events

    def finish(self) -> Damage | None:
        """What is wrong with the shard ending here, if anything."""
        rest = b"".join(self._held)
        size = self._base + len(rest)
        if self._lost:
            return None
        if self._zeros and not any(rest):
            return self._zeroed_range(self._base)
        if self.upcoming is not None:
            return Damage(size, f"ends inside member {printable(decode_name(self.upcoming))} at byte {size:,}")
        if not self._base and not parse_header(rest):
            return _not_a_tar(rest)
        if rest or self._member_start < size:
            return Damage(size, f"ends inside a header at byte {size:,}")
        return Damage(size, f"ends without tar's end marker at byte {size:,}")

    def _step(self, data: Buffer, at: int, events: list[Event]) -> int:
        """Take the record at `at` in any dialect. Returns the next position, or sets `wanted`."""
        record = bytes(data[at : at + RECORD])
        offset = self._base + at
        if len(record) < RECORD:
            self.wanted = RECORD - len(record)
            return at
        if record == _ZEROS and self._member_start == offset - self._zeros * RECORD:
            return self._pass_zeros(data, at, events)

        header = parse_header(record)
        if header is None:
            if offset == 0:
                return self._lose(_not_a_tar(record), at + RECORD, events)
            return self._lose(Damage(offset, f"has a damaged header at byte {offset:,}"), at + RECORD, events)
        if self._zeros or self._lost:
            self._resume_at(header, at, events)
        self.landed = self.landed or offset == self.landmark
        if header.kind in EXTENDED:
            return self._extend(header, data, at, events)
        return self._member(header, data, at, events)

    def _pass_zeros(self, data: Buffer, at: int, events: list[Event]) -> int:
        """Pass the records of zeros from `at` on, up to a megabyte of them."""
        words_in_record = RECORD // 8
        records = min(2048, (len(data) - at) // RECORD)
        nonzero = np.frombuffer(data, np.uint64, records * words_in_record, at).nonzero()[0]
        if len(nonzero):
            records = int(nonzero[0]) // words_in_record
        self._zeros += records
        end = at + records * RECORD

        is_beyond_any_padding = self._zeros >= max(_LARGE_BLOCKS) + 2
        if is_beyond_any_padding:
            zeroed = self._zeroed_range(self._base + end)
            if zeroed:
                self._lose(zeroed, end, events)
        return end

    def _resume_at(self, header: Header, at: int, events: list[Event]) -> None:
        """A sound header follows zeros or damage. The zeros were either an end marker, or damage too."""
        offset = self._base + at
        damage: Damage | None = self._zeroed_range(offset)
        if self._zeros == 1:
            damage = Damage(offset - RECORD, f"has a zeroed header at byte {offset - RECORD:,}")
        if damage:
            self._lose(damage, at, events)

        may_lack_long_name = header.kind not in EXTENDED and (len(header.name) >= 100 or b"?" in header.name)
        if not self._lost:
            events.append(Boundary())
        elif may_lack_long_name:
            self._extended = {b"path": b""}  # a stand-in for a name that the damage took, so it belongs to no sample
        self._zeros = 0
        self._lost = False
        self._member_start = offset

    def _zeroed_range(self, end: int) -> ZeroedRange | None:
        """If the zeros that end here are more than an archive's padding."""
        size = self._zeros * RECORD
        if size <= USUAL_PADDING:
            return None
        if any(end % (records * RECORD) == 0 and self._zeros < records + 2 for records in _LARGE_BLOCKS):
            return None
        start = end - size
        return ZeroedRange(start, f"has zeros from byte {start:,} on, where members should be")

    def _lose(self, damage: Damage, to: int, events: list[Event]) -> int:
        """The chain is broken. Report that once, and look for a header from `to` on."""
        if not self._lost:
            events.append(damage)
        self._lost = True
        self._zeros = 0
        self._extended = {}
        self._member_start = self._base + to
        return to

    def _extend(self, header: Header, data: Buffer, at: int, events: list[Event]) -> int:
        """Take an extended header, which describes the member that follows."""
        offset = self._base + at
        end = at + RECORD + padded(header.size)
        self._refuse_over("header_bytes", header.size, "an extended header", offset)
        if end > len(data):
            self.wanted = end - len(data)
            return at
        payload = bytes(data[at + RECORD : at + RECORD + header.size])
        if header.kind == b"L":
            self._extended[b"path"] = payload
        elif header.kind != b"K":
            records = parse_pax(payload)
            if records is None or not _is_size(records.get(b"size", b"0")):
                return self._lose(Damage(offset, f"has a damaged pax header at byte {offset:,}"), end, events)
            self._extended.update({key: records[key] for key in (b"path", b"size") if key in records})
            if any(key.startswith(b"GNU.sparse.") for key in records):
                self._extended[b"sparse"] = records.get(b"GNU.sparse.name", b"")
        return end

    def _name_and_kind(self, header: Header) -> tuple[bytes, bytes]:
        """As the extended headers have amended them."""
        extended = self._extended
        name = (extended.get(b"sparse") or extended.get(b"path", header.name)).partition(b"\0")[0]
        if b"sparse" in extended:
            return name, b"S"
        return name, header.kind

    def _member(self, header: Header, data: Buffer, at: int, events: list[Event]) -> int:
        name, kind = self._name_and_kind(header)
        size = header.size
        if kind in _REGULAR:
            size = int(self._extended.get(b"size", size))
        if size > self._limits.member_bytes:
            self._refuse_over("member_bytes", size, f"member {printable(decode_name(name))}", self._base + at)
        end = at + RECORD + padded(size)
        if end > len(data):
            self.wanted = end - len(data)
            self.upcoming = name
            if kind in _REGULAR:
                events.append(Upcoming(name))
            return at
        events += self._events_of(header, data, at, size, end)
        return end

    def _events_of(self, header: Header, data: Buffer, at: int, size: int, end: int) -> list[Event]:
        """Finish the member whose header lies at `at`."""
        name, kind = self._name_and_kind(header)
        events: list[Event] = []
        if kind in _REGULAR:
            run = Run(name + b"\0", [at + RECORD], [at + RECORD + size], [end])
            events.append(Files(data, self._base, self._member_start, run))
        elif kind in _UNREADABLE:
            events.append(Unreadable(name, self._member_start, self._base + end, _UNREADABLE[kind]))
        self._extended = {}
        self._member_start = self._base + end
        return events

    def _refuse_over(self, limit: str, size: int, what: str, offset: int) -> None:
        most = getattr(self._limits, limit)
        if size > most:
            raise ShardError(
                f"{self._shown} has {what} of {size:,} bytes at byte {offset:,}, over the limit of {most:,}. "
                f"If that is right, raise Limits({limit}=...)."
            )


def _is_size(digits: bytes) -> bool:
    return digits.isdigit() and len(digits) <= 30


def _not_a_tar(head: bytes) -> Damage:
    return impostor(head, "a tar") or Damage(0, "is not a tar, or has a damaged header at byte 0")
