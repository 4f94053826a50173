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
        if isinstance(part, Fetched):
            headers += len(part.magic)
        if headers >= _HEADERS_AT_ONCE:
            yield group
            group = []
            headers = 0
    if group:
        yield group


def with_offsets(parts: list[Fetched | T], buffer: memoryview, largest: int) -> list[Offsets | Fetched | T]:
    """The parts, with offsets in place of the fetched blocks that allow it."""
    magic = [part.magic for part in parts if isinstance(part, Fetched)]
    headers = OrdinaryHeaders(buffer, np.sort(np.concatenate([np.zeros(0, np.intp), *magic])))
    results: list[Offsets | Fetched | T] = []
    for part in parts:
        offsets = None
        if isinstance(part, Fetched):
            offsets = _offsets_of(headers, part, largest)
        results.append(offsets or part)
    return results


def _offsets_of(headers: OrdinaryHeaders, fetched: Fetched, largest: int) -> Offsets | None:
    """None if anything about the block is unusual.

    A run holds every record in its reach that looks like a header, so the rule for borders (see `blocks`) can be read
    off it. All positions here are in the buffer.
    """
    (file, start, stop), chunk, offset, magic = fetched
    entry = offset
    if start and len(magic):
        entry = int(magic[0]) * RECORD
    columns = headers.columns_from(entry, offset + len(chunk), largest)
    if columns is None:
        return None
    names, starts, stops, ends = columns
    keys, suffixes = split_names(names)

    # The block's own samples are the members from `first` to `last`.
    first = next_key(keys, 1) if start else 0
    at_border = int(starts.searchsorted(offset + stop - start + RECORD))
    last = next_key(keys, at_border + 1)
    if first >= last or "" in keys:
        return None
    if last == len(keys):  # only the shard's end marker shows that the last sample is whole
        rest = np.asarray(chunk[ends[-1] - offset :])
        reaches_end = start + len(chunk) >= file.size
        if not reaches_end or not RECORD <= len(rest) <= USUAL_PADDING or rest.any():
            return None

    width = next_key(keys, first) - first  # members of a sample
    around = [key for side in (keys[:first], keys[last:]) for key, _ in groupby(side)]
    fields = alike_fields(keys, suffixes, first, last, width, set(around))
    if fields is None or len(set(around)) < len(around):  # the parser judges a key that comes back
        return None

    ranges = np.array([starts[first:last], stops[first:last]]).T.reshape(-1, 2 * width)
    begins = ends[first - 1] if first else offset
    return Offsets(file.shown, keys[first:last:width], fields, ranges, size=int(ends[last - 1] - begins))
