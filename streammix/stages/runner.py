"""Read one lane's windows of one source and run the stages on them, up to the pool if there is one.

It owns the cursor's `dropped`, and puts the cursor together from the operators' parts.
"""

from collections.abc import Iterator, Sequence
from typing import Any

from msgspec.structs import replace

from streammix import randomness
from streammix.errors import StateError
from streammix.media.batch_allocator import no_allocator
from streammix.order.cursor import Cursor
from streammix.order.window_schedule import WindowSchedule
from streammix.order.work import Window
from streammix.readers.reader import LaneContext
from streammix.readers.tables import open_reader
from streammix.stages import seeding
from streammix.stages.barren import BarrenWatch
from streammix.stages.chain import chain, steps_of
from streammix.stages.ending import Ending
from streammix.stages.flat_map import outputs_after
from streammix.stages.intake import Intake
from streammix.stages.items import WINDOW_START, Context, Gap, Item
from streammix.stages.ledger import Ledger, Tally
from streammix.stages.prefilter import prefilter_for
from streammix.stages.source import Source
from streammix.storage.files import resolved


class StageRunner:
    """Gives the items that have a value. It counts the gaps between them, or raises their errors.

    Args:
        quiet: nothing is logged, and skips have no ceiling.
        windows: to read instead of the lane's own. They must come to an end.
    """

    def __init__(
        self,
        source: Source,
        lane: LaneContext,
        ending: Ending,
        quiet: bool = False,
        windows: Iterator[Window] | None = None,
    ) -> None:
        pipeline = source.pipeline
        self._source = source
        self._lane = lane
        self._draws = source.draws
        self.saved_cursor = lane.state.cursors.get(lane.lane, Cursor())
        self.dropped = self.saved_cursor.dropped
        self.ledger = Ledger(lane.name, lane.lane, None if quiet else pipeline.limits)

        ends = windows is not None or lane.state.assignment.passes.rounds is not None
        self._barren_watch = BarrenWatch(lane, ends, self._scout)
        self._scouted_bytes = 0
        self._window: Window | None = None  # of the last item

        self._context = _context_for(source, lane, ending)
        lane = lane._replace(prefilter=prefilter_for(source, self._context))
        self._reader = open_reader(source.data, lane, windows or _own_windows(lane, self.saved_cursor))
        first_seeded_pass = seeding.first_pass_seeded_by_item(pipeline, ending, lane)
        self._intake = Intake(self._reader, self._context, lane, ending == "marked", first_seeded_pass)
        self.steps = steps_of(pipeline, self._context)  # all of them, also those from the pool on
        self._last_operator = chain(
            self._intake,
            self.steps[: pipeline.pool_place],
            depends_on_batch=source.data.draws,
            seeded_by_batch=not pipeline.draws_by_item,
        )

    def start(self) -> None:
        """Begin loading, since items will soon be asked for."""
        self._reader.start()

    def close(self) -> None:
        self._reader.close()
        self._context.close()

    def tally(self) -> Tally:
        passes = 0
        if self._window:
            passes = self._window.work.pass_number + 1 - self._lane.state.assignment.passes.left_out
        fetched = self._reader.fetched + self._scouted_bytes
        return self.ledger.tally(passes, fetched, self._reader.retries, dict(self._context.seconds))

    def begin_batch(self, batch: int) -> None:
        self._context.batch = batch
        if self._draws:
            seeding.seed_for_batch(self._lane.seed, batch)

    def take(self, most: int) -> list[Item] | None:
        """From 0 to `most` items. None at the end."""
        items = self._last_operator.take(most)
        if items is None:
            return None
        return self._without_gaps(items)

    def take_raw(self, most: int) -> tuple[Sequence[Any], Item | None] | None:
        """As `take` where there is no stage, but it gives bare samples, and an item only for the last of them."""
        taken = self._intake.take_raw(most)
        if taken is None:
            return None
        samples, items = taken
        kept = self._without_gaps(items)
        if not kept:
            return [], None
        self.ledger.seen += len(samples) - 1  # the last was counted as an item
        return samples, kept[0]

    def take_ahead(self, most: int) -> list[Item]:
        """From 1 to `most` items, or none at the end. They are for no batch yet, so they take none of its memory."""
        with no_allocator():
            while True:
                items = self.take(most)
                if items is None:
                    return []
                if items:
                    return items

    def cursor_after(self, item: Item, is_own: bool = True) -> Cursor:
        """Ask for the lane's own cursors in the items' order, since what earlier items need is then forgotten."""
        served = item.number
        outputs = item.path
        is_used_up = not item.tokens  # or else pack_tokens is within its document, and the cursor stays on it
        if is_used_up and item.path:
            outputs = outputs_after(item)  # flat_map may have more of this sample
        elif is_used_up:
            served += 1
        cursor = self._intake.cursor(item.window, served, is_own)
        return replace(cursor, outputs=outputs, tokens=item.tokens, dropped=self.dropped)

    def _without_gaps(self, items: list[Item]) -> list[Item]:
        kept = [item for item in items if type(item.value) is not Gap]
        self.ledger.seen += len(kept)
        if kept and len(kept) == len(items):  # the usual case needs no second look at each item
            self._barren_watch.note_kept()
            return kept
        last_was_kept = False
        for item in items:
            is_kept = type(item.value) is not Gap
            if is_kept:
                if not last_was_kept:  # once is enough for a run of them
                    self._barren_watch.note_kept()
            elif item.value is WINDOW_START:
                self._enter(item.window)
            else:
                self._note_gap(item)
            last_was_kept = is_kept
        return kept

    def _enter(self, window: Window) -> None:
        if self._window is not None:
            self._barren_watch.note_window_end(self._window)
        self._window = window

    def _note_gap(self, item: Item) -> None:
        gap: Gap = item.value
        self.ledger.note(gap, item.url, item.key)
        if gap.is_damage:  # what damage takes away was not counted to begin with
            return
        if not self.dropped and self._lane.state.assumes_no_drops:
            raise StateError(
                f"A map returned None for sample {item.key!r}, which drops it. This rank took its place from "
                "another rank's state, and that is wrong if a sample was dropped before the save. Resume from a "
                "list of every rank's state, or from a state that this run has saved since."
            )
        self.dropped = True
        self._barren_watch.note_rejected(item)

    def _scout(self, lane: LaneContext) -> None:
        """Raise an error unless this other lane has a sample that the stages keep."""
        scout = StageRunner(self._source, lane, "whole", quiet=True)
        try:
            with randomness.borrowed():
                scout.begin_batch(0)
                found = scout.take_ahead(1)
        finally:
            scout.close()
        self._scouted_bytes += scout.tally().bytes
        if found:
            return
        if lane.state.layout.kind == "private":
            raise scout.ledger.barren_error(f"lane {lane.lane}'s items")
        raise scout.ledger.barren_error(f"its {scout.ledger.seen:,} samples")


def _own_windows(lane: LaneContext, cursor: Cursor) -> Iterator[Window]:
    state = lane.state
    schedule = WindowSchedule(state.layout, state.assignment, lane_backlog=state.lane_backlogs.get(lane.lane))
    return schedule.windows_from(lane.lane, cursor)


def _context_for(source: Source, lane: LaneContext, ending: Ending) -> Context:
    pipeline = source.pipeline
    context = Context(
        seed=lane.seed,
        rng_seed=seeding.rng_seed(lane),
        folder=resolved(source.data.folder, lane.state.root),
        skips=pipeline.skips,
        draws=pipeline.draws,
        pooled=pipeline.has("pooled"),
        may_read_ahead=_may_read_ahead(source, lane),
        finishes_rows=ending == "whole",
        stores=lane.stores,
    )
    for label in ["read", *pipeline.labels]:
        context.seconds[label] = 0.0
    return context


def _may_read_ahead(source: Source, lane: LaneContext) -> bool:
    """A stream's state is known only after each read, and flat_map's generator may refill the list that it yielded."""
    is_stream = lane.state.layout.kind in ("stream", "private")
    return not (is_stream or source.data.draws or source.pipeline.has("many"))
