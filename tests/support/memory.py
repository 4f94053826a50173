"""Read a shard that is held in memory in each way: whole, by blocks, as offsets, and through its index."""

import random

import numpy as np

from streammix.catalog.fetching import fetch, locate, pages_of
from streammix.catalog.index import Index
from streammix.catalog.tables import IndexFolder, scan
from streammix.errors import ShardError
from streammix.formats.expanding import Expanded
from streammix.formats.protocol import Block, Offsets, ReadContext
from streammix.formats.tar.blocks import fetch_block, is_whole, parse_block
from streammix.formats.tar.format import Tar
from streammix.formats.tar.offsets import in_groups, with_offsets
from streammix.formats.tar.sequential import read_shard
from streammix.readers.sample_buffer import count_of, sample_buffer_of
from streammix.settings import Limits
from streammix.storage.arena import Arena
from streammix.storage.faults import MissingError
from streammix.storage.files import File
from streammix.storage.store import Access, Store

URL = "/shard.tar"


class MemoryStore(Store):
    def __init__(self, contents, limits=None):
        super().__init__(Access(limits=limits or Limits()))
        self.contents = contents

    def stat(self, url):
        if url not in self.contents:
            raise MissingError(f"{url} was not found.")
        return File(url, len(self.contents[url]))

    def read(self, file, start, stop):
        assert 0 <= start <= stop or start >= file.size
        if file.size != self.stat(file.url).size:
            raise MissingError(f"{file.url} has changed.")
        return self.contents[file.url][start:stop]

    def _read(self, file, start, stop, target=None):
        return self.read(file, start, stop)


def _opened(data, limits):
    store = MemoryStore({URL: data}, limits)
    return store, store.stat(URL)


def _gathered(founds):
    founds = list(founds)
    return [one for found in founds for one in found.samples()], [one for found in founds for one in found.problems()]


def read_whole(data, chunk=1 << 20, limits=None):
    """The samples and the problems."""
    return _gathered(read_shard(Expanded(*_opened(data, limits), chunk)))


def read_by_blocks(data, block, typical=1024, limits=None):
    store, file = _opened(data, limits)
    if is_whole(store, file):
        return read_whole(data, block, limits)
    starts = range(0, len(data), block)
    return _gathered(fetch_block(ReadContext(store, typical), Block(file, start, start + block)) for start in starts)


def _outcome(read, *arguments):
    try:
        return read(*arguments)
    except ShardError as error:
        return str(error)


def check_offsets(data, block, typical, limits=None, seed=0):
    """A block's offsets must serve just what the parser finds. Returns which blocks became offsets."""
    (store, file), rng = _opened(data, limits), random.Random(seed)
    starts = range(0, len(data), block)
    buffer = Arena().allocate(len(starts) * (2 * block + 2 * typical + 4096) + 1)
    read_context = ReadContext(store, typical, buffer=buffer)
    # Threads fill a buffer in any order.
    shuffled = rng.sample(starts, len(starts))
    fetched = {start: fetch_block(read_context, Block(file, start, start + block)) for start in shuffled}
    groups = in_groups(map(fetched.get, starts))
    loaded = [part for group in groups for part in with_offsets(group, buffer.view, store.limits.member_bytes)]
    parts, expected = [], []
    for start, part in zip(starts, loaded, strict=True):
        parsed = _outcome(fetch_block, ReadContext(store, typical), Block(file, start, start + block))
        if isinstance(part, Offsets):
            assert (parsed.problems(), parsed.ends[-1] - parsed.starts[0]) == ([], part.size)
        else:
            assert _outcome(parse_block, read_context, part.block, bytes(part.chunk)) == parsed
        if not isinstance(parsed, str):
            parts.append(part if isinstance(part, Offsets) else parsed.samples())
            expected += parsed.samples()
    order = rng.sample(range(len(expected)), len(expected))
    sample_buffer = sample_buffer_of(parts, np.array(order, int), buffer)
    assert sum(map(count_of, parts)) == len(expected)
    served = [sample for _ in range(0, len(order), 7) for sample in sample_buffer.take(7)]
    assert [list(sample.items()) for sample in served] == [list(expected[place].items()) for place in order]
    return [isinstance(part, Offsets) for part in loaded]


def read_by_index(data, limits=None):
    store, file = _opened(data, limits)
    entry, table = scan(store, Tar(), file, "shard.tar", int)
    index = Index(Tar(), [file], [entry], [IndexFolder("/index")], {entry.table: table})
    return indexed_samples(store, index), [entry.problem] * entry.damaged


def indexed_samples(store, index):
    read_context, opened, samples = ReadContext(store, chunk=4096), {}, []
    for number in range(index.samples):
        samples += fetch(
            index,
            read_context,
            opened,
            locate(index, read_context, pages_of(index, store), np.array([number])),
            np.array([0]),
        )
    return samples
