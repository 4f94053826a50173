"""Turn a folder of files, JSON Lines or other tars into samples that are ready to be written."""

import json
import os
import re
import tempfile
from collections import defaultdict
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Generic, TypeVar

from xopen import xopen

from streammix.cli.common.fields import is_image, why_undecodable
from streammix.cli.common.output import status
from streammix.errors import ConfigError, SampleError, ShardError
from streammix.formats.expanding import Damage, Expanded
from streammix.formats.tar.headers import decode_name
from streammix.formats.tar.walk import Boundary, Files, Unreadable, Walker
from streammix.plan.order import shuffled
from streammix.settings import Limits
from streammix.storage.faults import describe
from streammix.storage.files import SHARD_NAME, File, is_local, redact
from streammix.storage.listing import list_files
from streammix.storage.store import Store

T = TypeVar("T")
Advance = Callable[[int], None]
Samples = Iterator[tuple[str, dict[str, bytes]]]  # each key with its fields

_JSON_LINES = re.compile(r"\.(jsonl|ndjson|json)(\.(gz|bz2|xz|zst))?$", re.IGNORECASE)
_CLUTTER = {"thumbs.db", "desktop.ini", "__macosx"}
_LONGEST_LINE = 100_000_000
_CHUNK = 4 << 20


@dataclass
class Imported:
    read: Callable[[Advance], Samples]
    size: int  # of the input, which `read` advances through
    classes: dict[str, int] = field(default_factory=dict)
    skipped: list[str] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)


def kind_of(inputs: list[str]) -> str:
    if all(_JSON_LINES.search(word) for word in inputs):
        return "jsonl"
    folder = os.path.expanduser(inputs[0])
    if not os.path.isdir(folder):
        if os.path.isfile(folder) and not SHARD_NAME.search(folder):
            raise ConfigError(f"INPUT is a folder, .jsonl files or tars, but got {folder}. Say which with --from.")
        return "tars"
    names = [name for name in os.listdir(folder) if not name.startswith(".")]
    for kind, pattern, glob in (("tars", SHARD_NAME, "*.tar"), ("jsonl", re.compile(r"(?i)\.jsonl\b"), "*.jsonl")):
        if found := [name for name in names if pattern.search(name)]:
            if kind == "tars" and len(found) == len(names):
                return kind
            raise ConfigError(
                f"{folder} holds {found[0]}. To import such files, give a pattern like '{os.path.join(folder, glob)}'. "
                "To store each file of the folder as it is, add --from files."
            )
    return "files"


def from_files(
    inputs: list[str], out: str, first_dot: bool, label: bool, names: list[str] | None, seed: int | None
) -> Imported:
    """Files whose paths differ only in their extensions make one sample."""
    root = Path(inputs[0]).expanduser()
    if len(inputs) > 1 or not is_local(inputs[0]) or not root.is_dir():
        raise ConfigError(f"Files are taken from one local folder, but got {redact(' '.join(inputs)):.200}.")
    if root.resolve() == Path(out).resolve():
        raise ConfigError(f"INPUT and OUT are both {root}. Write the shards to a folder of their own.")
    groups: _Groups[None] = _Groups(first_dot, str(root))
    size, limit = 0, Limits().member_bytes
    with status(f"Listing {root}"):
        paths = list(_walk(root, {Path(out).resolve()}))
    for path in paths:
        name = path.relative_to(root).as_posix()
        if groups.add(name, None):
            if not path.is_file():
                raise SampleError(f"{path} is a broken link, or not a regular file. Mend or remove it.")
            size += (amount := path.stat().st_size)
            if amount > limit:
                raise SampleError(f"{path} has {amount:,} bytes, over the limit of {limit:,} for a member. Split it.")
    keys = sorted(groups.samples)
    classes = _classes(groups, names) if label or names else {}

    def read(advance: Advance) -> Samples:
        for place in range(len(keys)) if seed is None else shuffled(len(keys), seed):
            members = groups.samples[keys[place]]
            fields = {field: (root / name).read_bytes() for field, (name, _) in members.items()}
            advance(sum(map(len, fields.values())))
            yield keys[place], fields | ({"cls": b"%d" % classes[keys[place].partition("/")[0]]} if classes else {})

    twins = [key for key in keys if sum(is_image(field) and "." not in field for field in groups.samples[key]) > 1]
    warning = "{:,} sample(s), such as {}, join two images of one name. If these are different pictures, rename one."
    warnings = [warning.format(len(twins), twins[0])] if 0 < len(twins) < len(keys) else []
    return Imported(read, size, classes, groups.skipped, warnings)


def _walk(folder: Path, barred: set[Path]) -> Iterator[Path]:
    """Follows links, except into `barred`: the output, and the folders above, which would make a loop."""
    if (real := folder.resolve()) not in barred:
        for path in sorted(folder.iterdir()):
            yield from _walk(path, barred | {real}) if path.is_dir() and not _is_clutter(path.name) else [path]


def _is_clutter(name: str) -> bool:
    return name.startswith(".") or name.lower() in _CLUTTER


class _Groups(Generic[T]):
    """Members by key and field, each with its name and where its bytes are."""

    def __init__(self, first_dot: bool, where: str) -> None:
        self.samples: dict[str, dict[str, tuple[str, T]]] = defaultdict(dict)
        self.skipped: list[str] = []
        self._stems: dict[str, str] = {}
        self._first_dot, self._where = first_dot, where

    def add(self, name: str, place: T) -> bool:
        *folders, base = name.split("/")
        parts = [part for part in (*folders, base) if part not in (".", "..")]
        if "." not in base.strip(".") or any(map(_is_clutter, parts)) or re.match(r"__[^/]*__/", name):
            self.skipped.append(name)
            return False
        stem, suffix = re.split(r"\." if self._first_dot else r"\.(?=[^.]*(?:\.gz)?$)", base, maxsplit=1)
        key, field = "/".join([*folders, stem.replace(".", "_")]), suffix.lower()
        sample = self.samples[key]
        if field in sample or self._stems.setdefault(key, stem) != stem:
            other = sample.get(field, next(iter(sample.values())))[0]
            raise SampleError(f"In {self._where}, {other} and {name} would both be sample {key!r}. Rename one of them.")
        sample[field] = name, place
        return True


def _classes(groups: _Groups[None], names: list[str] | None) -> dict[str, int]:
    """Sub-folders are numbered in the order of their names, unless the names are given, or are all numbers."""
    for key, members in groups.samples.items():
        name = members.get("cls", next(iter(members.values())))[0]
        if "/" not in key or "cls" in members:
            why = "is a label already" if "cls" in members else "lies in no sub-folder, so it has no label"
            raise SampleError(f"{name} {why}. Move it away, or leave --label out.")
    found = sorted({key.partition("/")[0] for key in groups.samples})
    if names is None:
        if all(name.isdecimal() for name in found):
            return {name: int(name) for name in sorted(found, key=int)}
        names = found
    if len(set(names)) < len(names) or not all(names):
        raise ConfigError(f"--classes must name each class once, but is {','.join(names):.200}.")
    if unknown := [name for name in found if name not in names]:
        raise ConfigError(f"The sub-folder {unknown[0]!r} is not in --classes. Add it there, or move it away.")
    return {name: number for number, name in enumerate(names)}


def from_json_lines(inputs: list[str], store: Store, picks: list[str], key_column: str | None) -> Imported:
    """Each line is a sample: whole as the field `json`, or just the columns that `picks` name."""
    columns = {}
    for pick in picks:
        name, _, column = pick.partition("=")
        if not column or not re.fullmatch(r"[^\W_]\w*(\.\w+)*", name) or name.lower() in columns:
            raise ConfigError(f"--field takes FIELD=COLUMN, such as txt=text, once for each field, but got {pick!r}.")
        columns[name.lower()] = column
    if not all(map(is_local, inputs)):
        raise ConfigError("JSON Lines are read from a disk, not from a URL. Download them first.")
    files = list_files(inputs, store)

    def read(advance: Advance) -> Samples:
        keys: set[str] = set()
        count = 0
        for file in files:
            for number, line in _lines(file, advance):
                try:
                    key, fields = _row(line, columns, key_column)
                    if key in keys:
                        raise ValueError(f"has the key {key!r} of an earlier line. Choose another --key, or none")
                except ValueError as error:
                    raise SampleError(f"{file.shown}, line {number:,}, {error}.") from None
                keys.update([key] if key else [])
                yield key or f"{count:09}", fields
                count += 1

    return Imported(read, sum(file.size for file in files))


def _lines(file: File, advance: Advance) -> Iterator[tuple[int, str]]:
    number = shown = 0
    with open(file.url, "rb") as stored, xopen(stored, "rt", encoding="utf-8-sig", threads=0) as text:
        while True:
            try:
                line = text.readline(_LONGEST_LINE)
            except UnicodeDecodeError:
                raise SampleError(f"{file.shown} is not UTF-8 text after line {number:,}. Save it as UTF-8.") from None
            except Exception as error:  # each decompressor has its own class
                raise SampleError(f"{file.shown} is damaged after line {number:,} ({describe(error)}).") from None
            if not line:
                return
            number += 1
            if len(line) == _LONGEST_LINE:
                raise SampleError(f"{file.shown}, line {number:,}, has over {_LONGEST_LINE:,} characters. Split it.")
            if not number % 1000:
                advance(stored.tell() - shown)
                shown = stored.tell()
            if line := line.strip():
                yield number, line


def _row(line: str, columns: dict[str, str], key_column: str | None) -> tuple[str | None, dict[str, bytes]]:
    one_a_line = "Write one JSON object on each line (`jq -c '.[]'` does so for an array)"
    try:
        row = json.loads(line)
    except (ValueError, RecursionError) as error:
        raise ValueError(f"is not JSON ({getattr(error, 'msg', error)}): {line:.60}. {one_a_line}") from None
    if not isinstance(row, dict):
        raise ValueError(f"is not an object: {line:.60}. {one_a_line}")

    def value_of(column: str) -> Any:
        if row.get(column) is None:
            has = [name for name, value in row.items() if value is not None]
            raise ValueError(f"has no value in column {column!r}, only in {has!s:.200}. Mend or remove the line")
        return row[column]

    fields = {} if columns else {"json": line.encode()}
    for name, column in columns.items():
        value = value_of(column)
        is_text = isinstance(value, str) and not name.endswith("json")
        # 3.0 is how a table's exporter writes the label 3.
        value = int(value) if name.endswith("cls") and isinstance(value, float) and value.is_integer() else value
        # Half of a surrogate pair is passed on, for the next line to refuse.
        fields[name] = (str(value) if is_text else json.dumps(value)).encode(errors="surrogatepass")
        if why := why_undecodable(name, fields[name]) or why_undecodable("txt", fields[name]):
            raise ValueError(f"has {value!r:.60} in column {column!r}, which is no {name} ({why}). Mend the line")
    if key_column is None:
        return None, fields
    key = value_of(key_column)
    if type(key) not in (str, int) or not re.fullmatch(r"(?!__)([^/]+/)*[^/]+", str(key)) or not str(key).isprintable():
        raise ValueError(f"has the key {key!r:.60}, but a key is a whole number or a name. Choose another --key")
    return str(key).replace(".", "_"), fields


def from_tars(inputs: list[str], store: Store, first_dot: bool) -> Imported:
    """Gathers each sample's members from anywhere in its tar, through a temporary file."""
    files = list_files(inputs, store)
    skipped: list[str] = []

    def read(advance: Advance) -> Samples:
        for file in files:
            with tempfile.TemporaryFile() as spool:
                for groups in _spooled(store, file, first_dot, spool):
                    skipped.extend(groups.skipped)
                    spool.flush()
                    for key, members in groups.samples.items():
                        yield key, {field: os.pread(spool.fileno(), *place) for field, (_, place) in members.items()}
            advance(file.size)

    return Imported(read, sum(file.size for file in files), skipped=skipped)


def _spooled(store: Store, file: File, first_dot: bool, spool: Any) -> Iterator[_Groups[tuple[int, int]]]:
    """The members of each tar in the file (`cat` may have joined several), by their size and place in `spool`."""
    source, walker = Expanded(store, file, _CHUNK), Walker(file.shown, 0, store.limits)
    groups: _Groups[tuple[int, int]] = _Groups(first_dot, file.shown)
    while data := source.read(_CHUNK):
        for event in walker.feed(data):
            if isinstance(event, Files):
                names = decode_name(event.run.names).split("\0")[:-1]
                for name, start, stop in zip(names, event.run.starts, event.run.stops, strict=True):
                    if groups.add(name, (stop - start, spool.tell())):
                        spool.write(memoryview(event.data)[start:stop])
            elif isinstance(event, Boundary):
                yield groups
                groups = _Groups(first_dot, file.shown)
            elif isinstance(event, Unreadable) and groups.add(name := decode_name(event.name), (0, 0)):
                raise ShardError(f"{file.shown}: member {name} {event.why}.")
            elif isinstance(event, Damage):
                raise ShardError(f"{file.shown} {event.what}. Copy or write it again.")
    if damage := source.damage or walker.finish():
        raise ShardError(f"{file.shown} {damage.what}. Copy or write it again.")
    yield groups
