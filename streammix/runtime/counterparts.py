"""Find, on the other ranks, the loaders that run the same batches as this one.

A job can have several loaders, and each must meet only its own counterparts:

- The *group* of a loader is what its counterparts surely share: the plan, the stages' names and the starting step.
- Its *signature* tells apart the loaders of one group: their functions, with the values that those hold.

A counterpart has the same signature. Where none has, since a function holds something of its rank's own, it is the one
that began in the same turn: each rank lists its signatures in a group, in the order in which they began.
"""

from streammix.runtime.job_store import JobStore


class Counterparts:
    """Each loader has a *folder* in the job's store, with which the keys of its notes begin."""

    def __init__(self, store: JobStore, group: str, signature: str) -> None:
        self.store = store
        self.group = group
        self.own_folder = self._folder(store.rank, signature)
        self._signature = signature
        self._confirmed: dict[int, str] = {}  # their folders, by rank

        self._own_list = store.own.lists[group]
        if signature not in self._own_list:
            self._own_list.append(signature)
        store.set(self.own_folder, b"1")
        store.set(self._list_key(store.rank), " ".join(self._own_list).encode())

    def other_ranks(self) -> set[int]:
        return set(range(self.store.world_size)) - {self.store.rank}

    def folders_on(self, ranks: set[int]) -> dict[int, str]:
        """For the ranks on which the counterpart has begun. It waits for the store's answer."""
        found = {rank: self._confirmed[rank] for rank in ranks if rank in self._confirmed}

        # The lists alone would not do: processes of independent runs may have one rank, and overwrite each other's.
        keys = {self._folder(rank, self._signature): rank for rank in ranks if rank not in found}
        for key in self.store.get_present(list(keys)):
            found[keys[key]] = key

        keys = {self._list_key(rank): rank for rank in ranks if rank not in found}
        for key, value in self.store.get_present(list(keys)).items():
            signature = self._in_the_same_turn(value.decode().split())
            if signature is not None:
                found[keys[key]] = self._folder(keys[key], signature)
        return found

    def confirm(self, rank: int, folder: str) -> None:
        """The folder has held what was expected, so it need not be looked for again."""
        self._confirmed[rank] = folder

    def _in_the_same_turn(self, theirs: list[str]) -> str | None:
        position = self._own_list.index(self._signature)
        if position >= len(theirs) or theirs[position] in self._own_list:  # the latter is another loader's counterpart
            return None
        return theirs[position]

    def _list_key(self, rank: int) -> str:
        return f"{self.group}/{rank}"

    def _folder(self, rank: int, signature: str) -> str:
        return f"{self.group}/{rank}/{signature}"
