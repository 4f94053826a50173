"""Get a source's index: from where it was published, from this machine's cache, or by a scan."""

import logging
import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress

import platformdirs
from filelock import FileLock
from msgspec.structs import replace

from streammix.catalog.index import Index
from streammix.catalog.tables import Entry, IndexFolder, mark_of, scan
from streammix.errors import StorageError
from streammix.storage.files import File, is_http, printable, redact
from streammix.storage.listing import normal_url, relative_names
from streammix.storage.store import Store, concurrently

BESIDE_SHARDS = ".streammix-index"
_SCANS_AT_ONCE = 8
_WORTH_A_PROGRESS_BAR = 64_000_000

log = logging.getLogger("streammix")


class Census:
    """What is known of a source's shards before any scan, and the means to learn the rest.

    Args:
        location: the published index's folder. By default it is looked for beside the shards.
    """

    def __init__(self, store: Store, files: Sequence[File], location: str | os.PathLike[str] | None = None) -> None:
        self._store = store
        self._files = files
        folder, names = relative_names(files)
        self._names = [printable(name) for name in names]
        self.published = IndexFolder(f"{folder}/{BESIDE_SHARDS}" if location is None else normal_url(location))
        self._cached = IndexFolder(os.path.join(platformdirs.user_cache_dir("streammix"), "index"))
        self._held: dict[str, bytes] = {}
        # A signature opens one file only, and shards on several hosts have no common folder.
        reachable = location is not None or not (folder.endswith(":/") or (is_http(folder) and "?" in files[0].url))
        look = self.published.chance_manifest if location is None else self.published.manifest
        self._manifest = look(store) if reachable else None
        self._homes = [self.published] * len(files)
        self.entries = [self._published_entry(shard) for shard in range(len(files))]
        self._fill(self._known_entry)

    @property
    def is_published(self) -> bool:
        return self._manifest is not None

    @property
    def missing(self) -> list[int]:
        return [shard for shard, entry in enumerate(self.entries) if entry is None]

    @property
    def bytes_to_scan(self) -> int:
        return sum(self._files[shard].size for shard in self.missing)

    def index(self) -> Index:
        """Scan the shards that are not known yet, into this machine's cache."""
        stale = [name for shard in self.missing if (name := self._names[shard]) in (self._manifest or ())]
        if stale:
            log.warning(
                "%d shard(s), such as %s, changed since the index in %s was made, and are scanned again. "
                "`streammix index` updates it, given that folder as --to.",
                *(len(stale), stale[0], printable(redact(self.published.url))),
            )
        with progress_bar("Counting samples", self.bytes_to_scan) as advance:
            self._fill(lambda shard: self._scan_once(shard, advance), _SCANS_AT_ONCE)
        return Index(self._files, [entry for entry in self.entries if entry], self._homes, self._held)

    def publish(self, rank: int = 0, world_size: int = 1) -> tuple[int, bool]:
        """Index this rank's share of the shards at the published location. The last rank to finish adds the manifest.

        Returns how many shards this call scanned, and whether the index is now complete.
        """
        store, files, folder = self._store, self._files, self.published
        done = {
            shard: entry for shard, entry in enumerate(self.entries) if entry and self._homes[shard] is self.published
        }

        def collect(shards: list[int]) -> list[int]:
            """Take in the entries that other runs and ranks have written. Returns the shards that still have none."""
            found = concurrently(lambda shard: folder.entry(store, files[shard]), shards)
            done.update({shard: entry for shard, entry in zip(shards, found, strict=True) if entry})
            return [shard for shard in shards if shard not in done]

        def add(shard: int) -> None:
            done[shard], table = scan(store, files[shard], self._names[shard], advance)
            folder.write_entry(store, files[shard], done[shard], table)

        mine = collect([shard for shard in range(rank, len(files), world_size) if shard not in done])
        with progress_bar("Indexing", sum(files[shard].size for shard in mine)) as advance:
            concurrently(add, mine, _SCANS_AT_ONCE)
        if collect([shard for shard in range(len(files)) if shard not in done]):
            return len(mine), False
        self.entries = [replace(done[shard], name=name) for shard, name in enumerate(self._names)]
        self._homes = [folder] * len(files)
        # Other sources may share the folder, as train-*.tar and val-*.tar do.
        self._manifest = (folder.manifest(store) or {}) | {entry.name: entry for entry in self.entries if entry}
        folder.write_manifest(store, list(self._manifest.values()))
        return len(mine), True

    def _fill(self, find: Callable[[int], Entry | None], threads: int = 32) -> None:
        missing = self.missing
        for shard, entry in zip(missing, concurrently(find, missing, threads), strict=True):
            self.entries[shard] = entry

    def _published_entry(self, shard: int) -> Entry | None:
        file, entry = self._files[shard], (self._manifest or {}).get(self._names[shard])
        return entry if entry and file.identity and (entry.size, entry.identity) == (file.size, file.identity) else None

    def _known_entry(self, shard: int) -> Entry | None:
        """A copy has a new identity, so it is told by its size and its ends. Every later read checks the offsets."""
        file, entry = self._files[shard], (self._manifest or {}).get(self._names[shard])
        if entry and entry.size == file.size and entry.mark == mark_of(self._store, file):
            return replace(entry, identity=file.identity)
        return self._cached_entry(shard)

    def _cached_entry(self, shard: int) -> Entry | None:
        file = self._files[shard]
        self._homes[shard] = self._cached
        entry = None
        with suppress(StorageError):
            entry = self._cached.entry(self._store, file)
        return entry if entry and (file.identity or entry.mark == mark_of(self._store, file)) else None

    def _scan_once(self, shard: int, advance: Callable[[int], None]) -> Entry:
        """The ranks of a machine all ask at once. One scans, and the others find its entry."""
        file = self._files[shard]
        with ExitStack() as stack:
            with suppress(OSError):
                stack.enter_context(FileLock(os.path.join(self._cached.url, "locks", file.key[:3])))
            if entry := self._cached_entry(shard):
                advance(file.size)
                return entry
            entry, table = scan(self._store, file, self._names[shard], advance)
            try:
                self._cached.write_entry(self._store, file, entry, table)
            except StorageError as error:
                if not self._held:
                    log.warning("The index stays in memory, since it cannot be cached: %s", error)
                self._held[entry.table] = table
            return entry


@contextmanager
def progress_bar(what: str, total_bytes: int) -> Iterator[Callable[[int], None]]:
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
