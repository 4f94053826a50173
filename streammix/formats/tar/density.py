"""Tell how many samples a plain tar holds for each byte, at a few places and from few bytes."""

from functools import partial

from streammix.formats.bytewise import HEAD_BYTES
from streammix.formats.protocol import Block, Density, ReadContext
from streammix.formats.tar.blocks import parse_block
from streammix.formats.tar.headers import RECORD, padded
from streammix.formats.tar.hopping import hop_through
from streammix.formats.tar.samples import SampleParser
from streammix.storage.files import File
from streammix.storage.store import Store, concurrently

_LARGE_SAMPLE = 256 << 10
_LARGE_SAMPLES_SEEN = 4
_STRETCH_SAMPLES = 3
_SHORTEST_STRETCH = 32 << 10


def densities(store: Store, file: File, head: bytes, offsets: list[int]) -> list[Density]:
    """`head` is the shard's first few kilobytes."""
    parser = SampleParser(file.shown, store.limits)
    parser.feed(head)
    sample_bytes = (len(head) + parser.walker.wanted) // max(1, len(parser.parsed.entries))
    if sample_bytes > _LARGE_SAMPLE:
        return [_density_of_large_samples(store, file)]
    stretch = padded(max(_SHORTEST_STRETCH, _STRETCH_SAMPLES * sample_bytes))
    if file.size < 4 * stretch:
        samples = sum(len(parsed.entries) for parsed in hop_through(store, file, lambda _: None, file.size))
        return [Density(samples / file.size, samples / file.size)]
    return concurrently(partial(_density_at, ReadContext(store, sample_bytes), file, stretch), offsets)


def _density_of_large_samples(store: Store, file: File) -> Density:
    """Of the first few. A header in the middle of the shard would take too long to find."""
    ends: list[int] = []
    for parsed in hop_through(store, file, lambda _: None, HEAD_BYTES):
        ends += parsed.ends
        if len(ends) >= _LARGE_SAMPLES_SEEN:
            break
    density = len(ends) / max(ends, default=1)
    return Density(density, density)


def _density_at(context: ReadContext, file: File, stretch: int, offset: int) -> Density:
    # The blocks at a shard's ends are avoided: the first has a sample or two more than others, and the last fewer.
    margin = padded(2 * context.typical)
    start = max(margin, min(offset, padded(file.size) - 2 * stretch - margin))
    data = context.store.read(file, start, start + 2 * stretch + margin + 4 * RECORD)
    first = parse_block(context, Block(file, start, start + stretch), data)
    second = parse_block(context, Block(file, start + stretch, start + 2 * stretch), data[stretch:])
    return Density(len(first.entries) / stretch, len(second.entries) / stretch, stretch)
