"""Let any rank save the whole job's state, without a collective call.

Before a rank hands out a batch, it posts its cursors in the job's store. A rank that saves at step 40 reads the
others' entries for step 40. They may be behind, and then it waits. They may be ahead, so entries lie in a ring.

A job can have several loaders, and each must meet only its own counterparts on the other ranks:

- The *group* of a loader is what its counterparts surely share: the plan, the stages' names and the starting step.
- Its *signature* tells apart the loaders of one group: their functions, with the values that those hold.

A counterpart has the same signature. Where none has, since a function holds something of its rank's own, it is the one
that began in the same turn: each rank lists its signatures in a group, in the order in which they began.
"""

from collections.abc import Mapping
from dataclasses import dataclass, field

import msgspec

from streammix.checkpoint.state import LaneCursors
from streammix.order.cursor import Cursor
from streammix.runtime.job_store import JobStore

RING = 256  # batches by which another rank may be ahead of one that saves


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

    def __init__(self, store: JobStore, group: str, signature: str, cursors: LaneCursors) -> None:
        self._store = store
        self._group = group
        self._signature = signature
        # Only one lane moves at each step, so the others' cursors stay encoded.
        self._encoded = {lane: _encode(of_lane) for lane, of_lane in cursors.items()}
        self._counterparts: dict[int, str] = {}  # their signatures, by rank

        self._own_list = store.own.lists[group]
        if signature not in self._own_list:
            self._own_list.append(signature)
        store.set(self._begun_key(store.rank), b"1")
        store.set(self._list_key(store.rank), " ".join(self._own_list).encode())

    def post(self, step: int, weights: str, lane: int, cursors: Mapping[str, Cursor]) -> None:
        """After the batch that has brought the run to `step`, and its lane to `cursors`."""
        self._encoded[lane] = _encode(cursors)
        entry = msgspec.json.encode(_Entry(step, weights, self._encoded))
        self._store.set(self._entry_key(self._store.rank, self._signature, step), entry)

    def collect(self, step: int, weights: str, wait_seconds: float) -> Collected:
        others = set(range(self._store.world_size)) - {self._store.rank}
        collected = Collected(waiting_for=others)
        self._store.wait_until(lambda: self._look(step, weights, collected), wait_seconds)
        return collected

    def _look(self, step: int, weights: str, collected: Collected) -> bool:
        """Add the entries that are there by now. Returns whether there is nobody left to wait for."""
        counterparts = self._counterparts_on(collected.waiting_for)
        ranks = {self._entry_key(rank, signature, step): rank for rank, signature in counterparts.items()}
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
            self._counterparts[rank] = counterparts[rank]
            collected.waiting_for.remove(rank)
            collected.other_weights.discard(rank)
        return not collected.waiting_for

    def _counterparts_on(self, ranks: set[int]) -> dict[int, str]:
        """The signature of this loader's counterpart, for the ranks on which it has begun."""
        found = {rank: self._counterparts[rank] for rank in ranks if rank in self._counterparts}

        # The lists alone would not do: processes of independent runs may have one rank, and overwrite each other's.
        keys = {self._begun_key(rank): rank for rank in ranks if rank not in found}
        for key in self._store.get_present(list(keys)):
            found[keys[key]] = self._signature

        keys = {self._list_key(rank): rank for rank in ranks if rank not in found}
        for key, value in self._store.get_present(list(keys)).items():
            signature = self._in_the_same_turn(value.decode().split())
            if signature is not None:
                found[keys[key]] = signature
        return found

    def _in_the_same_turn(self, theirs: list[str]) -> str | None:
        position = self._own_list.index(self._signature)
        if position >= len(theirs) or theirs[position] in self._own_list:  # the latter is another loader's counterpart
            return None
        return theirs[position]

    def _list_key(self, rank: int) -> str:
        return f"{self._group}/{rank}"

    def _begun_key(self, rank: int) -> str:
        return f"{self._group}/{rank}/{self._signature}"

    def _entry_key(self, rank: int, signature: str, step: int) -> str:
        return f"{self._group}/{rank}/{signature}/{step % RING}"


def _encode(cursors: Mapping[str, Cursor]) -> msgspec.Raw:
    return msgspec.Raw(msgspec.json.encode(cursors))
