"""Serve one lane's samples of a source that has no pool: as many as each batch asks for, in their order."""

import copy
from collections.abc import Sequence
from itertools import chain
from typing import Any

from msgspec.structs import replace

from streammix.readers.reader import LaneContext
from streammix.readers.row_block import RowBlock
from streammix.stages.ending import Ending, pads_with_one_sample
from streammix.stages.items import Item, Picked
from streammix.stages.ledger import Tally
from streammix.stages.runner import StageRunner
from streammix.stages.source import Source


def open_feed(source: Source, lane: LaneContext, ending: Ending) -> "Feed":
    if ending == "marked":
        return PaddedFeed(source, lane, ending)
    needs_items = source.pipeline.stages or lane.state.layout.slicing or not source.data.named
    if needs_items:
        return Feed(source, lane, ending)
    return RawFeed(source, lane, ending)


class Feed:
    """The next samples take the place of those that the stages reject, so a batch gets its exact count."""

    def __init__(self, source: Source, lane: LaneContext, ending: Ending) -> None:
        self._runner = StageRunner(source, lane, ending)
        self._has_lengths = source.pipeline.has("packed") or bool(source.data.row_length)
        self.ledger = self._runner.ledger
        self.cursor = self._runner.saved_cursor  # after the last sample that was served
        self.ended = False

    def start(self) -> None:
        self._runner.start()

    def close(self) -> None:
        self._runner.close()

    def tally(self) -> Tally:
        return self._runner.tally()

    def take(self, count: int, batch: int) -> Picked:
        """`count` samples; fewer only where the source ends."""
        self._runner.begin_batch(batch)
        items = self._take_items(count)
        self._move_cursor(items)
        self._count_served(items)
        return Picked.of(items)

    def _take_items(self, count: int) -> list[Item]:
        items: list[Item] = []
        while len(items) < count and not self.ended:
            items += self._take_some(count - len(items))
        return items

    def _take_some(self, most: int) -> list[Item]:
        items = self._runner.take(most)
        self.ended = items is None
        return items or []

    def _move_cursor(self, served: list[Item]) -> None:
        if served:
            self.cursor = self._runner.cursor_after(served[-1])
        elif self._runner.dropped:
            self.cursor = replace(self.cursor, dropped=True)

    def _count_served(self, items: list[Item]) -> None:
        self.ledger.served += len(items)
        if self._has_lengths:
            self.ledger.length += sum(item.length for item in items)


class RawFeed(Feed):
    """For a source with no stage, where an item for each sample would only slow short texts and tokens down."""

    def take(self, count: int, batch: int) -> Picked:
        parts = self._take_parts(count)
        block = RowBlock.joined(parts)
        if block is not None:
            self.ledger.length += len(block) * block.fields.length
            return Picked(block, block.labels["__url__"], block.labels["__key__"], documents=block.documents())
        samples = list(chain.from_iterable(parts))
        urls = [sample["__url__"] for sample in samples]
        keys = [sample["__key__"] for sample in samples]
        return Picked(samples, urls, keys)

    def _take_parts(self, count: int) -> list[Sequence[Any]]:
        parts = []
        while count and not self.ended:
            taken = self._runner.take_raw(count)
            if taken is None:
                self.ended = True
                break
            samples, last = taken
            if last is not None:
                parts.append(samples)
                count -= len(samples)
                self.ledger.served += len(samples)
                self.cursor = self._runner.cursor_after(last)
        return parts


class PaddedFeed(Feed):
    """Serves one pass, and then repeats that are marked with `__pad__`, so that all ranks can make the same steps."""

    def __init__(self, source: Source, lane: LaneContext, ending: Ending) -> None:
        super().__init__(source, lane, ending)
        self._adds_marks = not source.pipeline.names_pad
        self._pads_with_one_sample = pads_with_one_sample(ending, lane)
        self._pass_number = lane.state.assignment.passes.left_out  # samples of later ones are repeats
        self._filler: Item | None = None  # that sample, once the pass is over

    def take(self, count: int, batch: int) -> Picked:
        self._runner.begin_batch(batch)
        items = self._take_items(count)
        self._move_cursor(items)  # it never passes the filler, so a resume finds that again

        filler = self._filler
        if filler is not None:
            items += [replace(filler, value=copy.copy(filler.value)) for _ in range(count - len(items))]
        if self._adds_marks:
            for item in items:
                item.value = with_pad(item.value, self._is_repeat(item))
        self._count_served(items)
        repeats = sum(map(self._is_repeat, items))
        return Picked.of(items, repeats)

    def _is_repeat(self, item: Item) -> bool:
        return item.pass_number > self._pass_number

    def _take_items(self, count: int) -> list[Item]:
        """If it pads with one sample, it stops at the first item beyond the pass, which becomes the filler."""
        if not self._pads_with_one_sample:
            return super()._take_items(count)
        items: list[Item] = []
        while len(items) < count and not self.ended and self._filler is None:
            more = self._take_some(count - len(items))
            if more and self._is_repeat(more[-1]):
                self._filler = next(filter(self._is_repeat, more))
                more = [item for item in more if not self._is_repeat(item)]
            items += more
        return items


def with_pad(sample: Any, is_repeat: bool) -> Any:
    if isinstance(sample, dict):
        return sample | {"__pad__": is_repeat}
    if isinstance(sample, tuple | list):
        return (*sample, is_repeat)
    return (sample, is_repeat)
