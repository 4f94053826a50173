"""Get a source's index: from where it was published, from this machine's cache, or by a scan."""

import logging
import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress

import platformdirs
from msgspec.structs import replace

from streammix.catalog.index import Index
from streammix.catalog.tables import Entry, IndexFolder, scan
from streammix.errors import StorageError
from streammix.formats.protocol import Advance, ShardFormat
from streammix.formats.registry import FORMATS
from streammix.storage.files import File, is_http, is_local, printable, redact
from streammix.storage.listing import normal_url, relative_names
from streammix.storage.store import Store, concurrently

Location = str | os.PathLike[str] | None

BESIDE_SHARDS = ".streammix-index"
_SCANS_AT_ONCE = 8
_TINY_FILE = 256 << 10
_WORTH_A_PROGRESS_BAR = 64_000_000

log = logging.getLogger("streammix")


class IndexBuilder:
    """What is known of a source's shards before any scan, and the means to learn the rest.

    Args:
        location: the published index's folder. By default it is looked for beside the shards.
    """

    def __init__(
        self, store: Store, files: Sequence[File], location: Location = None, format: ShardFormat | None = None
    ) -> None:
        self._store, self._files, self._format = store, files, format or FORMATS[0]()
        folder, names = relative_names(files)
        self._names = [printable(name) for name in names]
        self.published = IndexFolder(f"{folder}/{BESIDE_SHARDS}" if location is None else normal_url(location))
        self._cached = IndexFolder(os.path.join(platformdirs.user_cache_dir("streammix"), "index"), private=True)
        self._held: dict[str, bytes] = {}
        # A signature opens one file only, and shards on several hosts have no common folder.
        reachable = location is not None or not (folder.endswith(":/") or (is_http(folder) and "?" in files[0].url))
        look = self.published.chance_manifest if location is None else self.published.manifest
        self.manifest = look(store) if reachable else None
        self._homes = [self.published] * len(files)
        self.entries = [self._published_entry(shard) for shard in range(len(files))]
        unlisted_tiny = {shard for shard in self.missing if self._is_tiny(shard) and not self._listed(shard)}
        self._fill(self._known_entry, [shard for shard in self.missing if shard not in unlisted_tiny])
        for shard in unlisted_tiny:
            self._homes[shard] = self._cached

    @property
    def is_published(self) -> bool:
        return self.manifest is not None

    @property
    def missing(self) -> list[int]:
        return [shard for shard, entry in enumerate(self.entries) if entry is None]

    @property
    def bytes_to_scan(self) -> int:
        return self._bytes_of(self.missing)

    def index(self) -> Index:
        """Scan the shards that are not known yet, into this machine's cache."""
        if stale := [name for shard in self.missing if (name := self._names[shard]) in (self.manifest or ())]:
            log.warning(
                "%d shard(s), such as %s, changed since the index in %s was made, and are scanned again. "
                "`streammix index` updates it, given that folder as --to.",
                *(len(stale), stale[0], printable(redact(self.published.url))),
            )
        for shard in filter(self._is_tiny, self.missing):
            file, name = self._files[shard], self._names[shard]
            self.entries[shard], _ = scan(self._store, self._format, file, name, lambda _: None)
        self._scan("Counting samples", self.missing)
        return Index(self._format, self._files, [entry for entry in self.entries if entry], self._homes, self._held)

    def publish(self, rank: int = 0, world_size: int = 1) -> tuple[int, bool]:
        """Index this rank's share of the shards at the published location. The last rank to finish adds the manifest.

        Returns how many shards this call scanned, and whether the index is now complete.
        """
        folder = self.published
        self.entries = [one if home is folder else None for one, home in zip(self.entries, self._homes, strict=True)]
        self._homes = [folder] * len(self._files)
        mine = self._fill(self._stored_entry, [shard for shard in self.missing if shard % world_size == rank])
        self._scan("Indexing", mine)
        if self._fill(self._stored_entry, self.missing):  # as other ranks have written them
            return len(mine), False
        # Other sources may share the folder, as train-*.tar and val-*.tar do.
        self.manifest = (folder.manifest(self._store) or {}) | {entry.name: entry for entry in self.entries if entry}
        folder.write_manifest(self._store, list(self.manifest.values()))
        return len(mine), True

    def _is_tiny(self, shard: int) -> bool:
        """Reading such a file's footer again costs less than keeping its entry in the cache, or than a thread."""
        file = self._files[shard]
        return not self._format.has_table and file.size <= _TINY_FILE and is_local(file.url)

    def _bytes_of(self, shards: list[int]) -> int:
        return sum(self._format.bytes_to_count(self._files[shard]) for shard in shards)

    def _listed(self, shard: int) -> Entry | None:
        entry = (self.manifest or {}).get(self._names[shard])
        return entry if entry and entry.format == self._format.name else None

    def _fill(self, find: Callable[[int], Entry | None], shards: list[int], threads: int = 32) -> list[int]:
        """Returns the shards that still have no entry."""
        for shard, entry in zip(shards, concurrently(find, shards, threads), strict=True):
            self.entries[shard] = entry and replace(entry, name=self._names[shard])
        return [shard for shard in shards if not self.entries[shard]]

    def _published_entry(self, shard: int) -> Entry | None:
        file, entry = self._files[shard], self._listed(shard)
        return entry if entry and file.identity and (entry.size, entry.identity) == (file.size, file.identity) else None

    def _known_entry(self, shard: int) -> Entry | None:
        """A copy has a new identity, so it is told by its size and its ends. Every later read checks the offsets."""
        file, entry = self._files[shard], self._listed(shard)
        if entry and entry.size == file.size and entry.mark == self._format.mark(self._store, file):
            return replace(entry, identity=file.identity)
        self._homes[shard] = self._cached
        return self._stored_entry(shard)

    def _stored_entry(self, shard: int) -> Entry | None:
        file, entry = self._files[shard], None
        with suppress(*[StorageError] if self._homes[shard] is self._cached else []):
            entry = self._homes[shard].entry(self._store, file)
        entry = entry if entry and entry.format == self._format.name else None
        return entry if entry and (file.identity or entry.mark == self._format.mark(self._store, file)) else None

    def _scan(self, what: str, shards: list[int]) -> None:
        def once(shard: int) -> Entry:
            """The ranks of a machine all ask at once. One scans, and the others find its entry."""
            file, home = self._files[shard], self._homes[shard]
            with ExitStack() as stack:
                with suppress(OSError):
                    if home is self._cached:
                        stack.enter_context(home.lock(file))
                if entry := self._stored_entry(shard):
                    advance(self._bytes_of([shard]))
                    return entry
                entry, table = scan(self._store, self._format, file, self._names[shard], advance)
                try:
                    home.write_entry(self._store, file, entry, table)
                except StorageError as error:
                    if home is self.published:
                        raise
                    if not self._held:
                        log.warning("The index stays in memory, since it cannot be cached: %s", error)
                    self._held[entry.table] = table
                return entry

        with progress_bar(what, self._bytes_of(shards)) as advance:
            self._fill(once, shards, _SCANS_AT_ONCE)


@contextmanager
def progress_bar(what: str, total_bytes: int) -> Iterator[Advance]:
    """Yields the function that advances it. Short work shows nothing, and a log file gets one line."""
    if total_bytes < _WORTH_A_PROGRESS_BAR:
        yield lambda _: None
        return
    from rich.console import Console
    from rich.progress import DownloadColumn, Progress

    console = Console(stderr=True)
    if not console.is_terminal:
        console.print(f"{what}: reading {total_bytes / 1e6:,.0f} MB", markup=False)
    columns = *Progress.get_default_columns(), DownloadColumn()
    with Progress(*columns, console=console, transient=True, disable=not console.is_terminal) as progress:
        task = progress.add_task(what, total=total_bytes)
        yield lambda size: progress.advance(task, size)
