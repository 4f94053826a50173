"""What the lanes of a deal have not served. A new deal may store the deal that it came from, in place of that list."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from functools import lru_cache
from itertools import islice, takewhile
from typing import NamedTuple

import msgspec
import numpy as np
from msgspec.structs import replace

from streammix.plan.deal import Cursor, Deal, Ended, Piece, Place, Share, Stretch
from streammix.plan.itinerary import Itinerary, refuse_if_far_apart
from streammix.plan.layout import Count, Layout
from streammix.plan.order import Numbers
from streammix.plan.packed import Bits, damaged, pack, pack_bits, unpack, unpack_bits
from streammix.plan.quota import Quota, even_spans
from streammix.plan.state import SourceState, State, is_sound_cursor

_LISTED_FREELY = 400  # bytes of leftovers, which keep a small job's state in format 1
_LONGEST_STRETCH = 100_000  # windows

# A long schedule's totals by lane take a while, and each save needs them.
_quota = lru_cache(256)(Quota)


class Left(NamedTuple):
    rounds: tuple[tuple[Piece, ...], ...] = ()
    stretches: tuple[Stretch, ...] = ()


def drawn_by_lane(deal: Deal, batch: int) -> Numbers:
    quota = _quota(deal.spans, deal.lanes) if len(deal.spans) > 1 else Quota(deal.spans, deal.lanes)
    before = unpack(deal.drawn, list[Count], deal.lanes) if deal.drawn else 0
    return np.asarray(quota.lane_total(np.arange(deal.lanes), batch) + before)


def known_cursors(source: SourceState, lanes: Sequence[int], state: State, computable: bool) -> dict[int, Cursor]:
    """The cursors of these lanes that are stored, or that follow from the step."""
    cursors, deal = {lane: source.cursors[lane] for lane in lanes if lane in source.cursors}, source.deal
    if len(cursors) < len(lanes):
        drawn = drawn_by_lane(replace(deal, spans=even_spans(deal.began)) if state.is_steered else deal, state.batch)
        itinerary = Itinerary(source.layout, deal, left_to(source.layout, deal).rounds if computable else ())
        for lane in lanes:
            if lane not in cursors and (computable or not drawn[lane]):
                cursors[lane] = itinerary.seek(lane, drawn.item(lane))
    return cursors


def shares_of(source: SourceState, lanes: Sequence[int]) -> dict[int, Share]:
    if not (deal := source.deal).earlier:
        return {}
    left = left_to(source.layout, deal)
    itinerary = Itinerary(source.layout, deal, left.rounds)
    rounds = [[tuple(itinerary.round(number).share(lane)) for lane in lanes] for number in range(len(left.rounds))]
    return {
        lane: Share(tuple(shares[place] for shares in rounds), left.stretches[lane :: deal.lanes])
        for place, lane in enumerate(lanes)
    }


def listed(source: SourceState) -> SourceState:
    """With its leftovers listed as format 1 has them, unless some waited in pools."""
    layout, deal, cursors = source.layout, replace(source.deal, drawn=b""), source.cursors
    if deal.room or not deal.sizes:
        return replace(source, deal=deal)
    if not (pool := left_to(layout, deal).rounds):  # they are served, so only their sizes matter
        pool = tuple((Piece(0, 0, size or 1),) for size in deal.sizes)
        cursors = {
            lane: at if at.place.round >= len(pool) else Cursor(Place(len(pool))) for lane, at in cursors.items()
        }
    return SourceState(source.fingerprint, layout, replace(deal, pool=pool, earlier=(), sizes=()), cursors)


def left_to(layout: Layout, deal: Deal) -> Left:
    """What earlier deals left to this one, unless that is served and forgotten."""
    left = _followed(layout, deal.earlier)[0] if deal.earlier else Left(deal.pool)
    if deal.earlier and _sizes(layout, left) != deal.sizes:
        raise damaged()
    return left


def dealt_again(source: SourceState, batch: int, cursors: dict[int, Cursor] | None, new: Deal) -> Deal:
    """`new`, with what is left at `batch`. Without `cursors`, they follow from the batch."""
    layout, old = source.layout, source.deal
    ended = Ended(replace(old, earlier=()), batch)
    if cursors is not None or old.drawn or len(old.planned or old.spans) < len(old.spans):
        each = _cursors_of(layout, ended, left_to(layout, old)) if cursors is None else _by_lane(cursors)
        spans = (old.planned or old.spans) if layout.kind == "counted" else even_spans(0)
        ended = Ended(replace(ended.deal, spans=spans, planned=None, drawn=b""), batch, pack(each))
    left, next_pass = _followed(layout, earlier := (*old.earlier, ended))
    rounds = None if old.rounds is None else len(left.rounds)
    new = replace(new, next_pass=next_pass, rounds=rounds, repeats=old.repeats, passes_left_out=old.passes_left_out)
    if left.stretches or len(msgspec.json.encode(left.rounds)) > max(_LISTED_FREELY, len(msgspec.json.encode(earlier))):
        return replace(new, earlier=earlier, sizes=_sizes(layout, left))
    return replace(new, pool=left.rounds)


def _by_lane(cursors: dict[int, Cursor]) -> list[Cursor]:
    return [replace(cursors[lane], dropped=False, saved=None, debt=0) for lane in sorted(cursors)]


def _sizes(layout: Layout, left: Left) -> tuple[int, ...]:
    return tuple(sum(piece.samples for piece in pieces) * (layout.kind == "counted") for pieces in left.rounds)


_latest: dict[tuple[Layout, tuple[Ended, ...]], tuple[Left, int]] = {}


def _followed(layout: Layout, earlier: tuple[Ended, ...]) -> tuple[Left, int]:
    """What the last of these deals left, and the first pass that none opened. A resume asks for it several times."""
    if result := _latest.get((layout, earlier)):
        return result
    known = _latest.get((layout, earlier[:-1]))
    result = known or (Left(earlier[0].deal.pool), 0)
    for ended in earlier[-1:] if known else earlier:
        if result[0].rounds and not ended.deal.pool and _sizes(layout, result[0]) != ended.deal.sizes:
            raise damaged()
        result = _left_by(layout, ended, result[0])
    _latest.clear()
    _latest[layout, earlier] = result
    return result


def _cursors_of(layout: Layout, ended: Ended, given: Left) -> list[Cursor]:
    if ended.cursors:
        cursors = unpack(ended.cursors, list[Cursor], ended.deal.lanes)
        if all(is_sound_cursor(cursor, layout) for cursor in cursors):
            return cursors
    elif layout.kind == "counted":
        return Itinerary(layout, ended.deal, given.rounds).seek_all(drawn_by_lane(ended.deal, ended.batch))
    raise damaged()


def _left_by(layout: Layout, ended: Ended, given: Left) -> tuple[Left, int]:
    deal, cursors = ended.deal, _cursors_of(layout, ended, given)
    itinerary, frontiers = Itinerary(layout, deal, given.rounds), [cursor.frontier for cursor in cursors]
    reached = [frontier.place.round for frontier in frontiers]
    stop = max(itinerary.first_fresh, 1 + max(reached)) if deal.rounds is None else deal.rounds
    refuse_if_far_apart(stop - (first := max(itinerary.first_known, min(reached))))
    rounds = []
    for number in range(first, stop):
        round, pieces = itinerary.round(number), list[Piece]()
        for lane in round.takers():
            if reached[lane] <= number:
                share = round.share(lane)
                pieces += share if reached[lane] < number else itinerary.rest(share, frontiers[lane])
        rounds.append(_tidy(pieces, layout.kind == "counted"))
    stretches: list[Stretch] = []
    for lane, cursor in enumerate(cursors) if deal.room else ():
        stretches += _stretches(itinerary, lane, cursor, given.stretches[lane :: deal.lanes], layout.kind == "counted")
    return Left(tuple(filter(None, rounds)), tuple(stretches)), deal.next_pass + stop - itinerary.first_fresh


def _stretches(
    itinerary: Itinerary, lane: int, cursor: Cursor, given: Sequence[Stretch], counted: bool
) -> Iterator[Stretch]:
    """What waits in a lane's pool, and the stretches that it has not got to."""
    if not (pooled := cursor.pooled):
        yield from given
        return
    waiting = unpack_bits(pooled.waiting, pooled.size)
    for stretch in given[pooled.stretch :]:
        taken, waiting = waiting[: stretch.size], waiting[stretch.size :]
        yield from _stretch(stretch.pieces, np.append(taken, unpack_bits(stretch.waiting, stretch.size)[len(taken) :]))
    if waiting.any():
        windows = takewhile(lambda window: window.place <= cursor.frontier.place, itinerary.windows_from(lane, cursor))
        pieces = [window.piece for window in islice(windows, _LONGEST_STRETCH)]
        yield from _stretch(tuple(piece for piece in pieces if not _is_empty(piece, counted)), waiting)


def _stretch(pieces: tuple[Piece, ...], waiting: Bits) -> list[Stretch]:
    waiting = np.trim_zeros(waiting, "b")
    return [Stretch(pieces, len(waiting), pack_bits(waiting))] if len(waiting) else []


def _is_empty(piece: Piece, counted: bool) -> bool:
    return piece.start == piece.stop or ((counted or piece.last is not None) and piece.samples <= 0)


def _tidy(pieces: list[Piece], counted: bool) -> tuple[Piece, ...]:
    """Drop empty pieces and join what belongs together, so that repeated deals do not splinter a pass."""
    strided = defaultdict(list)
    for place, piece in enumerate(pieces):
        if piece.last is None and piece.step > 1:
            strided[piece.start, piece.stop, piece.budget, piece.step].append(place)
    for (*_, step), places in strided.items():
        if len(places) == step:  # from the furthest on, the phases together are the whole window again
            phases = [pieces[place] for place in places]
            top = max(piece.first + bool(piece.tokens or piece.outputs) for piece in phases)
            for place in places:
                pieces[place] = replace(pieces[place], last=top)
            pieces.append(replace(phases[0], first=top, step=1, tokens=0, outputs=()))
    kept: list[Piece] = []
    for piece in sorted(pieces, key=lambda piece: (not piece.budget, piece.start, piece.last is None, piece.first)):
        if _is_empty(piece, counted):
            continue
        if kept and not piece.budget and not kept[-1].budget and kept[-1].stop == piece.start:
            piece = replace(piece, start=kept.pop().start)
        kept.append(piece)
    return tuple(kept)
