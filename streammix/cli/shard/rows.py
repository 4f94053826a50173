"""Turn the rows of JSON Lines and Parquet files into samples."""

import json
import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple

from xopen import xopen

from streammix.catalog.finding import FoundShards
from streammix.cli.payloads import extension, is_image, why_undecodable
from streammix.cli.shard.importing import Advance, Imported, Samples
from streammix.errors import ConfigError, SampleError
from streammix.media.kinds import is_sound
from streammix.storage.faults import describe

_LONGEST_LINE = 100_000_000


class Row(NamedTuple):
    place: str
    values: dict[str, Any]
    line: str | None = None


Reader = Callable[[Path, list[str], Advance], Iterator[Row]]  # the list has the columns that are needed, if not all are


def from_rows(found: FoundShards, reader: Reader, picks: list[str], key_column: str | None) -> Imported:
    """Each row is a sample: whole as the field `json`, or just the columns that `picks` name."""
    columns = {}
    for pick in picks:
        name, _, column = pick.partition("=")
        if not column or not re.fullmatch(r"[^\W_]\w*(\.\w+)*", name) or name.lower() in columns:
            raise ConfigError(f"--field takes FIELD=COLUMN, such as txt=text, once for each field, but got {pick!r}.")
        columns[name.lower()] = column
    needed = [*columns.values(), *filter(None, [key_column])] if columns else []

    def rows(advance: Advance) -> Iterator[tuple[Path, Row]]:
        for file in found.files:
            path, from_folders = Path(file.url), found.partitions.get(file.url.rpartition("/")[0], {})
            stored = [column for column in needed if column not in from_folders]
            for row in reader(path, stored, advance):
                if from_folders:
                    row = Row(row.place, row.values | from_folders | row.values)
                yield path, row

    def read(advance: Advance) -> Samples:
        keys: set[str] = set()
        for count, (path, row) in enumerate(rows(advance)):
            with _naming(path, row.place):
                fields = {name: _field(name, column, row) for name, column in columns.items()} or {"json": _whole(row)}
                if key_column is None:
                    key = f"{count:09}"
                elif (key := _key(_value(row, key_column))) in keys:
                    raise ValueError(f"has the key {key!r} of an earlier line or row. Choose another --key, or none")
                else:
                    keys.add(key)
            yield key, fields

    return Imported(read, sum(file.size for file in found.files))


def json_lines(path: Path, needed: list[str], advance: Advance) -> Iterator[Row]:
    remedy = (
        "Write one JSON object on each line (`jq -c '.[]'` does so for an array, and `jq -c .` for an object). To "
        "store files as they are, give their folder and --from files"
    )
    for number, line in _lines(path, advance):
        with _naming(path, place := f"line {number:,}"):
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
    number, shown, size = 0, 0, path.stat().st_size
    try:
        with parquet.ParquetFile(path, buffer_size=1 << 20, pre_buffer=False, page_checksum_verification=True) as file:
            if absent := [column for column in needed if column not in file.schema_arrow.names]:
                raise ConfigError(f"{path} has no column {absent[0]!r}. Name one of {file.schema_arrow.names!s:.300}.")
            for batch in file.iter_batches(64, columns=list(dict.fromkeys(needed)) or None):
                for values in batch.to_pylist():
                    number += 1
                    yield Row(f"row {number:,}", values)
                advance((done := size * number // file.metadata.num_rows) - shown)
                shown = done
    except (ArrowException, OSError) as error:
        why = describe(error)
        raise SampleError(f"{path} is not sound Parquet after row {number:,} ({why}). Copy it again.") from None


def _lines(path: Path, advance: Advance) -> Iterator[tuple[int, str]]:
    number = shown = 0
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
                return advance(path.stat().st_size - shown)
            number += 1
            if len(line) == _LONGEST_LINE:
                raise SampleError(f"{path}, line {number:,}, has over {_LONGEST_LINE:,} characters. Split it.")
            if not number % 1000:
                advance(stored.tell() - shown)
                shown = stored.tell()
            if line := line.strip():
                yield number, line


@contextmanager
def _naming(path: Path, place: str) -> Iterator[None]:
    try:
        yield
    except ValueError as error:
        raise SampleError(f"{path}, {place}, {error}.") from None


def _value(row: Row, column: str) -> Any:
    if row.values.get(column) is None:
        has = [name for name, value in row.values.items() if value is not None]
        raise ValueError(f"has no value in column {column!r}, only in {has!s:.200}. Name one of those, or mend the row")
    return row.values[column]


def _whole(row: Row) -> bytes:
    return (
        row.line or "{" + ", ".join(_json({name: value}, name)[1:-1] for name, value in row.values.items()) + "}"
    ).encode()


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
        is_media = is_image(name) or is_sound(extension(name), value)  # which `check` decodes, since that is slow
        data, why = value, None if is_media else why_undecodable(name, value)
    else:
        is_text = isinstance(value, str) and not name.endswith("json")
        # 3.0 is how a table's exporter writes the label 3.
        value = int(value) if name.endswith("cls") and isinstance(value, float) and value.is_integer() else value
        # Half of a surrogate pair is passed on, for the next line to refuse.
        data = (str(value) if is_text else _json(value, column)).encode(errors="surrogatepass")
        why = why_undecodable(name, data) or why_undecodable("txt", data)
    if why:
        raise ValueError(
            f"has {value!r:.60} in column {column!r}, which is no {name} ({why}). Mend the row, or store the column "
            "under another extension"
        )
    return data


def _key(key: Any) -> str:
    if type(key) not in (str, int) or not re.fullmatch(r"(?!__)([^/]+/)*[^/]+", str(key)) or not str(key).isprintable():
        raise ValueError(
            f"has the key {key!r:.60}, but a key is a whole number or a name. Choose another --key, or none"
        )
    return str(key).replace(".", "_")
