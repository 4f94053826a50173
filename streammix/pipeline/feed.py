"""One lane's samples from one source: replace what the stages reject, and keep the cursor."""

import warnings
from collections.abc import Iterator
from typing import Any, Literal, NamedTuple

from msgspec.structs import replace

from streammix import randomness
from streammix.errors import SampleError
from streammix.pipeline.chain import Intake, chain
from streammix.pipeline.items import ENTERED, Context, Gap, Item
from streammix.pipeline.ledger import Ledger, Tally
from streammix.pipeline.stage import Pipeline
from streammix.plan.deal import Cursor, Itinerary, Window
from streammix.plan.layout import Facts
from streammix.plan.order import derive
from streammix.plan.quota import Span
from streammix.readers.reader import Data, Seat

# After its first pass a source goes on; or goes on with repeats that are marked; or ends, with or without a last row
# that is not full.
Ending = Literal["endless", "marked", "whole", "trimmed"]

_HOPELESS = 1_000_000  # items of a stream rejected in a row; it need not have an end to wait for
_BARREN_PASSES = 10  # of a lane's own share of a stream that splits itself


class Source(NamedTuple):
    data: Data
    pipeline: Pipeline

    def __repr__(self) -> str:
        return f"{self.data!r}{self.pipeline!r}"

    def facts(self, counted: bool) -> Facts:
        facts = self.data.facts(counted, self.pipeline.skips)
        return replace(facts, computable=facts.kind == "counted" and self.pipeline.keeps_count)

    @property
    def draws(self) -> bool:
        """Whether serving it needs `randomness.borrowed()`."""
        return self.data.draws or self.pipeline.draws


class Feed:
    def __init__(self, source: Source, seat: Seat, ending: Ending, quiet: bool = False) -> None:
        self._source, self._seat, self._ending, self._quiet = source, seat, ending, quiet
        pipeline, state = source.pipeline, seat.state
        self.cursor = state.cursors.get(seat.lane, Cursor())
        self.ledger = Ledger(seat.name, seat.lane, None if quiet else pipeline.limits)
        self._ends = ending in ("whole", "trimmed")
        self._reader = source.data.open(seat, self._windows())
        self._context = Context(seat.seed, pipeline.skips, pipeline.draws, ending == "whole")
        intake = Intake(self._reader, self._context, seat.name, ending == "marked", pipeline.draws and pipeline.recuts)
        self._operator = chain(intake, pipeline, self._context)
        self._draws = source.draws
        self._window: Window | None = None
        self._window_gave = False
        self._barren_units = self._rejected_in_a_row = 0
        private = state.layout.kind == "private"
        self._patience = _BARREN_PASSES if private else -(-state.layout.units // state.deal.lanes)

    def start(self) -> None:
        self._reader.start()

    def close(self) -> None:
        self._reader.close()

    def tally(self) -> Tally:
        passes = self._window.piece.pass_number + 1 if self._window else 0
        return self.ledger.tally(passes, self._reader.fetched, self._reader.retries)

    def take(self, count: int, batch: int) -> list[Item]:
        """`count` items; fewer only where the source ends."""
        self._context.batch = batch
        if self._draws:
            randomness.reseed(derive(self._seat.seed, "stages", batch))
        taken: list[Item] = []
        while len(taken) < count and (items := self._operator.take(count - len(taken))) is not None:
            taken += self._settled(items)
        if taken:
            self._move_past(taken[-1])
        if self._ending == "marked" and not self._source.pipeline.names_pad:
            for item in taken:
                item.value = _with_pad(item.value, bool(item.window.piece.pass_number))
        self.ledger.served += len(taken)
        return taken

    def _windows(self) -> Iterator[Window]:
        state = self._seat.state
        return Itinerary(state.layout, state.deal).windows_from(self._seat.lane, self.cursor, 1 if self._ends else None)

    def _move_past(self, item: Item) -> None:
        window, served = item.window, item.number + (not item.tokens)
        saved = self._reader.saved(window, served)
        self.cursor = Cursor(window.place, window.served + served, item.tokens, self.cursor.dropped, saved)

    def _settled(self, items: list[Item]) -> list[Item]:
        """The items that have a value. The gaps are counted, or raised."""
        kept = [item for item in items if type(item.value) is not Gap]
        self.ledger.seen += len(kept)
        for item in items if len(kept) < len(items) else items[:1]:
            if type(gap := item.value) is not Gap:
                self._window_gave, self._rejected_in_a_row = True, 0
            elif gap is ENTERED:
                self._enter(item.window)
            else:
                self.ledger.note(gap)
                if not gap.error or isinstance(gap.error, SampleError):  # damage is not counted to begin with
                    self._note_drop()
        return kept

    def _enter(self, window: Window) -> None:
        if self._window is not None and not self._ends:
            piece = self._window.piece
            self._barren_units = 0 if self._window_gave else self._barren_units + piece.stop - piece.start
            if self._barren_units >= self._patience:
                self._refuse_if_barren()
        self._window, self._window_gave = window, False

    def _note_drop(self) -> None:
        kind = self._seat.state.layout.kind
        if not self.cursor.dropped:
            if self._source.pipeline.keeps_count and kind == "counted" and not self._ends:
                warnings.warn(
                    f"{self._seat.name}: a map returned None, which drops the sample. Other ranks cannot know that, so "
                    "a resume needs every rank's state. Filter with select instead.",
                    stacklevel=2,
                )
            self.cursor = replace(self.cursor, dropped=True)
        self._rejected_in_a_row += 1
        if self._rejected_in_a_row > _HOPELESS and kind in ("stream", "private"):
            raise SampleError(f"its stages rejected {_HOPELESS:,} items in a row. Check the filter.")

    def _refuse_if_barren(self) -> None:
        """This lane's share may be barren by chance, so the verdict takes a look through all that it could be dealt."""
        seat, state = self._seat, self._seat.state
        lane, lanes = (seat.lane, state.deal.lanes) if state.layout.kind == "private" else (0, 1)
        deal = replace(state.deal, lanes=lanes, spans=(Span(0, 0, 0),), planned=None, pool=())
        scout = Feed(self._source, seat._replace(lane=lane, state=replace(state, deal=deal, cursors={})), "whole", True)
        try:
            with randomness.borrowed():
                usable = scout.take(1, 0)
        finally:
            scout.close()
        if not usable:
            raise scout.ledger.barren(f"lane {lane}'s items" if state.layout.kind == "private" else "")
        self._patience *= 2


def _with_pad(sample: Any, pad: bool) -> Any:
    if isinstance(sample, dict):
        return sample | {"__pad__": pad}
    return (*sample, pad) if isinstance(sample, tuple | list) else (sample, pad)
