"""Turn tars whose members lie in any order into samples."""

import os
import tempfile
from collections.abc import Iterator
from typing import IO, NamedTuple

from streammix.cli.shard.grouping import SampleGroups
from streammix.cli.shard.imported import Advance, Imported, Samples
from streammix.cli.shard.kinds import KeyEnd
from streammix.errors import ShardError
from streammix.formats.expanding import Damage, Expanded
from streammix.formats.tar.headers import decode_name
from streammix.formats.tar.walk import Boundary, Files, Unreadable, Walker
from streammix.storage.files import File
from streammix.storage.store import Store

_CHUNK = 4 << 20


class _Spooled(NamedTuple):
    """Where a member's bytes lie in the temporary file."""

    size: int
    offset: int


def from_tars(files: list[File], store: Store, key_end: KeyEnd) -> Imported:
    """Gathers each sample's members from anywhere in its tar, through a temporary file."""
    skipped: list[str] = []

    def read(advance: Advance) -> Samples:
        for file in files:
            with tempfile.TemporaryFile() as spool:
                for groups in _spool_members(store, file, key_end, spool):
                    skipped.extend(groups.skipped)
                    spool.flush()
                    for key, members in groups.samples.items():
                        yield key, {field: _read(spool, member.location) for field, member in members.items()}
            advance(file.size)

    return Imported(read, sum(file.size for file in files), skipped=skipped)


def _read(spool: IO[bytes], location: _Spooled) -> bytes:
    return os.pread(spool.fileno(), location.size, location.offset)


def _spool_members(store: Store, file: File, key_end: KeyEnd, spool: IO[bytes]) -> Iterator[SampleGroups[_Spooled]]:
    """Copy the members to `spool`, and group those of each tar in the file (`cat` may have joined several)."""
    source = Expanded(store, file, _CHUNK)
    walker = Walker(file.shown, 0, store.limits)
    groups: SampleGroups[_Spooled] = SampleGroups(key_end, file.shown)
    while data := source.read(_CHUNK):
        for event in walker.feed(data):
            if isinstance(event, Files):
                names = decode_name(event.run.names).split("\0")[:-1]
                for name, start, stop in zip(names, event.run.starts, event.run.stops, strict=True):
                    if groups.add(name, _Spooled(stop - start, spool.tell())):
                        spool.write(memoryview(event.data)[start:stop])
            elif isinstance(event, Boundary):
                yield groups
                groups = SampleGroups(key_end, file.shown)
            elif isinstance(event, Unreadable):
                name = decode_name(event.name)
                belongs_to_a_sample = groups.add(name, _Spooled(0, 0))
                if belongs_to_a_sample:
                    raise ShardError(f"{file.shown}: member {name} {event.why}.")
            elif isinstance(event, Damage):
                raise ShardError(f"{file.shown} {event.what}. Copy or write it again.")
    damage = source.damage or walker.finish()
    if damage:
        raise ShardError(f"{file.shown} {damage.what}. Copy or write it again.")
    yield groups
