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
from streammix.catalog.index_builder import IndexBuilder, unindexed
from streammix.catalog.lazy import MOST_SHARDS_COUNTED, Lazy, lazy_format
from streammix.catalog.unevenness import Place, survey
from streammix.errors import ConfigError, ShardError
from streammix.formats.protocol import Probe, ShardFormat
from streammix.formats.tar.lazy import not_plain
from streammix.integers import Numbers
from streammix.order.cursor import FillRecord
from streammix.order.layout import BLOCK_STEP
from streammix.order.source_info import SourceInfo
from streammix.storage.files import File, printable, redact
from streammix.storage.listing import Urls, relative_names
from streammix.storage.options import check_storage_options
from streammix.storage.store import Access, Store, concurrently

IndexOption = bool | str | os.PathLike[str] | None
Columns = str | Iterable[str] | None

BULK_OF_A_FILE = 256_000  # counting a file of rows takes as long as counting so many bytes
_MOST_PROBLEMS_OF_A_SHARD = 1000

AFTER_A_REPAIR = 'To resume a checkpoint once the shard is repaired or removed, pass Mix(on_change="continue").'


def refusal(problem: str) -> ShardError:
    return ShardError(f'{problem}, or pass on_error="skip". {AFTER_A_REPAIR}')


def _column_names(columns: Columns, kind: type[ShardFormat]) -> tuple[str, ...] | None:
    if columns is None:
        return None
    if not kind.has_rows:
        raise ConfigError(f"columns= is for rows, but these shards are read as {kind.name}. Pick fields with to_tuple.")
    is_one_name = isinstance(columns, str) or not isinstance(columns, Iterable)
    names: tuple[Any, ...] = (columns,)
    if not is_one_name:
        names = tuple(columns)
    are_texts = all(isinstance(name, str) for name in names)
    if not names or not are_texts or len(set(names)) < len(names):
        raise ConfigError(f'columns must be a list of different names, such as ["text"], but is {columns!r}.')
    return names


def starts_of(files: list[File]) -> Numbers:
    """Where each shard starts, if they are laid end to end. An empty one takes a step too, so that a block meets it."""
    steps = [max(1, -(-file.size // BLOCK_STEP)) for file in files]
    return np.cumsum([0, *steps], dtype=np.int64) * BLOCK_STEP


class ShardSet:
    """Lists the shards at once. The probe and the index are made when first asked for, and kept."""

    # Only a frozen table has these. See frozen.py.
    holes: frozenset[int] = frozenset()
    fills_to_rebuild: tuple[FillRecord, ...] = ()

    def __init__(
        self,
        urls: Urls,
        access: Access,
        index: IndexOption = None,
        format: str | None = None,
        columns: Columns = None,
        lazy: Lazy = None,
    ) -> None:
        if not isinstance(index, bool | str | os.PathLike | None):
            raise ConfigError(f"index must be True, False or the index's location, but is {index!r}.")
        self.access = access
        self.index_option = index
        with Store(access) as store:
            self.files, kind, partitions = find_shards(urls, store, format)
        all_urls = [file.url for file in self.files]
        if self.location:
            all_urls.append(str(self.location))
        check_storage_options(all_urls, access.options)

        folder = ""
        if kind.has_rows:
            folder = relative_names(self.files)[0]
        self.format = kind(folder, _column_names(columns, kind), partitions=partitions)
        if lazy is not None:
            self.format = lazy_format(lazy, kind, self.files)
        self.index_option = self._index_or_default(index)

        self.starts = starts_of(self.files)
        self.size = int(self.starts[-1])
        self.bulk = self.size  # what counting costs, in bytes, when a mix decides on it
        if kind.has_rows:
            self.bulk = max(self.size, len(self.files) * BULK_OF_A_FILE)

        self._probe: Probe | None = None
        self._index: Index | None = None
        self._open_bytes: int | None = None
        self.frozen: dict[object, ShardSet] = {}  # those that loaded states have asked for
        self.wholes: dict[int, bool] = {}  # by shard: whether it can only be read from its start, once that is known
        if kind.has_rows or self.format.lazy:
            self.probe()  # it settles the columns that every shard must have, or finds that none can be read lazily

    def _index_or_default(self, index: IndexOption) -> IndexOption:
        if index is None and self.format.lazy and len(self.files) <= MOST_SHARDS_COUNTED:
            return True
        return index

    @classmethod
    def of(cls, source: Mapping[str, Any]) -> Self:
        """From the arguments of `Shards`."""
        access = Access.of(source.get("storage_options"), source.get("cache"), source.get("limits"))
        return cls(source["urls"], access, *map(source.get, ("index", "format", "columns", "lazy")))

    def with_index(self, index: IndexOption) -> Self:
        """The same listed shards, with another `index=`."""
        shards = copy.copy(self)
        index = self._index_or_default(index)
        if index != self.index_option:
            vars(shards).update(index_option=index, _index=None)
        return shards

    def with_format(self, format: ShardFormat) -> Self:
        """The same shards and index, read by a format that differs only in the keys that it gives."""
        shards = copy.copy(self)
        index = copy.copy(self._index)
        if index is not None:
            index.format = format
        vars(shards).update(format=format, _index=index)
        return shards

    def as_sidecars(self, columns: tuple[str, ...] | None) -> Self:
        """The same files of rows, read with these columns. A `__key__` is then one that they hold."""
        sidecars = copy.copy(self)
        format = type(self.format)(self.format.folder, columns, "__place__", self.format.partitions)
        vars(sidecars).update(format=format, _probe=None)
        sidecars.probe()
        return sidecars

    @property
    def location(self) -> str | os.PathLike[str] | None:
        """The folder that `index=` names, if it names one."""
        if isinstance(self.index_option, bool):
            return None
        return self.index_option

    @cached_property
    def numbers(self) -> dict[str, int]:
        """The number of each shard, by a sample's `__url__`."""
        return {file.shown: number for number, file in enumerate(self.files)}

    @property
    def expansion(self) -> float:
        """Bytes of memory for each byte between a sample's bounds."""
        if self.format.has_rows or self.format.lazy:
            return self.probe().expansion
        return 1

    def __repr__(self) -> str:
        return f"{len(self.files):,} shard(s) in {printable(redact(relative_names(self.files)[0]))}"

    @cached_property
    def digest(self) -> str:
        """A hash of the names and sizes, so it stays the same when the shards move."""
        listing = list(zip(relative_names(self.files)[1], [file.size for file in self.files], strict=True))
        return hashlib.blake2b(ascii(listing).encode(), digest_size=8).hexdigest()

    def refuse_damage(self, counted: bool) -> None:
        """Raise for the first damage that the index or the probe has met."""
        problems = []
        if counted:
            problems += self.counted_problems()
        if self.format.has_rows or not counted:
            problems += self.probe().problems
        if not problems:
            return

        if self._may_have_samples(counted):
            raise refusal(problems[0])
        raise ShardError(f"{problems[0]}.")

    def _may_have_samples(self, counted: bool) -> bool:
        """If it surely has none, skipping the damage is no remedy."""
        if counted:
            return self.index().samples > 0
        return self.probe().sound or self.files != self._probed

    def info(self, counted: bool, *, skips: bool, shuffle: bool) -> SourceInfo:
        """What planning needs."""
        if not skips:
            self.refuse_damage(counted)
        if not counted:
            return self._uncounted_info(shuffle)
        if self.index().samples:
            return self._counted_info(shuffle)
        # Read as uncounted, it reports what it skips, and a mix refuses it at its first batch.
        return self.info(counted=False, skips=skips, shuffle=shuffle)

    def _uncounted_info(self, shuffle: bool) -> SourceInfo:
        probe = self.probe()
        info = SourceInfo(
            kind="uncounted",
            fingerprint=self._fingerprint(probe.digest, shuffle),
            shards=len(self.files),
            size=self.size,
            typical=probe.typical,
            whole=probe.whole,
            lazy=bool(self.format.lazy),
        )
        if self.format.has_rows:
            return replace(info, density=probe.density, section=probe.section)
        return info

    def _counted_info(self, shuffle: bool) -> SourceInfo:
        index = self.index()
        mean_extent = -(-index.extent // index.samples)
        info = SourceInfo(
            kind="counted",
            fingerprint=self._fingerprint(index.digest, shuffle),
            samples=index.samples,
            shards=len(self.files),
            size=self.size,
            typical=math.ceil(mean_extent * self.expansion),
            whole=any(map(index.is_whole, range(len(self.files)))),
        )
        if self.format.lazy:
            for shard in filter(index.is_whole, range(len(self.files))):
                raise not_plain(self.files[shard])
            return replace(info, typical=self.probe().typical, lazy=True)
        if self.format.has_rows:
            return replace(info, sections=len(index.sections) - 1)
        return info

    def _fingerprint(self, contents: str, shuffle: bool) -> str:
        """States hold this text, so it must not change."""
        fingerprint = (
            f"{len(self.files):,} shard(s) of {self.size:,} bytes, names and sizes {self.digest}, "
            f"contents {contents}, shuffle={shuffle}"
        )
        if self.format.has_rows:
            fingerprint += f", columns={self.format.columns}"
        if self.format.lazy:
            fingerprint += f", lazy={self.format.lazy}"
        return fingerprint

    @property
    def _probed(self) -> list[File]:
        """The first shard, the middle one and the last."""
        return [self.files[place] for place in sorted({0, len(self.files) // 2, len(self.files) - 1})]

    def probe(self) -> Probe:
        if self._probe is None:
            with Store(self.access) as store:
                self._probe = self.format.probe(store, self._probed)
        return self._probe

    @cached_property
    def places(self) -> list[Place]:
        """What a survey of some dozens of them tells of the samples' sizes."""
        return survey(self.access, self.format, self.files, self.wholes)

    @cached_property
    def unindexed(self) -> list[File]:
        """The shards that no index beside them knows."""
        with Store(self.access) as store:
            return unindexed(store, self.files, self.format)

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
        if not self.format.has_table:
            return None
        with Store(self.access) as store:
            return count_beside(store, self.files)

    def count(self) -> int:
        """From an index, else from the counts beside the shards, else by a scan."""
        with Store(self.access) as store:
            needs_scan = self._index is None and self.index_builder(store).missing
        if needs_scan:
            stated = self.count_beside()
            if stated:
                return stated
        return self.index().samples

    def named_in(self, problem: str) -> str | None:
        """The shard with whose address a problem's message begins."""
        for end in range(len(problem), 0, -1):
            if problem[:end] in self._addresses:
                return problem[:end]
        return None

    @cached_property
    def _addresses(self) -> set[str]:
        return {printable(file.shown) for file in self.files}

    def counted_problems(self) -> list[str]:
        """One message for each problem that the scan met. The index keeps only that of a shard's first."""
        problems = []
        for file, entry in zip(self.files, self.index().entries, strict=True):
            if entry.damaged and entry.problem:  # a hole has none
                problems += [printable(file.shown + entry.problem)] * min(entry.damaged, _MOST_PROBLEMS_OF_A_SHARD)
        return problems
