"""Read any tar from front to back."""

import sys
from collections.abc import Callable, Iterator

from streammix.formats.expanding import Expanded
from streammix.formats.protocol import Parsed
from streammix.formats.tar.samples import SampleParser

_LARGEST_STEP = 8 << 20


def read_shard(
    source: Expanded, remember: int = sys.maxsize, watch: Callable[[bytes], None] = lambda _: None
) -> Iterator[Parsed]:
    """A shard's entries, as each chunk finishes them. `watch` is shown every chunk."""
    parser = SampleParser(source.file.shown, source.limits, remember=remember)
    # A large member is fetched in large requests, however small the chunks.
    while data := source.read(max(source.chunk, min(parser.walker.wanted, _LARGEST_STEP))):
        watch(data)
        parser.feed(data)
        del data
        yield parser.take()
    if source.damage:
        parser.damaged(source.damage)
    else:
        parser.finish()
    yield parser.take()
