"""JSON Lines: one object a line. A line belongs to the block in which it starts."""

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
from streammix.formats.protocol import Block, BlockResult, Parsed, Probe, Problem, ReadContext, Sample, digest_of
from streammix.formats.rows import FLAW, ROW_BYTES, lacking, weight_of
from streammix.settings import Limits
from streammix.storage.files import File, printable
from streammix.storage.store import Store, concurrently

_HEAD = 512
_PROBED_CHUNK, _PROBED_ROWS, _PROBED_BYTES = 64 << 10, 4, 2 << 20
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
        from_folders = {name for file in files for name in self.partition_columns(file)}
        rows = [row for head in heads for row in head.samples()]
        problems = [text for head in heads for text in head.problems()]
        problems += [f"{row['__url__']}: row {row[self.label]} {row[FLAW]}" for row in rows if FLAW in row]
        if rows and not self.columns:
            first_columns = next(_columns_in(head) for head in heads if head.samples())
            self._first = rows[0]["__url__"], first_columns - from_folders
        stored = sum(end - start for head in heads for _, start, end in zip(*head, strict=True))
        memory = max(stored, sum(ROW_BYTES + weight_of({**row, "__url__": ""}) for row in rows))
        typical, expansion = (memory // len(rows), memory / stored) if rows else (4096, 1.0)
        whole = all(self.is_whole(store, file) for file in files)
        digest = digest_of(ascii([head.ends for head in heads]).encode(), *(store.read(f, 0, _HEAD) for f in files))
        return Probe(typical, whole, digest, list(map(printable, problems)), bool(rows), expansion, expansion)

    def is_whole(self, store: Store, file: File) -> bool:
        """A file that is not JSON Lines at all is too, so that it is one problem and gives no row."""
        return not file.ranges or bool(decompressor_bytes(head := store.read(file, 0, _HEAD)) or _unlike(head))

    def entries(self, source: Expanded) -> Iterator[Parsed]:
        file, start, step = source.file, 0, source.chunk
        held = bytearray(source.read(_HEAD))
        if not (damage := _unlike(bytes(held)) if held or not source.compressed else None):
            while data := source.read(step):
                held += data
                if (ended := held.rfind(b"\n", len(held) - len(data) if start or step > source.chunk else 0) + 1) > 0:
                    yield self._lines(source.store, file, bytes(held[:ended]), start)
                    del held[:ended]
                    start, step = start + ended, source.chunk
                else:
                    _refuse_long(file, source.limits, start, len(held))
                    step = min(2 * step, max(source.chunk, _LARGEST_STEP))
            damage = source.damage
            yield self._lines(source.store, file, bytes(held[: held.rfind(b"\n") + 1] if damage else held), start)
        if damage:
            yield Parsed([Problem(f"{printable(file.shown)} {damage.what}. {damage.remedy}")], [start], [start + 1])

    def read_blocks(self, context: ReadContext, blocks: list[Block]) -> list[list[BlockResult]]:
        return list(context.each(lambda block: [self._block(context, block)], blocks))

    def parse(self, store: Store, file: File, data: bytes | memoryview, start: int) -> Parsed:
        return self._lines(store, file, bytes(data), start)

    def _difference(self, store: Store, file: File) -> str:
        """Rows may lack a column, but files of which each has one that the other lacks are hardly of one source."""
        if file not in self._differences and self._first:
            (other, usual), these = self._first, _columns_in(_head(JsonLines(), store, file))
            text = (
                f"lies in a file that starts with the columns {sorted(these)[:50]}, but {other} starts with "
                f"{sorted(usual)[:50]}. Name those that all have in columns=, or make each kind a source of its own"
            )
            self._differences[file] = text if these - usual and usual - these else ""
        return self._differences[file]

    def _block(self, context: ReadContext, block: Block) -> Parsed:
        (file, start, stop), store = block, context.store
        low, step = max(0, start - 1), context.typical + min(16 << 10, (stop - start) // 200)
        parts = [data := store.read(file, low, stop + step)]
        first = data.find(b"\n", 0, stop - 1 - low) + 1 if start else 0
        if start and not first:
            return Parsed([], [], [])
        position, end = low + len(data), data.find(b"\n", stop - 1 - low) + 1
        last = low + data.rfind(b"\n") + 1  # where the line starts that may be unfinished
        while not end and position < file.size:
            _refuse_long(file, store.limits, last, position - last)
            step = min(2 * step + _HEAD, _LARGEST_STEP)
            parts.append(data := store.read(file, position, position + step))
            position, end = position + len(data), data.find(b"\n") + 1
        parts[-1] = data[: end or None]
        with context.turn:
            return self._lines(store, file, b"".join(parts)[first:], low + first)

    def _lines(self, store: Store, file: File, data: bytes, start: int) -> Parsed:
        """`data` lies at `start`, and ends with a line or with the file."""
        parsed, stop = Parsed([], [], []), start + len(data)
        url, prefix, columns, lines = file.shown, self.prefix(file), self.columns, data.split(b"\n")
        end, label, usual = start, self.label, self._first and self._first[1] | _OURS
        surely_fits = _longest(store.limits) * _MOST_GROWTH // MOST_BYTES_PER_CHARACTER
        from_folders = self.partition_columns(file)
        nested: list[Any] = []  # of all the rows, whose depth is then parsed at once
        for line in lines:
            start, end = end, end + len(line) + 1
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
                try:
                    row = {name: row[name] for name in columns} if columns else row
                except KeyError:
                    row = {FLAW: row.get(FLAW) or f"{lacking(columns or (), row)}. Leave that out of columns="}
                if usual and not usual.issuperset(row) and (difference := self._difference(store, file)):
                    row = {FLAW: difference}
                if from_folders:
                    row = row | from_folders | row  # the file's own columns come first, and keep their values
                for name, value in row.items():
                    kind = type(value)
                    if kind is list and value and _NUMBERS.issuperset(map(type, value)):
                        row[name] = _as_array(value)
                    elif kind is list or kind is dict:
                        nested.append(value)
                row[label], row["__url__"] = f"{prefix}{start}", url
            parsed.entries.append(row)
            parsed.starts.append(start)
            parsed.ends.append(end if end < stop else stop)
        if is_too_deep(nested):
            self._mark_too_deep(parsed)
        return parsed

    def _mark_too_deep(self, parsed: Parsed) -> None:
        for place, row in enumerate(parsed.entries):
            if type(row) is dict and is_too_deep(row):
                parsed.entries[place] = {FLAW: _TOO_DEEP, self.label: row[self.label], "__url__": row["__url__"]}


def _head(format: JsonLines, store: Store, file: File) -> Parsed:
    head = Parsed([], [], [])
    for parsed in format.read(store, file, _PROBED_CHUNK):
        head = Parsed(head.entries + parsed.entries, head.starts + parsed.starts, head.ends + parsed.ends)
        if head.ends and (len(head.samples()) >= _PROBED_ROWS or head.ends[-1] >= _PROBED_BYTES):
            break
    return head


def _columns_in(parsed: Parsed) -> frozenset[str]:
    return frozenset().union(*parsed.samples()) - _OURS


def _unlike(head: bytes) -> Damage | None:
    if not (start := _OBJECT.match(head)):
        return impostor(head, "JSON Lines")
    indented = Damage(0, "starts with an object that spans several lines", "Write one a line, as `jq -c .` does")
    return indented if start["ends"] else None


def _odd_line(line: bytes, whose: str, start: int) -> Sample | Problem | None:
    """Python's own parser takes more than the quick one, such as NaN, and tells better what it does not take."""
    try:
        text = line.decode("utf-8-sig")
        if not text.strip():
            return None
        if type(row := json.loads(text)) is dict:
            return row
        why = "it is not an object"
    except RecursionError:
        # How deep a parser gets depends on the caller's stack, which must not decide whether a line counts as a row.
        if text.rstrip().endswith("}"):
            return {FLAW: _TOO_DEEP}
        why = "it is not an object"
    except ValueError as error:
        why = f"{error.msg}, at character {error.pos:,}" if isinstance(error, json.JSONDecodeError) else f"{error}"
        if b"}\r{" in line:
            why = "its objects are parted by CR alone, where LF or CRLF should be"
    return Problem(f"{whose} a bad line at byte {start:,} ({printable(why):.200}). Mend that line")


def _as_array(numbers: list[Any]) -> Any:
    array = np.array(numbers)
    exact = array.dtype.kind == "i" or (array.dtype.kind == "f" and array.tolist() == numbers)
    return array if exact or all(type(number) is float for number in numbers) else numbers


def _longest(limits: Limits) -> int:
    return _LONGEST_LINE if limits.member_bytes == _USUAL_LIMIT else limits.member_bytes


def _refuse_long(file: File, limits: Limits, start: int, size: int) -> None:
    if size > (most := _longest(limits)):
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
