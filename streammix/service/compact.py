"""Batches in the compact form, which `RemoteMix` reads.

A *frame* is a prefix, a head, the buffers of the head's columns, and their checksum. The prefix has checksums of the
head and of itself, so that no size is acted on before it is known to be sound.
"""

import struct
from collections.abc import Sequence
from itertools import islice
from typing import Any, Protocol

import msgspec
import numpy as np
from xxhash import xxh3_64, xxh3_64_digest

from streammix.batching.raw_batch import RawBatch
from streammix.integers import Count
from streammix.service.columns import Buffers, Column, pack
from streammix.service.protocol import DamagedAnswerError, Failure, check_size
from streammix.service.values import MALFORMED, Segments, unsendable
from streammix.shared_memory.handover import allocate_bytes
from streammix.stages.items import Names
from streammix.stages.ledger import Skip

CONTENT_TYPE = "application/x-streammix-batches"
PREFIX = struct.Struct("<4sQQ8s")  # the frame's kind, the sizes of its head and its buffers, and the head's checksum
CHECKSUM_BYTES = 8

# The kinds of frame. The digit is the form's version.
_BATCH = b"1BAT"
_WAIT = b"1WAI"
_FAILURE = b"1ERR"
_END = b"1END"

_CARRIED = "The service carries bytes, text, numbers, dates, arrays and tensors, also in lists, tuples and dicts"


class Reader(Protocol):
    """Gives all that is asked for, or raises."""

    def read(self, size: int) -> bytes: ...

    def read_into(self, buffer: memoryview) -> None: ...


class _Documents(msgspec.Struct, array_like=True):
    """The names of the documents in one source's rows, end to end."""

    counts: list[Count]  # by row
    urls: Column
    keys: Column

    @classmethod
    def of(cls, rows: Sequence[Names], buffers: Segments) -> "_Documents":
        urls = _pack_names([url for urls, _ in rows for url in urls], buffers)
        keys = _pack_names([key for _, keys in rows for key in keys], buffers)
        return cls([len(keys) for _, keys in rows], urls, keys)

    def unpack(self, buffers: Buffers) -> list[Names]:
        urls = self.urls.unpack(buffers)
        keys = self.keys.unpack(buffers)
        if not len(urls) == len(keys) == sum(self.counts):
            raise ValueError("the counts are not those of the documents")
        rest_of_urls = iter(urls)
        rest_of_keys = iter(keys)
        return [(list(islice(rest_of_urls, count)), list(islice(rest_of_keys, count))) for count in self.counts]


class _Head(msgspec.Struct, array_like=True):
    batch: int
    counts: dict[str, int]
    samples: Column  # of all sources, so that a field is one stack
    urls: Column
    keys: Column
    skips: Column
    rest: bytes  # the rest of `RawBatch`, in JSON as in a state
    documents: dict[str, _Documents]


_head_decoder = msgspec.msgpack.Decoder(_Head)
_rest_decoder = msgspec.json.Decoder(RawBatch)


def _frame(kind: bytes, head: bytes, buffers: Segments) -> Segments:
    prefix = PREFIX.pack(kind, len(head), sum(map(len, buffers)), xxh3_64_digest(head))
    checksum = xxh3_64()
    for buffer in buffers:
        checksum.update(buffer)
    return [prefix + xxh3_64_digest(prefix), head, *buffers, checksum.digest()]


WAIT = _frame(_WAIT, b"", [])
END = _frame(_END, b"", [])


def write_failure(failure: Failure) -> Segments:
    return _frame(_FAILURE, msgspec.json.encode(failure), [])


def write_batch(batch: int, raw: RawBatch) -> Segments:
    buffers: Segments = []
    try:
        samples = pack([sample for group in raw.samples.values() for sample in group], buffers)
    except (TypeError, ValueError, RuntimeError):
        _blame_a_sample(raw)
        raise
    urls: list[Any] = []
    keys: list[Any] = []
    for name in raw.samples:
        source_urls, source_keys = raw.names[name]
        urls += source_urls
        keys += source_keys
    head = _Head(
        batch,
        {name: len(group) for name, group in raw.samples.items()},
        samples,
        _pack_names(urls, buffers),
        _pack_names(keys, buffers),
        _pack_names([field for skip in raw.skips for field in skip], buffers),
        msgspec.json.encode(raw._replace(samples={}, names={}, skips=[], documents={})),
        {name: _Documents.of(rows, buffers) for name, rows in raw.documents.items()},
    )
    return _frame(_BATCH, msgspec.msgpack.encode(head), buffers)


def _blame_a_sample(raw: RawBatch) -> None:
    """Raise an error that names the first sample that cannot be packed."""
    for name, samples in raw.samples.items():
        _, keys = raw.names[name]
        for sample, key in zip(samples, keys, strict=True):
            try:
                pack([sample], [])
            except (TypeError, ValueError, RuntimeError) as error:
                raise unsendable(name, key, error, _CARRIED) from error


def _pack_names(names: list[Any], buffers: Segments) -> Column:
    """A dataset's `__key__` may be any object, which need not be in the sample that is served."""
    before = len(buffers)
    try:
        return pack(names, buffers)
    except (TypeError, ValueError, RuntimeError):
        del buffers[before:]
        return pack(list(map(_as_plain_name, names)), buffers)


def _as_plain_name(name: object) -> object:
    if type(name) in (int, type(None)):
        return name
    return str(name)


class _FrameBuffers:
    """Reads a frame's buffers, which have `size` bytes in all, and checks them against the checksum that follows."""

    def __init__(self, reader: Reader, size: int) -> None:
        self._reader = reader
        self._left = size
        self._checksum = xxh3_64()

    def read(self, size: int) -> bytes:
        self._claim(size)
        data = self._reader.read(size)
        self._checksum.update(data)
        return data

    def read_array(self, size: int) -> np.ndarray:
        self._claim(size)
        array = allocate_bytes(size)
        self._reader.read_into(array.data)
        self._checksum.update(array.data)
        return array

    def _claim(self, size: int) -> None:
        if size > self._left:
            raise ValueError("the columns are larger than the frame")
        self._left -= size

    def verify(self) -> None:
        if self._left or self._reader.read(CHECKSUM_BYTES) != self._checksum.digest():
            raise DamagedAnswerError("a batch does not match its checksum")


def read_batch(reader: Reader, batch: int, most_bytes: int) -> RawBatch:
    """The next batch, which must be number `batch` and have no more than `most_bytes`."""
    kind, head, buffers = _begin_frame(reader, most_bytes)
    while kind == _WAIT:
        buffers.verify()
        kind, head, buffers = _begin_frame(reader, most_bytes)
    try:
        if kind == _BATCH:
            return _unpack(_head_decoder.decode(head), buffers, batch)
        if kind != _FAILURE:
            raise DamagedAnswerError(f"the answer does not go on with batch {batch}")
        failure = msgspec.json.decode(head, type=Failure)
    except MALFORMED as error:
        raise DamagedAnswerError(f"batch {batch} is malformed ({type(error).__name__})") from error
    raise failure.exception()


def _begin_frame(reader: Reader, most_bytes: int) -> tuple[bytes, bytes, _FrameBuffers]:
    prefix = reader.read(PREFIX.size + CHECKSUM_BYTES)
    kind, head_size, size, head_checksum = PREFIX.unpack_from(prefix)
    if xxh3_64_digest(prefix[: PREFIX.size]) == prefix[PREFIX.size :]:
        check_size(head_size + size, most_bytes)
        head = reader.read(head_size)
        if xxh3_64_digest(head) == head_checksum:
            return kind, head, _FrameBuffers(reader, size)
    raise DamagedAnswerError("a batch's header does not match its checksum")


def _unpack(head: _Head, buffers: _FrameBuffers, batch: int) -> RawBatch:
    if head.batch != batch:
        raise DamagedAnswerError(f"batch {head.batch} came instead of batch {batch}")
    samples = head.samples.unpack(buffers)
    urls = head.urls.unpack(buffers)
    keys = head.keys.unpack(buffers)
    skip_fields = head.skips.unpack(buffers)
    documents = {name: packed.unpack(buffers) for name, packed in head.documents.items()}
    buffers.verify()
    lengths_agree = len(samples) == len(urls) == len(keys) == sum(head.counts.values())
    rows_agree = all(len(rows) == head.counts[name] for name, rows in documents.items())
    if not (lengths_agree and rows_agree) or any(count <= 0 for count in head.counts.values()):
        raise ValueError("the counts are not those of the samples")

    samples_by_source = {}
    names_by_source = {}
    start = 0
    for name, count in head.counts.items():
        stop = start + count
        samples_by_source[name] = samples[start:stop]
        names_by_source[name] = urls[start:stop], keys[start:stop]
        start = stop

    width = len(Skip._fields)
    skips = [Skip(*skip_fields[first : first + width]) for first in range(0, len(skip_fields), width)]
    rest = _rest_decoder.decode(head.rest)
    return rest._replace(samples=samples_by_source, names=names_by_source, skips=skips, documents=documents)
