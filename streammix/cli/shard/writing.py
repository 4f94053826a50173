"""Write samples as numbered shards. They take their names only once all are whole, so a failed run changes nothing."""

import io
import os
import posixpath
import re
from collections import Counter
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, field

from streammix.catalog.index_builder import BESIDE_SHARDS, IndexBuilder, progress_bar
from streammix.catalog.tables import IndexFolder
from streammix.cli.output import Report
from streammix.cli.shard.imported import Imported, Samples
from streammix.errors import ConfigError, SampleError, ShardError, StreamMixError
from streammix.formats.tar.headers import RECORD, padded
from streammix.storage.faults import MissingError
from streammix.storage.files import SHARD_NAME, is_http, is_local, redact
from streammix.storage.filesystems import family_of
from streammix.storage.listing import normal_url
from streammix.storage.store import Store, concurrently

_MOST_PADDING = 22 * RECORD  # tar ends a file with two empty records, and fills it up to twenty
_REQUESTS_AT_ONCE = 8


@dataclass
class _Written:
    names: list[str] = field(default_factory=list)  # of the shards
    samples: int = 0
    oversized: int = 0  # samples that are larger than a shard may be
    fields: Counter[str] = field(default_factory=Counter)  # how many samples have each


class Destination:
    """The folder OUT. It refuses at once to write where it must not."""

    def __init__(self, store: Store, out: str, prefix: str, overwrite: bool) -> None:
        self.folder = normal_url(out).rstrip("/")
        names_shards = SHARD_NAME.search(out) or re.search(r"[*{]|%\d*d", out)
        if is_http(out) or names_shards or os.path.isfile(self.folder):
            raise ConfigError(f"OUT must be a folder on a disk or in a bucket, but is {redact(out)}.")
        self._store = store
        self._prefix = prefix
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
        self._clear_staging()  # of a run that was killed
        try:
            written = self._write_to_staging(source, most_bytes, most_samples)
            self._install(written.names)
        finally:
            with suppress(StreamMixError):
                self._clear_staging()
        stored_bytes = self._publish_index(written)
        shards = len(written.names)
        numbers = f"{{000000..{shards - 1:06}}}" if shards > 1 else "000000"
        return {
            "urls": redact(f"{self.folder}/{self._prefix}{numbers}.tar"),
            "shards": shards,
            "samples": written.samples,
            "bytes": stored_bytes,
            "fields": dict(written.fields.most_common()),
            "classes": source.classes,
            "skipped": source.skipped,
            "warnings": [*source.warnings, *self._warnings(written)],
        }

    def _write_to_staging(self, source: Imported, most_bytes: int, most_samples: int) -> _Written:
        written = _Written()
        with progress_bar("Writing", source.size) as advance:
            for data, samples in _shards(source.read(advance), most_bytes, most_samples, written.fields):
                name = f"{self._prefix}{len(written.names):06}.tar"
                self._store.write(f"{self._staging}/{name}", data)
                written.names.append(name)
                written.samples += samples
                if samples == 1 and len(data) > most_bytes + _MOST_PADDING:
                    written.oversized += 1
        if written.names:
            return written
        if source.skipped:
            raise SampleError(
                f"INPUT holds no sample, only files such as {source.skipped[0]}. A name needs an extension, and "
                "no dot in front."
            )
        raise SampleError("INPUT is empty, so there is nothing to write. Check the path.")

    def _publish_index(self, written: _Written) -> int:
        """By reading the shards back, which also proves them sound. It gives their bytes."""
        urls = [f"{self.folder}/{name}" for name in written.names]
        files = [file for file in concurrently(self._store.stat, urls) if file]
        index_builder = IndexBuilder(self._store, files)
        index_builder.publish()
        read = sum(entry.samples for entry in index_builder.entries if entry)
        if read != written.samples:
            raise ShardError(
                f"{written.samples:,} samples were written, but {read:,} read back. Run `streammix check`."
            )
        return sum(file.size for file in files)

    def _warnings(self, written: _Written) -> Iterator[str]:
        if written.oversized:
            yield f"{written.oversized:,} sample(s) are larger than --shard-size, and each got a shard of its own."
        uneven = [name for name, count in written.fields.items() if count < written.samples]
        if uneven:
            yield (
                f"Only some samples have {', '.join(uneven[:10])}. Before batching, make them alike with map, or with "
                'to_tuple("jpg;png", ...), which takes either.'
            )
        if self._others:
            yield f"The folder also holds other shards, such as {self._others[0]}. Name these by the pattern above."

    def _install(self, names: list[str]) -> None:
        index = IndexFolder(f"{self.folder}/{BESIDE_SHARDS}")
        manifest = index.manifest(self._store)
        if manifest:
            # A new shard may have the size and the ends of the one that it replaces, and must not get its entry.
            gone = self._earlier | set(names)
            index.write_manifest(self._store, [entry for name, entry in manifest.items() if name not in gone])
        concurrently(
            lambda name: self._move(f"{self._staging}/{name}", f"{self.folder}/{name}"), names, _REQUESTS_AT_ONCE
        )
        concurrently(lambda name: self._remove(f"{self.folder}/{name}"), self._earlier - set(names), _REQUESTS_AT_ONCE)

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
        concurrently(
            lambda name: self._remove(f"{self._staging}/{name}"), self._names_in(self._staging), _REQUESTS_AT_ONCE
        )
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

        buffer = io.BytesIO()
        size = 0
        keys: set[str] = set()
        # Without a time, members need no pax header, and the same input gives the same bytes.
        with TarWriter(buffer, user="", group="", encoder=False, keep_meta=True, mtime=0) as writer:
            while upcoming:
                key, fields = upcoming
                size += sum(RECORD + padded(len(data)) for data in fields.values())
                is_full = size > most_bytes or len(keys) == most_samples
                # Two inputs may use one key, which is fine as long as their samples lie in different shards.
                if keys and (is_full or key in keys):
                    break
                reserved = fields.keys() & {"__key__", "__url__"}
                if reserved:
                    raise SampleError(f"The field {min(reserved)} of {key} is one that the reader sets. Rename it.")
                writer.write({"__key__": key} | fields)
                keys.add(key)
                seen.update(fields.keys())
                upcoming = next(samples, None)
        yield buffer.getvalue(), len(keys)
