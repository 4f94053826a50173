"""Look into a few shards at start-up, to size the blocks and to catch what a block cannot show."""

import hashlib
from collections.abc import Sequence
from itertools import combinations
from typing import NamedTuple

from streammix.formats.bytewise import SCAN_CHUNK
from streammix.formats.expanding import Expanded
from streammix.formats.protocol import Block, Probe, ReadContext, Sample
from streammix.formats.tar.blocks import is_whole, parse_block
from streammix.formats.tar.headers import RECORD, first_member
from streammix.formats.tar.sequential import read_shard
from streammix.storage.files import File
from streammix.storage.store import Store, concurrently

_CHUNK = 32 << 10
_READ_AHEAD = 512 << 10  # a few images in one request
_ENOUGH_SAMPLES = 4
_ENOUGH_BYTES = 2 << 20


class _Head(NamedTuple):
    """A shard's first few samples."""

    samples: list[Sample]
    size: int  # the bytes that they take
    plain: bool  # the shard can be entered in the middle
    problems: list[str]


def probe(store: Store, files: Sequence[File]) -> Probe:
    heads = concurrently(lambda file: _head(store, file), files)
    samples = [sample for head in heads for sample in head.samples]
    typical = 8 * RECORD
    if samples:
        typical = max(2 * RECORD, sum(head.size for head in heads) // len(samples))
    # Payloads start on a record, so a tar within one shows as it would to a reader that entered there.
    nested = any(first_member(value) for sample in samples for value in sample.values() if type(value) is bytes)
    whole = nested or not any(head.plain for head in heads)
    for file, head in zip(files, heads, strict=True):
        if _looks_unsorted(store, file, head, typical, head.plain and not whole):
            for _ in read_shard(Expanded(store, file, SCAN_CHUNK)):  # raises if it is
                pass
            break
    problems = [text for head in heads for text in head.problems]
    return Probe(typical, whole, _digest(samples), problems, sound=bool(samples))


def _digest(samples: list[Sample]) -> str:
    digest = hashlib.blake2b(digest_size=8)
    for sample in samples:
        for field, value in sample.items():
            if type(value) is bytes:
                digest.update(value)
            elif field != "__url__":  # the shards may move
                digest.update(ascii(value).encode())
    return digest.hexdigest()


def _head(store: Store, file: File) -> _Head:
    samples: list[Sample] = []
    problems: list[str] = []
    size = 0
    source = Expanded(store, file, _CHUNK, read_ahead=min(_READ_AHEAD, file.size // 64))
    for parsed in read_shard(source):
        samples += parsed.samples()
        problems += parsed.problems()
        if parsed.samples():
            size = parsed.ends[-1]
        has_read_enough = source.position >= _ENOUGH_BYTES and (samples or problems)
        if len(samples) >= _ENOUGH_SAMPLES or has_read_enough:
            break
    return _Head(samples, size, not is_whole(store, file), problems)


def _looks_unsorted(store: Store, file: File, head: _Head, typical: int, can_enter: bool) -> bool:
    """Unsorted members read as samples of one field, and some of these share no field with others."""
    field_sets = _field_sets(head.samples)
    if not any(len(fields) == 1 for fields in field_sets):
        return False
    if can_enter:
        start = max(0, file.size - _CHUNK - _ENOUGH_SAMPLES * typical) // RECORD * RECORD
        data = store.read(file, start, file.size)
        tail = parse_block(ReadContext(store, typical), Block(file, start, file.size), data)
        field_sets |= _field_sets(tail.samples())
    return any(first.isdisjoint(second) for first, second in combinations(field_sets, 2))


def _field_sets(samples: list[Sample]) -> set[frozenset[str]]:
    return {frozenset(sample.keys() - {"__key__", "__url__"}) for sample in samples}
