"""Batches in the compact form, which `RemoteMix` reads.

A *frame* is a prefix, a head, the buffers of the head's columns, and their checksum. The prefix has checksums of the
head and of itself, so that no size is acted on before it is known to be sound.
"""

import struct
from itertools import islice
from typing import Any, Protocol

import msgspec
import numpy as np
from xxhash import xxh3_64, xxh3_64_digest

from streammix.runtime.handover import room_for
from streammix.runtime.lane import RawBatch
from streammix.service.columns import Column, pack
from streammix.service.protocol import DamagedAnswerError, Failure, check_size
from streammix.service.values import MALFORMED, Pieces, unsendable
from streammix.stages.ledger import Skip

CONTENT_TYPE = "application/x-streammix-batches"
PREFIX = struct.Struct("<4sQQ8s")  # the frame's kind, the sizes of its head and its buffers, and the head's checksum
CHECKSUM_BYTES = 8

# The digit is the form's version.
_BATCH, _WAIT, _FAILURE, _END = b"1BAT", b"1WAI", b"1ERR", b"1END"
_CARRIED = "The service carries bytes, text, numbers, dates, arrays and tensors, also in lists, tuples and dicts"


class Reader(Protocol):
    """Gives all that is asked for, or raises."""

    def read(self, size: int) -> bytes: ...

    def read_into(self, room: memoryview) -> None: ...


class _Head(msgspec.Struct, array_like=True):
    batch: int
    counts: dict[str, int]
    samples: Column  # of all sources, so that a field is one stack
    urls: Column
    keys: Column
    skips: Column
    rest: bytes  # the rest of `RawBatch`, in JSON as in a state


_heads, _rests = msgspec.msgpack.Decoder(_Head), msgspec.json.Decoder(RawBatch)


def _frame(kind: bytes, head: bytes, buffers: Pieces) -> Pieces:
    prefix, checksum = PREFIX.pack(kind, len(head), sum(map(len, buffers)), xxh3_64_digest(head)), xxh3_64()
    for buffer in buffers:
        checksum.update(buffer)
    return [prefix + xxh3_64_digest(prefix), head, *buffers, checksum.digest()]


WAIT, END = _frame(_WAIT, b"", []), _frame(_END, b"", [])


def write_failure(failure: Failure) -> Pieces:
    return _frame(_FAILURE, msgspec.json.encode(failure), [])


def write_batch(batch: int, drawn: RawBatch) -> Pieces:
    buffers: Pieces = []
    try:
        samples = pack([sample for group in drawn.samples.values() for sample in group], buffers)
    except (TypeError, ValueError, RuntimeError):
        _blame_a_sample(drawn)
        raise
    urls, keys = ([one for name in drawn.samples for one in drawn.names[name][side]] for side in (0, 1))
    head = _Head(
        batch,
        {name: len(group) for name, group in drawn.samples.items()},
        samples,
        _pack_names(urls, buffers),
        _pack_names(keys, buffers),
        _pack_names([part for skip in drawn.skips for part in skip], buffers),
        msgspec.json.encode(drawn._replace(samples={}, names={}, skips=[])),
    )
    return _frame(_BATCH, msgspec.msgpack.encode(head), buffers)


def _blame_a_sample(drawn: RawBatch) -> None:
    for name, samples in drawn.samples.items():
        for sample, key in zip(samples, drawn.names[name][1], strict=True):
            try:
                pack([sample], [])
            except (TypeError, ValueError, RuntimeError) as error:
                raise unsendable(name, key, error, _CARRIED) from error


def _pack_names(names: list[Any], buffers: Pieces) -> Column:
    """A dataset's `__key__` may be any object, which need not be in the sample that is served."""
    before = len(buffers)
    try:
        return pack(names, buffers)
    except (TypeError, ValueError, RuntimeError):
        del buffers[before:]
        return pack([name if type(name) in (int, type(None)) else str(name) for name in names], buffers)


class _Buffers:
    def __init__(self, reader: Reader, size: int) -> None:
        self._reader, self._left, self._checksum = reader, size, xxh3_64()

    def read(self, size: int) -> bytes:
        self._checksum.update(data := self._reader.read(self._claim(size)))
        return data

    def read_array(self, size: int) -> np.ndarray:
        self._reader.read_into((array := room_for(self._claim(size))).data)
        self._checksum.update(array.data)
        return array

    def _claim(self, size: int) -> int:
        if size > self._left:
            raise ValueError("the columns are larger than the frame")
        self._left -= size
        return size

    def verify(self) -> None:
        if self._left or self._reader.read(CHECKSUM_BYTES) != self._checksum.digest():
            raise DamagedAnswerError("a batch does not match its checksum")


def read_batch(reader: Reader, batch: int, most: int) -> RawBatch:
    """The next batch, which must be number `batch` and have `most` bytes at most."""
    kind, head, buffers = _begin_frame(reader, most)
    while kind == _WAIT:
        buffers.verify()
        kind, head, buffers = _begin_frame(reader, most)
    try:
        if kind == _BATCH:
            return _unpack(_heads.decode(head), buffers, batch)
        failure = msgspec.json.decode(head, type=Failure) if kind == _FAILURE else None
    except MALFORMED as error:
        raise DamagedAnswerError(f"batch {batch} is malformed ({type(error).__name__})") from error
    raise failure.exception() if failure else DamagedAnswerError(f"the answer does not go on with batch {batch}")


def _begin_frame(reader: Reader, most: int) -> tuple[bytes, bytes, _Buffers]:
    prefix = reader.read(PREFIX.size + CHECKSUM_BYTES)
    kind, head_size, size, checksum = PREFIX.unpack_from(prefix)
    if xxh3_64_digest(prefix[: PREFIX.size]) == prefix[PREFIX.size :]:
        check_size(head_size + size, most)
        if xxh3_64_digest(head := reader.read(head_size)) == checksum:
            return kind, head, _Buffers(reader, size)
    raise DamagedAnswerError("a batch's header does not match its checksum")


def _unpack(head: _Head, buffers: _Buffers, batch: int) -> RawBatch:
    if head.batch != batch:
        raise DamagedAnswerError(f"batch {head.batch} came instead of batch {batch}")
    samples, urls, keys, skipped = (one.unpack(buffers) for one in (head.samples, head.urls, head.keys, head.skips))
    buffers.verify()
    counts, width = head.counts, len(Skip._fields)
    if not len(samples) == len(urls) == len(keys) == sum(counts.values()) or not all(counts.values()):
        raise ValueError("the counts are not those of the samples")

    def by_source(values: list[Any]) -> list[list[Any]]:
        rest = iter(values)
        return [list(islice(rest, count)) for count in counts.values()]

    return _rests.decode(head.rest)._replace(
        samples=dict(zip(counts, by_source(samples), strict=True)),
        names=dict(zip(counts, zip(by_source(urls), by_source(keys), strict=True), strict=True)),
        skips=[Skip(*skipped[at : at + width]) for at in range(0, len(skipped), width)],
    )
