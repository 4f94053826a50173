"""The index's stored format, and the scan that makes one shard's part of it.

An index is a folder:

    manifest.json      {"format": 1, "shards": [entry, ...]}
    entries/KEY.json   the same for one shard, so that an interrupted or shared scan goes on
    tables/DIGEST      each sample's start and end (little-endian int64), then the keys, each ended by NUL
"""

import hashlib
import logging
import zlib
from collections.abc import Callable
from typing import Annotated

import msgspec
import numpy as np

from streammix.errors import ShardError, StorageError
from streammix.formats.tar.headers import RECORD
from streammix.formats.tar.sequential import TarBytes, read_shard
from streammix.storage.faults import MissingError
from streammix.storage.files import File, is_http, printable, redact
from streammix.storage.store import Store

FORMAT = 1
SPAN_BYTES = 16
_SMALL_GAP = 64 << 10
_MARKED_BYTES = 16 << 10
_LARGEST_MANIFEST = 1 << 30

log = logging.getLogger("streammix")

_Count = Annotated[int, msgspec.Meta(ge=0, le=2**42)]


class Entry(msgspec.Struct, frozen=True, omit_defaults=True, gc=False):
    """What the index knows of one shard."""

    name: str  # relative to the shards' common folder
    size: _Count
    identity: str
    mark: int  # a checksum of both ends, which recognises a copy
    samples: _Count
    extent: _Count  # the size after decompression
    table: Annotated[str, msgspec.Meta(pattern=r"^[0-9a-f]{32}\Z")]
    table_size: _Count
    compressed: bool = False
    damaged: _Count = 0  # how many problems the scan met...
    problem: str = ""  # ...and the first of them


class _ForeignError(ShardError):
    """What was read never was a manifest."""


class _Version(msgspec.Struct):
    format: int


class _Manifest(_Version):
    shards: list[Entry]


def encode_manifest(entries: list[Entry]) -> bytes:
    return msgspec.json.encode(_Manifest(FORMAT, entries))


def decode_manifest(data: bytes, shown: str) -> list[Entry]:
    try:
        if (version := msgspec.json.decode(data, type=_Version).format) != FORMAT:
            raise ShardError(f"The index {shown} has format {version}; this release reads {FORMAT}. Upgrade streammix.")
        entries = msgspec.json.decode(data, type=_Manifest).shards
        for entry in entries:
            if entry.samples * SPAN_BYTES > entry.table_size or entry.samples * RECORD > entry.extent:
                raise ValueError(f"{entry.name!r} cannot hold {entry.samples} samples")
    except (ValueError, msgspec.DecodeError, RecursionError) as error:
        raise (ShardError if data.startswith(b'{"format"') else _ForeignError)(
            f"The index {shown} is damaged ({printable(str(error))}). Delete it, and run `streammix index` again."
        ) from None
    return entries


def mark_of(store: Store, file: File) -> int:
    tail = store.read(file, max(_MARKED_BYTES, file.size - _MARKED_BYTES), file.size)
    return zlib.crc32(store.read(file, 0, _MARKED_BYTES) + tail)


def scan(store: Store, file: File, name: str, advance: Callable[[int], None] = lambda _: None) -> tuple[Entry, bytes]:
    """Read a whole shard, and return its entry and its table."""
    source = TarBytes(store, file, 4 << 20)
    spans: list[int] = []
    keys: list[str] = []
    problems: list[str] = []
    joined, shown = False, 0
    for found in read_shard(store, file, source=source):
        problems += found.problems()
        for entry, start, end in zip(*found, strict=True):
            if type(entry) is dict:
                # Folders and the like go with the next sample, so that neighbours can be fetched as one range.
                spans += spans[-1] if joined and start - spans[-1] <= _SMALL_GAP else start, end
                keys.append(entry["__key__"] + "\0")
            joined = type(entry) is dict
        advance(min(source.position, file.size) - shown)
        shown = min(source.position, file.size)
    if source.corrupt:  # a compressor's checksum comes last, and does not tell which bytes are wrong
        spans, keys = [], []
    table = np.array(spans, "<i8").tobytes() + "".join(keys).encode("utf-8", "surrogateescape")
    made = Entry(
        name=printable(name),
        size=file.size,
        identity=file.identity,
        mark=mark_of(store, file),
        samples=len(keys),
        extent=source.position,
        table=_digest(table),
        table_size=len(table),
        compressed=source.compressed,
        damaged=len(problems),
        problem=problems[0].removeprefix(printable(file.shown)) if problems else "",
    )
    return made, table


def _digest(table: bytes) -> str:
    return hashlib.blake2b(table, digest_size=16).hexdigest()


def is_table_of(table: bytes, entry: Entry) -> bool:
    return _digest(table) == entry.table and table.count(0, entry.samples * SPAN_BYTES) == entry.samples


def could_be_spans(data: bytes, entry: Entry) -> bool:
    """Whether a scan could have written this part of a table. An offset that slips would cut a sample silently."""
    flat = np.frombuffer(data, "<i8")
    if ((flat < 0) | (flat > entry.extent) | (flat % RECORD != 0)).any():
        return False
    steps = np.diff(flat)
    sizes, gaps = steps[::2], steps[1::2]
    return bool((sizes > 0).all() and ((gaps == 0) | (gaps > (0 if entry.damaged else _SMALL_GAP))).all())


class IndexFolder:
    """An index at a path or URL. A table is written before the entry that names it."""

    def __init__(self, url: str) -> None:
        self.url = url.rstrip("/")

    def manifest(self, store: Store) -> dict[str, Entry] | None:
        entries = self._read(store, "manifest.json")
        return None if entries is None else {entry.name: entry for entry in entries}

    def chance_manifest(self, store: Store) -> dict[str, Entry] | None:
        """For an index that nobody asked for. Hosts answer a missing path with any status, or with a page."""
        try:
            return self.manifest(store)
        except (StorageError, _ForeignError) as error:
            if isinstance(error, _ForeignError) and not is_http(self.url):
                raise
            log.info("Going on without a published index: %s", error)
            return None

    def write_manifest(self, store: Store, entries: list[Entry]) -> None:
        store.write(f"{self.url}/manifest.json", encode_manifest(entries))

    def entry(self, store: Store, file: File) -> Entry | None:
        """The entry made for exactly this version of the file. A damaged one is as good as none."""
        try:
            return next(iter(self._read(store, f"entries/{file.key}.json") or []), None)
        except ShardError:
            return None

    def write_entry(self, store: Store, file: File, entry: Entry, table: bytes) -> None:
        store.write(self.table(entry).url, table)
        store.write(f"{self.url}/entries/{file.key}.json", encode_manifest([entry]))

    def table(self, entry: Entry) -> File:
        return File(f"{self.url}/tables/{entry.table}", entry.table_size)

    def holds_table(self, store: Store, entry: Entry) -> bool:
        try:
            file = store.stat(self.table(entry).url)
        except MissingError:
            return False
        return bool(file and file.size == entry.table_size and is_table_of(store.read(file, 0, file.size), entry))

    def _read(self, store: Store, name: str) -> list[Entry] | None:
        url = f"{self.url}/{name}"
        try:
            file = store.stat(url)
        except MissingError:
            return None
        if file is None:
            return None
        if file.size > _LARGEST_MANIFEST:
            raise ShardError(f"The index {printable(redact(url))} is over 1 GiB, so it is not one of ours. Delete it.")
        return decode_manifest(store.read(file, 0, file.size), printable(redact(url)))
