"""Tell how many samples a plain tar holds for each byte, at a few places and from few bytes."""

from bisect import bisect_right
from functools import partial
from itertools import islice

from streammix.formats.bytewise import HEAD_BYTES
from streammix.formats.protocol import Block, Density, ReadContext
from streammix.formats.tar.blocks import parse_block
from streammix.formats.tar.headers import RECORD, first_member, padded
from streammix.formats.tar.hopping import hop_through
from streammix.storage.files import File
from streammix.storage.store import Store, concurrently

_LARGE_SAMPLE = 256 << 10
_LARGE_SAMPLES_SEEN = 4
_MOST_HOPS = 32
_STRETCH_SAMPLES = 3
_SHORTEST_STRETCH = 32 << 10


def densities(store: Store, file: File, sample_bytes: int, offsets: list[int]) -> list[Density]:
    """`sample_bytes` is a first guess."""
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
    passed: list[int] = []
    for parsed in islice(hop_through(store, file, passed.append, HEAD_BYTES), _MOST_HOPS):
        ends += parsed.ends
        if len(ends) >= _LARGE_SAMPLES_SEEN:
            break
    else:
        density = max(1, len(ends)) / sum(passed)
        return Density(density, density)
    # So few differ much by chance, which shows in how unevenly their two halves divide the bytes.
    density = len(ends) / ends[-1]
    share = ends[len(ends) // 2 - 1] / ends[-1]
    return Density(2 * density * (1 - share), 2 * density * share, ends[-1] // 2)


def _density_at(context: ReadContext, file: File, stretch: int, offset: int) -> Density:
    # The blocks at a shard's ends are avoided: the first has a sample or two more than others, and the last fewer.
    margin = padded(2 * context.typical)
    start = max(margin, min(offset, padded(file.size) - 2 * stretch - margin))
    data = context.store.read(file, start, start + 2 * stretch + margin + 4 * RECORD)
    ends = parse_block(context, Block(file, start, start + 2 * stretch), data).ends
    # They are divided as two blocks would divide them, which spares parsing twice.
    first = len(ends)
    member = first_member(data, stretch)
    if member == first_member(data):
        first = 0
    elif member:
        first = min(first, bisect_right(ends, start + member.end) + 1)
    return Density(first / stretch, (len(ends) - first) / stretch, stretch)
