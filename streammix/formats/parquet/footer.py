"""A Parquet file's footer, which tells where its row groups lie and what they hold."""

import io
import os
import threading
import zlib
from collections.abc import Iterator, Sequence
from functools import cached_property
from typing import Any

import numpy as np

from streammix.errors import ConfigError
from streammix.formats.expanding import Damage
from streammix.formats.impostors import impostor
from streammix.formats.parquet.kinds import Kind, kind_of
from streammix.formats.rows import ROW_BYTES
from streammix.storage.faults import describe
from streammix.storage.files import File
from streammix.storage.store import Store

_USUAL_BYTES = 4 << 10
_LARGEST = 256 << 20
_KEPT_BYTES = 16 << 20  # as they are stored
_LEAST_SECTION = 1 << 20
_LOCKS = 256
_SIGNATURE_BYTES = 28  # follow a footer that is readable although columns are encrypted
_ENCRYPTED = Damage(0, "is encrypted Parquet", "Write it again without encryption")


def parquet_module() -> Any:
    try:
        import pyarrow.parquet
    except ImportError as error:
        raise ConfigError(f"Reading Parquet needs pyarrow ({error}). Run: pip install 'streammix[parquet]'") from None
    return pyarrow.parquet


class Footer:
    """A parsed footer. `stored` is the file's end, from the footer's first byte on."""

    def __init__(self, stored: bytes, file_size: int) -> None:
        self.size = len(stored)
        self.mark = zlib.crc32(stored)
        self._file_size = file_size
        self.metadata = parquet_module().read_metadata(io.BytesIO(b"PAR1" + stored))
        self.schema = self.metadata.schema.to_arrow_schema()
        groups = [self.metadata.row_group(group) for group in range(self.metadata.num_row_groups)]
        counts = np.array([group.num_rows for group in groups], np.int64)
        adds_up = self.metadata.num_rows in (counts.sum(), 0)  # early parquet-rs left the total at 0
        if (counts < 0).any() or not adds_up or counts.sum() > 2**40:
            raise ValueError("its row groups do not add up")
        self.firsts = np.append(0, np.cumsum(counts))  # each row group's first row, then the total
        self.rows = int(self.firsts[-1])
        # Rows have no offsets, so a row is taken to be as wide as its group's mean before compression.
        self.widths = ROW_BYTES + np.array([max(0, group.total_byte_size) for group in groups]) // np.maximum(1, counts)
        self.offsets = np.append(0, np.cumsum(counts * self.widths)).astype(np.int64)

    @property
    def has_encrypted_columns(self) -> bool:
        """pyarrow aborts the process when it is asked about such a column."""
        return bool(self.size - 8 - self.metadata.serialized_size == _SIGNATURE_BYTES)

    @cached_property
    def owners(self) -> list[str]:
        """For each stored column, the column of the rows that it is part of."""
        return [field.name for field in self.schema for _ in range(_leaves(field.type))]

    @cached_property
    def kinds(self) -> dict[str, Kind]:
        return {field.name: kind_of(field.type) for field in self.schema}

    def leaves(self, columns: Sequence[str] | None) -> list[int]:
        """The stored columns that these consist of. By number, since pyarrow takes a dot in a name for a path."""
        return [at for at, owner in enumerate(self.owners) if not columns or owner in columns]

    def chunks(self, group: int, columns: Sequence[str] | None) -> Iterator[Any]:
        return map(self.metadata.row_group(group).column, self.leaves(columns))

    @cached_property
    def edges(self) -> Any:
        """Where each row group starts, and then the end, scaled to cover the whole file."""
        groups = (self.metadata.row_group(group) for group in range(len(self.widths)) if self.owners)
        edges = np.array([*(range_of(group.column(0))[0] for group in groups), self._file_size - self.size])
        if len(edges) != len(self.firsts) or (np.diff(edges) <= 0).any():
            edges = self.offsets
        return (edges - edges[0]) / max(1, edges[-1] - edges[0]) * self._file_size

    @cached_property
    def sections(self) -> list[int]:
        """The first row of each section, then the total. Small row groups are taken together."""
        if len(self.widths) == 1:
            return sorted({0, self.rows})
        steps = self.edges // max(1, min(_LEAST_SECTION, self._file_size // 32))
        return sorted({0, *self.firsts[1:][np.diff(steps) > 0].tolist(), self.rows})


def range_of(chunk: Any) -> tuple[int, int]:
    """Where a column chunk lies. Writers give 0 or None for a kind of page that it does not have."""
    start = min(chunk.dictionary_page_offset or chunk.data_page_offset, chunk.data_page_offset or 2**62)
    return start, start + chunk.total_compressed_size


def _leaves(kind: Any) -> int:
    kind = getattr(kind, "storage_type", kind)
    return sum(_leaves(kind.field(at).type) for at in range(kind.num_fields)) or 1


class Footers:
    """A cache of the most recently used footers. Threads may share it, and each footer is fetched by one of them."""

    def __init__(self) -> None:
        self._kept: dict[File, Footer] = {}
        self._bytes = 0
        self._locks: dict[tuple[int, int], threading.Lock] = {}  # by process, since a fork may find one held

    def __reduce__(self) -> tuple[Any, ...]:
        return Footers, ()

    def get(self, store: Store, file: File) -> Footer | Damage:
        with self._lock(hash(file) % _LOCKS):
            footer = self._kept.get(file) or _fetch(store, file)
            if isinstance(footer, Footer):
                self._keep(file, footer)
        return footer

    def _keep(self, file: File, footer: Footer) -> None:
        with self._lock(_LOCKS):  # one more than those of the files
            if self._kept.pop(file, None) is None:
                self._bytes += footer.size + _USUAL_BYTES
            self._kept[file] = footer
            while self._bytes > _KEPT_BYTES and len(self._kept) > 1:
                oldest = self._kept.pop(next(iter(self._kept)))
                self._bytes -= oldest.size + _USUAL_BYTES

    def _lock(self, number: int) -> threading.Lock:
        return self._locks.setdefault((os.getpid(), number), threading.Lock())


def _fetch(store: Store, file: File) -> Footer | Damage:
    parquet_module()  # its error is no damage of the file
    if not file.ranges:
        return Damage(0, "is on a server that ignores ranges, and Parquet is read from its end", "Copy it to a disk")
    tail = store.read(file, max(0, file.size - _USUAL_BYTES), file.size)
    size = int.from_bytes(tail[-8:-4], "little") + 8
    if tail.endswith(b"PARE"):
        return _ENCRYPTED
    if not tail.endswith(b"PAR1") or size + 4 > file.size:
        cut = Damage(file.size, f"ends at byte {file.size:,} without Parquet's footer, so it is cut short or damaged")
        return impostor(store.read(file, 0, 512), "Parquet") or cut
    if size > _LARGEST:
        return Damage(0, f"has a footer of {size:,} bytes, over {_LARGEST:,}", "Write it with larger row groups")
    stored = store.read(file, file.size - size, file.size - len(tail)) + tail[-size:]
    try:
        footer = Footer(stored, file.size)
    except MemoryError:
        raise
    except Exception as error:  # pyarrow has many classes
        return Damage(file.size - size, f"has a damaged footer at byte {file.size - size:,} ({describe(error)})")
    if footer.has_encrypted_columns:
        return _ENCRYPTED
    return footer
