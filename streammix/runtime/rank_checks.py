"""Find out, through the job's store, that the ranks do not share a mix's data between them as its plan assumes."""

from functools import partial

import msgspec

from streammix import randomness
from streammix.errors import ConfigError
from streammix.hashing import digest
from streammix.plan import MixPlan, Topology
from streammix.runtime.job_store import DEFAULT_WAIT_SECONDS, JobStore

# A look at a few batches on one rank is harmless, so a mix is held against the other ranks' only from here on.
_FIRST_COMPARED_BATCH = 12


class _Sharing(msgspec.Struct, frozen=True):
    """What decides each rank's samples, and so must be equal on all of them."""

    seed: int
    lanes: int
    buffer: int
    fingerprints: list[str]  # by source


class RankChecks:
    """One epoch's. Without a process group, and in a DataLoader's worker, it checks nothing.

    Mixes are paired across ranks by their counts and the like, and then by the order in which they began.
    """

    def __init__(self, plan: MixPlan, topology: Topology, wait_seconds: float = DEFAULT_WAIT_SECONDS) -> None:
        self._store: JobStore | None = None
        if not randomness.is_borrowed():  # else it is within another mix, which speaks for it
            self._store = JobStore.of_process_group(topology.rank, topology.world_size)
        self._batches = 0
        self._next_comparison = _FIRST_COMPARED_BATCH
        self._is_confirmed = False
        if self._store is None:
            return

        weights = plan.weight_schedule
        fingerprints = [info.fingerprint for info in plan.sources.values()]
        self._names = list(plan.sources)
        self._has_equal_steps = plan.pad
        self._wait_seconds = wait_seconds
        self._sharing = _Sharing(plan.seed, plan.lane_count(topology), plan.buffer, fingerprints)
        self._sharing_digest = digest(self._sharing)
        self._outline = digest(weights.steps, weights.shares, plan.until, plan.steps_per_epoch, topology.world_size)
        self._epochs_key = f"{self._outline}/epochs/{digest(fingerprints)}"
        self._store.attempt(partial(self._begin, self._store), wait_seconds)

    def note_batch(self) -> None:
        """The next rank may begin late, so the comparison is tried again at ever longer intervals."""
        self._batches += 1
        if self._store is not None and self._batches == self._next_comparison:
            self._next_comparison += max(1, self._batches // 4)
            self._compare_with_next_rank(self._store)

    def note_end(self) -> None:
        """Raises unless another rank has begun as many epochs as this one has ended."""
        store = self._store
        if store is None:
            return
        store.own.counts[f"{self._epochs_key}/ended"] += 1
        # Ranks with unequal shares drift apart over the epochs, so those are held only to the first.
        epoch = store.own.counts[f"{self._epochs_key}/ended"] if self._has_equal_steps else 1

        def has_company() -> bool:
            return store.has(f"{self._epochs_key}/{epoch}/several")

        self._compare_with_next_rank(store)
        is_alone = not store.wait_until(has_company, self._wait_seconds)
        self._compare_with_next_rank(store)
        if is_alone and not store.is_lost:
            raise ConfigError(
                f"Rank {store.rank} has served its share of an epoch, 1 of {store.world_size}, but no other rank has "
                f"begun the same mix within {self._wait_seconds:g} s. Iterate on every rank, or pass world_size=1 to "
                "serve all the data on this one. If the others are only slow, raise Loader(wait_seconds=)."
            )

    def _begin(self, store: JobStore) -> None:
        """The second rank that begins its nth epoch notes that there are several."""
        store.set(self._has_key(store.rank), b"1")
        store.own.counts[self._epochs_key] += 1
        key = f"{self._epochs_key}/{store.own.counts[self._epochs_key]}"
        rank = b"%d" % store.rank
        if store.set_if_absent(f"{key}/first", rank) != rank:
            store.set(f"{key}/several", b"1")

    def _compare_with_next_rank(self, store: JobStore) -> None:
        if self._is_confirmed:
            return
        refusal = store.attempt(partial(self._disagreement, store), self._wait_seconds)
        if refusal:
            raise refusal

    def _disagreement(self, store: JobStore) -> ConfigError | None:
        place = self._announce(store)
        next_rank = (store.rank + 1) % store.world_size
        key = self._announced_key(next_rank, place)
        theirs = store.get_present([key]).get(key, b"").splitlines()
        self._is_confirmed = store.has(self._has_key(next_rank))
        # Processes with one rank may belong to independent runs, so each of them must have been heard.
        if len(theirs) >= store.replicas and not (self._is_confirmed or store.is_lost):
            return self._refusal(store.rank, next_rank, msgspec.json.decode(theirs[0], type=_Sharing))
        return None

    def _announce(self, store: JobStore) -> int:
        """Returns the mix's place among those of this process that have its outline."""
        announced = store.own.lists[self._outline]
        if self._sharing_digest not in announced:
            store.append(self._announced_key(store.rank, len(announced)), msgspec.json.encode(self._sharing) + b"\n")
            announced.append(self._sharing_digest)
        return announced.index(self._sharing_digest)

    def _has_key(self, rank: int) -> str:
        return f"{self._outline}/has/{rank}/{self._sharing_digest}"

    def _announced_key(self, rank: int, place: int) -> str:
        return f"{self._outline}/announced/{rank}/{place}"

    def _refusal(self, rank: int, other_rank: int, other: _Sharing) -> ConfigError:
        own = self._sharing
        for name, mine, theirs in zip(self._names, own.fingerprints, other.fingerprints, strict=True):
            if mine != theirs:
                return ConfigError(
                    f"All ranks need the same data, which is shared among them, but source {name!r} is {mine} on rank "
                    f"{rank} and {theirs} on rank {other_rank}. Give every rank all of it. If each rank is to have "
                    "data of its own, pass world_size=1."
                )
        if other.seed != own.seed:
            return ConfigError(
                f"All ranks need the same seed, or their samples overlap, but rank {rank} has seed={own.seed} and "
                f"rank {other_rank} has seed={other.seed}. Pass one seed: each rank gets its own samples and random "
                "numbers from it. For runs that are independent, pass world_size=1."
            )
        if other.buffer != own.buffer:
            return ConfigError(
                f"All ranks need the same buffer, or their samples overlap, but rank {rank} has {own.buffer:,} bytes "
                f"and rank {other_rank} has {other.buffer:,}. Give all the smallest."
            )
        return ConfigError(
            f"All ranks need the same number of lanes, or their samples overlap, but rank {rank} has {own.lanes} and "
            f"rank {other_rank} has {other.lanes}. Give all the same num_workers, or pin lanes=."
        )
