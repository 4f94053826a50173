"""One lane's samples from one source: run the stages, replace what they reject, and keep the cursor."""

import logging
import warnings
from abc import ABC, abstractmethod
from collections.abc import Iterator
from typing import Any, NamedTuple

from msgspec.structs import replace

from streammix import randomness
from streammix.errors import SampleError
from streammix.pipeline.packing import Document, Packer
from streammix.plan.deal import Cursor, Itinerary, Piece, Place
from streammix.plan.order import derive
from streammix.plan.quota import Span
from streammix.sources.source import Seat, Source
from streammix.sources.stages import Stages

_SKIPS_LOGGED = 5
_HOPELESS_STREAM = 1_000_000  # items rejected in a row; a stream need not have an end to wait for

log = logging.getLogger("streammix")


class Window(NamedTuple):
    place: Place
    piece: Piece  # what is left of it
    served: int  # what is not


class Tally(NamedTuple):
    samples: int = 0
    passes: int = 0
    skipped: int = 0
    bytes: int = 0
    retries: int = 0

    def plus(self, other: "Tally") -> "Tally":
        return Tally(*map(sum, zip(self, other, strict=True)))._replace(passes=max(self.passes, other.passes))


class Feed(ABC):
    """A subclass says how raw samples are pulled from the lane's windows."""

    _is_scout = False  # it only looks for a usable sample, so its skips are not reported

    def __init__(self, source: Source, seat: Seat) -> None:
        self._source = source
        self._seat = seat
        self._start = seat.state.cursors.get(seat.lane, Cursor())
        self._window: Window | None = None
        self._pulled = 0  # from this window, since it was entered
        self._dropped = self._start.dropped
        self._samples = self._seen = self._skipped = 0
        self._last_skip = ""
        self._barren_units = self._rejected_in_a_row = 0
        self._window_gave = False
        self._patience = -(-seat.state.layout.units // seat.state.deal.lanes)
        self._document_stages = Stages(source._stages[: source._packed_at])
        self._stages = Stages(source._stages[source._packed_at :])
        self._packer = Packer(source._packing, self._next_document) if source._packing else None
        self._is_custom = source._is_custom

    @abstractmethod
    def _pull(self, most: int) -> list[Any] | None:
        """Up to `most` raw samples of the current window, after any `_enter`. None after the last window."""

    def start(self) -> None:  # noqa: B027
        """Begin loading, since samples will soon be asked for."""

    def close(self) -> None:  # noqa: B027
        """Release what the feed holds."""

    def _saved(self, mid_document: bool) -> Any:
        return None

    def tally(self) -> Tally:
        return Tally(self._samples, self._window.piece.pass_number + 1 if self._window else 0, self._skipped)

    def forget_served(self) -> None:
        """What was taken so far was only replayed."""
        self._samples = 0

    def cursor(self) -> Cursor:
        if self._window is None:
            return self._start
        packed = self._packer.packed if self._packer else 0
        served = self._window.served + self._pulled - bool(packed)
        return Cursor(self._window.place, served, packed, self._dropped, self._saved(bool(packed)))

    def take(self, count: int, batch: int) -> list[Any]:
        """`count` samples; fewer only at the end of a single pass. Users' code needs `randomness.borrowed()`."""
        taken: list[Any] = []
        if self._is_custom:
            randomness.reseed(derive(self._seat.seed, "stages", batch))
        first_row = self._packer.rows if self._packer else 0
        while len(taken) < count:
            if self._packer is None:
                raw = self._raw(count - len(taken))
            else:
                raw = [row] if (row := self._packer.row()) else None
                if self._is_custom:
                    randomness.reseed(derive(self._seat.seed, "row", batch, self._packer.rows - first_row))
            if raw is None:
                break
            kept = self._staged(raw, self._stages)
            if kept:
                self._window_gave, self._rejected_in_a_row = True, 0
            taken += self._marked(kept) if self._seat.mark_repeats else kept
        self._samples += len(taken)
        return taken

    def _windows(self) -> Iterator[Window]:
        seat, start = self._seat, self._start
        itinerary = Itinerary(seat.state.layout, seat.state.deal)
        return (
            Window(place, piece.after(start.served, start.tokens), start.served)
            if place == start.place
            else Window(place, piece, 0)
            for place, piece in itinerary.windows(seat.lane, start.place, 1 if seat.one_pass else None)
        )

    def _enter(self, window: Window) -> None:
        if self._window is not None and not self._seat.one_pass:
            piece = self._window.piece
            self._barren_units = 0 if self._window_gave else self._barren_units + piece.stop - piece.start
            if self._barren_units >= self._patience:
                self._refuse_if_barren()
        self._window, self._pulled, self._window_gave = window, 0, False

    def _raw(self, most: int) -> list[Any] | None:
        raw = self._pull(most)
        if raw:
            self._pulled += len(raw)
            self._seen += len(raw)
            if (name := self._seat.name) is not None:
                for sample in raw:
                    if type(sample) is dict:
                        sample["__source__"] = name
            if self._seat.mark_repeats:
                raw = [self._with_pad(sample) if type(sample) is dict else sample for sample in raw]
        return raw

    def _staged(self, raw: list[Any], stages: Stages) -> list[Any]:
        if not stages:
            return raw
        kept = []
        for sample in raw:
            try:
                if (result := stages.run(sample)) is not None:
                    kept.append(result)
            except SampleError as error:
                if not self._source._skips:
                    raise
                self._skip(str(error).removesuffix(' Mend the sample or the stage, or pass on_error="skip".'))
        if len(kept) < len(raw):
            self._note_rejects(len(raw) - len(kept))
        return kept

    def _next_document(self) -> tuple[Document, int] | None:
        while (raw := self._raw(1)) is not None:
            if raw and self._window:
                piece, number = self._window.piece, self._pulled - 1
                if self._is_custom:  # by document, since a resume runs the open one again
                    place = piece.pass_number, piece.start, piece.first + number * piece.step
                    randomness.reseed(derive(self._seat.seed, "document", *place))
                for document in self._staged(raw, self._document_stages):
                    self._rejected_in_a_row = 0
                    return document, 0 if number else piece.tokens
        return None

    def _with_pad(self, sample: Any) -> Any:
        pad = bool(self._window and self._window.piece.pass_number)
        if isinstance(sample, dict):
            return sample | {"__pad__": pad}
        items = tuple(sample) if isinstance(sample, tuple | list) else (sample,)
        return (*items, pad)

    def _marked(self, samples: list[Any]) -> list[Any]:
        return samples if self._source._names_pad else [self._with_pad(sample) for sample in samples]

    def _note_rejects(self, count: int) -> None:
        seat = self._seat
        if (
            not self._dropped
            and self._source._keeps_count
            and seat.state.layout.kind == "counted"
            and not seat.one_pass
        ):
            warnings.warn(
                f"{seat.name}: a map returned None, which drops the sample. Other ranks cannot know that, so a resume "
                "needs every rank's state. Filter with select instead.",
                stacklevel=2,
            )
        self._dropped = True
        self._rejected_in_a_row += count
        if self._rejected_in_a_row > _HOPELESS_STREAM and seat.state.layout.kind in ("stream", "private"):
            raise SampleError(f"its stages rejected {_HOPELESS_STREAM:,} items in a row. Check the filter.")

    def _skip(self, why: str) -> None:
        self._skipped += 1
        self._last_skip = why
        if self._is_scout:
            return
        limits, name = self._source._limits, self._seat.name or "Shards"
        if self._skipped <= _SKIPS_LOGGED or str(self._skipped).rstrip("0") == "1":
            later = " Further skips are logged at each power of ten." if self._skipped == _SKIPS_LOGGED else ""
            log.warning("%s: skip %d in lane %d: %s%s", name, self._skipped, self._seat.lane, why, later)
        if self._skipped > max(limits.skip_count, limits.skip_share * self._seen):
            raise SampleError(
                f"{self._skipped:,} skips in {self._seen:,} samples are past the ceiling. Mend the data, or raise "
                f"Limits(skip_count={limits.skip_count}, skip_share={limits.skip_share}). The last: {why}"
            )

    def _refuse_if_barren(self) -> None:
        """This lane's share may be barren by chance, so the verdict takes a look through the whole source."""
        state = self._seat.state
        deal = replace(state.deal, lanes=1, spans=(Span(0, 0, 0),), planned=None, pool=())
        seat = self._seat._replace(lane=0, state=replace(state, deal=deal, cursors={}), one_pass=True)
        scout = self._source._open(seat)
        scout._is_scout = True
        try:
            with randomness.borrowed():
                # Fewer tokens than one row are usable too: the row fills up over several passes.
                usable = scout.take(1, 0) or (scout._packer and scout._packer.documents and not scout._packer.rows)
        finally:
            scout.close()
        if not usable and not (scout._seen or scout._skipped):
            raise SampleError("it holds no sample. A sample is a run of members named like KEY.jpg and KEY.cls.")
        if not usable:
            last = f" The last skip: {scout._last_skip}" if scout._skipped else ""
            raise SampleError(
                f"all of its {scout._seen:,} samples were filtered out or skipped ({scout._skipped:,} skips), so its "
                f"count cannot be filled. Check the stages.{last}"
            )
        self._patience *= 2
