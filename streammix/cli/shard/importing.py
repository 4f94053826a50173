"""Turn a folder of files or other tars into samples that are ready to be written."""

import os
import re
import tempfile
from collections import defaultdict
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Generic, TypeVar

from streammix.cli.output import status
from streammix.cli.payloads import is_image
from streammix.cli.shard.inputs import is_clutter, walk
from streammix.cli.shard.kinds import KeyEnd
from streammix.errors import ConfigError, SampleError, ShardError
from streammix.formats.expanding import Damage, Expanded
from streammix.formats.tar.headers import decode_name
from streammix.formats.tar.walk import Boundary, Files, Unreadable, Walker
from streammix.order.permutations import shuffled
from streammix.settings import Limits
from streammix.storage.files import File, is_local, redact
from streammix.storage.store import Store

T = TypeVar("T")
Advance = Callable[[int], None]
Samples = Iterator[tuple[str, dict[str, bytes]]]  # each key with its fields

_TABLE = re.compile(r"(csv|tsv|arrow|feather|orc|avro|tfrecords?|zip)(\.gz)?")
_CHUNK = 4 << 20


@dataclass
class Imported:
    read: Callable[[Advance], Samples]
    size: int  # of the input, which `read` advances through
    classes: dict[str, int] = field(default_factory=dict)
    skipped: list[str] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)


def from_files(
    inputs: list[str],
    out: str,
    key_end: KeyEnd,
    label: bool,
    names: list[str] | None,
    seed: int | None,
    keeps_tables: bool,
) -> Imported:
    """Files whose paths differ only in their extensions make one sample, or else the files of one folder do.

    Args:
        keeps_tables: the user has said that a table or an archive is a file like any other.
    """
    root = Path(inputs[0]).expanduser()
    if len(inputs) > 1 or not is_local(inputs[0]) or not root.is_dir():
        given = redact(" ".join(inputs))
        raise ConfigError(
            f"Files are taken from one local folder, but got {given:.200}. Put them in one, or link them."
        )
    groups: _Groups[None] = _Groups(key_end, str(root))
    size, limit = 0, Limits().member_bytes
    with status(f"Listing {root}"):
        paths = list(walk(root, {Path(out).resolve()}))
    for path in paths:
        name = path.relative_to(root).as_posix()
        if groups.add(name, None):
            if not path.is_file():
                raise SampleError(f"{path} is a broken link, or not a regular file. Mend or remove it.")
            size += (amount := path.stat().st_size)
            if amount > limit:
                raise SampleError(f"{path} has {amount:,} bytes, over the limit of {limit:,} for a member. Split it.")
    keys = sorted(groups.samples)
    classes = _classes(groups, names) if label or names is not None else {}

    def read(advance: Advance) -> Samples:
        for place in range(len(keys)) if seed is None else shuffled(len(keys), seed):
            members = groups.samples[keys[place]]
            fields = {field: (root / name).read_bytes() for field, (name, _) in members.items()}
            advance(sum(map(len, fields.values())))
            yield keys[place], fields | ({"cls": b"%d" % classes[keys[place].partition("/")[0]]} if classes else {})

    warnings = []
    doubled = [key for key in keys if sum(is_image(field) and "." not in field for field in groups.samples[key]) > 1]
    if 0 < len(doubled) < len(keys):
        problem = f"{len(doubled):,} sample(s), such as {doubled[0]}, join two images of one name"
        if classes:  # a sample of a class is one picture, so training would take one of the two
            raise SampleError(f"{problem}, so one of them would get no label of its own. Rename one.")
        warnings.append(f"{problem}. If these are different pictures, rename one.")
    tables = [key for key in keys if all(map(_TABLE.fullmatch, groups.samples[key]))]
    if tables and not keeps_tables:
        raise ConfigError(
            f"{len(tables):,} table(s) or archive(s), such as {tables[0]}, would become one sample each. If that is "
            "meant, add --from files. For a sample of each row, convert them to JSON Lines or Parquet; for one of each "
            "member, unpack them; if they only describe the other files, move them away."
        )
    return Imported(read, size, classes, groups.skipped, warnings)


class _Groups(Generic[T]):
    """Members by key and field, each with its name and where its bytes are."""

    def __init__(self, key_end: KeyEnd, where: str) -> None:
        self.samples: dict[str, dict[str, tuple[str, T]]] = defaultdict(dict)
        self.skipped: list[str] = []
        self._stems: dict[str, str] = {}
        self._key_end, self._where = key_end, where

    def add(self, name: str, place: T) -> bool:
        *folders, base = name.split("/")
        parts = [part for part in (*folders, base) if part not in (".", "..")]
        if "." not in base.strip(".") or any(map(is_clutter, parts)) or re.match(r"__[^/]*__/", name):
            self.skipped.append(name)
            return False
        if self._key_end is KeyEnd.FOLDER:
            if len(parts) < 2:
                raise SampleError(f"In {self._where}, {name} lies in no folder. Move it away, or leave --key out.")
            stem, suffix = folders.pop(), base
        elif self._key_end is KeyEnd.FIRST_DOT:
            stem, suffix = base.split(".", 1)
        else:
            stem, suffix = re.split(r"\.(?=[^.]*(?:\.gz)?$)", base, maxsplit=1)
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
            raise SampleError(f"{name} {why}. Move it away, or leave --label and --classes out.")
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


def from_tars(files: list[File], store: Store, key_end: KeyEnd) -> Imported:
    """Gathers each sample's members from anywhere in its tar, through a temporary file."""
    skipped: list[str] = []

    def read(advance: Advance) -> Samples:
        for file in files:
            with tempfile.TemporaryFile() as spool:
                for groups in _spooled(store, file, key_end, spool):
                    skipped.extend(groups.skipped)
                    spool.flush()
                    for key, members in groups.samples.items():
                        yield key, {field: os.pread(spool.fileno(), *place) for field, (_, place) in members.items()}
            advance(file.size)

    return Imported(read, sum(file.size for file in files), skipped=skipped)


def _spooled(store: Store, file: File, key_end: KeyEnd, spool: Any) -> Iterator[_Groups[tuple[int, int]]]:
    """The members of each tar in the file (`cat` may have joined several), by their size and place in `spool`."""
    source, walker = Expanded(store, file, _CHUNK), Walker(file.shown, 0, store.limits)
    groups: _Groups[tuple[int, int]] = _Groups(key_end, file.shown)
    while data := source.read(_CHUNK):
        for event in walker.feed(data):
            if isinstance(event, Files):
                names = decode_name(event.run.names).split("\0")[:-1]
                for name, start, stop in zip(names, event.run.starts, event.run.stops, strict=True):
                    if groups.add(name, (stop - start, spool.tell())):
                        spool.write(memoryview(event.data)[start:stop])
            elif isinstance(event, Boundary):
                yield groups
                groups = _Groups(key_end, file.shown)
            elif isinstance(event, Unreadable) and groups.add(name := decode_name(event.name), (0, 0)):
                raise ShardError(f"{file.shown}: member {name} {event.why}.")
            elif isinstance(event, Damage):
                raise ShardError(f"{file.shown} {event.what}. Copy or write it again.")
    if damage := source.damage or walker.finish():
        raise ShardError(f"{file.shown} {damage.what}. Copy or write it again.")
    yield groups
