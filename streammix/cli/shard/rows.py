"""Turn the rows of JSON Lines and Parquet files into samples."""

import json
import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple

from xopen import xopen

from streammix.catalog.finding import FoundShards
from streammix.cli.payloads import extension, is_image, is_video, why_undecodable
from streammix.cli.shard.imported import Advance, Imported, Samples
from streammix.errors import ConfigError, SampleError
from streammix.media.kinds import is_sound
from streammix.storage.faults import describe

_LONGEST_LINE = 100_000_000


class Row(NamedTuple):
    place: str  # for messages, such as "line 7"
    values: dict[str, Any]
    line: str | None = None  # as it was written, in JSON Lines


Reader = Callable[[Path, list[str], Advance], Iterator[Row]]  # the list has the columns that are needed, if not all are


def from_rows(found: FoundShards, reader: Reader, picks: list[str], key_column: str | None) -> Imported:
    """Each row is a sample: whole as the field `json`, or just the columns that `picks` name as FIELD=COLUMN."""
    columns = _columns_by_field(picks)
    needed = list(columns.values())
    if columns and key_column:
        needed.append(key_column)

    def read(advance: Advance) -> Samples:
        keys: set[str] = set()
        for number, (path, row) in enumerate(_rows(found, reader, needed, advance)):
            with _naming(path, row.place):
                fields = _fields(row, columns)
                key = f"{number:09}" if key_column is None else _new_key(_value(row, key_column), keys)
            yield key, fields

    return Imported(read, sum(file.size for file in found.files))


def _columns_by_field(picks: list[str]) -> dict[str, str]:
    columns = {}
    for pick in picks:
        name, _, column = pick.partition("=")
        if not column or not re.fullmatch(r"[^\W_]\w*(\.\w+)*", name) or name.lower() in columns:
            raise ConfigError(f"--field takes FIELD=COLUMN, such as txt=text, once for each field, but got {pick!r}.")
        columns[name.lower()] = column
    return columns


def _rows(found: FoundShards, reader: Reader, needed: list[str], advance: Advance) -> Iterator[tuple[Path, Row]]:
    """With the columns that folders such as `lang=de/` give. A row's own columns come first, and win."""
    for file in found.files:
        path = Path(file.url)
        from_folders = found.partitions.get(file.url.rpartition("/")[0], {})
        stored = [column for column in needed if column not in from_folders]
        for row in reader(path, stored, advance):
            if from_folders:
                row = Row(row.place, row.values | from_folders | row.values)
            yield path, row


def json_lines(path: Path, needed: list[str], advance: Advance) -> Iterator[Row]:
    remedy = (
        "Write one JSON object on each line (`jq -c '.[]'` does so for an array, and `jq -c .` for an object). To "
        "store files as they are, give their folder and --from files"
    )
    for number, line in _lines(path, advance):
        place = f"line {number:,}"
        with _naming(path, place):
            try:
                values = json.loads(line)
            except (ValueError, RecursionError) as error:
                raise ValueError(f"is not JSON ({getattr(error, 'msg', error)}): {line:.60}. {remedy}") from None
            if not isinstance(values, dict):
                raise ValueError(f"is not an object: {line:.60}. {remedy}")
        yield Row(place, values, line)


def parquet_rows(path: Path, needed: list[str], advance: Advance) -> Iterator[Row]:
    try:
        from pyarrow import ArrowException, parquet
    except ImportError:
        raise ConfigError("Parquet needs pyarrow: pip install pyarrow") from None
    size = path.stat().st_size
    number = 0
    reported_bytes = 0
    try:
        with parquet.ParquetFile(path, buffer_size=1 << 20, pre_buffer=False, page_checksum_verification=True) as file:
            absent = [column for column in needed if column not in file.schema_arrow.names]
            if absent:
                raise ConfigError(f"{path} has no column {absent[0]!r}. Name one of {file.schema_arrow.names!s:.300}.")
            for batch in file.iter_batches(64, columns=list(dict.fromkeys(needed)) or None):
                for values in batch.to_pylist():
                    number += 1
                    yield Row(f"row {number:,}", values)
                done = size * number // file.metadata.num_rows
                advance(done - reported_bytes)
                reported_bytes = done
    except (ArrowException, OSError) as error:
        why = describe(error)
        raise SampleError(f"{path} is not sound Parquet after row {number:,} ({why}). Copy it again.") from None


def _lines(path: Path, advance: Advance) -> Iterator[tuple[int, str]]:
    number = reported_bytes = 0
    with open(path, "rb") as stored, xopen(stored, "rt", encoding="utf-8-sig", threads=0) as text:
        while True:
            try:
                line = text.readline(_LONGEST_LINE)
            except UnicodeDecodeError:
                raise SampleError(f"{path} is not UTF-8 text after line {number:,}. Save it as UTF-8.") from None
            except Exception as error:  # each decompressor has its own class
                why = describe(error)
                raise SampleError(f"{path} is damaged after line {number:,} ({why}). Copy it again.") from None
            if not line:
                advance(path.stat().st_size - reported_bytes)
                return
            number += 1
            if len(line) == _LONGEST_LINE:
                raise SampleError(f"{path}, line {number:,}, has over {_LONGEST_LINE:,} characters. Split it.")
            if not number % 1000:
                advance(stored.tell() - reported_bytes)
                reported_bytes = stored.tell()
            line = line.strip()
            if line:
                yield number, line


@contextmanager
def _naming(path: Path, place: str) -> Iterator[None]:
    """A ValueError's text goes on from the row's place, as in "a.jsonl, line 7, has no value ..."."""
    try:
        yield
    except ValueError as error:
        raise SampleError(f"{path}, {place}, {error}.") from None


def _value(row: Row, column: str) -> Any:
    if row.values.get(column) is None:
        has = [name for name, value in row.values.items() if value is not None]
        raise ValueError(f"has no value in column {column!r}, only in {has!s:.200}. Name one of those, or mend the row")
    return row.values[column]


def _fields(row: Row, columns: dict[str, str]) -> dict[str, bytes]:
    if columns:
        return {name: _field(name, column, row) for name, column in columns.items()}
    if row.line:
        return {"json": row.line.encode()}
    # Column by column, so that an error can name the one that JSON cannot hold.
    pairs = [_json({name: value}, name)[1:-1] for name, value in row.values.items()]
    return {"json": f"{{{', '.join(pairs)}}}".encode()}


def _json(value: Any, column: str) -> str:
    def as_text(other: Any) -> str:  # dates, decimals and the like
        if isinstance(other, bytes):
            raise ValueError(
                f"has bytes in column {column!r}, which JSON cannot hold. Name the columns to store, with a file's "
                f"bytes under its extension: --field jpg={column}"
            )
        return str(other)

    return json.dumps(value, default=as_text)


def _field(name: str, column: str, row: Row) -> bytes:
    value = _value(row, column)
    if isinstance(value, dict) and isinstance(value.get("bytes"), bytes):  # how Hugging Face's datasets keep a file
        value = value["bytes"]
    if isinstance(value, bytes):
        data = value
        # Media are left to `check`, since decoding them is slow.
        is_media = is_image(name) or is_video(name, data) or is_sound(extension(name), data)
        why = None if is_media else why_undecodable(name, data)
    else:
        if name.endswith("cls") and isinstance(value, float) and value.is_integer():
            value = int(value)  # 3.0 is how a table's exporter writes the label 3
        is_text = isinstance(value, str) and not name.endswith("json")
        text = str(value) if is_text else _json(value, column)
        data = text.encode(errors="surrogatepass")  # half of a surrogate pair is passed on, for the next line to refuse
        why = why_undecodable(name, data) or why_undecodable("txt", data)
    if why:
        raise ValueError(
            f"has {value!r:.60} in column {column!r}, which is no {name} ({why}). Mend the row, or store the column "
            "under another extension"
        )
    return data


def _new_key(value: Any, taken: set[str]) -> str:
    """The key that a column's value gives. It is added to `taken`."""
    text = str(value)
    is_name = re.fullmatch(r"(?!__)([^/]+/)*[^/]+", text) and text.isprintable()
    if type(value) not in (str, int) or not is_name:
        raise ValueError(
            f"has the key {value!r:.60}, but a key is a whole number or a name. Choose another --key, or none"
        )
    key = text.replace(".", "_")
    if key in taken:
        raise ValueError(f"has the key {key!r} of an earlier line or row. Choose another --key, or none")
    taken.add(key)
    return key
