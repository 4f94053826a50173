"""Share a source's passes among the lanes, and pool what they have left when the lanes change.

A *deal* is a series of rounds: first the pooled leftovers of earlier deals, one round for each pass that was open,
then one round for each fresh pass. Every lane takes a share of every round, and cuts it into windows.
"""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from functools import lru_cache
from itertools import accumulate, count
from typing import Annotated, Any, NamedTuple

import msgspec
import numpy as np
from msgspec.structs import replace

from streammix.errors import StateError
from streammix.plan.layout import Count, Layout, Positive
from streammix.plan.order import Numbers
from streammix.plan.quota import Quota, Span

MOST_LANES = 1 << 20
_MOST_OPEN_PASSES = 100_000


class Piece(msgspec.Struct, frozen=True, array_like=True, omit_defaults=True):
    """The units from `start` to `stop` of a pass's order.

    With a `budget` it is one window, whose samples have a fixed order, and stands for `[first:last:step]` of them.
    """

    pass_number: Count
    start: Count
    stop: Count
    budget: Count = 0
    first: Count = 0
    last: Count | None = None
    step: Positive = 1
    tokens: Count = 0  # of its first sample that were packed already
    outputs: tuple[Count, ...] = ()  # of its first sample that were served already, for each flat_map in turn

    def after(self, served: int, tokens: int = 0, outputs: tuple[int, ...] = ()) -> "Piece":
        if not (served or tokens or outputs):
            return self
        return replace(self, first=self.first + served * self.step, tokens=tokens, outputs=outputs)

    def within(self, passed: int, size: int) -> slice:
        """Its part of the window's `size` samples that follow the first `passed`."""
        first = self.first - passed if self.first >= passed else (self.first - passed) % self.step
        return slice(first, size if self.last is None else max(0, min(size, self.last - passed)), self.step)

    @property
    def samples(self) -> int:
        """In a counted source."""
        return (self.stop - self.start if self.last is None else self.last) - self.first


class Place(NamedTuple):
    """Names a window: the round, the piece within the lane's share, and the window within the piece."""

    round: Count = 0
    piece: Count = 0
    window: Count = 0


class Cursor(msgspec.Struct, frozen=True, array_like=True, omit_defaults=True):
    """Where a lane stands in a source."""

    place: Place = Place()
    served: Count = 0  # samples of that window, rejected ones too
    tokens: Count = 0  # of the next sample that were packed already
    dropped: bool = False  # a sample was rejected, so the lane is ahead of what the step implies
    saved: Any = None  # a stream's own state
    outputs: tuple[Count, ...] = ()  # of the next sample; `tokens` are then those of the next output

    @property
    def format(self) -> int:
        return 2 if self.outputs else 1


class Window(NamedTuple):
    place: Place
    piece: Piece  # what is left of it
    served: int  # what is not


_Spans = Annotated[tuple[Span, ...], msgspec.Meta(min_length=1)]


class Deal(msgspec.Struct, frozen=True, omit_defaults=True):
    lanes: Annotated[int, msgspec.Meta(ge=1, le=MOST_LANES)]
    budget: Positive  # bytes in a window
    window: Positive  # units in a window
    spans: _Spans  # the source's counts since the deal
    planned: _Spans | None = None  # the counts that the shares were cut for, if the counts have changed since
    next_pass: Count = 0
    pool: tuple[tuple[Piece, ...], ...] = ()
    rounds: Count | None = None  # after which the source ends
    repeats: bool = False  # under until="once", a lane pads with one sample instead of making more
    passes_left_out: Count = 0  # by a seek

    @property
    def format(self) -> int:
        begun = any(piece.outputs for pool in self.pool for piece in pool)
        return 2 if begun or self.repeats or self.rounds is not None else 1


class Itinerary:
    """The windows that each lane of a deal serves, in order."""

    def __init__(self, layout: Layout, deal: Deal) -> None:
        self._layout = layout
        self._deal = deal
        self._counted = layout.kind == "counted"
        self._quota = Quota(deal.planned or deal.spans, deal.lanes)
        self._pooled = list(accumulate((sum(piece.samples for piece in pool) for pool in deal.pool), initial=0))
        self._by_lane = lru_cache(4)(self._quota.by_lane)
        self._edges: dict[int, tuple[Numbers, Numbers]] = {}

    def windows(self, lane: int, place: Place) -> Iterator[tuple[Place, Piece]]:
        for number, share in self._shares(lane, place.round, self._deal.rounds):
            for index, piece in enumerate(share):
                if (number, index) >= place[:2]:
                    first = place.window if (number, index) == place[:2] else 0
                    for window in range(first, self._window_count(piece)):
                        yield Place(number, index, window), self._window(piece, window)

    def windows_from(self, lane: int, at: Cursor) -> Iterator[Window]:
        for place, piece in self.windows(lane, at.place):
            yield (
                Window(place, piece.after(at.served, at.tokens, at.outputs), at.served)
                if place == at.place
                else Window(place, piece, 0)
            )

    def seek(self, lane: int, drawn: int) -> Cursor:
        """Where a lane of a counted source stands after `drawn` samples."""
        if not drawn:
            return Cursor()
        draw = self._quota.draw_of(lane, drawn - 1)
        first = self._round_of((self._quota.limit or 0) if draw is None else draw)
        drawn -= int(self._by_lane(self._draws_before(first))[lane])
        for number, share in self._shares(lane, first, None):
            for index, piece in enumerate(share):
                if drawn <= piece.samples:
                    window = (drawn * self._window_count(piece) - 1) // piece.samples
                    return Cursor(Place(number, index, window), drawn - self._window(piece, window).start + piece.start)
                drawn -= piece.samples
        raise AssertionError("a deal has no last round")

    def leftovers(self, cursors: Mapping[int, Cursor]) -> tuple[tuple[tuple[Piece, ...], ...], int]:
        """What is left of the open passes, as a new deal's pool, and the first pass that no lane has opened."""
        deal = self._deal
        rounds = max(len(deal.pool), 1 + max(cursor.place.round for cursor in cursors.values()))
        rounds = rounds if deal.rounds is None else deal.rounds
        if (apart := rounds - min(cursor.place.round for cursor in cursors.values())) > _MOST_OPEN_PASSES:
            raise StateError(
                f"The state's lanes are {apart:,} passes apart, and at most {_MOST_OPEN_PASSES:,} can be dealt again. "
                "Resume as the run was, or from an earlier checkpoint."
            )
        left: dict[int, list[Piece]] = defaultdict(list)
        for lane, cursor in sorted(cursors.items()):
            place = cursor.place
            for number, share in self._shares(lane, place.round, rounds):
                for index, piece in enumerate(share):
                    if (number, index) == place[:2] and place.window < self._window_count(piece):
                        left[number] += self._rest(piece, cursor)
                    elif (number, index) > place[:2]:
                        left[number].append(piece)
        pool = [self._tidy(left[number]) for number in sorted(left)]
        return tuple(filter(None, pool)), deal.next_pass + rounds - len(deal.pool)

    def _window_count(self, piece: Piece) -> int:
        return 1 if piece.budget else -(-(piece.stop - piece.start) // self._deal.window)

    def _window(self, piece: Piece, number: int) -> Piece:
        if piece.budget:
            return piece
        size, windows = piece.stop - piece.start, self._window_count(piece)
        start, stop = (piece.start + size * edge // windows for edge in (number, number + 1))
        return Piece(piece.pass_number, start, stop, self._deal.budget)

    def _rest(self, piece: Piece, cursor: Cursor) -> list[Piece]:
        window = self._window(piece, cursor.place.window)
        if cursor.served or cursor.tokens or cursor.outputs:
            return [
                window.after(cursor.served, cursor.tokens, cursor.outputs),
                Piece(piece.pass_number, window.stop, piece.stop),
            ]
        return [replace(piece, start=window.start)]

    def _tidy(self, pieces: list[Piece]) -> tuple[Piece, ...]:
        """Drop empty pieces and join what belongs together, so that repeated deals do not splinter a pass."""
        strided = defaultdict(list)
        for piece in pieces:
            if piece.last is None and piece.step > 1:
                strided[piece.start, piece.stop, piece.budget, piece.step].append(piece)
        for (*_, step), phases in strided.items():
            if len(phases) == step:  # from the furthest on, the phases together are the whole window again
                top = max(piece.first + bool(piece.tokens or piece.outputs) for piece in phases)
                joined = set(phases)
                pieces = [replace(piece, last=top) if piece in joined else piece for piece in pieces]
                pieces.append(replace(phases[0], first=top, step=1, tokens=0, outputs=()))
        kept: list[Piece] = []
        for piece in sorted(pieces, key=lambda piece: (not piece.budget, piece.start, piece.last is None, piece.first)):
            if piece.start == piece.stop or ((self._counted or piece.last is not None) and piece.samples <= 0):
                continue
            if kept and not piece.budget and not kept[-1].budget and kept[-1].stop == piece.start:
                piece = replace(piece, start=kept.pop().start)
            kept.append(piece)
        return tuple(kept)

    def _shares(self, lane: int, number: int, rounds: int | None) -> Iterator[tuple[int, list[Piece]]]:
        while rounds is None or number < rounds:
            if share := self._share(lane, number):
                yield number, share
            elif self._counted:
                # A tiny source goes through many passes between two batches of one lane.
                draw = self._quota.draw_of(lane, int(self._by_lane(self._draws_before(number))[lane]))
                number = max(number, self._round_of((self._quota.limit or 0) if draw is None else draw) - 1)
            number += 1

    def _share(self, lane: int, number: int) -> list[Piece]:
        deal = self._deal
        fresh = Piece(deal.next_pass + number - len(deal.pool), 0, self._layout.units)
        pieces = deal.pool[number] if number < len(deal.pool) else (fresh,)
        if self._layout.kind == "private":
            return list(pieces)
        # The lanes take turns at going first, so that none always gets the same or the larger share.
        turn = pieces[0].pass_number % deal.lanes
        if self._counted:
            starts, stops = self._counted_edges(number, turn)
            return _cut(pieces, int(starts[lane]), int(stops[lane]))
        return self._uncounted_share(pieces, (lane - turn) % deal.lanes)

    def _draws_before(self, number: int) -> int:
        pooled = min(number, len(self._deal.pool))
        return self._pooled[pooled] + (number - pooled) * self._layout.units

    def _round_of(self, draw: int) -> int:
        if draw >= self._pooled[-1]:
            return len(self._deal.pool) + (draw - self._pooled[-1]) // self._layout.units
        return next(number for number in count() if draw < self._pooled[number + 1])

    def _counted_edges(self, number: int, turn: int) -> tuple[Numbers, Numbers]:
        """A lane's share of a round is the number of the round's draws that fall in its batches."""
        if number not in self._edges:
            low, high = self._draws_before(number), self._draws_before(number + 1)
            sizes = np.roll(self._by_lane(high) - self._by_lane(low), -turn)
            # Where the counts end at 0, the rest is shared evenly: a lane that rejects samples still gets to it.
            each, extra = divmod(high - low - int(sizes.sum()), len(sizes))
            sizes += each + (np.arange(len(sizes)) < extra)
            stops = np.cumsum(sizes)
            if len(self._edges) > 8:
                self._edges.clear()
            self._edges[number] = np.roll(stops - sizes, turn), np.roll(stops, turn)
        return self._edges[number]

    def _uncounted_share(self, pieces: Sequence[Piece], seat: int) -> list[Piece]:
        lanes = self._deal.lanes
        short = [piece for piece in pieces if piece.last is not None]
        windows = [piece for piece in pieces if piece.budget and piece.last is None]
        unread = [piece for piece in pieces if not piece.budget]
        units = sum(piece.samples for piece in unread)
        if units >= lanes:
            blocks = _cut(unread, units * seat // lanes, units * (seat + 1) // lanes)
            return short[seat::lanes] + windows[seat::lanes] + blocks
        budget = self._deal.budget
        windows += [Piece(p.pass_number, unit, unit + 1, budget) for p in unread for unit in range(p.start, p.stop)]
        if not 0 < len(windows) < lanes:
            return short[seat::lanes] + windows[seat::lanes]
        # More lanes than windows: several share one, by stride.
        phase, which = divmod(seat, len(windows))
        sharers, window = len(range(which, lanes, len(windows))), windows[which]
        return [*short[seat::lanes], replace(window.after(phase), step=window.step * sharers)]


def _cut(pieces: Sequence[Piece], low: int, high: int) -> list[Piece]:
    """Positions `low` to `high` of the pieces laid end to end."""
    cut = []
    for piece in pieces:
        size = piece.samples
        first, last = max(0, low), min(size, high)
        if first < last and piece.budget:
            cut.append(replace(piece.after(first), last=piece.first + last))
        elif first < last:
            cut.append(Piece(piece.pass_number, piece.start + first, piece.start + last))
        low, high = low - size, high - size
        if high <= 0:
            break
    return cut
