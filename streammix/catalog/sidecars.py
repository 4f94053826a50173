"""Files that hold more fields for a source's samples: one sidecar for each shard."""

import re
from collections.abc import Callable, Sequence
from functools import cached_property
from numbers import Integral
from typing import Any

from msgspec.structs import replace

from streammix.catalog.shardset import ShardSet
from streammix.errors import ConfigError
from streammix.formats.protocol import Sample
from streammix.formats.rows import FLAW, lacking
from streammix.order.sizing import MOST_EXPANSION
from streammix.order.source_info import SourceInfo
from streammix.storage.files import File, printable
from streammix.storage.listing import relative_names
from streammix.storage.store import Store

_CHUNK = 4 << 20
_FIRST_CHUNK = 16 << 10
_SEARCH_CHUNK = 256 << 10
_FIRST_ROWS = 32
_FILES_TRIED = 16  # for a first row, since some may have none
_PROBLEMS_KEPT = 1000  # of a sidecar, as an index keeps of a shard

# The sidecars' own stages, up to the one that makes the key. It gives None for a row that they reject.
KeyStages = Callable[[Sample], Sample | None]
# From the key's column and a function that reads the first rows. None if the stages leave the key as it is stored.
FindKeyStages = Callable[[str, Callable[[], list[Sample]]], KeyStages | None]


def key_text(value: Any) -> str | None:
    """Keys are compared as text, since a tar has no other kind."""
    if isinstance(value, bytes):
        return value.decode("utf-8", "surrogateescape")
    if isinstance(value, str | Integral):
        return str(value)
    return None


class Sidecar:
    """One file's rows by key."""

    def __init__(self, file: File) -> None:
        self.shown = printable(file.shown)
        self.rows: dict[str, Sample] = {}
        self.problems: list[str] = []
        self.has_number_keys = False
        self._doubled: set[str] = set()

    def add(self, value: Any, row: Sample, place: str) -> None:
        key = key_text(value)
        assert key is not None
        if key in self.rows or key in self._doubled:
            self._doubled.add(key)
            self.rows.pop(key, None)  # nothing tells which is right
            self.problems.append(printable(f"{self.shown} has the key {key!r} twice, again at {place}. Keep one"))
            return
        self.rows[key] = row
        row.setdefault("__key__", key)
        if type(value) is not str and isinstance(value, Integral):
            self.has_number_keys = True

    def add_bad_row(self, place: str, why: str) -> None:
        self.problems.append(printable(f"{self.shown}: row {place} {why}"))

    def knows(self, value: Any) -> bool:
        key = key_text(value)
        return key in self.rows or key in self._doubled

    @cached_property
    def described(self) -> str:
        if not self.rows:
            return self.shown
        return f"{self.shown}, whose keys are like {next(iter(self.rows))!r}"

    def refuse_lost_zeros(self, value: Any) -> None:
        """For a key that has no row. 7 is not "007", so a column that was read as numbers would lose its small keys."""
        if isinstance(value, Integral):
            theirs: Any = self._padded_keys.get(int(value))
        elif self.has_number_keys and _is_padded(value) and str(int(value)) in self.rows:
            theirs = int(value)
        else:
            return
        if theirs is not None:
            raise ConfigError(
                f"A sample has the key {value!r}, but {self.shown} has {theirs!r}, and a join compares keys as text. "
                "Spell the sidecars' keys as the samples do, with map_dict on the source that is joined."
            )

    @cached_property
    def _padded_keys(self) -> dict[int, str]:
        return {int(key): key for key in self.rows if _is_padded(key)}


class Sidecars:
    """One join's files, paired with the source's shards.

    Args:
        on: the column that holds the key; None for `__key__`.
        skips: what is damaged in them is left out, whatever the source does.
    """

    def __init__(
        self,
        shards: ShardSet,
        sidecars: ShardSet,
        on: str | None,
        skips: bool,
        find_key_stages: FindKeyStages = lambda key, first_rows: None,
    ) -> None:
        if not isinstance(on, str | None):
            raise ConfigError(f"on must be the name of the column that holds the key, but is {on!r:.80}.")
        if on is not None and not (shards.format.has_rows or sidecars.format.has_rows):
            raise ConfigError("on= names a column, but tars have none: their samples are joined by key. Leave it out.")
        self._files = _paired(shards, sidecars)
        self._source = shards
        # The column that holds the key, on each side.
        self.own_key = _key_column(shards, on)
        self._key = _key_column(sidecars, on)
        if self.own_key != "__key__":
            if shards.format.columns and self.own_key not in shards.format.columns:
                raise ConfigError(f"A join on {on!r} needs that column, but columns= leaves it out. Add it there.")
            _refuse_lacking(_first_rows(shards), self.own_key)

        self._asked = columns = sidecars.format.columns
        stored_rows = []
        if sidecars.format.has_rows:
            stored_rows = _first_rows(sidecars.as_sidecars(None))
            is_stored = not stored_rows or self._key in stored_rows[0]
            if columns and is_stored and self._key not in columns:
                columns = (*columns, self._key)
            sidecars = sidecars.as_sidecars(columns)
        self._key_stages = find_key_stages(self._key, lambda: _first_rows(sidecars))
        if self._key_stages is None:
            _refuse_lacking(stored_rows, self._key)
        self.shards = sidecars
        self.skips = skips

        self.not_added: tuple[str, ...] = ("__key__", "__url__")
        was_not_asked_for = columns != self._asked
        if self._key == self.own_key or was_not_asked_for:
            self.not_added += (self._key,)

    @property
    def options(self) -> str:
        return f"a join on {self._key!r} with columns={self._asked}"

    def added_to(self, info: SourceInfo) -> SourceInfo:
        """The source's description, with the memory that these sidecars add."""
        sidecars = self.shards
        probe = sidecars.probe()
        expansion = 1
        if probe.whole:
            expansion = MOST_EXPANSION // 2 if sidecars.format.has_rows else MOST_EXPANSION
        return replace(
            info,
            fingerprint=f"{info.fingerprint}, joined on {self._key!r} to names and sizes {sidecars.digest}, contents "
            f"{probe.digest}, columns={self._asked}",
            added=(info.added or 0) + probe.typical,
            sidecar=(info.sidecar or 0) + max(1, int(sidecars.size * probe.density * expansion) // len(sidecars.files)),
        )

    def read(self, store: Store, shard: int) -> Sidecar:
        file = self._files[shard]
        sidecar = Sidecar(file)
        for parsed in self.shards.format.read(store, file, _CHUNK):
            sidecar.problems.extend(parsed.problems())
            for row in parsed.samples():
                self._add(sidecar, row)
            del sidecar.problems[_PROBLEMS_KEPT:]
        return sidecar

    def _add(self, sidecar: Sidecar, row: Sample) -> None:
        place = row.pop("__place__", None) or row["__key__"]
        if FLAW in row:
            return sidecar.add_bad_row(place, row[FLAW])
        keyed: Sample | None = row
        if self._key_stages:
            try:
                keyed = self._key_stages(row)
            except Exception as error:  # a user's function
                why = f"fails in a stage that makes its key ({type(error).__name__}: {error}). Mend that row or stage"
                return sidecar.add_bad_row(place, why)
        if keyed is None:
            return None
        value = keyed.get(self._key)
        if type(value) is not str and key_text(value) is None:
            return sidecar.add_bad_row(place, f"has no text or whole number in {self._key!r}. Mend that row")
        return sidecar.add(value, row, place)

    def samples_in(self, shard: int) -> float:
        """Roughly."""
        probe = self._source.probe()
        return self._source.files[shard].size * probe.density / probe.typical

    def refuse_unrelated(self, store: Store, shard: int, sidecar: Sidecar) -> None:
        """Reads the shard up to the first sample that the sidecar has a row for."""
        file = self._source.files[shard]
        example = None
        for parsed in self._source.format.read(store, file, _SEARCH_CHUNK):
            samples = parsed.samples()
            if parsed.problems() or any(FLAW in sample for sample in samples):
                return  # the sidecar's rows may be those of the samples that are lost
            for sample in samples:
                example = sample.get(self.own_key)
                if sidecar.knows(example):
                    return
        raise ConfigError(f"{unrelated(printable(file.shown), example, sidecar)}. {UNRELATED_REMEDY}")


UNRELATED_REMEDY = (
    "Name the shards and the sidecars in the same order. If the keys are spelled otherwise, mend the sidecars' with "
    "map_dict on the source that is joined. If this shard has no rows on purpose, leave it and its sidecar out."
)


def unrelated(shard: str, example: Any, sidecar: Sidecar) -> str:
    return f"{shard}, whose keys are like {key_text(example)!r}, shares no key with its sidecar {sidecar.described}"


def _is_padded(key: Any) -> bool:
    return isinstance(key, str) and re.fullmatch(r"0[0-9]{1,40}", key) is not None


def _key_column(shards: ShardSet, on: str | None) -> str:
    if on is None or not shards.format.has_rows:
        return "__key__"
    return on


def _paired(shards: ShardSet, sidecars: ShardSet) -> list[File]:
    """Each shard's sidecar. A folder has 10 before 2 and braces do not, so equal numbers go before equal places."""
    if len(shards.files) != len(sidecars.files):
        stems = [[file.shown.rpartition("/")[2].partition(".")[0] for file in one.files] for one in (shards, sidecars)]
        place = next((at for at, (a, b) in enumerate(zip(*stems, strict=False)) if a != b), min(map(len, stems)))
        longer = max(shards.files, sidecars.files, key=len)
        raise ConfigError(
            f"A join needs one sidecar for each shard, in the same order, but got {shards} and "
            f"{sidecars}. The lists part at "
            f"{printable(longer[place].shown)}, file number {place + 1:,}. Name the same shards in both."
        )
    if len({file.shown for file in shards.files}) < len(shards.files):
        raise ConfigError("A join tells shards by their paths, but these differ only in their queries. Copy them.")
    own_numbers = _numbers_in_names(shards.files)
    sidecar_by_numbers = dict(zip(_numbers_in_names(sidecars.files), sidecars.files, strict=True))
    if len(sidecar_by_numbers) == len(sidecars.files) and sidecar_by_numbers.keys() == set(own_numbers):
        return [sidecar_by_numbers[numbers] for numbers in own_numbers]
    return list(sidecars.files)


def _numbers_in_names(files: Sequence[File]) -> list[tuple[int, ...]]:
    """Those that tell the files apart: (2,) and (10,) for v3-2.tar.bz2 and v3-10.tar.bz2."""
    numbers = [[int(digits) for digits in re.findall(r"[0-9]+", name)] for name in relative_names(files)[1]]
    varying = [place for place, column in enumerate(zip(*numbers, strict=False)) if len(set(column)) > 1]
    return [tuple(of_one[place] for place in varying) for of_one in numbers]


def _first_rows(shards: ShardSet) -> list[Sample]:
    """A few sound ones, so that a mistake is told at once."""
    with Store(shards.access) as store:
        for file in shards.files[:_FILES_TRIED]:
            for parsed in shards.format.read(store, file, _FIRST_CHUNK):
                rows = [row for row in parsed.samples() if FLAW not in row]
                if rows:
                    return rows[:_FIRST_ROWS]
                if parsed.entries:
                    break
    return []


def _refuse_lacking(rows: list[Sample], key: str) -> None:
    if rows and key not in rows[0]:
        why = lacking([key], [name for name in rows[0] if not name.startswith("__")])
        raise ConfigError(printable(f"{rows[0]['__url__']} {why}. Name the column that holds the key in join's on=."))
