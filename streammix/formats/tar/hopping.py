"""Find a plain tar's samples by going from header to header, without fetching large payloads.

A video of 100 MB costs one read of 16 kB, which holds its header and the small members before it. Where members are
small the reads grow to 4 MB, and it is an ordinary scan.
"""

from collections.abc import Iterator

from streammix.formats.bytewise import HEAD_BYTES, SCAN_CHUNK
from streammix.formats.protocol import Advance, Parsed
from streammix.formats.tar.samples import SampleParser
from streammix.storage.files import File, is_local
from streammix.storage.store import Store

_GROWTH = 8
_LOCAL_HOP = 128 << 10
_REMOTE_HOP = 1 << 20


def worth_a_hop(file: File) -> int:
    """The bytes that take longer to fetch than another request does."""
    if is_local(file.url):
        return _LOCAL_HOP
    return _REMOTE_HOP


def hop_through(store: Store, file: File, advance: Advance, least_hop: int) -> Iterator[Parsed]:
    """The shard's entries with their right bounds, though a field of over `least_hop` bytes may be cut short."""
    parser = SampleParser(file.shown, store.limits)
    walker = parser.walker
    position = 0
    step = HEAD_BYTES
    while position < file.size:
        is_large_payload = walker.upcoming is not None and walker.wanted >= least_hop
        if is_large_payload and position + walker.wanted <= file.size:
            passed = walker.wanted
            parser.pass_payload()
            step = HEAD_BYTES
        else:
            chunk = store.read(file, position, position + step)
            passed = len(chunk)
            parser.feed(chunk)
            step = min(_GROWTH * step, SCAN_CHUNK)
        position += passed
        advance(passed)
        yield parser.take()
    parser.finish()
    yield parser.take()
