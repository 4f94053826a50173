"""A source's listed shards, and what has been learnt about them so far."""

import copy
import hashlib
import math
import os
from collections.abc import Iterable, Mapping
from functools import cached_property, partial
from typing import Any, Self

import numpy as np
from msgspec.structs import replace

from streammix.catalog.beside import count_beside
from streammix.catalog.finding import find_shards
from streammix.catalog.index import Index
from streammix.catalog.index_builder import IndexBuilder
from streammix.errors import ConfigError, ShardError
from streammix.formats.protocol import Probe, ShardFormat
from streammix.order.layout import BLOCK_STEP
from streammix.order.source_info import SourceInfo
from streammix.storage.files import File, printable, redact
from streammix.storage.listing import Urls, relative_names
from streammix.storage.options import check_storage_options
from streammix.storage.store import Access, Store, concurrently

IndexOption = bool | str | os.PathLike[str] | None
Columns = str | Iterable[str] | None

_BULK_OF_A_FILE = 256_000


def refusal(problem: str) -> ShardError:
    return ShardError(f'{problem}, or pass on_error="skip".')


def _column_names(columns: Columns, kind: type[ShardFormat]) -> tuple[str, ...] | None:
    if columns is None:
        return None
    if not kind.has_rows:
        raise ConfigError(f"columns= is for rows, but these shards are read as {kind.name}. Pick fields with to_tuple.")
    names = (columns,) if isinstance(columns, str) or not isinstance(columns, Iterable) else tuple(columns)
    if not names or not all(isinstance(name, str) for name in names) or len(set(names)) < len(names):
        raise ConfigError(f'columns must be a list of different names, such as ["text"], but is {columns!r}.')
    return names


class ShardSet:
    """Lists the shards at once. The probe and the index are made when first asked for, and kept."""

    def __init__(
        self, urls: Urls, access: Access, index: IndexOption = None, format: str | None = None, columns: Columns = None
    ) -> None:
        if not isinstance(index, bool | str | os.PathLike | None):
            raise ConfigError(f"index must be True, False or the index's location, but is {index!r}.")
        self.access = access
        self.index_option = index
        self.location = None if isinstance(index, bool) else index
        with Store(access) as store:
            self.files, kind, partitions = find_shards(urls, store, format)
        check_storage_options(
            [*(file.url for file in self.files), str(self.location or self.files[0].url)], access.options
        )
        folder = relative_names(self.files)[0] if kind.has_rows else ""
        self.format = kind(folder, _column_names(columns, kind), partitions=partitions)
        # The shards laid end to end. An empty file takes room too, so that some block comes across it.
        self.starts = np.cumsum([0, *(max(1, -(-file.size // BLOCK_STEP)) for file in self.files)]) * BLOCK_STEP
        self.size = int(self.starts[-1])
        # What counting weighs when a mix decides on it: many small files take as long as a few large ones.
        self.bulk = max(self.size, len(self.files) * _BULK_OF_A_FILE * kind.has_rows)
        self._probe: Probe | None = None
        self._index: Index | None = None
        self._open_bytes: int | None = None
        self.wholes: dict[int, bool] = {}  # by shard, as readers find out
        if kind.has_rows:
            self.probe()  # it settles the columns that every shard must have

    @classmethod
    def of(cls, source: Mapping[str, Any]) -> Self:
        """From the arguments of Shards, in which a set that is `listed` already may stand for all but `index`."""
        if "listed" in source:
            shards: Self = copy.copy(source["listed"])
            if (index := source["index"]) != shards.index_option:
                location = None if isinstance(index, bool) else index
                vars(shards).update(index_option=index, location=location, _index=None)
            return shards
        access = Access.of(source.get("storage_options"), source.get("cache"), source.get("limits"))
        return cls(source["urls"], access, source.get("index"), source.get("format"), source.get("columns"))

    def as_sidecars(self, columns: tuple[str, ...] | None) -> Self:
        """The same files of rows, read with these columns. A `__key__` is then one that they hold."""
        sidecars = copy.copy(self)
        format = type(self.format)(self.format.folder, columns, "__place__", self.format.partitions)
        vars(sidecars).update(format=format, _probe=None)
        sidecars.probe()
        return sidecars

    @cached_property
    def numbers(self) -> dict[str, int]:
        """Of the shards, by a sample's `__url__`."""
        return {file.shown: number for number, file in enumerate(self.files)}

    @property
    def expansion(self) -> float:
        return self.probe().expansion if self.format.has_rows else 1

    def __repr__(self) -> str:
        return f"{len(self.files):,} shard(s) in {printable(redact(relative_names(self.files)[0]))}"

    @cached_property
    def digest(self) -> str:
        """Of the names and sizes, so it stays the same when the shards move."""
        listing = list(zip(relative_names(self.files)[1], [file.size for file in self.files], strict=True))
        return hashlib.blake2b(ascii(listing).encode(), digest_size=8).hexdigest()

    def refuse_damage(self, counted: bool) -> None:
        """That is known already."""
        problems = self.counted_problems() if counted else []
        if problems := problems + (self.probe().problems if self.format.has_rows or not counted else []):
            can_skip = self.probe().sound or self.files != self._probed if not counted else self.index().samples
            raise refusal(problems[0]) if can_skip else ShardError(f"{problems[0]}.")

    def info(self, counted: bool, *, skips: bool, shuffle: bool) -> SourceInfo:
        """What planning needs."""
        if not skips:
            self.refuse_damage(counted)
        if not counted:
            (typical, whole, content, *_, density, section), samples = self.probe(), 0
            more = {"density": density, "section": section}
        elif (index := self.index()).samples:
            content, samples = index.digest, index.samples
            typical = math.ceil(-(-index.extent // samples) * self.expansion)
            whole = any(map(index.is_whole, range(len(self.files))))
            more = {"sections": len(index.sections) - 1}
        else:  # read as uncounted, it reports what it skips, and a mix refuses it at its first batch
            return self.info(False, skips=skips, shuffle=shuffle)
        info = SourceInfo(
            kind="counted" if counted else "uncounted",
            fingerprint=f"{len(self.files):,} shard(s) of {self.size:,} bytes, names and sizes {self.digest}, "
            f"contents {content}, shuffle={shuffle}",
            samples=samples,
            shards=len(self.files),
            size=self.size,
            typical=typical,
            whole=whole,
        )
        if not self.format.has_rows:
            return info
        return replace(info, fingerprint=f"{info.fingerprint}, columns={self.format.columns}", **more)

    @property
    def _probed(self) -> list[File]:
        return [self.files[place] for place in sorted({0, len(self.files) // 2, len(self.files) - 1})]

    def probe(self) -> Probe:
        if self._probe is None:
            with Store(self.access) as store:
                self._probe = self.format.probe(store, self._probed)
        return self._probe

    def open_bytes(self, store: Store) -> int:
        if self._open_bytes is None:
            self._open_bytes = max(concurrently(partial(self.format.open_bytes, store), self._probed))
        return self._open_bytes

    def index_builder(self, store: Store) -> IndexBuilder:
        return IndexBuilder(store, self.files, self.location, self.format)

    def index(self, publish: bool = True) -> Index:
        """With `publish`, an index that is missing from the place that `index=` names is built there."""
        if self._index is None:
            with Store(self.access) as store:
                index_builder = self.index_builder(store)
                if publish and self.location is not None and not index_builder.is_published:
                    index_builder.publish()
                self._index = index_builder.index()
        return self._index

    def count_beside(self) -> int | None:
        with Store(self.access) as store:
            return count_beside(store, self.files) if self.format.has_table else None

    def count(self) -> int:
        """From an index, else from the counts beside the shards, else by a scan."""
        with Store(self.access) as store:
            known = self._index or not self.index_builder(store).missing
        return (not known and self.count_beside()) or self.index().samples

    def named_in(self, problem: str) -> str | None:
        """The shard with whose address a problem's words begin."""
        return next((problem[:end] for end in range(len(problem), 0, -1) if problem[:end] in self._addresses), None)

    @cached_property
    def _addresses(self) -> set[str]:
        return {printable(file.shown) for file in self.files}

    def counted_problems(self) -> list[str]:
        """One text for each problem that the scan met. The index keeps only the words of a shard's first."""
        pairs = zip(self.files, self.index().entries, strict=True)
        return [printable(file.shown + entry.problem) for file, entry in pairs for _ in range(min(entry.damaged, 1000))]
