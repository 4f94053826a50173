"""Let any rank save the whole job's state, without a collective call.

Before a rank hands out a batch, it posts its cursors in the job's store. A rank that saves at step 40 reads the
others' entries for step 40. They may be behind, and then it waits. They may be ahead, so entries lie in a ring.
"""

from collections.abc import Mapping
from dataclasses import dataclass, field

import msgspec

from streammix.checkpoint.state import LaneCursors
from streammix.order.cursor import Cursor
from streammix.runtime.counterparts import Counterparts

_SMALLEST_RING = 256


class _Entry(msgspec.Struct, array_like=True):
    step: int
    weights: str  # a digest of all calls of set_weights so far
    lanes: dict[int, msgspec.Raw]


_ENTRY_DECODER = msgspec.json.Decoder(_Entry)
_CURSORS_DECODER = msgspec.json.Decoder(dict[str, Cursor])


@dataclass
class Collected:
    """What the other ranks have posted for one step."""

    waiting_for: set[int]
    cursors: LaneCursors = field(default_factory=dict)
    other_weights: set[int] = field(default_factory=set)  # of those ranks, the ones that are there with other weights


class CursorExchange:
    """Args:
    cursors: of this rank's lanes, where the loader starts.
    """

    def __init__(self, counterparts: Counterparts, cursors: LaneCursors) -> None:
        self._counterparts = counterparts
        self._store = counterparts.store
        # Only one lane moves at each step, so the others' cursors stay encoded.
        self._encoded = {lane: _encode(of_lane) for lane, of_lane in cursors.items()}

    def note(self, lane: int, cursors: Mapping[str, Cursor]) -> None:
        self._encoded[lane] = _encode(cursors)

    def post(self, slot: int, step: int, weights: str) -> None:
        """After the batch that has brought the run to `step`."""
        entry = msgspec.json.encode(_Entry(step, weights, self._encoded))
        self._store.set(f"{self._counterparts.own_folder}/{slot}", entry)

    def collect(self, slot: int, step: int, weights: str, wait_seconds: float) -> Collected:
        collected = Collected(waiting_for=self._counterparts.other_ranks())
        self._store.wait_until(lambda: self._look(slot, step, weights, collected), wait_seconds)
        return collected

    def _look(self, slot: int, step: int, weights: str, collected: Collected) -> bool:
        """Add the entries that are there by now. Returns whether there is nobody left to wait for."""
        folders = self._counterparts.folders_on(collected.waiting_for)
        ranks = {f"{folder}/{slot}": rank for rank, folder in folders.items()}
        for key, value in self._store.get_present(list(ranks)).items():
            rank = ranks[key]
            entry = _ENTRY_DECODER.decode(value)
            # After a rollback, an entry may be from the first time round, so a wrong one may yet be replaced.
            if entry.step != step:
                continue
            if entry.weights != weights:
                collected.other_weights.add(rank)
                continue
            for lane, encoded in entry.lanes.items():
                collected.cursors[lane] = _CURSORS_DECODER.decode(encoded)
            self._counterparts.confirm(rank, folders[rank])
            collected.waiting_for.remove(rank)
            collected.other_weights.discard(rank)
        return not collected.waiting_for


def ring_size(accumulation_steps: int) -> int:
    """Another rank may be ahead of one that saves by fewer batches than this."""
    return max(_SMALLEST_RING, 2 * accumulation_steps + 1)


def _encode(cursors: Mapping[str, Cursor]) -> msgspec.Raw:
    return msgspec.Raw(msgspec.json.encode(cursors))
