"""Hold a fill's samples in serving order, and hand them out a few at a time.

`take` runs for every sample of every shard, so it makes no call for each of them.
"""

from itertools import chain
from typing import Protocol

import numpy as np

from streammix.formats.protocol import Offsets, Sample
from streammix.integers import Numbers
from streammix.storage.arena import ArenaBuffer

BlockSamples = list[Sample] | Offsets  # those of one block, in stored order


class SampleBuffer(Protocol):
    def __len__(self) -> int: ...

    def take(self, most: int) -> list[Sample]:
        """Remove the next samples, and return them."""

    def heads(self) -> list[Sample]:
        """In serving order, dicts with at least `__key__` and `__url__`. What is put there is served too."""


class SampleList:
    """Samples that are dicts already. With `has_views`, fields may be views into an arena, and become bytes."""

    def __init__(self, samples: list[Sample], has_views: bool = False) -> None:
        self._reversed = samples[::-1]  # taking from the end moves nothing
        self._has_views = has_views

    def __len__(self) -> int:
        return len(self._reversed)

    def heads(self) -> list[Sample]:
        return self._reversed[::-1]

    def take(self, most: int) -> list[Sample]:
        taken = self._reversed[: -most - 1 : -1]
        del self._reversed[-most:]
        if self._has_views:
            for sample in taken:
                for field, value in sample.items():
                    if type(value) is memoryview:
                        sample[field] = value.tobytes()
        return taken


class SampleTable:
    """Samples whose bytes lie in an arena's buffer. A sample's dict is made only when it is taken.

    The table has a row for each sample, in serving order. With the fields `jpg` and `cls`, the row
    `[7, 2, 512, 9000, 9728, 9729]` is the 8th sample of all the blocks. It comes from the third block, its `jpg` is
    bytes 512 to 9,000 of the buffer, and its `cls` is byte 9,728. A block whose samples are dicts already has empty
    ranges. All the other blocks must have the same `fields`.
    """

    def __init__(self, blocks: list[BlockSamples], order: Numbers, buffer: ArenaBuffer, fields: list[str]) -> None:
        self._buffer = buffer
        self._fields = fields
        self._origins: list[str | list[Sample]] = []  # for each block, its shard's URL or its dicts
        self._keys: list[str] = []
        ranges = []
        for block in blocks:
            if isinstance(block, Offsets):
                self._origins.append(block.url)
                self._keys += block.keys
                ranges.append(block.ranges)
            else:
                self._origins.append(block)
                self._keys += [""] * len(block)
                ranges.append(np.zeros((len(block), 2 * len(fields)), np.int64))

        sizes = [count_of(block) for block in blocks]
        self._firsts = np.cumsum([0, *sizes]).tolist()  # each block's first sample
        block_numbers = np.repeat(np.arange(len(blocks)), sizes)
        self._table = np.column_stack([order, block_numbers[order], np.concatenate(ranges)[order]])
        self._has_dicts = not all(isinstance(block, Offsets) for block in blocks)
        self._heads: SampleList | None = None  # once they were asked for

    def __len__(self) -> int:
        return len(self._table)

    def heads(self) -> list[Sample]:
        if self._heads is None:
            self._heads = SampleList([self._head(number, block) for number, block in self._table[:, :2].tolist()])
        return self._heads.heads()

    def _head(self, number: int, block: int) -> Sample:
        origin = self._origins[block]
        if isinstance(origin, str):
            return {"__key__": self._keys[number], "__url__": origin}
        return dict(origin[number - self._firsts[block]])  # a copy, since stages may add much to it

    def take(self, most: int) -> list[Sample]:
        numbers, blocks, *ranges = self._table[:most].T.tolist()
        self._table = self._table[most:]
        memory = self._buffer.memory
        keys = self._keys

        origins = [self._origins[block] for block in blocks]
        samples: list[Sample] = [
            {"__key__": keys[number], "__url__": url} for number, url in zip(numbers, origins, strict=True)
        ]
        for field, starts, stops in zip(self._fields, ranges[::2], ranges[1::2], strict=True):
            for sample, start, stop in zip(samples, starts, stops, strict=True):
                sample[field] = memory[start:stop]

        if self._has_dicts:
            for place, origin in enumerate(origins):
                if not isinstance(origin, str):
                    samples[place] = self._head(numbers[place], blocks[place])
        if self._heads:
            for sample, head in zip(samples, self._heads.take(most), strict=True):
                sample.update(head)
        return samples


def count_of(block: BlockSamples) -> int:
    if isinstance(block, Offsets):
        return len(block.keys)
    return len(block)


def sample_buffer_of(blocks: list[BlockSamples], order: Numbers, buffer: ArenaBuffer | None) -> SampleBuffer:
    """`order` gives the samples to serve, numbered through all the blocks."""
    fields = next((block.fields for block in blocks if isinstance(block, Offsets)), None)
    if fields is None or buffer is None:
        samples = list(chain.from_iterable(block for block in blocks if isinstance(block, list)))
        return SampleList([samples[number] for number in order.tolist()])

    alike: list[BlockSamples] = []
    for block in blocks:
        if isinstance(block, Offsets) and block.fields != fields:
            alike.append(_as_dicts(block, buffer))
        else:
            alike.append(block)
    return SampleTable(alike, order, buffer, fields)


def _as_dicts(offsets: Offsets, buffer: ArenaBuffer) -> list[Sample]:
    count = len(offsets.keys)
    return SampleTable([offsets], np.arange(count), buffer, offsets.fields).take(count)
