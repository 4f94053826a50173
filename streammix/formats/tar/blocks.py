"""Read the samples that belong to a byte range of a plain tar, with no index.

For a border, take the first member header at or after it. The first sample that ends after that member is the last
one of the earlier block. The later block's reader skips the member, whose long name it may have missed, and drops the
first sample that it sees. Both judge by the same bytes, so the blocks of a shard partition its samples.

    a.jpg a.cls b.jpg b.cls c.jpg c.cls d.jpg d.cls

With a border inside `b.jpg`, that member is `b.cls`. The earlier block gets a, b and c, and the later one starts at d.
"""

from bisect import bisect_right
from functools import cache

from streammix.errors import ShardError
from streammix.formats.expanding import Expanded
from streammix.formats.protocol import Block, Parsed, ReadContext, Sample
from streammix.formats.tar.headers import RECORD, Buffer, first_member, padded, parse_header, with_magic
from streammix.formats.tar.offsets import Fetched
from streammix.formats.tar.samples import SampleParser
from streammix.formats.tar.sequential import read_shard
from streammix.storage.files import File, printable
from streammix.storage.store import Store


def is_whole(store: Store, file: File) -> bool:
    """Only a plain ustar file can be entered in the middle. The shard's name does not tell if it is one."""
    if not file.ranges:
        return True
    header = parse_header(store.read(file, 0, RECORD))
    return header is None or not header.ustar


def fetch_block(context: ReadContext, block: Block) -> Parsed | Fetched:
    """Leaves the block in the buffer, unparsed, where it can. Its start and stop are multiples of 512."""
    fetch_stop = _fetch_stop(block.start, block.stop, context.typical)
    chunk = context.store.view(block.file, block.start, fetch_stop, context.buffer)
    if context.buffer and isinstance(chunk, memoryview):
        offset = context.buffer.offset_of(chunk)
        return Fetched(block, chunk, offset, with_magic(chunk) + offset // RECORD)
    return parse_block(context, block, bytes(chunk))


def _fetch_stop(start: int, stop: int, typical: int) -> int:
    """The block's last sample ends within two samples of `stop`. A large block can allow for uneven ones too."""
    return stop + 2 * padded(typical) + 4 * RECORD + min(16 << 10, padded((stop - start) // 200))


def _entry(chunk: Buffer, start: int, stop: int) -> int | None:
    """Where the block's walk begins, or None if the block holds no header."""
    if not start:
        return 0
    member = first_member(chunk)
    if member is None or start + member.start >= stop:
        return None
    return start + member.end


def parse_block(context: ReadContext, block: Block, chunk: bytes) -> Parsed:
    """`chunk` is what has been fetched from the block's start on. More is fetched until the last sample is whole."""
    file, start, stop = block
    store = context.store
    entry = _entry(chunk, start, stop)
    if entry is None:
        return Parsed([], [], [])

    @cache
    def first_samples() -> list[Sample]:
        return next(read_shard(Expanded(store, file, 4 * (context.typical + RECORD)))).samples()

    parser = SampleParser(file.shown, store.limits, offset=entry, entered=start > 0, elsewhere=first_samples)
    walker = parser.walker
    ends = parser.parsed.ends
    position = start  # of `chunk`
    step = padded(context.typical) + 4 * RECORD
    limit = None  # the end of the first member at or after `stop`
    while True:
        with context.turn:
            if limit is None:
                member = first_member(chunk, max(0, stop - position))
                if member:
                    walker.landmark = position + member.start
                    limit = position + member.end
            if position + len(chunk) >= entry:
                parser.feed(chunk, max(0, entry - position))
        position = max(position + len(chunk), entry)
        if position >= file.size:
            if entry <= file.size:
                parser.finish()
            break
        has_last_sample = limit is not None and parser.finished > bisect_right(ends, limit)
        if has_last_sample:
            break
        chunk = store.read(file, position, position + padded(walker.wanted) + step)
        step = min(2 * step, 4 << 20)

    # The next block begins at the landmark. If the chain of headers does not lead there, it is no real header.
    if limit is not None and not walker.landed:
        raise ShardError(
            f"{printable(file.shown)} holds a tar, or bytes like a tar header, inside a member at byte "
            f"{walker.landmark:,}, so it cannot be entered in the middle. Pass index=True."
        )
    first = 1 if start else 0  # the first sample is the earlier block's
    last = None
    if limit is not None:
        last = bisect_right(ends, limit) + 1
    owned = slice(first, last)
    with context.turn:
        parsed = parser.take(last=True)
    return Parsed(parsed.entries[owned], parsed.starts[owned], parsed.ends[owned])
