"""The operators of `pack_tokens`, which cut documents into *segments* and fill rows with them.

With rows of 8, documents of 5, 7 and 4 tokens give the rows [5 + 3] and [4 + 4]. The second document is cut into two
segments. It owns the cursor's `tokens`: after the first row the cursor stays on that document and has `tokens=3`.

With whole=True, only documents longer than a row are cut. They go into a pool, and `batching/whole_rows.py` makes rows.
"""

import math
from collections import deque
from fractions import Fraction
from time import perf_counter

from msgspec.structs import replace

from streammix.hashing import derive
from streammix.stages.items import Context, Gap, Item, Operator
from streammix.stages.packing import Document, Packing
from streammix.stages.step import Step

_ROWS_AHEAD = 8  # so many rows' worth of documents are read at a time
_MOST_AHEAD = 32  # documents


def packer(upstream: Operator, step: Step) -> Operator:
    """The operator of `pack_tokens`. Upstream, each item's value has become a `Document`."""
    packing: Packing = step.stage.settings
    # What `keep` holds may be large, and waits within the pool's budget.
    reads_ahead = step.context.may_read_ahead and not packing.keep
    segments = _Segments(upstream, packing, reads_ahead)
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
    """Cuts documents into segments. A segment's `tokens` tell where its document goes on.

    Args:
        reads_ahead: take several documents at a time, which is much cheaper for each. Their gaps keep their turn.
    """

    def __init__(self, upstream: Operator, packing: Packing, reads_ahead: bool) -> None:
        self._upstream = upstream
        self._packing = packing
        self._reads_ahead = reads_ahead
        self._read_at_once = 1
        self._ahead: deque[Item] = deque()  # documents and gaps
        self._document: Item | None = None  # that is being cut; its `tokens` are where the next segment begins

    def take(self, most: int) -> list[Item] | None:
        """Segments of at most a row, for a pool. It returns at a gap, and reads only for the first."""
        length = self._packing.length
        first = self.next(length)
        if first is None:
            return None
        items = [first]
        while len(items) < most and self._has_a_document_ahead():
            items.append(self._cut(self._document or self._ahead.popleft(), length))
        return items

    def next(self, most_tokens: int) -> Item | None:
        """The next segment or gap. None at the end."""
        if self._document is not None:
            return self._cut(self._document, most_tokens)
        while not self._ahead:
            if not self._read():
                return None
        item = self._ahead.popleft()
        if type(item.value) is Gap:
            return item
        return self._cut(item, most_tokens)

    def _has_a_document_ahead(self) -> bool:
        if self._document is not None:
            return True
        return bool(self._ahead) and type(self._ahead[0].value) is not Gap

    def _read(self) -> bool:
        """Returns False at the end. It leaves out the tokens that were served before a resume, or are other lanes'."""
        items = self._upstream.take(self._read_at_once)
        if items is None:
            return False
        tokens = 0
        for item in items:
            if type(item.value) is not Gap:
                tokens += item.value.size
                if item.part:
                    item.value = self._own_part(item.value, *item.part)
                item.tokens = _tokens_packed(item)
                if item.tokens >= item.value.size:
                    continue
            self._ahead.append(item)
        if self._reads_ahead and tokens:
            fitting = _ROWS_AHEAD * self._packing.length * len(items) // tokens
            self._read_at_once = max(1, min(fitting, 2 * self._read_at_once, _MOST_AHEAD))
        return True

    def _own_part(self, document: Document, start: Fraction, stop: Fraction) -> Document:
        """This lane's fraction of a document that lanes share. With whole=True, it is cut only where a row ends."""
        unit = self._packing.length if self._packing.whole else 1
        first_token = math.ceil(start * document.size / unit) * unit
        end_token = math.ceil(stop * document.size / unit) * unit
        return document.cut(first_token, end_token)

    def _cut(self, item: Item, most_tokens: int) -> Item:
        start = item.tokens
        stop = start + most_tokens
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
        self._free_tokens: int = step.stage.settings.length  # in that row
        self._batch = -1  # for which the last row was made
        self._rows_in_batch = 0

    def take(self, most: int) -> list[Item] | None:
        """It returns at each gap, so that whoever counts those can give up."""
        rows: list[Item] = []
        while len(rows) < most:
            item = self._upstream.next(self._free_tokens)
            if item is None:
                return rows or self._last_row()
            if type(item.value) is Gap:
                return [*rows, item]
            self._segments.append(item)
            self._free_tokens -= item.value.size
            if not self._free_tokens:
                rows.append(self._row())
        return rows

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
        self._free_tokens = packing.length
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
