"""The index's stored format, and the scan that makes one shard's part of it.

An index is a folder:

    manifest.json      {"format": 1, "shards": [entry, ...]}
    entries/KEY.json   the same for one shard, so that an interrupted or shared scan goes on
    tables/DIGEST      each sample's start and end (little-endian int64), then the keys, each ended by NUL

An entry has the fields of `Entry`. DIGEST is the table's 128-bit BLAKE2b. Each file is written atomically and the
manifest last, so nothing is ever half read.
"""

import hashlib
import logging
from typing import Annotated

import msgspec
import numpy as np
from filelock import FileLock

from streammix.errors import ShardError, StorageError
from streammix.formats.bytewise import SMALL_GAP
from streammix.formats.protocol import Advance, ShardFormat
from streammix.formats.registry import FORMATS
from streammix.storage.faults import MissingError, OutageError
from streammix.storage.files import File, is_http, printable, redact
from streammix.storage.folders import make_private_folder
from streammix.storage.store import Store

FORMAT = 1
BOUNDS_BYTES = 16
_LARGEST_MANIFEST = 1 << 30

log = logging.getLogger("streammix")

_Count = Annotated[int, msgspec.Meta(ge=0, le=2**42)]


class Entry(msgspec.Struct, frozen=True, omit_defaults=True, gc=False):
    """What the index knows of one shard."""

    name: str  # relative to the shards' common folder
    size: _Count
    identity: str  # its ETag, generation or time of change
    mark: int  # recognises a copy: the CRC-32 of its first and last 16 KiB, or of Parquet's footer
    samples: _Count  # the sound ones
    extent: _Count  # the size after decompression, to which the table's offsets refer
    table: Annotated[str, msgspec.Meta(pattern=r"^[0-9a-f]{32}\Z")]
    table_size: _Count
    compressed: bool = False
    damaged: _Count = 0  # how many problems the scan met...
    problem: str = ""  # ...and the first of them
    format: str = FORMATS[0].name
    sections: tuple[tuple[_Count, _Count], ...] = ()  # so many samples, so many times; with these it has no table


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
        version = msgspec.json.decode(data, type=_Version).format
        if version != FORMAT:
            raise ShardError(f"The index {shown} has format {version}; this release reads {FORMAT}. Upgrade streammix.")
        entries = msgspec.json.decode(data, type=_Manifest).shards
        for entry in entries:
            if not _can_hold_its_samples(entry):
                raise ValueError(f"{entry.name!r} cannot hold {entry.samples} samples")
    except (ValueError, msgspec.DecodeError, RecursionError) as error:
        message = f"The index {shown} is damaged ({printable(str(error))}). Delete it, and run `streammix index` again."
        if data.startswith(b'{"format"'):
            raise ShardError(message) from None
        raise _ForeignError(message) from None
    return entries


def _can_hold_its_samples(entry: Entry) -> bool:
    if entry.samples > entry.extent:
        return False
    if not entry.sections:
        return entry.samples * BOUNDS_BYTES <= entry.table_size
    sections = sum(times for _, times in entry.sections)
    samples = sum(size * times for size, times in entry.sections)
    return samples == entry.samples and sections <= entry.size


def scan(store: Store, format: ShardFormat, file: File, name: str, advance: Advance) -> tuple[Entry, bytes]:
    """Count a shard's samples, and return its entry and its table."""
    contents = format.count(store, file, advance)
    first_problem = ""
    if contents.problems:
        first_problem = contents.problems[0].removeprefix(printable(file.shown))
    entry = Entry(
        name=printable(name),
        size=file.size,
        identity=file.identity,
        mark=format.mark(store, file),
        samples=contents.samples,
        extent=contents.extent,
        table=table_digest(contents.table),
        table_size=len(contents.table),
        compressed=contents.compressed,
        damaged=len(contents.problems),
        problem=first_problem,
        format=format.name,
        sections=tuple(contents.sections),
    )
    return entry, contents.table


def table_digest(table: bytes) -> str:
    return hashlib.blake2b(table, digest_size=16).hexdigest()


def is_table_of(table: bytes, entry: Entry) -> bool:
    keys = table.count(0, entry.samples * BOUNDS_BYTES)  # each ends in NUL
    return table_digest(table) == entry.table and keys == entry.samples


def could_be_bounds(data: bytes, entry: Entry, grain: int) -> bool:
    """Whether a scan could have written this part of a table. An offset that slips would cut a sample silently."""
    flat = np.frombuffer(data, "<i8")
    if ((flat < 0) | (flat > entry.extent) | (flat % grain != 0)).any():
        return False
    steps = np.diff(flat)
    sizes, gaps = steps[::2], steps[1::2]
    # A scan closes small gaps between samples, unless damage lies in them.
    widest_closed = 0 if entry.damaged else SMALL_GAP
    return bool((sizes > 0).all() and ((gaps == 0) | (gaps > widest_closed)).all())


class IndexFolder:
    """An index at a path or URL. A table is written before the entry that names it.

    Args:
        private: nobody asked to publish it, so other users of the machine must not see its keys.
    """

    def __init__(self, url: str, private: bool = False) -> None:
        self.url = url.rstrip("/")
        self._private = private

    def lock(self, file: File) -> FileLock:
        """Held while the shard is scanned into a local index, so that one process of a machine does it."""
        make_private_folder(f"{self.url}/locks")
        return FileLock(f"{self.url}/locks/{file.key[:3]}")

    def manifest(self, store: Store) -> dict[str, Entry] | None:
        entries = self._entries(store, "manifest.json")
        if entries is None:
            return None
        return {entry.name: entry for entry in entries}

    def chance_manifest(self, store: Store) -> dict[str, Entry] | None:
        """For an index that nobody asked for. Hosts answer a missing path with any status, or with a page."""
        try:
            return self.manifest(store)
        except OutageError as error:  # another rank may have found the index, and would then plan otherwise
            raise OutageError(f"{error} If there is no index, pass index=False to stop looking for one.") from None
        except (StorageError, _ForeignError) as error:
            if isinstance(error, _ForeignError) and not is_http(self.url):
                raise
            log.info("Going on without a published index: %s", error)
            return None

    def write_manifest(self, store: Store, entries: list[Entry]) -> None:
        store.write(f"{self.url}/manifest.json", encode_manifest(entries), self._private)

    def entry(self, store: Store, file: File) -> Entry | None:
        """The entry made for exactly this version of the file. A damaged one is as good as none."""
        try:
            return next(iter(self._entries(store, f"entries/{file.key}.json") or []), None)
        except ShardError:
            return None

    def write_entry(self, store: Store, file: File, entry: Entry, table: bytes) -> None:
        if not entry.sections:
            store.write(self.table(entry).url, table, self._private)
        store.write(f"{self.url}/entries/{file.key}.json", encode_manifest([entry]), self._private)

    def table(self, entry: Entry) -> File:
        return File(f"{self.url}/tables/{entry.table}", entry.table_size)

    def holds_table(self, store: Store, entry: Entry) -> bool:
        if not entry.table_size:
            return True
        table = self._read(store, f"tables/{entry.table}", entry.table_size)
        return is_table_of(table or b"", entry)

    def _entries(self, store: Store, name: str) -> list[Entry] | None:
        data = self._read(store, name, _LARGEST_MANIFEST)
        if data is None:
            return None
        return decode_manifest(data, printable(redact(f"{self.url}/{name}")))

    def _read(self, store: Store, name: str, most: int) -> bytes | None:
        """Empty, as a damaged one might be, if it is too large to be ours."""
        try:
            file = store.stat(f"{self.url}/{name}")
        except MissingError:
            return None
        if file is None:
            return None
        if file.size > most:
            return b""
        return store.read(file, 0, file.size)
