"""WebDataset tars."""

import re
from collections.abc import Iterator
from functools import partial
from typing import Any

from streammix.formats.bytewise import SCAN_CHUNK, ByteFormat
from streammix.formats.expanding import Expanded
from streammix.formats.protocol import Advance, Block, BlockResult, Note, Parsed, ReadContext
from streammix.formats.tar.blocks import fetch_block, is_whole, parse_block
from streammix.formats.tar.headers import RECORD, Buffer, decode_name, first_member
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

        source, sound = Expanded(store, file, SCAN_CHUNK, advance), False
        for parsed in read_shard(source, watch=watch):
            for sample in parsed.samples():
                sound = True
                for field, data in sample.items():
                    if type(data) is bytes and len(data) >= RECORD and first_member(data):
                        note("nested-tar", f": {sample['__key__']}.{field}")
            yield parsed
        if sound and is_whole(store, file):
            why = "compressed" if source.compressed else "old v7 format" if file.ranges else "no ranged reads"
            note("sequential", f" ({why})")

    def read_blocks(self, context: ReadContext, blocks: list[Block]) -> list[list[BlockResult]]:
        """The blocks that lie in the buffer become offsets. The parser takes those that cannot."""
        buffer, largest, parts = context.buffer, context.store.limits.member_bytes, list[Any]()
        for group in in_groups(context.each(partial(fetch_block, context), blocks)):
            parts += context.parse(partial(with_offsets, group, buffer.view, largest)) if buffer else group
        rest = [part for part in parts if isinstance(part, Fetched)]
        parsed = iter(context.each(lambda part: parse_block(context, part.block, bytes(part.chunk)), rest))
        return [[next(parsed) if isinstance(part, Fetched) else part] for part in parts]

    def parse(self, store: Store, file: File, data: Buffer, start: int) -> Parsed:
        parser = SampleParser(file.shown, store.limits, offset=start, remember=0)
        parser.feed(data)
        parser.close()
        return parser.take()
