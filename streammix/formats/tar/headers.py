"""Read tar headers: one at a time in any dialect, or a whole buffer's ordinary ones at once.

The fields of a header that matter here, by their bytes:

    0 to 100     the name            156          the kind: "0" a file, "x" a pax header, "L" a long name
    124 to 136   the size, in octal  257 to 262   "ustar", the *magic*
    148 to 156   the checksum        345 to 500   a prefix of the name

The checksum is the sum of the header's bytes, with its own field taken as 8 spaces.

There are three readers. `parse_header` takes any header. `hop` and `OrdinaryHeaders` take only ordinary members, and
are where a tar's speed comes from: one regular expression for each large member, or a few NumPy calls for thousands of
small ones. Whatever they do not accept is left to `parse_header`.
"""

import re
import sys
from functools import lru_cache
from typing import NamedTuple
from zlib import adler32

import numpy as np
from numpy.typing import NDArray

Buffer = bytes | memoryview
_Offsets = NDArray[np.int64]

RECORD = 512
EXTENDED = b"xXLK"  # kinds that describe the member that follows
_WITHOUT_DATA = b"123456"
_SEARCHED_AT_ONCE = 256 * RECORD
_DENSE_MEMBERS = 8  # so many within...
_DENSE_BYTES = 64 << 10  # ...so many bytes are quicker with NumPy
# It captures the size and the checksum. The kind is filled in.
_HEADER = rb".{124}([0-7]{11})[ \0].{12}([0-7]{6}[ \0].)%b.{100}ustar.{83}\0.{166}"
# Perhaps a pax header that holds only a time, and then a file's header, whose name is captured first.
_ORDINARY = re.compile(rb"(?:%b(\d\d) mtime=.{503})?(?=([^\0]{0,100}))%b" % (_HEADER % b"x", _HEADER % b"0"), re.DOTALL)
_MAGIC = int.from_bytes(b"usta", "little")
_MTIME = int.from_bytes(b" mtime=\0", "little")
# The 11 digits of the size and the 6 of the checksum. Times `_PLACE_VALUES`, they give those two numbers.
_DIGIT_COLUMNS = np.r_[124:135, 148:154]
_PLACE_VALUES = np.zeros((17, 2), np.int64)
_PLACE_VALUES[:11, 0] = 8 ** np.arange(10, -1, -1)
_PLACE_VALUES[11:, 1] = 8 ** np.arange(5, -1, -1)


class Header(NamedTuple):
    name: bytes
    size: int
    kind: bytes
    ustar: bool


class MemberBounds(NamedTuple):
    start: int  # of its header
    end: int  # of its padded payload


def padded(size: int) -> int:
    return -(-size // RECORD) * RECORD


def decode_name(name: bytes) -> str:
    return name.decode("utf-8", "surrogateescape")


def _number(field: bytes) -> int:
    """-1 if the field holds none."""
    if field[0] == 0x80:  # GNU's base 256, for sizes from 8 GiB
        return int.from_bytes(field[1:])
    digits = field.partition(b"\0")[0].strip()
    if digits.strip(b"01234567"):
        return -1
    return int(digits or b"0", 8)


def parse_header(record: bytes) -> Header | None:
    """None unless `record` is a whole header with a sound checksum."""
    if len(record) < RECORD:
        return None
    checksum = _number(record[148:156])
    if checksum <= 0:
        return None
    summed = record[:148] + b"        " + record[156:RECORD]
    # Adler-32 gives the sum quickly, up to 65,520. Some old writers summed signed bytes.
    if (
        checksum != (adler32(summed) & 0xFFFF) - 1
        and checksum != sum(summed)
        and checksum != sum(memoryview(summed).cast("b"))
    ):
        return None
    size = _number(record[124:136])
    if size < 0:
        return None
    kind = record[156:157]
    if kind in _WITHOUT_DATA:
        size = 0
    name = record[:100].partition(b"\0")[0]
    if record[345] and record[257:263] == b"ustar\0":
        name = record[345:500].partition(b"\0")[0] + b"/" + name
    return Header(name, size, kind, ustar=record[257:262] == b"ustar")


def parse_pax(payload: bytes) -> dict[bytes, bytes] | None:
    """The values in a pax header, or None if they are garbled. Each is a line of "LENGTH KEY=VALUE"."""
    records = {}
    payload = payload.rstrip(b"\0")
    at = 0
    while at < len(payload):
        digits = payload[at : at + 20].partition(b" ")[0]
        if not digits.isdigit():
            return None
        end = at + int(digits)
        key, equals, value = payload[at + len(digits) + 1 : end].partition(b"=")
        if not equals or end > len(payload) or not value.endswith(b"\n"):
            return None
        records[key] = value[:-1]
        at = end
    return records


def with_magic(data: Buffer) -> NDArray[np.intp]:
    """The numbers of the records that carry the ustar magic."""
    if len(data) < RECORD:
        return np.zeros(0, np.intp)
    words = np.ndarray(len(data) // RECORD, "<u4", data, offset=257, strides=(RECORD,))  # one of each record, uncopied
    return np.nonzero(words == _MAGIC)[0]


def first_member(data: Buffer, start: int = 0) -> MemberBounds | None:
    """The first member whose header lies at or after `start`, judging by the bytes alone."""
    for low in range(padded(start), len(data), _SEARCHED_AT_ONCE):
        for number in with_magic(memoryview(data)[low : low + _SEARCHED_AT_ONCE]):
            at = low + int(number) * RECORD
            if data[at + 156] in EXTENDED:
                continue
            header = parse_header(bytes(data[at : at + RECORD]))
            if header and header.ustar:
                return MemberBounds(at, at + RECORD + padded(header.size))
    return None


class Run(NamedTuple):
    """Regular files that follow one another. Positions are within the buffer."""

    names: bytes  # each ends in NUL
    starts: list[int]  # of the payloads
    stops: list[int]
    ends: list[int]  # with padding


@lru_cache(4096)
def _adler(checksum: bytes) -> int:
    """The low half of the Adler-32 of a header with this checksum field: one more than the sum of its bytes."""
    return int(checksum[:6], 8) - 8 * ord(" ") + sum(checksum) + 1


def hop(data: Buffer, at: int, largest: int) -> Run | None:
    """The run of ordinary members from `at` on, header by header. It stops early if they are small: see `is_dense`.

    Ordinary are whole regular files with short names, and pax headers that hold only a time, as webdataset writes.
    """
    names: list[bytes] = []
    starts: list[int] = []
    stops: list[int] = []
    ends: list[int] = []
    first = at
    view = memoryview(data)
    # This runs for every member, so `padded` and RECORD are written out.
    while match := _ORDINARY.match(view, at):
        pax_size, pax_checksum, length, name, digits, checksum = match.groups()
        if (
            length
            and (  # there is a pax header, which must be sound and hold nothing but the time
                int(length) != int(pax_size, 8) or adler32(view[at : at + 512]) & 0xFFFF != _adler(pax_checksum)
            )
        ):
            break
        start = match.end()
        size = int(digits, 8)
        at = start + (size + 511 & -512)
        if at > len(view) or size > largest or adler32(view[start - 512 : start]) & 0xFFFF != _adler(checksum):
            break
        names.append(name)
        starts.append(start)
        stops.append(start + size)
        ends.append(at)
        if len(names) == _DENSE_MEMBERS and at - first < _DENSE_BYTES < len(view) - at:
            break
    if not names:
        return None
    return Run(b"\0".join(names) + b"\0", starts, stops, ends)


def is_dense(run: Run) -> bool:
    """Whether `hop` stopped because NumPy will be quicker. It costs more to set up, and looks at every record."""
    return len(run.ends) == _DENSE_MEMBERS and run.ends[-1] - run.starts[0] < _DENSE_BYTES


class OrdinaryHeaders:
    """What `hop` does, for all the headers of a buffer at once.

    A header counts only once the walk arrives at it, so header-like bytes within a payload do no harm.
    """

    def __init__(self, data: Buffer, numbers: NDArray[np.intp]) -> None:
        """`numbers` are those of `with_magic`, for the parts of the buffer that will be asked about."""
        # Every array below has a row for each candidate: a record that carries the magic.
        records = np.frombuffer(data, np.uint8, len(data) // RECORD * RECORD).reshape(-1, RECORD)
        headers = records.take(numbers, axis=0)
        digits = headers[:, _DIGIT_COLUMNS] - np.uint8(48)  # what is no octal digit comes out as 8 or more
        sizes, checksums = (digits @ _PLACE_VALUES).T
        # The sum of all bytes, with 8 spaces in place of the checksum's.
        # Bytes below 128 cannot overflow 16 bits, and the sum of others is still right modulo that.
        sums = (
            headers.sum(axis=1, dtype=np.uint16)
            - headers[:, 148:156].T.copy().sum(axis=0, dtype=np.uint16)
            + np.uint16(256)
        )
        following = numbers + 1 + (sizes + RECORD - 1) // RECORD  # the record after the payload

        # Sound: octal numbers, the right checksum, a whole payload, a space or NUL after each number, the magic's end.
        sound = (digits.max(axis=1, initial=0) < 8) & (sums == checksums) & (following <= len(records))
        sound &= ((headers[:, 135] | headers[:, 154] | 32) == 32) & (headers[:, 261] == ord("r"))
        files = sound & (headers[:, 156] == ord("0")) & (headers[:, 345] == 0)  # regular, with no prefix

        # Pax headers with only a time. A payload of "NN mtime=" whose length NN is the whole size holds no other.
        payloads = records[np.minimum(numbers + 1, len(records) - 1), :16].astype(np.uint8, order="C")
        lengths = (payloads[:, 0].astype(np.int64) - 48) * 10 + payloads[:, 1] - 48
        words = payloads[:, 2:10].copy().view("<u8")[:, 0] & np.uint64(2**56 - 1)
        times = sound & (headers[:, 156] == ord("x")) & (lengths == sizes) & (words == _MTIME)

        # Chained: the next candidate begins where this one's payload ends.
        chained = np.append(following[:-1] == numbers[1:], False)[: len(numbers)]
        # A pax header is ordinary only together with its file.
        ordinary = files | (times & chained & np.append(files[1:], False)[: len(numbers)])

        self._numbers = numbers
        self._ordinary = ordinary
        # The candidates at which a run ends.
        self._lasts = np.flatnonzero(~(chained & np.append(ordinary[1:], False)[: len(numbers)]))
        # From here on, a row for each file.
        self._files = np.flatnonzero(files)
        self._names = headers[self._files, :100].view("S100")[:, 0]
        self._starts = (numbers[files] + 1) * RECORD
        self._sizes = sizes[files]
        self._ends = following[files] * RECORD

    def run_from(self, at: int, largest: int) -> Run | None:
        """The longest run of ordinary members whose first header is at `at`."""
        columns = self.columns_from(at, sys.maxsize, largest)
        if columns is None:
            return None
        names, starts, stops, ends = columns
        return Run(names, starts.tolist(), stops.tolist(), ends.tolist())

    def columns_from(self, at: int, end: int, largest: int) -> tuple[bytes, _Offsets, _Offsets, _Offsets] | None:
        """The same as arrays, of the members that are whole before `end`."""
        first = self._numbers.searchsorted(at // RECORD)
        if first == len(self._numbers) or self._numbers[first] * RECORD != at or not self._ordinary[first]:
            return None
        last = self._lasts[self._lasts.searchsorted(first)]
        low, high = self._files.searchsorted((first, last + 1))
        chosen = slice(low, low + self._ends[low:high].searchsorted(end, "right"))
        starts = self._starts[chosen]
        sizes = self._sizes[chosen]
        names = b"\0".join(self._names[chosen].tolist()) + b"\0"
        if names.count(0) != len(starts) or sizes.max() > largest:  # bytes after a name's end; a member to refuse
            self._ordinary[first : last + 1] = False
            return None
        return names, starts, starts + sizes, self._ends[chosen]
