"""Files that hold more fields for a source's samples: one twin for each shard."""

from numbers import Integral
from typing import Any, NamedTuple

from msgspec.structs import replace

from streammix.catalog.shardset import ShardSet
from streammix.errors import ConfigError
from streammix.formats.protocol import Sample
from streammix.formats.rows import FLAW, lacking
from streammix.plan.layout import MOST_EXPANSION, Facts
from streammix.storage.files import printable
from streammix.storage.store import Store

_CHUNK = 4 << 20
_FIRST_CHUNK = 16 << 10
_PROBLEMS_KEPT = 1000  # of a twin, as an index keeps of a shard


class Twin(NamedTuple):
    rows: dict[str, Sample]  # by key
    problems: list[str]


def key_text(value: Any) -> str | None:
    """Keys are compared as text, since a tar has no other kind."""
    if isinstance(value, bytes):
        return value.decode("utf-8", "surrogateescape")
    return str(value) if isinstance(value, str | Integral) else None


class Twins:
    """Args:
    skips: what is damaged in them is left out, whatever the source does.
    """

    def __init__(self, shards: ShardSet, twins: ShardSet, on: str | None, skips: bool) -> None:
        if not isinstance(on, str | None):
            raise ConfigError(f"on must be the name of the column that holds the key, but is {on!r:.80}.")
        if on is not None and not (shards.format.has_rows or twins.format.has_rows):
            raise ConfigError("on= names a column, but tars have none: their samples are joined by key. Leave it out.")
        _check_pairs(shards, twins)
        # The column that holds the key, on each side.
        self.own_key = on if on is not None and shards.format.has_rows else "__key__"
        self._key = on if on is not None and twins.format.has_rows else "__key__"
        if self.own_key not in ("__key__", *(shards.format.columns or [self.own_key])):
            raise ConfigError(f"A join on {on!r} needs that column, but columns= leaves it out. Add it there.")
        self._asked = columns = twins.format.columns
        if twins.format.has_rows:
            _check_key(twins.as_twins(None), self._key)
            twins = twins.as_twins(columns and tuple(dict.fromkeys([*columns, self._key])))
        if self.own_key != "__key__":
            _check_key(shards, self.own_key)
        self.shards, self.skips = twins, skips
        adds_key = self._key != self.own_key and self._key in (columns or [self._key])
        self.not_added = ("__key__", "__url__", *[self._key] * (not adds_key))

    def added_to(self, facts: Facts) -> Facts:
        twins, probe = self.shards, self.shards.probe()
        expansion = (MOST_EXPANSION // 2 if twins.format.has_rows else MOST_EXPANSION) if probe.whole else 1
        return replace(
            facts,
            fingerprint=f"{facts.fingerprint}, joined on {self._key!r} to names and sizes {twins.digest}, contents "
            f"{probe.digest}, columns={self._asked}",
            added=(facts.added or 0) + probe.typical,
            twin=(facts.twin or 0) + max(1, int(twins.size * probe.density * expansion) // len(twins.files)),
        )

    def read(self, store: Store, shard: int) -> Twin:
        file, twin, doubled = self.shards.files[shard], Twin({}, []), set()
        shown = printable(file.shown)
        for found in self.shards.format.read(store, file, _CHUNK):
            twin.problems.extend(found.problems())
            for row in found.samples():
                key, place = key_text(row.get(self._key)), row.pop("__place__", row.get("__key__"))
                if FLAW in row or key is None:
                    why = row.get(FLAW) or f"has no text or whole number in {self._key!r}. Mend that row"
                    twin.problems.append(printable(f"{shown}: row {place} {why}"))
                elif key in twin.rows or key in doubled:
                    doubled.add(key)
                    twin.rows.pop(key, None)  # nothing tells which is right
                    twin.problems.append(printable(f"{shown} has the key {key!r} twice, again at {place}. Keep one"))
                else:
                    twin.rows[key] = row
                    row["__key__"] = key
            del twin.problems[_PROBLEMS_KEPT:]
        return twin


def _check_pairs(shards: ShardSet, twins: ShardSet) -> None:
    if len(shards.files) != len(twins.files):
        stems = [[file.shown.rpartition("/")[2].partition(".")[0] for file in one.files] for one in (shards, twins)]
        place = next((at for at, (a, b) in enumerate(zip(*stems, strict=False)) if a != b), min(map(len, stems)))
        longer = max(shards.files, twins.files, key=len)
        raise ConfigError(
            f"A join needs one twin for each shard, in the same order, but got {shards} and {twins}. The lists part at "
            f"{printable(longer[place].shown)}, file number {place + 1:,}. Name the same shards in both."
        )
    if len({file.shown for file in shards.files}) < len(shards.files):
        raise ConfigError("A join tells shards by their paths, but these differ only in their queries. Copy them.")


def _check_key(shards: ShardSet, key: str) -> None:
    """On the first row, so that a wrong name is told at once."""
    file = shards.files[0]
    with Store(shards.access) as store:
        found = next(shards.format.read(store, file, _FIRST_CHUNK), None)
    for row in found.samples()[:1] if found else ():
        if FLAW not in row and key not in row:
            why = lacking([key], [name for name in row if not name.startswith("__")])
            raise ConfigError(printable(f"{file.shown} {why}. Name the column that holds the key in join's on=."))
