"""WebDataset tars as a shard format."""

import re
from collections.abc import Iterator
from functools import partial
from typing import Any

from streammix.formats.bytewise import HEAD_BYTES, SCAN_CHUNK, ByteFormat
from streammix.formats.expanding import Expanded
from streammix.formats.protocol import Advance, Block, BlockResult, Contents, Density, Note, Parsed, ReadContext
from streammix.formats.tar.blocks import fetch_block, is_whole, parse_block
from streammix.formats.tar.density import densities
from streammix.formats.tar.headers import RECORD, Buffer, decode_name, first_member, parse_header
from streammix.formats.tar.hopping import hop_through, worth_a_hop
from streammix.formats.tar.offsets import Fetched, in_groups, with_offsets
from streammix.formats.tar.probe import probe
from streammix.formats.tar.samples import SampleParser
from streammix.formats.tar.sequential import read_shard
from streammix.formats.tar.walk import Boundary, Files, Walker
from streammix.storage.files import SHARD_NAME, File
from streammix.storage.store import Store

_KEYS_REMEMBERED = 4096  # by each open shard
_IGNORED = re.compile(r"(.*/)?(\.[^/]*|[^./]*)|__[^/]*__/.*", re.DOTALL)


class Tar(ByteFormat):
    name = "tar"
    names = SHARD_NAME
    keys = "a member's path up to its name's first dot"
    grain = RECORD
    probe = staticmethod(probe)
    is_whole = staticmethod(is_whole)
    entries = staticmethod(read_shard)

    def sample_bytes(self, store: Store, file: File, head: bytes) -> int:
        parser = SampleParser(file.shown, store.limits)
        parser.feed(head)
        return (len(head) + parser.walker.wanted) // max(1, len(parser.parsed.entries))

    def densities(self, store: Store, file: File, offsets: list[int]) -> list[Density]:
        head = store.read(file, 0, HEAD_BYTES)
        header = parse_header(head[:RECORD])
        if file.ranges and header and header.ustar:
            return densities(store, file, self.sample_bytes(store, file, head), offsets)
        return [self.density_from_start(store, file)]

    def read(self, store: Store, file: File, chunk: int) -> Iterator[Parsed]:
        yield from read_shard(Expanded(store, file, chunk), _KEYS_REMEMBERED)

    def inspect(self, store: Store, file: File, advance: Advance, note: Note) -> Iterator[Parsed]:
        walker = Walker(file.shown, 0, store.limits)

        def watch(data: bytes) -> None:
            """For the members that the samples do not show."""
            for event in walker.feed(data):
                if isinstance(event, Boundary):
                    note("joined", "")
                elif isinstance(event, Files):
                    for member in filter(_IGNORED.fullmatch, decode_name(event.run.names).split("\0")[:-1]):
                        note("ignored-member", f": {member}")

        source = Expanded(store, file, SCAN_CHUNK, advance)
        has_samples = False
        for parsed in read_shard(source, watch=watch):
            for sample in parsed.samples():
                has_samples = True
                for field, data in sample.items():
                    if type(data) is bytes and len(data) >= RECORD and first_member(data):
                        note("nested-tar", f": {sample['__key__']}.{field}")
            yield parsed
        if has_samples and is_whole(store, file):
            note("sequential", f" ({_why_sequential(source)})")

    def read_blocks(self, context: ReadContext, blocks: list[Block]) -> list[list[BlockResult]]:
        """The blocks that lie in the buffer become offsets. The parser takes those that cannot."""
        largest = context.store.limits.member_bytes
        results: list[Any] = []
        for group in in_groups(context.each(partial(fetch_block, context), blocks)):
            if context.buffer:
                results += context.parse(partial(with_offsets, group, context.buffer.view, largest))
            else:
                results += group

        def parse_at(place: int) -> Parsed:
            fetched = results[place]
            return parse_block(context, fetched.block, bytes(fetched.chunk))

        unparsed = [place for place, result in enumerate(results) if isinstance(result, Fetched)]
        for place, parsed in zip(unparsed, context.each(parse_at, unparsed), strict=True):
            results[place] = parsed
        return [[result] for result in results]

    def count(self, store: Store, file: File, advance: Advance) -> Contents:
        """Large payloads are not fetched. Around damage they have a say, so a damaged shard is read in full."""
        if file.size <= worth_a_hop(file) or is_whole(store, file):
            return super().count(store, file, advance)
        contents = self.contents_of(file, hop_through(store, file, advance, worth_a_hop(file)))
        if contents.problems:
            return super().count(store, file, lambda _: None)
        return contents

    def parse(self, store: Store, file: File, data: Buffer, start: int) -> Parsed:
        parser = SampleParser(file.shown, store.limits, offset=start, remember=0)
        parser.feed(data)
        parser.close()
        return parser.take()


def _why_sequential(source: Expanded) -> str:
    if source.compressed:
        return "compressed"
    if not source.file.ranges:
        return "no ranged reads"
    return "old v7 format"
