"""Parquet. A block takes the same fraction of a row group's rows as it has of its bytes, or the nearest whole ones."""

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
_PAGE_ROWS, _PAGE_BYTES = 1024, 1 << 20  # pyarrow ends a page at this size, but looks only once in so many values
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
        """From the footers."""
        concurrently(partial(self._footers.get, store), files)
        checked = [(file, self._footer(store, file)) for file in files]
        problems = [_told(file, footer) for file, footer in checked if isinstance(footer, Damage)]
        sound = [(file, footer) for file, footer in checked if isinstance(footer, Footer) and footer.rows]
        digest = digest_of(*(b"%d " % footer.mark for _, footer in sound))
        if not sound:
            # Later files must still be compared with the same one in every worker.
            for file, footer in checked:
                if isinstance(footer, Footer) and self._kinds(footer) and not self._first:
                    self._first = file.shown, dict.fromkeys(self._kinds(footer), "null")
            return Probe(4096, False, digest, problems, False, section=max(1, *(file.size for file in files)))
        rows, size = sum(footer.rows for _, footer in sound), sum(file.size for file, _ in sound)
        memory = sum(footer.rows * self._row_bytes(store, file, footer) for file, footer in sound)
        # A block needs its file's footer, which must be small beside it.
        section = max(max(np.diff(one.edges).max(), min(file.size, 16 * one.size)) for file, one in sound)
        expansion = memory / sum(int(footer.offsets[-1]) for _, footer in sound)
        return Probe(memory // rows, False, digest, problems, True, expansion, memory / size, int(section))

    def is_whole(self, store: Store, file: File) -> bool:
        return False

    def open_bytes(self, store: Store, file: File) -> int:
        """A page and the dictionary of each column, before and after decompression."""
        if isinstance(footer := self._footer(store, file), Damage) or not footer.rows:
            return 0
        group = int(np.diff(footer.offsets).argmax())
        pages = max(1, int(np.diff(footer.firsts)[group]) // _PAGE_ROWS)
        sizes = [chunk.total_uncompressed_size for chunk in footer.chunks(group, self.columns)]
        return 2 * sum(min(size, 2 * max(_PAGE_BYTES, size // pages)) for size in sizes)

    def mark(self, store: Store, file: File) -> int:
        return footer.mark if isinstance(footer := self._footers.get(store, file), Footer) else 0

    def read(self, store: Store, file: File, chunk: int) -> Iterator[Parsed]:
        for part in self._parts(ReadContext(store, chunk=chunk), Block(file, 0, file.size)):
            yield from part

    def inspect(self, store: Store, file: File, advance: Advance, note: Note) -> Iterator[Parsed]:
        yield from self.read(store, file, _SCAN_CHUNK)
        advance(file.size)

    def read_blocks(self, context: ReadContext, blocks: list[Block]) -> list[list[BlockResult]]:
        return list(context.each(partial(self._parts, context), blocks))

    def count(self, store: Store, file: File, advance: Advance) -> Contents:
        footer = self._footers.get(store, file)
        advance(self.bytes_to_count(file))
        if isinstance(footer, Damage):
            return Contents(0, b"", 0, False, [_told(file, footer)])
        sizes = np.diff(footer.sections).tolist()
        extent = int(footer.offsets[-1]) // max(1, footer.rows) * footer.rows
        return Contents(footer.rows, b"", extent, False, [], [(size, len([*run])) for size, run in groupby(sizes)])

    def bytes_to_count(self, file: File) -> int:
        return min(file.size, 64 << 10)

    def asked_share(self, store: Store, file: File) -> float:
        if not self.columns or isinstance(footer := self._footer(store, file), Damage):
            return 1
        chunks = (chunk for group in range(len(footer.widths)) for chunk in footer.chunks(group, self.columns))
        return float(footer.size + sum(chunk.total_compressed_size for chunk in chunks)) / file.size

    def open(self, context: ReadContext, file: File) -> Opened:
        footer = self._footer(context.store, file)
        return _Opened(self, context, file, footer)

    def samples_before(self, context: ReadContext, file: File, share: Fraction) -> Fraction | None:
        """The footer tells the row group. Its rows, which may be books of any length, are read to weigh them."""
        if isinstance(footer := self._footer(context.store, file), Damage) or not footer.rows:
            return None
        group, share = _part_at(footer.offsets, share)
        first, stop = footer.firsts[group : group + 2].tolist()
        if stop - first == 1:
            return Fraction(first + share)
        if (weighed := self._weighed) is None or weighed[:2] != (file, group):
            reader, step = (
                RowReader(context, file, footer, self.columns),
                max(1, _SCAN_CHUNK // footer.widths[group]),
            )
            rows = (
                row for low in range(first, stop, step) for row in reader.take(np.arange(low, min(stop, low + step)))
            )
            weighed = self._weighed = file, group, np.cumsum([0, *map(weight_of, rows)])
        row, share = _part_at(weighed[2], share)
        return Fraction(first + row + share)

    def labelled(self, file: File, rows: list[Sample], numbers: Numbers) -> list[Sample]:
        prefix, url = self.prefix(file), file.shown
        for name, value in self.partition_columns(file).items():
            for row in rows:
                row.setdefault(name, value)
        for row, number in zip(rows, numbers.tolist(), strict=True):
            row[self.label], row["__url__"] = f"{prefix}{number}", url
        return rows

    def _footer(self, store: Store, file: File) -> Footer | Damage:
        """Or why the file's rows are not like the others. The probe comes first, so all compare with the same."""
        if isinstance(footer := self._footers.get(store, file), Damage):
            return footer
        if not footer.rows:  # writers often give such a file no columns, or guess their types
            return footer
        if why := lacking(self.columns or (), [*footer.schema.names, *self.partition_columns(file)]):
            return Damage(0, why, "Leave that out of columns=")
        kinds = self._kinds(footer)
        if sum(name in kinds for name in footer.schema.names) > len(kinds):
            return Damage(0, f"has two columns of one name in {footer.schema.names[:50]}", "Name others in columns=")
        other, usual = self._first = self._first or (file.shown, kinds)
        if not are_alike(kinds, usual):
            remedy = "Name those that are alike in columns=, or make each kind a source of its own"
            return Damage(0, f"has the columns {kinds}, but {printable(other)} has {usual}", remedy)
        return footer

    def _kinds(self, footer: Footer) -> dict[str, Kind]:
        return {name: kind for name, kind in footer.kinds.items() if not self.columns or name in self.columns}

    def _row_bytes(self, store: Store, file: File, footer: Footer) -> int:
        """Of memory. A column of repeated values is far smaller as it is stored."""
        groups = np.flatnonzero(np.diff(footer.firsts))
        groups = groups[:: -(-len(groups) // _GROUPS_PROBED)]
        total, unknown = 0, False
        for chunk in (chunk for group in groups.tolist() for chunk in footer.chunks(group, self.columns)):
            each = 8
            if chunk.physical_type == "BYTE_ARRAY" and chunk.has_dictionary_page:
                if (known := chunk.statistics) and known.has_min_max:
                    each = (len(known.min_raw) + len(known.max_raw)) // 2
                else:
                    unknown |= chunk.total_uncompressed_size < _LONGEST_STATISTIC * chunk.num_values
            total += max(chunk.total_uncompressed_size, each * chunk.num_values)
        size = total // int(np.diff(footer.firsts)[groups].sum()) + 64 * len(self.columns or footer.schema)
        if unknown:
            reader = RowReader(ReadContext(store, typical=1 << 16), file, footer, self.columns)
            rows = reader.take(np.arange(min(4, footer.rows)))
            size = max(size, weight_of(rows) // len(rows))
        return ROW_BYTES + size

    def _parts(self, context: ReadContext, block: Block) -> list[Iterator[Parsed]]:
        file, start, stop = block
        if isinstance(footer := self._footer(context.store, file), Damage):
            return [iter([Parsed([Problem(_told(file, footer))], [0], [1])])] * (not start)
        low, high = (_row_at(footer, file.size, border, context.slack) for border in (start, stop))
        cuts = [low, *(row for row in footer.sections if low < row < high), high]
        return [self._stretch(context, file, first, last) for first, last in pairwise(cuts) if first < last]

    def _mean_width(self, footer: Footer, row: int) -> int:
        """About the bytes of memory for each of the rows near this one."""
        group = int(footer.firsts.searchsorted(row, "right")) - 1
        rows = int(footer.firsts[group + 1] - footer.firsts[group])
        in_lists = sum(list_bytes(chunk, rows) for chunk in footer.chunks(group, self.columns))
        return max(int(footer.widths.max()), in_lists // rows)

    def _stretch(self, context: ReadContext, file: File, first: int, stop: int) -> Iterator[Parsed]:
        footer = self._footer(context.store, file)
        assert isinstance(footer, Footer)
        reader, told = RowReader(context, file, footer, self.columns), ""
        step = max(1, context.chunk // (context.typical or self._mean_width(footer, first)))
        for low in range(first, stop, step):
            numbers = np.arange(low, min(stop, low + step))
            entries: list[Any] = self.labelled(file, reader.take(numbers), numbers)
            for at in [at for at, row in enumerate(entries) if FLAW in row]:
                flaw, again = entries[at][FLAW], entries[at][FLAW] == told and "row group" in told
                text = f"{printable(file.shown)}, at row {low + at:,}, {printable(told := flaw)}"
                entries[at] = None if again else Problem(text)
            edges = np.interp(np.append(numbers, numbers[-1] + 1), footer.firsts, footer.offsets).astype(int).tolist()
            yield Parsed(entries, edges[:-1], edges[1:])


class _Opened:
    def __init__(self, format: Parquet, context: ReadContext, file: File, footer: Footer | Damage) -> None:
        self._format, self._file, self._footer = format, file, footer
        self._reader = RowReader(context, file, footer, format.columns) if isinstance(footer, Footer) else None

    def read(self, bounds: Bounds, buffer: ArenaBuffer | None) -> Parsed:
        numbers = bounds[:, 0] // (bounds[:, 1] - bounds[:, 0])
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


def _part_at(edges: Numbers, share: Fraction) -> tuple[int, Fraction]:
    """Which of the parts between the edges holds this share of the whole, and at what share of its own."""
    at = share * int(edges[-1])
    part = int(edges.searchsorted(int(at), "right")) - 1
    return part, (at - int(edges[part])) / int(edges[part + 1] - edges[part])


def _row_at(footer: Footer, size: int, byte: int, slack: int) -> int:
    """The first row that belongs at or after this byte. It moves to a row group's edge if the group is that small."""
    if byte <= 0 or byte >= size or not footer.rows:
        return footer.rows * (byte > 0)
    edges = footer.edges
    group = int(edges.searchsorted(byte, "right")) - 1
    length = edges[group + 1] - edges[group]
    fraction = (byte - edges[group]) / length
    first, stop = footer.firsts[group : group + 2].tolist()
    return int(first + (stop - first) * (round(fraction) if length <= 2 * slack else fraction))


def _told(file: File, damage: Damage) -> str:
    return printable(f"{file.shown} {damage.what}. {damage.remedy}")
