"""The operators of `pack_tokens`, which cut documents into *segments* and fill rows with them.

With rows of 8, documents of 5, 7 and 4 tokens give the rows [5 + 3] and [4 + 4]. The second document is cut into two
segments. It owns the cursor's `tokens`: after the first row the cursor stays on that document and has `tokens=3`.

With whole=True, only documents longer than a row are cut. They go into a pool, and `batching/whole_rows.py` makes rows.
"""

import math
from fractions import Fraction
from time import perf_counter

from msgspec.structs import replace

from streammix.hashing import derive
from streammix.stages.items import Context, Gap, Item, Operator
from streammix.stages.packing import Document, Packing
from streammix.stages.step import Step


def packer(upstream: Operator, step: Step) -> Operator:
    """The operator of `pack_tokens`. Upstream, each item's value has become a `Document`."""
    packing: Packing = step.stage.settings
    segments = _Segments(upstream, packing)
    if packing.whole:
        return segments
    return _Rows(segments, step)


def _tokens_packed(item: Item) -> int:
    """How many of this document's tokens were served before a resume. Only a window's first one can have any."""
    work = item.window.work
    if item.number == 0 and item.path == work.outputs:
        return work.tokens
    return 0


class _Segments:
    """Cuts documents into segments of at most `free_tokens`. A segment's `tokens` tell where its document goes on."""

    def __init__(self, upstream: Operator, packing: Packing) -> None:
        self._upstream = upstream
        self._packing = packing
        self._document: Item | None = None  # that is being cut; its `tokens` are where the next segment begins
        self.free_tokens = packing.length  # in the row that is being made

    def take(self, most: int) -> list[Item] | None:
        """One segment at most, after the gaps before it."""
        if self._document is not None:
            return [self._next_segment(self._document)]
        items = self._upstream.take(1)
        if not items or type(items[-1].value) is Gap:
            return items
        *gaps, item = items
        if item.part:
            item.value = self._own_part(item.value, *item.part)
        item.tokens = _tokens_packed(item)
        if item.tokens >= item.value.size:
            return gaps
        return [*gaps, self._next_segment(item)]

    def _own_part(self, document: Document, start: Fraction, stop: Fraction) -> Document:
        """This lane's fraction of a document that lanes share. With whole=True, it is cut only where a row ends."""
        unit = self._packing.length if self._packing.whole else 1
        first_token = math.ceil(start * document.size / unit) * unit
        end_token = math.ceil(stop * document.size / unit) * unit
        return document.cut(first_token, end_token)

    def _next_segment(self, item: Item) -> Item:
        start = item.tokens
        stop = start + self.free_tokens
        if stop < item.value.size:
            item.tokens = stop
            self._document = item
        else:
            item.tokens = 0
            self._document = None
            if start == 0:  # it fits uncut
                return item
        return replace(item, value=item.value.cut(start, stop))


class _Rows:
    """Fills each row with segments in their order."""

    def __init__(self, upstream: _Segments, step: Step) -> None:
        self._upstream = upstream
        self._step = step
        self._segments: list[Item] = []  # of the row that is being made
        self._batch = -1  # for which the last row was made
        self._rows_in_batch = 0

    def take(self, most: int) -> list[Item] | None:
        """One row at most. It returns at each gap, so that whoever counts them can give up."""
        upstream = self._upstream
        while True:
            items = upstream.take(1)
            if items is None:
                return self._last_row()
            if items and type(items[-1].value) is not Gap:
                segment = items.pop()  # only gaps are left
                self._segments.append(segment)
                upstream.free_tokens -= segment.value.size
            if not upstream.free_tokens:
                return [*items, self._row()]
            if items:
                return items

    def _last_row(self) -> list[Item] | None:
        if self._segments and self._step.context.finishes_rows:
            return [self._row()]
        return None

    def _row(self) -> Item:
        packing: Packing = self._step.stage.settings
        context = self._step.context
        began = perf_counter()
        row = packing.row(self._segments, context)
        self._segments = []
        self._upstream.free_tokens = packing.length
        if context.draws:
            row.random_state = self._next_seed(row, context)
        self._step.add_time_since(began)
        return row

    def _next_seed(self, row: Item, context: Context) -> int:
        """For the stages after this one: by the row's number in its batch or, if a pool comes first, by its place."""
        if context.pooled:
            return derive(context.seed, "row", row.seed(0), row.tokens)
        if context.batch != self._batch:
            self._batch = context.batch
            self._rows_in_batch = 0
        self._rows_in_batch += 1
        return derive(context.seed, "row", self._batch, self._rows_in_batch)
