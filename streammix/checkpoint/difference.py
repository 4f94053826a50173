"""Match the shards that a state knows with those that are listed now, wherever their folder has moved.

A run began on /data/a/0.tar, which its table calls "0.tar". Once /data/b/0.tar is added, the common folder is /data,
and the same shard is called "a/0.tar". So the old folder is looked for among those of the new files.
"""

import posixpath
from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

from streammix.checkpoint.listing import Listing, Shard
from streammix.errors import StateError
from streammix.hashing import digest

_MOST_NAMED = 5


class Difference(NamedTuple):
    folder: str  # the common one of the new shards
    old_folder: str  # where it now is
    new_places: list[int | None]  # for each old shard; None if it was removed or replaced
    added: list[Shard]
    removed: list[Shard]
    replaced: list[Shard]

    @property
    def has_other_files(self) -> bool:
        return bool(self.added or self.removed or self.replaced)

    @property
    def has_other_order(self) -> bool:
        return self.new_places != list(range(len(self.new_places)))

    def new_name(self, old_name: str) -> str:
        """What the new listing would call the file at that place."""
        return posixpath.relpath(f"/{self.old_folder}/{old_name}", f"/{self.folder}")

    def __str__(self) -> str:
        kinds = {"added": self.added, "removed": self.removed, "replaced": self.replaced}
        return "; ".join(f"{len(shards):,} {kind} ({named(shards)})" for kind, shards in kinds.items() if shards)


def named(shards: Sequence[Shard]) -> str:
    names = ", ".join(shard.name for shard in shards[:_MOST_NAMED])
    if len(shards) > _MOST_NAMED:
        return f"{names} and {len(shards) - _MOST_NAMED:,} more"
    return names


def folder_mark(folder: str) -> str:
    return digest(ascii(folder.rpartition("/")[2]))


def difference(old: Listing, new: Listing, folder: str) -> Difference:
    """`folder` is the common one of the new shards."""
    paths = [f"{folder}/{shard.name}" for shard in new.shards]
    old_folder = _old_folder(old, new, paths)
    if old_folder is None:
        old_folder = folder
    unmatched = {path: place for place, path in enumerate(paths)}

    new_places: list[int | None] = []
    removed = []
    replaced = []
    for shard in old.shards:
        place = unmatched.pop(f"{old_folder}/{shard.name}", None)
        if place is None:
            removed.append(shard)
        elif new.shards[place].version != shard.version:
            replaced.append(new.shards[place])
            place = None
        new_places.append(place)
    added = [new.shards[place] for place in unmatched.values()]
    return Difference(folder, old_folder, new_places, added, removed, replaced)


def _old_folder(old: Listing, new: Listing, paths: list[str]) -> str | None:
    """The folder under which old names are found. Of several: that of the same name, then that with most copies."""
    by_name = {shard.name: shard for shard in old.shards}
    depths = {name.count("/") + 1 for name in by_name}
    names = Counter[str]()
    copies = Counter[str]()
    for path, shard in zip(paths, new.shards, strict=True):
        for depth in depths:
            folder = path.rsplit("/", depth)[0]
            known = by_name.get(path[len(folder) + 1 :])
            if known is not None:
                names[folder] += 1
                copies[folder] += known.version == shard.version

    likeness = {folder: (folder_mark(folder) == old.folder, copies[folder], names[folder]) for folder in names}
    most = max(likeness.values(), default=None)
    best = [folder for folder in likeness if likeness[folder] == most]
    if len(best) > 1:
        raise StateError(
            f"both {best[0]} and {best[1]} may be the folder that the state was saved on, since their shards have the "
            "same names and sizes. Give the shards that were added other names."
        )
    return next(iter(best), None)
