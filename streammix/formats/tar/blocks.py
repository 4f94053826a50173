"""Read the samples that belong to a byte range of a plain tar, with no index.

For a boundary, take the first member header at or after it. The first sample that ends after that member is the last
one of the earlier block. The later block's reader skips the member, whose long name it may have missed, and drops the
first sample that it sees. Both judge by the same bytes, so the blocks of a shard partition its samples.
"""

from bisect import bisect_right
from functools import cache

from streammix.errors import ShardError
from streammix.formats.expanding import Expanded
from streammix.formats.protocol import Block, Parsed, ReadContext
from streammix.formats.tar.headers import RECORD, Buffer, first_member, padded, parse_header, with_magic
from streammix.formats.tar.offsets import Fetched
from streammix.formats.tar.samples import SampleParser
from streammix.formats.tar.sequential import read_shard
from streammix.storage.files import File, printable
from streammix.storage.store import Store


def is_whole(store: Store, file: File) -> bool:
    """The shard's name does not tell."""
    header = parse_header(store.read(file, 0, RECORD)) if file.ranges else None
    return not (header and header.ustar)


def fetch_block(context: ReadContext, block: Block) -> Parsed | Fetched:
    """Leaves the block in the buffer, unparsed, where it can. Its start and stop are multiples of 512."""
    chunk = context.store.view(
        block.file, block.start, _reach(block.start, block.stop, context.typical), context.buffer
    )
    if context.buffer and isinstance(chunk, memoryview):
        offset = context.buffer.offset_of(chunk)
        return Fetched(block, chunk, offset, with_magic(chunk) + offset // RECORD)
    return parse_block(context, block, bytes(chunk))


def _reach(start: int, stop: int, typical: int) -> int:
    """The block's last sample ends within two of `stop`. A large block can afford to allow for uneven ones."""
    return stop + 2 * padded(typical) + 4 * RECORD + min(16 << 10, padded((stop - start) // 200))


def _entry(chunk: Buffer, start: int, stop: int) -> int | None:
    """Where the block's walk begins, or None if the block holds no header."""
    if not start:
        return 0
    member = first_member(chunk)
    return start + member[1] if member and start + member[0] < stop else None


def parse_block(context: ReadContext, block: Block, chunk: bytes) -> Parsed:
    """`chunk` is what has been fetched from the block's start on."""
    (file, start, stop), store, typical, turn = block, context.store, context.typical, context.turn
    position, step, entry = start, padded(typical) + 4 * RECORD, _entry(chunk, start, stop)
    if entry is None:
        return Parsed([], [], [])
    head = cache(lambda: next(read_shard(Expanded(store, file, 4 * (typical + RECORD)))).samples())
    parser = SampleParser(file.shown, store.limits, offset=entry, entered=bool(start), elsewhere=head)
    walker, ends = parser.walker, parser.parsed.ends
    limit = None  # the end of the first member at or after `stop`
    while True:
        with turn:
            if limit is None and (member := first_member(chunk, max(0, stop - position))):
                walker.landmark, limit = position + member[0], position + member[1]
            if position + len(chunk) >= entry:
                parser.feed(chunk, max(0, entry - position))
        position = max(position + len(chunk), entry)
        if position >= file.size:
            if entry <= file.size:
                parser.finish()
            break
        if limit is not None and parser.finished > bisect_right(ends, limit):
            break
        chunk = store.read(file, position, position + padded(walker.wanted) + step)
        step = min(2 * step, 4 << 20)
    if limit is not None and not walker.landed:
        raise ShardError(
            f"{printable(file.shown)} holds a tar, or bytes like a tar header, inside a member at byte "
            f"{walker.landmark:,}, so it cannot be entered in the middle. Pass index=True."
        )
    owned = slice(bool(start), None if limit is None else bisect_right(ends, limit) + 1)
    with turn:
        parsed = parser.take(last=True)
    return Parsed(parsed.entries[owned], parsed.starts[owned], parsed.ends[owned])
