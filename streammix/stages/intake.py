"""The first operator: it makes items of a reader's samples.

It owns the cursor's `place`, `served`, `stream_state` and `fills`.
"""

from collections import deque
from collections.abc import Sequence
from itertools import count, islice, repeat, zip_longest
from time import perf_counter
from typing import Any

from streammix.catalog.shardset import refusal
from streammix.order.cursor import Cursor, FillRecord, Place
from streammix.order.work import Window, WorkRange
from streammix.readers.reader import OUTPUT_SHARE, PREFILTERED_OUT, Chunk, LaneContext, Reader
from streammix.readers.row_block import RowBlock
from streammix.stages.items import REJECTED, WINDOW_START, Context, Gap, Item

_MOST_FILLS_OF_A_POOL = 64  # that a cursor lists. Only the pool of a tiny source has more


class Intake:
    """Samples that are dicts gain `__source__` here, if they are in a mix.

    Args:
        marks_repeats: dicts also gain `__pad__`, which is true from the second pass on.
        first_seeded_pass: from this pass on, each item gets a seed of its own for the global generators.
    """

    def __init__(
        self, reader: Reader, context: Context, lane: LaneContext, marks_repeats: bool, first_seeded_pass: float
    ) -> None:
        self._reader = reader
        self._context = context
        self._marks_repeats = marks_repeats
        self._first_seeded_pass = first_seeded_pass
        self._source_name = lane.name
        self._first_pass = lane.state.assignment.passes.left_out
        self._lanes_share_samples = bool(lane.state.layout.slicing)
        self._may_get_stubs = lane.prefilter is not None
        self._window: Window | None = None
        self._samples_read = 0  # of that window
        self._items_window = Window(Place(), WorkRange(0, 0, 0), 0)  # the same, as its present items have it
        self._fills: deque[FillRecord] = deque()  # from that of the last cursor on

    def take(self, most: int) -> list[Item] | None:
        chunk = self._read(most)
        if chunk is None:
            return None
        gaps = self._gaps_before(chunk)
        urls, keys = _urls_and_keys(chunk.samples, chunk.tags)
        numbers = count(self._samples_read)
        tags = chunk.tags or repeat(None)
        items = list(map(Item, chunk.samples, repeat(self._items_window), numbers, urls, keys, tags))
        self._samples_read += len(items)

        if type(chunk.samples) is RowBlock:
            for item, documents in zip_longest(items, chunk.samples.documents()):
                item.length = chunk.samples.fields.length
                item.documents = documents
        if self._lanes_share_samples:
            for item in items:
                item.part = item.value.pop(OUTPUT_SHARE, None)
        if self._may_get_stubs:
            for item in items:
                if type(item.value) is dict and PREFILTERED_OUT in item.value:
                    item.value = REJECTED
        if chunk.window.work.pass_number >= self._first_seeded_pass:
            for item in items:
                item.random_state = item.seed(self._context.seed)
        return gaps + items

    def take_raw(self, most: int) -> tuple[Sequence[Any], list[Item]] | None:
        """Bare samples, and as items only the gaps before them and the last of them, which gives the cursor."""
        chunk = self._read(most)
        if chunk is None:
            return None
        items = self._gaps_before(chunk)
        self._samples_read += len(chunk.samples)
        if chunk.samples:
            items.append(Item(None, self._items_window, self._samples_read - 1))
        return chunk.samples, items

    def cursor(self, window: Window, served: int, is_own: bool) -> Cursor:
        """The cursor after so many of the samples that were read of this window.

        `is_own` makes it the lane's, so that all before it is forgotten. Otherwise it is the end of a pool.
        """
        stream_state = None
        if is_own:
            stream_state = self._reader.saved(window, served)
            while window.fill is not None and self._fills[0] is not window.fill:
                self._fills.popleft()
        return Cursor(
            window.place, window.served + served, stream_state=stream_state, fills=self._fills_to(window.fill)
        )

    def _fills_to(self, last: FillRecord | None) -> tuple[FillRecord, ...]:
        """Empty if they are too many."""
        for number, record in enumerate(islice(self._fills, _MOST_FILLS_OF_A_POOL), start=1):
            if record is last:
                return tuple(islice(self._fills, number))
        return ()

    def _read(self, most: int) -> Chunk | None:
        began = perf_counter()
        chunk = self._reader.read(most)
        self._context.seconds["read"] += perf_counter() - began
        if chunk is not None:
            self._add_fields(chunk)
        return chunk

    def _add_fields(self, chunk: Chunk) -> None:
        if self._source_name is not None:
            _label_all(chunk, "__source__", self._source_name)
        if self._marks_repeats:
            _label_all(chunk, "__pad__", chunk.window.work.pass_number > self._first_pass)

    def _gaps_before(self, chunk: Chunk) -> list[Item]:
        """One if the chunk begins a window, and one for each damage that the reader met."""
        gaps = []
        if chunk.window is not self._window:
            samples_before = self._items_window.samples_before + self._samples_read
            self._window = chunk.window
            self._items_window = chunk.window._replace(samples_before=samples_before)
            self._samples_read = 0
            gaps.append(Item(WINDOW_START, chunk.window, 0))
        self._samples_read += chunk.holes
        if chunk.fill is not None and chunk.fill is not self._items_window.fill:
            self._items_window = self._items_window._replace(fill=chunk.fill)
            self._fills.append(chunk.fill)
        for url, problem in chunk.problems:
            skip_message = f"{problem}." if self._context.skips else ""
            gap = Gap(refusal(problem), skip_message, is_damage=True)
            gaps.append(Item(gap, chunk.window, 0, url))
        return gaps


def _label_all(chunk: Chunk, field: str, value: Any) -> None:
    samples = chunk.samples
    if type(samples) is RowBlock:
        samples.label_all(field, value)
        return
    if chunk.tags is not None:
        samples = [sample for sample in samples if type(sample) is dict]
    for sample in samples:
        sample[field] = value


def _urls_and_keys(samples: Sequence[Any], tags: Sequence[Any] | None) -> tuple[list[str | None], list[Any]]:
    """Samples that come with tags may be of any type. Where one has no `__key__`, its tag stands in."""
    if tags is None:
        return [sample["__url__"] for sample in samples], [sample["__key__"] for sample in samples]
    dicts = [sample if type(sample) is dict else {} for sample in samples]
    urls = [sample.get("__url__") for sample in dicts]
    keys = [sample.get("__key__", tag) for sample, tag in zip(dicts, tags, strict=True)]
    return urls, keys
