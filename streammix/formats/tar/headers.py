"""Read tar headers: one at a time in any dialect, or a whole buffer's ordinary ones at once."""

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
_DENSE_MEMBERS, _DENSE_BYTES = 8, 64 << 10
_HEADER = rb".{124}([0-7]{11})[ \0].{12}([0-7]{6}[ \0].)%b.{100}ustar.{83}\0.{166}"
_ORDINARY = re.compile(rb"(?:%b(\d\d) mtime=.{503})?(?=([^\0]{0,100}))%b" % (_HEADER % b"x", _HEADER % b"0"), re.DOTALL)
_MAGIC = int.from_bytes(b"usta", "little")
_MTIME = int.from_bytes(b" mtime=\0", "little")
_DIGIT_COLUMNS = np.r_[124:135, 148:154]
_PLACE_VALUES = np.zeros((17, 2), np.int64)
_PLACE_VALUES[:11, 0] = 8 ** np.arange(10, -1, -1)
_PLACE_VALUES[11:, 1] = 8 ** np.arange(5, -1, -1)


class Header(NamedTuple):
    name: bytes
    size: int
    kind: bytes
    ustar: bool


def padded(size: int) -> int:
    return -(-size // RECORD) * RECORD


def decode_name(name: bytes) -> str:
    return name.decode("utf-8", "surrogateescape")


def _number(field: bytes) -> int:
    if field[0] == 0x80:  # GNU's base 256, for sizes from 8 GiB
        return int.from_bytes(field[1:])
    digits = field.partition(b"\0")[0].strip()
    return -1 if digits.strip(b"01234567") else int(digits or b"0", 8)


def parse_header(record: bytes) -> Header | None:
    """None unless `record` is a whole header with a sound checksum."""
    if len(record) < RECORD or (checksum := _number(record[148:156])) <= 0:
        return None
    summed = record[:148] + b"        " + record[156:RECORD]
    # Adler-32 gives the sum quickly, up to 65,520. Some old writers summed signed bytes.
    if (
        checksum != (adler32(summed) & 0xFFFF) - 1
        and checksum != sum(summed)
        and checksum != sum(memoryview(summed).cast("b"))
    ):
        return None
    size, kind = _number(record[124:136]), record[156:157]
    if size < 0:
        return None
    name = record[:100].partition(b"\0")[0]
    if record[345] and record[257:263] == b"ustar\0":
        name = record[345:500].partition(b"\0")[0] + b"/" + name
    return Header(name, 0 if kind in _WITHOUT_DATA else size, kind, record[257:262] == b"ustar")


def parse_pax(payload: bytes) -> dict[bytes, bytes] | None:
    """The records of a pax header, or None if they are garbled."""
    records, at, payload = {}, 0, payload.rstrip(b"\0")
    while at < len(payload):
        digits = payload[at : at + 20].partition(b" ")[0]
        end = at + int(digits) if digits.isdigit() else at
        key, equals, value = payload[at + len(digits) + 1 : end].partition(b"=")
        if not equals or end > len(payload) or not value.endswith(b"\n"):
            return None
        records[key], at = value[:-1], end
    return records


def with_magic(data: Buffer) -> NDArray[np.intp]:
    """The numbers of the records that carry the ustar magic."""
    if len(data) < RECORD:
        return np.zeros(0, np.intp)
    return np.nonzero(np.ndarray(len(data) // RECORD, "<u4", data, 257, (RECORD,)) == _MAGIC)[0]


def first_member(data: Buffer, start: int = 0) -> tuple[int, int] | None:
    """Where the first member header from `start` on lies, and where its member ends, judging by the bytes alone."""
    for low in range(padded(start), len(data), _SEARCHED_AT_ONCE):
        for number in with_magic(memoryview(data)[low : low + _SEARCHED_AT_ONCE]):
            at = low + int(number) * RECORD
            header = None if data[at + 156] in EXTENDED else parse_header(bytes(data[at : at + RECORD]))
            if header and header.ustar:
                return at, at + RECORD + padded(header.size)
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
    starts, stops, ends, first, view = [], [], [], at, memoryview(data)
    while match := _ORDINARY.match(view, at):
        pax_size, pax_checksum, length, name, digits, checksum = match.groups()
        if length and (
            int(length) != int(pax_size, 8) or adler32(view[at : at + 512]) & 0xFFFF != _adler(pax_checksum)
        ):
            break
        start, size = match.end(), int(digits, 8)
        at = start + (size + 511 & -512)
        if at > len(view) or size > largest or adler32(view[start - 512 : start]) & 0xFFFF != _adler(checksum):
            break
        names.append(name)
        starts.append(start)
        stops.append(start + size)
        ends.append(at)
        if len(names) == _DENSE_MEMBERS and at - first < _DENSE_BYTES < len(view) - at:
            break
    return Run(b"\0".join(names) + b"\0", starts, stops, ends) if names else None


def is_dense(run: Run) -> bool:
    """Whether `hop` stopped because NumPy will be quicker. It costs more to set up, and looks at every record."""
    return len(run.ends) == _DENSE_MEMBERS and run.ends[-1] - run.starts[0] < _DENSE_BYTES


class OrdinaryHeaders:
    """What `hop` does, for all the headers of a buffer at once.

    A header counts only once the walk arrives at it, so header-like bytes within a payload do no harm.
    """

    def __init__(self, data: Buffer, numbers: NDArray[np.intp]) -> None:
        """`numbers` are those of `with_magic`, for the parts of the buffer that will be asked about."""
        records = np.frombuffer(data, np.uint8, len(data) // RECORD * RECORD).reshape(-1, RECORD)
        headers = records.take(numbers, axis=0)
        digits = headers[:, _DIGIT_COLUMNS] - np.uint8(48)
        sizes, checksums = (digits @ _PLACE_VALUES).T
        # Bytes below 128 cannot overflow 16 bits, and the sum of others is still right modulo that.
        sums = (
            headers.sum(axis=1, dtype=np.uint16)
            - headers[:, 148:156].T.copy().sum(axis=0, dtype=np.uint16)
            + np.uint16(256)
        )
        following = numbers + 1 + (sizes + RECORD - 1) // RECORD
        sound = (digits.max(axis=1, initial=0) < 8) & (sums == checksums) & (following <= len(records))
        sound &= ((headers[:, 135] | headers[:, 154] | 32) == 32) & (headers[:, 261] == ord("r"))
        files = sound & (headers[:, 156] == ord("0")) & (headers[:, 345] == 0)
        # A payload of "NN mtime=" whose length NN is the whole size holds no other record.
        payloads = records[np.minimum(numbers + 1, len(records) - 1), :16].astype(np.uint8, order="C")
        lengths = (payloads[:, 0].astype(np.int64) - 48) * 10 + payloads[:, 1] - 48
        words = payloads[:, 2:10].copy().view("<u8")[:, 0] & np.uint64(2**56 - 1)
        times = sound & (headers[:, 156] == ord("x")) & (lengths == sizes) & (words == _MTIME)
        chained = np.append(following[:-1] == numbers[1:], False)[: len(numbers)]
        # A pax header is ordinary only together with its file.
        ordinary = files | (times & chained & np.append(files[1:], False)[: len(numbers)])
        self._numbers = numbers
        self._ordinary = ordinary
        self._lasts = np.flatnonzero(~(chained & np.append(ordinary[1:], False)[: len(numbers)]))
        self._files = np.flatnonzero(files)
        self._names = headers[self._files, :100].view("S100")[:, 0]
        self._starts = (numbers[files] + 1) * RECORD
        self._sizes = sizes[files]
        self._ends = following[files] * RECORD

    def run_from(self, at: int, largest: int) -> Run | None:
        """The longest run of ordinary members whose first header is at `at`."""
        columns = self.columns_from(at, sys.maxsize, largest)
        return columns and Run(columns[0], columns[1].tolist(), columns[2].tolist(), columns[3].tolist())

    def columns_from(self, at: int, end: int, largest: int) -> tuple[bytes, _Offsets, _Offsets, _Offsets] | None:
        """The same as arrays, of the members that are whole before `end`."""
        first = self._numbers.searchsorted(at // RECORD)
        if first == len(self._numbers) or self._numbers[first] * RECORD != at or not self._ordinary[first]:
            return None
        last = self._lasts[self._lasts.searchsorted(first)]
        low, high = self._files.searchsorted((first, last + 1))
        chosen = slice(low, low + self._ends[low:high].searchsorted(end, "right"))
        starts, sizes = self._starts[chosen], self._sizes[chosen]
        names = b"\0".join(self._names[chosen].tolist()) + b"\0"
        if names.count(0) != len(starts) or sizes.max() > largest:  # bytes after a name's end; a member to refuse
            self._ordinary[first : last + 1] = False
            return None
        return names, starts, starts + sizes, self._ends[chosen]
