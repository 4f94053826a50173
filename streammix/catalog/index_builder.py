"""Get a source's index: from where it was published, from this machine's cache, or by a scan.

Each shard has an *entry*, or None while it is unknown, and a *home*: the index folder that holds its entry and its
table. The home is the published index if that knows the shard, and else the cache.
"""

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
_FOOTERS_AT_ONCE = 32
_MARKS_COMPARED = 4
_TINY_FILE = 256 << 10
_WORTH_A_PROGRESS_BAR = 64_000_000

log = logging.getLogger("streammix")


def cached_index() -> IndexFolder:
    """This machine's."""
    return IndexFolder(os.path.join(platformdirs.user_cache_dir("streammix"), "index"), private=True)


class IndexBuilder:
    """What is known of a source's shards before any scan, and the means to learn the rest.

    Args:
        location: the published index's folder. By default it is looked for beside the shards.
    """

    def __init__(
        self, store: Store, files: Sequence[File], location: Location = None, format: ShardFormat | None = None
    ) -> None:
        self._store = store
        self._files = files
        self._format = format or FORMATS[0]()
        folder, names = relative_names(files)
        self._names = [printable(name) for name in names]
        self._cached = cached_index()
        self._held: dict[str, bytes] = {}  # tables that could not be cached, by digest

        self.manifest: dict[str, Entry] | None = None
        if location is None:
            self.published = IndexFolder(f"{folder}/{BESIDE_SHARDS}")
            self.manifest = _manifest_beside(store, folder, files[0])
        else:
            self.published = IndexFolder(normal_url(location))
            self.manifest = self.published.manifest(store)

        self._homes = [self.published] * len(files)
        self.entries = [self._published_entry(shard) for shard in range(len(files))]
        worth_looking_for = []
        for shard in self.missing:
            if self._is_tiny(shard) and not self._listed(shard):
                self._homes[shard] = self._cached
            else:
                worth_looking_for.append(shard)
        self._fill(self._known_entry, worth_looking_for)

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
        published_names = self.manifest or {}
        stale = [self._names[shard] for shard in self.missing if self._names[shard] in published_names]
        if stale:
            log.warning(
                "%d shard(s), such as %s, changed since the index in %s was made, and are scanned again. "
                "`streammix index` updates it, given that folder as --to.",
                len(stale),
                stale[0],
                printable(redact(self.published.url)),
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
        for shard, home in enumerate(self._homes):
            if home is not folder:
                self.entries[shard] = None
        self._homes = [folder] * len(self._files)
        mine = self._fill(self._stored_entry, [shard for shard in self.missing if shard % world_size == rank])
        self._scan("Indexing", mine)
        still_missing = self._fill(self._stored_entry, self.missing)  # other ranks may have written theirs
        if still_missing:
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
        """The manifest's entry under the shard's name, which may be of another version of the file."""
        entry = (self.manifest or {}).get(self._names[shard])
        if entry and entry.format == self._format.name:
            return entry
        return None

    def _fill(self, find: Callable[[int], Entry | None], shards: list[int], threads: int = 32) -> list[int]:
        """Set these shards' entries to what `find` gives, and return the shards that still have none."""
        for shard, entry in zip(shards, concurrently(find, shards, threads), strict=True):
            if entry is not None:
                self.entries[shard] = replace(entry, name=self._names[shard])
        return [shard for shard in shards if self.entries[shard] is None]

    def _published_entry(self, shard: int) -> Entry | None:
        """The manifest's entry, if it is of this very file. That takes no request."""
        file = self._files[shard]
        entry = self._listed(shard)
        if entry and file.identity and entry.identity == file.identity and entry.size == file.size:
            return entry
        return None

    def _known_entry(self, shard: int) -> Entry | None:
        """The manifest's entry if the file is a copy, and else the cache's.

        A copy has a new identity, so it is told by its size and its ends. Every later read checks the offsets.
        """
        file = self._files[shard]
        entry = self._listed(shard)
        if entry and entry.size == file.size and entry.mark == self._format.mark(self._store, file):
            return replace(entry, identity=file.identity)
        self._homes[shard] = self._cached
        return self._stored_entry(shard)

    def _stored_entry(self, shard: int) -> Entry | None:
        """The shard's own entry file in its home."""
        file = self._files[shard]
        home = self._homes[shard]
        try:
            entry = home.entry(self._store, file)
        except StorageError:
            if home is self._cached:
                return None
            raise
        if entry is None or entry.format != self._format.name:
            return None
        if file.identity or entry.mark == self._format.mark(self._store, file):
            return entry
        return None

    def _scan(self, what: str, shards: list[int]) -> None:
        with progress_bar(what, self._bytes_of(shards), may_hop=not self._format.has_rows) as advance:
            threads = _SCANS_AT_ONCE if self._format.has_table else _FOOTERS_AT_ONCE
            self._fill(lambda shard: self._scan_once(shard, advance), shards, threads)

    def _scan_once(self, shard: int, advance: Advance) -> Entry:
        """The ranks of a machine all ask at once. One scans, and the others find its entry."""
        file = self._files[shard]
        home = self._homes[shard]
        with ExitStack() as stack:
            if home is self._cached:
                with suppress(OSError):  # without a lock, each rank scans
                    stack.enter_context(home.lock(file))
            entry = self._stored_entry(shard)
            if entry:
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


def unindexed(store: Store, files: Sequence[File], format: ShardFormat) -> list[File]:
    """The shards that the index beside them, if there is one, does not list with their present size.

    If a few of the others have all been rewritten at the same size, the index is taken to know none.
    """
    folder, names = relative_names(files)
    manifest = _manifest_beside(store, folder, files[0]) or {}
    listed: dict[File, Entry] = {}
    for file, name in zip(files, names, strict=True):
        entry = manifest.get(printable(name))
        if entry and entry.format == format.name and entry.size == file.size:
            listed[file] = entry

    def is_unchanged(file: File) -> bool:
        entry = listed[file]
        return bool(file.identity and file.identity == entry.identity) or entry.mark == format.mark(store, file)

    if not any(map(is_unchanged, list(listed)[:: 1 + len(listed) // _MARKS_COMPARED])):
        return list(files)
    return [file for file in files if file not in listed]


def _manifest_beside(store: Store, folder: str, first: File) -> dict[str, Entry] | None:
    is_signed = is_http(folder) and "?" in first.url  # a signature opens one file only
    has_several_hosts = folder.endswith(":/")
    if is_signed or has_several_hosts:
        return None
    return IndexFolder(f"{folder}/{BESIDE_SHARDS}").chance_manifest(store)


@contextmanager
def progress_bar(what: str, total_bytes: int, may_hop: bool = False) -> Iterator[Advance]:
    """Yields the function that advances it. Short work shows nothing, and a log file gets one line."""
    if total_bytes < _WORTH_A_PROGRESS_BAR:
        yield lambda _: None
        return
    from rich.console import Console
    from rich.progress import DownloadColumn, Progress

    console = Console(stderr=True)
    if not console.is_terminal:
        amount = f"{total_bytes / 1e6:,.0f} MB"
        if may_hop:
            amount = f"up to {amount} (of a plain tar's large members, only the headers)"
        console.print(f"{what}: reading {amount}", markup=False, soft_wrap=True)
    columns = *Progress.get_default_columns(), DownloadColumn()
    with Progress(*columns, console=console, transient=True, disable=not console.is_terminal) as progress:
        task = progress.add_task(what, total=total_bytes)
        yield lambda size: progress.advance(task, size)
