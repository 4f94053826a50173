"""JSON Lines: one object a line. A line belongs to the block in which it starts.

A row's key is its file's name and the offset of its line, as in `part-3.jsonl:1024`.
"""

import json
import re
from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any

import msgspec
import numpy as np

from streammix.errors import ShardError
from streammix.formats.bytewise import ByteFormat
from streammix.formats.expanding import Damage, Expanded, decompressor_bytes
from streammix.formats.impostors import impostor
from streammix.formats.json_limits import MOST_BYTES_PER_CHARACTER, MOST_DEPTH, is_too_deep, takes_more_than
from streammix.formats.protocol import (
    Block,
    BlockResult,
    Density,
    Parsed,
    Probe,
    Problem,
    ReadContext,
    Sample,
    digest_of,
)
from streammix.formats.rows import FLAW, ROW_BYTES, lacking, weight_of
from streammix.settings import Limits
from streammix.storage.files import File, printable
from streammix.storage.store import Store, concurrently

_HEAD = 512
_PROBED_CHUNK = 64 << 10
_PROBED_ROWS = 4
_PROBED_BYTES = 2 << 20
_LARGEST_STEP = 8 << 20
_LONGEST_LINE = 256_000_000  # unless member_bytes is set: only reading a line tells its length
_MOST_GROWTH = 2  # a line's values may take this many times the limit on its length
_USUAL_LIMIT = Limits().member_bytes
_OURS = frozenset(("__key__", "__place__", "__url__", FLAW))
_NUMBERS = frozenset((int, float))
_TOO_DEEP = f"is nested more than {MOST_DEPTH} deep. Flatten it, or leave that column out of columns="
_OBJECT = re.compile(rb"(\xef\xbb\xbf)?\s*\{(?P<ends>\r?\n)?")

_decode = msgspec.json.Decoder(dict[str, Any]).decode


class JsonLines(ByteFormat):
    name = "jsonl"
    names = re.compile(r"\.((jsonl|ndjson)(\.(gz|bz2|xz|zstd?))?|json\.(gz|bz2|xz|zstd?))$", re.IGNORECASE)
    keys = "FILE:BYTE_OFFSET"
    has_rows = True

    def __init__(self, *arguments: Any, **options: Any) -> None:
        super().__init__(*arguments, **options)
        self._first: tuple[str, frozenset[str]] | None = None  # a file and its columns, if none were asked for
        self._differences: dict[File, str] = {}

    def probe(self, store: Store, files: Sequence[File]) -> Probe:
        heads = concurrently(partial(_head, self, store), files)
        rows = [row for head in heads for row in head.samples()]
        problems = [text for head in heads for text in head.problems()]
        problems += [f"{row['__url__']}: row {row[self.label]} {row[FLAW]}" for row in rows if FLAW in row]
        if rows and not self.columns:
            from_folders = {name for file in files for name in self.partition_columns(file)}
            first_columns = next(_columns_in(head) for head in heads if head.samples())
            self._first = rows[0]["__url__"], first_columns - from_folders

        typical = 4096
        expansion = 1.0
        if rows:
            stored = sum(end - start for head in heads for _, start, end in zip(*head, strict=True))
            memory = max(stored, sum(ROW_BYTES + weight_of({**row, "__url__": ""}) for row in rows))
            typical = memory // len(rows)
            expansion = memory / stored
        line_ends = ascii([head.ends for head in heads]).encode()
        return Probe(
            typical=typical,
            whole=all(self.is_whole(store, file) for file in files),
            digest=digest_of(line_ends, *(store.read(file, 0, _HEAD) for file in files)),
            problems=list(map(printable, problems)),
            sound=bool(rows),
            expansion=expansion,
            density=expansion,
        )

    def sample_bytes(self, store: Store, file: File, head: bytes) -> int:
        return len(head) // max(1, head.count(b"\n"))

    def densities(self, store: Store, file: File, offsets: list[int]) -> list[Density]:
        if self.is_whole(store, file):
            return [self.density_from_start(store, file)]
        return concurrently(partial(_density_at, store, file), offsets)

    def is_whole(self, store: Store, file: File) -> bool:
        """A file that is not JSON Lines at all is too, so that it is one problem and gives no row."""
        if not file.ranges:
            return True
        head = store.read(file, 0, _HEAD)
        is_compressed = decompressor_bytes(head) > 0
        return is_compressed or _not_json_lines(head) is not None

    def entries(self, source: Expanded) -> Iterator[Parsed]:
        file = source.file
        unparsed = bytearray(source.read(_HEAD))
        if unparsed or not source.compressed:
            damage = _not_json_lines(bytes(unparsed))
            if damage:
                yield _as_problem(file, damage, 0)
                return

        start = 0  # of `unparsed`
        step = source.chunk
        while data := source.read(step):
            is_searched = start > 0 or step > source.chunk  # all but the head is known to have no line end
            search_from = len(unparsed) if is_searched else 0
            unparsed += data
            ended = unparsed.rfind(b"\n", search_from) + 1
            if ended:
                yield self._lines(source.store, file, bytes(unparsed[:ended]), start)
                del unparsed[:ended]
                start += ended
                step = source.chunk
            else:
                _refuse_long(file, source.limits, start, len(unparsed))
                step = min(2 * step, max(source.chunk, _LARGEST_STEP))

        if source.damage:  # the last line is cut
            del unparsed[unparsed.rfind(b"\n") + 1 :]
        yield self._lines(source.store, file, bytes(unparsed), start)
        if source.damage:
            yield _as_problem(file, source.damage, start)

    def read_blocks(self, context: ReadContext, blocks: list[Block]) -> list[list[BlockResult]]:
        return list(context.each(lambda block: [self._block(context, block)], blocks))

    def parse(self, store: Store, file: File, data: bytes | memoryview, start: int) -> Parsed:
        return self._lines(store, file, bytes(data), start)

    def _difference(self, store: Store, file: File) -> str:
        """Rows may lack a column, but files of which each has one that the other lacks are hardly of one source."""
        if file not in self._differences and self._first:
            other, usual = self._first
            these = _columns_in(_head(JsonLines(), store, file))
            difference = ""
            if these - usual and usual - these:
                difference = (
                    f"lies in a file that starts with the columns {sorted(these)[:50]}, but {other} starts with "
                    f"{sorted(usual)[:50]}. Name those that all have in columns=, or make each kind a source of its own"
                )
            self._differences[file] = difference
        return self._differences[file]

    def _block(self, context: ReadContext, block: Block) -> Parsed:
        """The lines that start in the block. It reads from the byte before, which tells if a line starts with it."""
        file, start, stop = block
        store = context.store
        low = max(0, start - 1)
        step = context.typical + min(16 << 10, (stop - start) // 200)  # past the end, to finish the last line
        data = store.read(file, low, stop + step)
        last_byte = stop - 1 - low  # of the block, in `data`

        first_line = 0
        if start:
            first_line = data.find(b"\n", 0, last_byte) + 1
            if not first_line:
                return Parsed([], [], [])

        parts = [data]
        position = low + len(data)
        end = data.find(b"\n", last_byte) + 1  # of the last line, in the last part; 0 until it is found
        last_line = low + data.rfind(b"\n") + 1
        while not end and position < file.size:
            _refuse_long(file, store.limits, last_line, position - last_line)
            step = min(2 * step + _HEAD, _LARGEST_STEP)
            data = store.read(file, position, position + step)
            parts.append(data)
            position += len(data)
            end = data.find(b"\n") + 1
        if end:
            parts[-1] = data[:end]
        with context.turn:
            return self._lines(store, file, b"".join(parts)[first_line:], low + first_line)

    def _lines(self, store: Store, file: File, data: bytes, start: int) -> Parsed:
        """Parse `data`, which lies at `start`, and ends with a line or with the file.

        The loop runs for every row. So it is one function, and all that it needs is looked up before it.
        """
        parsed = Parsed([], [], [])
        stop = start + len(data)
        url = file.shown
        prefix = self.prefix(file)
        label = self.label
        columns = self.columns
        from_folders = self.partition_columns(file)
        usual = None  # the columns of the first file
        if self._first:
            usual = self._first[1] | _OURS
        surely_fits = _longest(store.limits) * _MOST_GROWTH // MOST_BYTES_PER_CHARACTER
        nested: list[Any] = []  # the lists and dicts of all the rows, whose depth is then found at once

        end = start
        for line in data.split(b"\n"):
            start = end
            end += len(line) + 1
            if len(line) > surely_fits:
                _refuse_long(file, store.limits, start, len(line))
                _refuse_expanding(file, store.limits, start, line)
            try:
                row: Any = _decode(line)
            except (ValueError, msgspec.DecodeError, RecursionError):
                row = _odd_line(line, f"{printable(url)} {'ends inside' if end > stop else 'has'}", start)
                if row is None:
                    continue
            if type(row) is dict:
                if from_folders and columns:
                    row = from_folders | row
                if columns:
                    try:
                        row = {name: row[name] for name in columns}
                    except KeyError:
                        row = {FLAW: row.get(FLAW) or f"{lacking(columns, row)}. Leave that out of columns="}
                if usual and not usual.issuperset(row):
                    difference = self._difference(store, file)
                    if difference:
                        row = {FLAW: difference}
                if from_folders:
                    row = row | from_folders | row  # the file's own columns come first, and keep their values
                for name, value in row.items():
                    kind = type(value)
                    if kind is list and value and _NUMBERS.issuperset(map(type, value)):
                        row[name] = _as_array(value)
                    elif kind is list or kind is dict:
                        nested.append(value)
                row[label] = f"{prefix}{start}"
                row["__url__"] = url
            parsed.entries.append(row)
            parsed.starts.append(start)
            parsed.ends.append(end if end < stop else stop)  # the file's last line may have no line end
        if is_too_deep(nested):
            self._mark_too_deep(parsed)
        return parsed

    def _mark_too_deep(self, parsed: Parsed) -> None:
        for place, row in enumerate(parsed.entries):
            if type(row) is dict and is_too_deep(row):
                parsed.entries[place] = {FLAW: _TOO_DEEP, self.label: row[self.label], "__url__": row["__url__"]}


def _head(format: JsonLines, store: Store, file: File) -> Parsed:
    """A file's first few entries."""
    head = Parsed([], [], [])
    for parsed in format.read(store, file, _PROBED_CHUNK):
        head = Parsed(head.entries + parsed.entries, head.starts + parsed.starts, head.ends + parsed.ends)
        if head.ends and (len(head.samples()) >= _PROBED_ROWS or head.ends[-1] >= _PROBED_BYTES):
            break
    return head


def _density_at(store: Store, file: File, offset: int) -> Density:
    start = max(0, min(offset, file.size - 2 * _PROBED_CHUNK))
    data = store.read(file, start, start + 2 * _PROBED_CHUNK)
    stretch = -(-len(data) // 2)
    return Density(data.count(b"\n", 0, stretch) / stretch, data.count(b"\n", stretch) / stretch, stretch)


def _columns_in(parsed: Parsed) -> frozenset[str]:
    return frozenset().union(*parsed.samples()) - _OURS


def _not_json_lines(head: bytes) -> Damage | None:
    """What a file that starts with these bytes is instead, if they tell."""
    start = _OBJECT.match(head)
    if not start:
        return impostor(head, "JSON Lines")
    if start["ends"]:
        return Damage(0, "starts with an object that spans several lines", "Write one a line, as `jq -c .` does")
    return None


def _as_problem(file: File, damage: Damage, start: int) -> Parsed:
    return Parsed([Problem(f"{printable(file.shown)} {damage.what}. {damage.remedy}")], [start], [start + 1])


def _odd_line(line: bytes, whose: str, start: int) -> Sample | Problem | None:
    """Python's own parser takes more than the quick one, such as NaN, and tells better what it does not take."""
    try:
        text = line.decode("utf-8-sig")
        if not text.strip():
            return None
        row = json.loads(text)
        if type(row) is dict:
            return row
        why = "it is not an object"
    except RecursionError:
        # How deep a parser gets depends on the caller's stack, which must not decide whether a line counts as a row.
        if text.rstrip().endswith("}"):
            return {FLAW: _TOO_DEEP}
        why = "it is not an object"
    except ValueError as error:
        why = str(error)
        if isinstance(error, json.JSONDecodeError):
            why = f"{error.msg}, at character {error.pos:,}"
        if b"}\r{" in line:
            why = "its objects are parted by CR alone, where LF or CRLF should be"
    return Problem(f"{whose} a bad line at byte {start:,} ({printable(why):.200}). Mend that line")


def _as_array(numbers: list[Any]) -> Any:
    """An array, unless that would change a number, as one of floats does to a large integer."""
    array = np.array(numbers)
    is_exact = array.dtype.kind == "i" or (array.dtype.kind == "f" and array.tolist() == numbers)
    if is_exact or all(type(number) is float for number in numbers):  # NaN is not equal to itself
        return array
    return numbers


def _longest(limits: Limits) -> int:
    """The limit on a line's bytes."""
    if limits.member_bytes == _USUAL_LIMIT:
        return _LONGEST_LINE
    return limits.member_bytes


def _refuse_long(file: File, limits: Limits, start: int, size: int) -> None:
    most = _longest(limits)
    if size > most:
        raise ShardError(
            f"{printable(file.shown)} has a line at byte {start:,} that is over the limit of {most:,} bytes. If that "
            "is right, raise Limits(member_bytes=...)."
        )


def _refuse_expanding(file: File, limits: Limits, start: int, line: bytes) -> None:
    most = _MOST_GROWTH * _longest(limits)
    if takes_more_than(line, most):
        raise ShardError(
            f"{printable(file.shown)} has a line at byte {start:,} with so many values that they would take over "
            f"{most:,} bytes of memory, {_MOST_GROWTH} times the limit on a line. If that is right, raise "
            "Limits(member_bytes=...)."
        )
