"""Write samples as numbered shards. They take their names only once all are whole, so a failed run changes nothing."""

import io
import os
import posixpath
import re
from collections import Counter
from collections.abc import Iterator
from contextlib import suppress

from streammix.catalog.index_builder import BESIDE_SHARDS, IndexBuilder, progress_bar
from streammix.catalog.tables import IndexFolder
from streammix.cli.output import Report
from streammix.cli.shard.importing import Imported, Samples
from streammix.errors import ConfigError, SampleError, ShardError, StreamMixError
from streammix.formats.tar.headers import RECORD, padded
from streammix.storage.faults import MissingError
from streammix.storage.files import SHARD_NAME, is_http, is_local, redact
from streammix.storage.filesystems import family_of
from streammix.storage.listing import normal_url
from streammix.storage.store import Store, concurrently

_MOST_PADDING = 22 * RECORD  # tar ends a file with two empty records, and fills it up to twenty


class Destination:
    """Refuses at once to write where it must not."""

    def __init__(self, store: Store, out: str, prefix: str, overwrite: bool) -> None:
        self.folder = normal_url(out).rstrip("/")
        if is_http(out) or SHARD_NAME.search(out) or re.search(r"[*{]|%\d*d", out) or os.path.isfile(self.folder):
            raise ConfigError(f"OUT must be a folder on a disk or in a bucket, but is {redact(out)}.")
        self._store, self._prefix = store, prefix
        self._staging = f"{self.folder}/.streammix-partial-{prefix}"  # hidden, so no listing takes it for shards
        shards = [name for name in self._names_in(self.folder) if SHARD_NAME.search(name) and name[0] != "."]
        self._earlier = {name for name in shards if re.fullmatch(rf"{re.escape(prefix)}\d{{6}}\.tar", name)}
        self._others = sorted(set(shards) - self._earlier)
        if self._earlier and not overwrite:
            raise ConfigError(
                f"{redact(self.folder)} already holds {min(self._earlier)}. Pass --overwrite to replace its "
                f"{len(self._earlier):,} shard(s), or --prefix to write beside them."
            )

    def refuse_as_input(self, folders: list[str]) -> None:
        """Shards beside their input would make the folder serve each sample twice."""
        out = _real_name(self.folder)
        if any(_real_name(folder) == out for folder in set(folders)):
            raise ConfigError(
                f"INPUT and OUT are both in {redact(self.folder)}, which would then hold each sample twice. Write the "
                "shards to a folder of their own."
            )

    def write(self, source: Imported, most_bytes: int, most_samples: int) -> Report:
        names: list[str] = []
        fields: Counter[str] = Counter()
        written = oversized = 0
        self._clear_staging()  # of a run that was killed
        try:
            with progress_bar("Writing", source.size) as advance:
                for data, samples in _shards(source.read(advance), most_bytes, most_samples, fields):
                    names.append(f"{self._prefix}{len(names):06}.tar")
                    self._store.write(f"{self._staging}/{names[-1]}", data)
                    written += samples
                    oversized += samples == 1 and len(data) > most_bytes + _MOST_PADDING
            if not names:
                if not source.skipped:
                    raise SampleError("INPUT is empty, so there is nothing to write. Check the path.")
                raise SampleError(
                    f"INPUT holds no sample, only files such as {source.skipped[0]}. A name needs an extension, and "
                    "no dot in front."
                )
            self._install(names)
        finally:
            with suppress(StreamMixError):
                self._clear_staging()
        files = [file for file in concurrently(self._store.stat, [f"{self.folder}/{name}" for name in names]) if file]
        index_builder = IndexBuilder(self._store, files)
        index_builder.publish()  # by reading the shards back, which also proves them sound
        if (read := sum(entry.samples for entry in index_builder.entries if entry)) != written:
            raise ShardError(f"{written:,} samples were written, but {read:,} read back. Run `streammix check`.")
        numbers = f"{{000000..{len(names) - 1:06}}}" if len(names) > 1 else "000000"
        return {
            "urls": redact(f"{self.folder}/{self._prefix}{numbers}.tar"),
            "shards": len(names),
            "samples": written,
            "bytes": sum(file.size for file in files),
            "fields": dict(fields.most_common()),
            "classes": source.classes,
            "skipped": source.skipped,
            "warnings": [*source.warnings, *self._warnings(fields, written, oversized)],
        }

    def _warnings(self, fields: Counter[str], samples: int, oversized: int) -> Iterator[str]:
        if oversized:
            yield f"{oversized:,} sample(s) are larger than --shard-size, and each got a shard of its own."
        if uneven := [field for field, count in fields.items() if count < samples]:
            yield (
                f"Only some samples have {', '.join(uneven[:10])}. Before batching, make them alike with map, or with "
                'to_tuple("jpg;png", ...), which takes either.'
            )
        if self._others:
            yield f"The folder also holds other shards, such as {self._others[0]}. Name these by the pattern above."

    def _install(self, names: list[str]) -> None:
        index = IndexFolder(f"{self.folder}/{BESIDE_SHARDS}")
        if manifest := index.manifest(self._store):
            # A new shard may have the size and the ends of the one that it replaces, and must not get its entry.
            gone = self._earlier | set(names)
            index.write_manifest(self._store, [entry for name, entry in manifest.items() if name not in gone])
        concurrently(lambda name: self._move(f"{self._staging}/{name}", f"{self.folder}/{name}"), names, 8)
        concurrently(lambda name: self._remove(f"{self.folder}/{name}"), self._earlier - set(names), 8)

    def _names_in(self, folder: str) -> list[str]:
        with suppress(MissingError):
            found = self._store.call_filesystem(folder, lambda fs: fs.ls(folder, detail=False))
            return [posixpath.basename(path) for path in found]
        return []

    def _move(self, old: str, new: str) -> None:
        if is_local(old):
            os.replace(old, new)
        else:  # the copy is atomic, and the original goes with the rest of the staging folder
            self._store.call_filesystem(new, lambda fs: fs.cp_file(old, new))

    def _remove(self, url: str) -> None:
        self._store.call_filesystem(url, lambda fs: fs.rm_file(url))

    def _clear_staging(self) -> None:
        concurrently(lambda name: self._remove(f"{self._staging}/{name}"), self._names_in(self._staging), 8)
        with suppress(OSError):
            os.rmdir(self._staging)


def _real_name(folder: str) -> tuple[str, str]:
    """The same for a link to it, and for `s3a://` as for `s3://`."""
    url = normal_url(folder)
    path = os.path.realpath(url) if is_local(url) else url.partition("://")[2]
    return family_of(url), path.rstrip("/")


def _shards(samples: Samples, most_bytes: int, most_samples: int, seen: Counter[str]) -> Iterator[tuple[bytes, int]]:
    """Each shard's bytes and number of samples. `seen` counts the fields."""
    upcoming = next(samples, None)  # first, so that bad input is told before torch has loaded
    while upcoming:
        from webdataset import TarWriter

        buffer, size = io.BytesIO(), 0
        keys: set[str] = set()
        # Without a time, members need no pax header, and the same input gives the same bytes.
        with TarWriter(buffer, user="", group="", encoder=False, keep_meta=True, mtime=0) as writer:
            while upcoming:
                key, fields = upcoming
                size += sum(RECORD + padded(len(data)) for data in fields.values())
                # Two inputs may use one key, which is fine as long as their samples lie in different shards.
                if keys and (size > most_bytes or len(keys) == most_samples or key in keys):
                    break
                if reserved := fields.keys() & {"__key__", "__url__"}:
                    raise SampleError(f"The field {min(reserved)} of {key} is one that the reader sets. Rename it.")
                writer.write({"__key__": key} | fields)
                keys.add(key)
                seen.update(fields.keys())
                upcoming = next(samples, None)
        yield buffer.getvalue(), len(keys)
