"""Parquet as a shard format.

Rows have no offsets, so a block takes the same fraction of a row group's rows as it has of its bytes. If a group of
1,000 rows lies from byte 0 to 8,000,000, the block from 2,000,000 to 4,000,000 gets rows 250 to 499. A group that is
small beside the block goes whole to one side of the border. A row's key is like `part-3.parquet:250`.
"""

import re
from collections.abc import Iterator, Sequence
from fractions import Fraction
from functools import partial
from itertools import groupby, pairwise
from typing import Any

import numpy as np

from streammix.formats.expanding import Damage
from streammix.formats.parquet.footer import Footer, Footers
from streammix.formats.parquet.groups import RowReader
from streammix.formats.parquet.kinds import Kind, are_alike
from streammix.formats.parquet.sizes import list_bytes
from streammix.formats.protocol import (
    Advance,
    Block,
    BlockResult,
    Bounds,
    Contents,
    Density,
    Note,
    Opened,
    Parsed,
    Probe,
    Problem,
    ReadContext,
    Sample,
    ShardFormat,
    digest_of,
)
from streammix.formats.rows import FLAW, ROW_BYTES, lacking, weight_of
from streammix.integers import Numbers
from streammix.storage.arena import ArenaBuffer
from streammix.storage.files import File, printable
from streammix.storage.store import Store, concurrently

_SCAN_CHUNK = 4 << 20
_PAGE_BYTES = 1 << 20  # pyarrow ends a page at this size...
_PAGE_ROWS = 1024  # ...but looks only once in so many values
_GROUPS_PROBED = 16
_LONGEST_STATISTIC = 4096


class Parquet(ShardFormat):
    name = "parquet"
    names = re.compile(r"\.(parquet|parq|pq)$", re.IGNORECASE)
    keys = "FILE:ROW"
    has_rows = True
    has_table = False

    def __init__(self, *arguments: Any, **options: Any) -> None:
        super().__init__(*arguments, **options)
        self._footers = Footers()
        self._weighed: tuple[File, int, Numbers] | None = None  # the latest row group, and where its rows start
        self._first: tuple[str, dict[str, Kind]] | None = None  # a file and its columns, which the others must have

    def probe(self, store: Store, files: Sequence[File]) -> Probe:
        """It reads the footers, and hardly any rows."""
        concurrently(partial(self._footers.get, store), files)  # fetched at once, and then checked in order
        checked = [(file, self._footer(store, file)) for file in files]
        problems = [_message(file, footer) for file, footer in checked if isinstance(footer, Damage)]
        sound = [(file, footer) for file, footer in checked if isinstance(footer, Footer) and footer.rows]
        digest = digest_of(*(b"%d " % footer.mark for _, footer in sound))
        if not sound:
            # Later files must still be compared with the same one in every worker.
            for file, footer in checked:
                if isinstance(footer, Footer) and self._kinds(footer) and not self._first:
                    self._first = file.shown, dict.fromkeys(self._kinds(footer), "null")
            return Probe(4096, False, digest, problems, False, section=max(1, *(file.size for file in files)))

        rows = sum(footer.rows for _, footer in sound)
        size = sum(file.size for file, _ in sound)
        memory = sum(footer.rows * self._row_bytes(store, file, footer) for file, footer in sound)
        # A block needs its file's footer, which must be small beside it.
        section = max(max(np.diff(one.edges).max(), min(file.size, 16 * one.size)) for file, one in sound)
        expansion = memory / sum(int(footer.offsets[-1]) for _, footer in sound)
        return Probe(memory // rows, False, digest, problems, True, expansion, memory / size, int(section))

    def glance(self, store: Store, file: File) -> float:
        footer = self._footers.get(store, file)
        if isinstance(footer, Damage) or not footer.rows:
            return 0
        return file.size / footer.rows

    def densities(self, store: Store, file: File, offsets: list[int]) -> list[Density]:
        """Of the sections that hold these bytes, by the footer."""
        footer = self._footers.get(store, file)
        if isinstance(footer, Damage) or not footer.rows:
            return []
        edges = np.interp(footer.sections, footer.firsts, footer.edges)
        by_section = np.diff(footer.sections) / np.maximum(1, np.diff(edges))
        sections = edges[1:-1].searchsorted(offsets, "right")
        return [Density(density, density) for density in by_section[sections].tolist()]

    def is_whole(self, store: Store, file: File) -> bool:
        return False

    def open_bytes(self, store: Store, file: File) -> int:
        """A page and the dictionary of each column, before and after decompression."""
        footer = self._footer(store, file)
        if isinstance(footer, Damage) or not footer.rows:
            return 0
        group = int(np.diff(footer.offsets).argmax())
        pages = max(1, int(np.diff(footer.firsts)[group]) // _PAGE_ROWS)
        sizes = [chunk.total_uncompressed_size for chunk in footer.chunks(group, self.columns)]
        return 2 * sum(min(size, 2 * max(_PAGE_BYTES, size // pages)) for size in sizes)

    def mark(self, store: Store, file: File) -> int:
        footer = self._footers.get(store, file)
        if isinstance(footer, Damage):
            return 0
        return footer.mark

    def read(self, store: Store, file: File, chunk: int) -> Iterator[Parsed]:
        for section in self._read_block(ReadContext(store, chunk=chunk), Block(file, 0, file.size)):
            yield from section

    def inspect(self, store: Store, file: File, advance: Advance, note: Note) -> Iterator[Parsed]:
        yield from self.read(store, file, _SCAN_CHUNK)
        advance(file.size)

    def read_blocks(self, context: ReadContext, blocks: list[Block]) -> list[list[BlockResult]]:
        return list(context.each(partial(self._read_block, context), blocks))

    def count(self, store: Store, file: File, advance: Advance) -> Contents:
        footer = self._footers.get(store, file)
        advance(self.bytes_to_count(file))
        if isinstance(footer, Damage):
            return Contents(0, b"", 0, False, [_message(file, footer)])
        sizes = np.diff(footer.sections).tolist()
        extent = int(footer.offsets[-1]) // max(1, footer.rows) * footer.rows
        sections = [(size, len(list(run))) for size, run in groupby(sizes)]
        return Contents(footer.rows, table=b"", extent=extent, compressed=False, problems=[], sections=sections)

    def bytes_to_count(self, file: File) -> int:
        return min(file.size, 64 << 10)

    def asked_share(self, store: Store, file: File) -> float:
        if not self.columns:
            return 1
        footer = self._footer(store, file)
        if isinstance(footer, Damage):
            return 1
        chunks = (chunk for group in range(len(footer.widths)) for chunk in footer.chunks(group, self.columns))
        return float(footer.size + sum(chunk.total_compressed_size for chunk in chunks)) / file.size

    def open(self, context: ReadContext, file: File) -> Opened:
        footer = self._footer(context.store, file)
        return _Opened(self, context, file, footer)

    def samples_before(self, context: ReadContext, file: File, share: Fraction) -> Fraction | None:
        """The footer tells the row group. Its rows, which may be books of any length, are read to weigh them."""
        footer = self._footer(context.store, file)
        if isinstance(footer, Damage) or not footer.rows:
            return None
        group, share = _interval_at(footer.offsets, share)
        first, stop = footer.firsts[group : group + 2].tolist()
        if stop - first == 1:
            return Fraction(first + share)
        row, share = _interval_at(self._row_starts(context, file, footer, group), share)
        return Fraction(first + row + share)

    def _row_starts(self, context: ReadContext, file: File, footer: Footer, group: int) -> Numbers:
        """The weight of a group's rows before each of them, and then the total."""
        latest = self._weighed  # other threads may replace it
        if latest is not None and latest[:2] == (file, group):
            return latest[2]
        first, stop = footer.firsts[group : group + 2].tolist()
        reader = RowReader(context, file, footer, self.columns)
        step = max(1, _SCAN_CHUNK // footer.widths[group])
        weights = [0]
        for low in range(first, stop, step):
            weights += map(weight_of, reader.take(np.arange(low, min(stop, low + step))))
        starts = np.cumsum(weights)
        self._weighed = file, group, starts
        return starts

    def labelled(self, file: File, rows: list[Sample], numbers: Numbers) -> list[Sample]:
        """Add the keys, the URL and the partition columns to the rows."""
        prefix = self.prefix(file)
        url = file.shown
        for name, value in self.partition_columns(file).items():
            for row in rows:
                row.setdefault(name, value)
        for row, number in zip(rows, numbers.tolist(), strict=True):
            row[self.label] = f"{prefix}{number}"
            row["__url__"] = url
        return rows

    def _footer(self, store: Store, file: File) -> Footer | Damage:
        """The footer, or why the file is not like the first. The probe has chosen that one for all workers."""
        footer = self._footers.get(store, file)
        if isinstance(footer, Damage):
            return footer
        if not footer.rows:  # writers often give such a file no columns, or guess their types
            return footer
        why = lacking(self.columns or (), [*footer.schema.names, *self.partition_columns(file)])
        if why:
            return Damage(0, why, "Leave that out of columns=")
        kinds = self._kinds(footer)
        if sum(name in kinds for name in footer.schema.names) > len(kinds):
            return Damage(0, f"has two columns of one name in {footer.schema.names[:50]}", "Name others in columns=")
        if self._first is None:
            self._first = file.shown, kinds
        other, usual = self._first
        if not are_alike(kinds, usual):
            remedy = "Name those that are alike in columns=, or make each kind a source of its own"
            return Damage(0, f"has the columns {kinds}, but {printable(other)} has {usual}", remedy)
        return footer

    def _kinds(self, footer: Footer) -> dict[str, Kind]:
        return {name: kind for name, kind in footer.kinds.items() if not self.columns or name in self.columns}

    def _row_bytes(self, store: Store, file: File, footer: Footer) -> int:
        """About the memory of one row. A column of repeated values is far smaller as it is stored."""
        groups = np.flatnonzero(np.diff(footer.firsts))
        stride = -(-len(groups) // _GROUPS_PROBED)
        groups = groups[::stride]
        chunks = [chunk for group in groups.tolist() for chunk in footer.chunks(group, self.columns)]

        total = 0
        may_hide_long_values = False
        for chunk in chunks:
            value_bytes = 8
            if chunk.physical_type == "BYTE_ARRAY" and chunk.has_dictionary_page:
                statistics = chunk.statistics
                if statistics and statistics.has_min_max:
                    value_bytes = (len(statistics.min_raw) + len(statistics.max_raw)) // 2
                elif chunk.total_uncompressed_size < _LONGEST_STATISTIC * chunk.num_values:
                    may_hide_long_values = True  # writers leave the statistics of long values out
            total += max(chunk.total_uncompressed_size, value_bytes * chunk.num_values)
        size = total // int(np.diff(footer.firsts)[groups].sum()) + 64 * len(self.columns or footer.schema)
        if may_hide_long_values:
            reader = RowReader(ReadContext(store, typical=1 << 16), file, footer, self.columns)
            rows = reader.take(np.arange(min(4, footer.rows)))
            size = max(size, weight_of(rows) // len(rows))
        return ROW_BYTES + size

    def _read_block(self, context: ReadContext, block: Block) -> list[Iterator[Parsed]]:
        """The block's rows, unread, with an iterator for each section."""
        file, start, stop = block
        footer = self._footer(context.store, file)
        if isinstance(footer, Damage):
            if start:  # only the file's first block reports it
                return []
            return [iter([Parsed([Problem(_message(file, footer))], [0], [1])])]
        low = _row_at(footer, file.size, start, context.slack)
        high = _row_at(footer, file.size, stop, context.slack)
        cuts = [low, *(row for row in footer.sections if low < row < high), high]
        return [self._read_rows(context, file, first, last) for first, last in pairwise(cuts) if first < last]

    def _mean_width(self, footer: Footer, row: int) -> int:
        """About the bytes of memory for each of the rows near this one."""
        group = int(footer.firsts.searchsorted(row, "right")) - 1
        rows = int(footer.firsts[group + 1] - footer.firsts[group])
        in_lists = sum(list_bytes(chunk, rows) for chunk in footer.chunks(group, self.columns))
        return max(int(footer.widths.max()), in_lists // rows)

    def _read_rows(self, context: ReadContext, file: File, first: int, stop: int) -> Iterator[Parsed]:
        footer = self._footer(context.store, file)  # not passed in, since thousands of these may wait for their turn
        assert isinstance(footer, Footer)
        reader = RowReader(context, file, footer, self.columns)
        last_flaw = ""
        step = max(1, context.chunk // (context.typical or self._mean_width(footer, first)))
        for low in range(first, stop, step):
            numbers = np.arange(low, min(stop, low + step))
            entries: list[Any] = self.labelled(file, reader.take(numbers), numbers)
            for at in [at for at, row in enumerate(entries) if FLAW in row]:
                flaw = entries[at][FLAW]
                if flaw == last_flaw and "row group" in flaw:  # a damaged group is one problem
                    entries[at] = None
                else:
                    entries[at] = Problem(f"{printable(file.shown)}, at row {low + at:,}, {printable(flaw)}")
                last_flaw = flaw
            edges = np.interp(np.append(numbers, numbers[-1] + 1), footer.firsts, footer.offsets).astype(int).tolist()
            yield Parsed(entries, edges[:-1], edges[1:])


class _Opened:
    def __init__(self, format: Parquet, context: ReadContext, file: File, footer: Footer | Damage) -> None:
        self._format = format
        self._file = file
        self._footer = footer
        self._reader: RowReader | None = None
        if isinstance(footer, Footer):
            self._reader = RowReader(context, file, footer, format.columns)

    def read(self, bounds: Bounds, buffer: ArenaBuffer | None) -> Parsed:
        numbers = bounds[:, 0] // (bounds[:, 1] - bounds[:, 0])  # the index gives all rows the same width
        if isinstance(self._footer, Damage):
            rows = [{FLAW: f"{self._footer.what}. {self._footer.remedy}"} for _ in numbers]
        elif self._reader and numbers[-1] < self._footer.rows:
            rows = self._reader.take(numbers)
        else:
            return Parsed([], [], [])
        for row in rows:
            if FLAW in row:
                row[FLAW] = f"lies in a file that {row[FLAW]}"
        return Parsed([*self._format.labelled(self._file, rows, numbers)], *bounds.T.tolist())

    def verify(self, was_sound: bool) -> None:
        """Each page's checksum, if it has one, was verified as it was read."""


def _interval_at(edges: Numbers, share: Fraction) -> tuple[int, Fraction]:
    """Which interval between the edges holds this share of the whole, and at what share of its own length."""
    at = share * int(edges[-1])
    interval = int(edges.searchsorted(int(at), "right")) - 1
    return interval, (at - int(edges[interval])) / int(edges[interval + 1] - edges[interval])


def _row_at(footer: Footer, size: int, byte: int, slack: int) -> int:
    """The first row that belongs at or after this byte. It moves to a row group's edge if the group is that small."""
    if byte <= 0 or not footer.rows:
        return 0
    if byte >= size:
        return footer.rows
    edges = footer.edges
    group = int(edges.searchsorted(byte, "right")) - 1
    length = edges[group + 1] - edges[group]
    fraction = (byte - edges[group]) / length
    if length <= 2 * slack:
        fraction = round(fraction)
    first, stop = footer.firsts[group : group + 2].tolist()
    return int(first + (stop - first) * fraction)


def _message(file: File, damage: Damage) -> str:
    return printable(f"{file.shown} {damage.what}. {damage.remedy}")
