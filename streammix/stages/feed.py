"""One lane's samples from one source: replace what the stages reject, and keep the cursor."""

import copy
import math
from collections.abc import Iterator
from typing import Any, Literal

from msgspec.structs import replace

from streammix import randomness
from streammix.errors import SampleError, StateError, about
from streammix.hashing import derive
from streammix.media.batch_allocator import no_allocator
from streammix.order.cursor import Cursor
from streammix.order.window_schedule import WindowSchedule
from streammix.order.work import Window
from streammix.readers.reader import LaneContext
from streammix.stages.chain import Intake, chain, steps_of
from streammix.stages.items import ENTERED, Context, Gap, Item, Picked
from streammix.stages.ledger import Ledger, Tally
from streammix.stages.source import Source

# What follows a source's last whole row or first pass: the next pass; repeats that are marked; or, where the deal ends,
# a row that is filled up, or nothing.
Ending = Literal["endless", "marked", "whole", "trimmed"]

HOPELESS = 1_000_000  # items of a stream, or outputs of one sample, rejected in a row; they need not have an end
_BARREN_PASSES = 10  # of a lane's own share of a stream that splits itself


class Feed:
    """It runs the stages up to the pool, if there is one.

    Args:
        quiet: nothing is logged, and skips have no ceiling.
        windows: to read instead of the lane's own.
    """

    def __init__(
        self,
        source: Source,
        lane_context: LaneContext,
        ending: Ending,
        quiet: bool = False,
        windows: Iterator[Window] | None = None,
    ) -> None:
        (data, pipeline, _), state, self._ending = source, lane_context.state, ending
        self._source, self._lane_context, private = source, lane_context, state.layout.kind == "private"
        self.cursor = state.cursors.get(lane_context.lane, Cursor())
        self.ledger = Ledger(lane_context.name, lane_context.lane, None if quiet else pipeline.limits)
        self.ended = False
        self._ends = state.assignment.passes.rounds is not None or windows is not None
        self._repeats, self._packed = (
            ending == "marked" and state.assignment.passes.pads_with_one_sample,
            pipeline.has("packed"),
        )
        window_schedule = WindowSchedule(
            state.layout, state.assignment, lane_backlog=state.lane_backlogs.get(lane_context.lane)
        )
        self._reader = data.open(lane_context, windows or window_schedule.windows_from(lane_context.lane, self.cursor))
        rng_seed = (
            derive(lane_context.seed, lane_context.lane) if private else lane_context.seed
        )  # such lanes number their items alike
        self._context = Context(
            lane_context.seed,
            rng_seed,
            data.folder,
            pipeline.skips,
            pipeline.draws,
            pipeline.has("pooled"),
            ending == "whole",
        )
        self.steps = steps_of(pipeline, self._context)
        self._context.seconds.update(dict.fromkeys(["read", *pipeline.labels], 0.0))
        seeded_from = 0 if pipeline.draws_by_item else 1 if self._repeats else math.inf
        self._intake = intake = Intake(
            self._reader, self._context, lane_context, ending == "marked", seeded_from if pipeline.draws else math.inf
        )
        self._operator = chain(intake, self.steps[: pipeline.pool_place], data.draws, not pipeline.draws_by_item)
        self._draws = source.draws
        self._is_raw = data.named and not (pipeline.stages or state.layout.slicing or ending == "marked")
        self._filler: Item | None = None
        self._window: Window | None = None
        self._window_gave = False
        self._barren_units = self._rejected_in_a_row = self._scouted = 0
        # A scout loads whole windows, so none is sent before as much has been rejected.
        share = max(
            -(-state.layout.units // state.assignment.lanes),
            min(state.layout.units, state.assignment.memory.window_units),
        )
        self._patience = _BARREN_PASSES if private else share

    def start(self) -> None:
        self._reader.start()

    def close(self) -> None:
        self._reader.close()
        self._context.close()

    def tally(self) -> Tally:
        passes = (
            self._window.work.pass_number + 1 - self._lane_context.state.assignment.passes.left_out
            if self._window
            else 0
        )
        fetched = self._reader.fetched + self._scouted
        return self.ledger.tally(passes, fetched, self._reader.retries, dict(self._context.seconds))

    def take(self, count: int, batch: int) -> Picked:
        """`count` samples; fewer only where the source ends."""
        if self._is_raw:
            return self._take_raw(count)
        self._context.batch = batch
        if self._draws:
            randomness.reseed(derive(self._lane_context.seed, "stages", batch))
        taken: list[Item] = []
        while len(taken) < count and not (self.ended or self._filler):
            items = self._operator.take(count - len(taken))
            kept, self.ended = self._settled(items or []), items is None
            if self._repeats and kept and kept[-1].window.work.pass_number:
                self._filler = next(item for item in kept if item.window.work.pass_number)
                kept = [item for item in kept if not item.window.work.pass_number]  # so a resume finds it again
            taken += kept
        if taken:
            self.cursor = self.cursor_after(taken[-1])
        if filler := self._filler:
            taken += [replace(filler, value=copy.copy(filler.value)) for _ in range(count - len(taken))]
        if self._ending == "marked" and not self._source.pipeline.names_pad:
            for item in taken:
                item.value = _with_pad(item.value, bool(item.window.work.pass_number))
        self.ledger.served += len(taken)
        self.ledger.length += sum(item.length for item in taken) if self._packed else 0
        if self._ending != "marked":
            return Picked.of(taken)
        return Picked.of(taken)._replace(repeats=sum(item.window.work.pass_number > 0 for item in taken))

    def _take_raw(self, count: int) -> Picked:
        """With no stage to run, an item for each sample would only slow short texts down."""
        samples: list[Any] = []
        while len(samples) < count and not self.ended:
            items = self._intake.take(count - len(samples), as_one=True)
            self.ended = items is None
            for item in self._settled(items or []):
                samples += item.value
                self.ledger.seen += len(item.value) - 1
                self.cursor = self.cursor_after(item)
        self.ledger.served += len(samples)
        return Picked(samples, [one["__url__"] for one in samples], [one["__key__"] for one in samples])

    def pull(self, most: int) -> list[Item]:
        """For a pool, which keeps the cursor and the count itself: from 1 to `most` items, or none at the end."""
        with no_allocator():
            while (items := self._operator.take(most)) is not None:
                if kept := self._settled(items):
                    return kept
        return []

    def cursor_after(self, item: Item, resumable: bool = True) -> Cursor:
        """Ask for `resumable` ones in their order, since the reader forgets what it has kept for earlier ones."""
        window, served, outputs = item.window, item.number, item.path
        if not item.tokens:
            served, outputs = (served, (*outputs[:-1], outputs[-1] + 1)) if outputs else (served + 1, ())
        saved = self._reader.saved(window, served) if resumable else None
        return Cursor(window.place, window.served + served, item.tokens, self.cursor.dropped, saved, outputs)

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
                self.ledger.note(gap, item.url, item.key)
                if not gap.error or isinstance(gap.error, SampleError):  # damage is not counted to begin with
                    self._note_drop(item)
        return kept

    def _enter(self, window: Window) -> None:
        if self._window is not None and not self._ends:
            work = self._window.work
            self._barren_units = 0 if self._window_gave else self._barren_units + work.stop - work.start
            if self._barren_units >= self._patience:
                self._refuse_if_barren()
        self._window, self._window_gave = window, False

    def _note_drop(self, item: Item) -> None:
        kind = self._lane_context.state.layout.kind
        if not self.cursor.dropped:
            if self._lane_context.state.assumes_no_drops:
                raise StateError(
                    f"A map returned None for sample {item.key!r}, which drops it. This rank took its place from "
                    "another rank's state, and that is wrong if a sample was dropped before the save. Resume from a "
                    "list of every rank's state, or from a state that this run has saved since."
                )
            self.cursor = replace(self.cursor, dropped=True)
        self._rejected_in_a_row += 1
        endless = kind in ("stream", "private") or any(number >= HOPELESS for number in item.path)
        if self._rejected_in_a_row > HOPELESS and endless:
            text = f"its stages rejected {HOPELESS:,} items in a row, up to sample {item.key!r}. Check the filter."
            raise about(SampleError(text), item.url, item.key)

    def _refuse_if_barren(self) -> None:
        """This lane's share may be barren by chance, so the verdict takes a look through all that it could be dealt."""
        lane_context, state = self._lane_context, self._lane_context.state
        lane, lanes = (lane_context.lane, state.assignment.lanes) if state.layout.kind == "private" else (0, 1)
        assignment = state.assignment.single_pass(lanes)
        whole = replace(state, assignment=assignment, cursors={}, lane_backlogs={}, assumes_no_drops=False)
        scout = Feed(self._source, lane_context._replace(lane=lane, state=whole), "whole", quiet=True)
        try:
            with randomness.borrowed():
                usable = scout.take(1, 0).samples
        finally:
            scout.close()
        self._scouted += scout.tally().bytes
        if not usable:
            raise scout.ledger.barren(f"lane {lane}'s items" if state.layout.kind == "private" else "")
        self._patience *= 2


def _with_pad(sample: Any, pad: bool) -> Any:
    if isinstance(sample, dict):
        return sample | {"__pad__": pad}
    return (*sample, pad) if isinstance(sample, tuple | list) else (sample, pad)
