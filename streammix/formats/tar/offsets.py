"""A block of like samples as a table of offsets, so that a sample's objects are made only when it is served.

A shuffled window of ready-made dicts is far larger than the processor's cache, and making and freeing those costs more
than parsing. This is a shortcut: it answers only where the parser would give the same samples and no problem.
"""

from collections.abc import Iterable, Iterator
from itertools import groupby
from typing import NamedTuple, TypeVar

import numpy as np
from numpy.typing import NDArray

from streammix.formats.protocol import Block, Offsets
from streammix.formats.tar.headers import RECORD, OrdinaryHeaders
from streammix.formats.tar.samples import alike_fields, next_key, split_names
from streammix.formats.tar.walk import USUAL_PADDING

T = TypeVar("T")

_HEADERS_AT_ONCE = 2000  # one block of large samples has too few to pay for NumPy's set-up


class Fetched(NamedTuple):
    """A block whose bytes lie in a buffer and reach a little further."""

    block: Block
    chunk: memoryview
    offset: int  # of the chunk in the buffer
    magic: NDArray[np.intp]  # the records that look like headers, numbered within the buffer


def in_groups(parts: Iterable[T]) -> Iterator[list[T]]:
    """As they arrive, in groups that are worth a call of `with_offsets`."""
    group: list[T] = []
    headers = 0
    for part in parts:
        group.append(part)
        if isinstance(part, Fetched) and (headers := headers + len(part.magic)) >= _HEADERS_AT_ONCE:
            yield group
            group, headers = [], 0
    if group:
        yield group


def with_offsets(parts: list[Fetched | T], buffer: memoryview, largest: int) -> list[Offsets | Fetched | T]:
    """The parts, with offsets in place of the fetched blocks that allow it."""
    magic = [part.magic for part in parts if isinstance(part, Fetched)]
    headers = OrdinaryHeaders(buffer, np.sort(np.concatenate([np.zeros(0, np.intp), *magic])))
    return [(_offsets_of(headers, part, largest) or part) if isinstance(part, Fetched) else part for part in parts]


def _offsets_of(headers: OrdinaryHeaders, fetched: Fetched, largest: int) -> Offsets | None:
    """A run holds every record in its reach that looks like a header, so the rule for boundaries can be read off it."""
    (file, start, stop), chunk, offset, magic = fetched
    entry = int(magic[0]) * RECORD if start and len(magic) else offset
    columns = headers.columns_from(entry, offset + len(chunk), largest)
    if columns is None:
        return None
    names, starts, stops, ends = columns
    keys, suffixes = split_names(names)
    border = int(starts.searchsorted(offset + stop - start + RECORD))
    first, last = next_key(keys, 1) if start else 0, next_key(keys, border + 1)
    if first >= last or "" in keys:
        return None
    if last == len(keys):  # only the shard's end marker shows that the last sample is whole
        rest = np.asarray(chunk[ends[-1] - offset :])
        if start + len(chunk) < file.size or not RECORD <= len(rest) <= USUAL_PADDING or rest.any():
            return None
    width = next_key(keys, first) - first
    around = [key for side in (keys[:first], keys[last:]) for key, _ in groupby(side)]
    fields = alike_fields(keys, suffixes, first, last, width, set(around))
    if fields is None or len(set(around)) < len(around):  # the parser judges a key that comes back
        return None
    ranges = np.array([starts[first:last], stops[first:last]]).T.reshape(-1, 2 * width)
    size = int(ends[last - 1] - (ends[first - 1] if first else offset))
    return Offsets(file.shown, keys[first:last:width], fields, ranges, size)
