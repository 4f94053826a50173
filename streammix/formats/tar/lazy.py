"""Plain tars that are read without the payloads of some fields. Each of those becomes a `RangedFile`.

With `lazy="mp4"`, the sample `a.json a.mp4 a.txt` takes two small reads: one from its start, which ends somewhere in
the video, and one from the video's end. A shard cannot be entered in the middle without reading a video through. So the
source is counted, or else its lanes get whole shards.
"""

import hashlib
import warnings
from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any, NamedTuple

from streammix.errors import ConfigError
from streammix.formats.expanding import Damage, is_compressed
from streammix.formats.protocol import Bounds, Opened, Parsed, Probe, ReadContext, Sample
from streammix.formats.tar.format import Tar
from streammix.formats.tar.headers import RECORD, decode_name
from streammix.formats.tar.samples import SampleParser, split_names
from streammix.formats.tar.walk import Files
from streammix.storage.arena import ArenaBuffer
from streammix.storage.files import File, printable
from streammix.storage.ranged_file import RangedFile
from streammix.storage.store import Store, concurrently

_FIRST_READ = 8 << 10  # after a hop. It holds a sample's headers and its caption
_LONGEST_READ = 4 << 20
# What a sample counts for in `buffer` at least. Each costs a request, so filling it with captions would take minutes.
_LEAST_MEMORY = 128 << 10
_PROBED_SAMPLES = 8  # of a shard, if no earlier one has a lazy field
_SURELY_MEANT = 2 << 20  # a member of so many bytes is worth being lazy


class LazyTar(Tar):
    """It has the name of `Tar`, since the two share an index."""

    def __init__(self, fields: tuple[str, ...]) -> None:
        super().__init__()
        self.lazy = fields

    def probe(self, store: Store, files: Sequence[File]) -> Probe:
        heads = concurrently(partial(self._head, store), files)
        samples = [sample for head in heads for sample in head.samples()]
        problems = [text for head in heads for text in head.problems()]
        if not samples:
            return Probe(_LEAST_MEMORY, True, "", problems, sound=False)
        if not any(field in sample for sample in samples for field in self.lazy):
            self._doubt_names(samples)

        held = sum(len(value) for sample in samples for value in sample.values() if type(value) is bytes)
        stored = sum(head.ends[-1] for head in heads if head.ends)
        typical = max(_LEAST_MEMORY, held // len(samples))
        return Probe(typical, True, _digest(samples), problems, sound=True, expansion=typical * len(samples) / stored)

    def _doubt_names(self, samples: list[Sample]) -> None:
        """None of these has a lazy field. Later ones may, so it is an error only if another field was surely meant."""
        members = [(field, value) for sample in samples for field, value in sample.items() if type(value) is bytes]
        found = sorted({field for field, _ in members})
        problem = f"lazy= names {list(self.lazy)}, but the first samples have only {found}."
        large = sorted({field for field, value in members if len(value) >= _SURELY_MEANT})
        if large:
            mended = ";".join([*self.lazy, *large])
            raise ConfigError(f"{problem} Their large members would be read whole. Pass lazy={mended!r}.")
        warnings.warn(problem, stacklevel=2)

    def _head(self, store: Store, file: File) -> Parsed:
        """The shard's first entries, up to a sample with a lazy field."""
        head = Parsed([], [], [])
        for parsed in self.read(store, file, 0):
            head.entries.extend(parsed.entries)
            head.starts.extend(parsed.starts)
            head.ends.extend(parsed.ends)
            has_lazy_field = any(field in sample for sample in parsed.samples() for field in self.lazy)
            if has_lazy_field or len(head.entries) >= _PROBED_SAMPLES:
                break
        return head

    def is_whole(self, store: Store, file: File) -> bool:
        return True

    def read(self, store: Store, file: File, chunk: int) -> Iterator[Parsed]:
        parser = _LazyParser(store, file, self.lazy, 0)
        for _ in parser.hop_to(file.size):
            yield parser.take()
        parser.finish()
        yield parser.take()

    def open(self, context: ReadContext, file: File) -> Opened:
        return _Opened(context.store, file, self.lazy)


def not_plain(file: File) -> ConfigError:
    """For a shard in which no member can be reached on its own."""
    why = "is compressed, so it can only be read from its start. Decompress it"
    if not file.ranges:
        why = "lies on a server that ignores ranges. Copy it to a disk or a bucket"
    return ConfigError(f"lazy= fetches parts of a tar, but {printable(file.shown)} {why}, or leave lazy= out.")


def _digest(samples: list[Sample]) -> str:
    digest = hashlib.blake2b(digest_size=8)
    for sample in samples:
        for field, value in sample.items():
            if isinstance(value, RangedFile):
                digest.update(b"%d" % value.size)
            elif field != "__url__":  # the shards may move
                digest.update(value if type(value) is bytes else ascii(value).encode())
    return digest.hexdigest()


class _Opened(NamedTuple):
    store: Store
    file: File
    lazy: tuple[str, ...]

    def read(self, bounds: Bounds, buffer: ArenaBuffer | None) -> Parsed:
        parser = _LazyParser(self.store, self.file, self.lazy, int(bounds[0, 0]))
        for _ in parser.hop_to(int(bounds[-1, 1])):
            pass
        parser.close()
        return parser.take()

    def verify(self, was_sound: bool) -> None:
        """A plain tar has no checksum of the whole."""


class _LazyParser(SampleParser):
    """Reads for itself, from the member at `start` on, and passes over the payloads of the `lazy` fields."""

    def __init__(self, store: Store, file: File, lazy: tuple[str, ...], start: int) -> None:
        super().__init__(file.shown, store.limits, offset=start, remember=4096)
        self._store = store
        self._file = file
        self._lazy = lazy
        self._start = start

    def hop_to(self, stop: int) -> Iterator[None]:
        """It pauses after each read."""
        if not self._file.ranges:
            raise not_plain(self._file)
        walker = self.walker
        position = self._start
        step = _FIRST_READ
        while position < stop:
            if self._awaits_lazy_member():
                position += walker.wanted
                if position <= stop:
                    self.pass_payload()
                step = _FIRST_READ
                continue
            end = position + max(0, walker.wanted - RECORD) + step
            chunk = self._store.read(self._file, position, min(stop, end))
            if position == 0 and is_compressed(chunk):
                raise not_plain(self._file)
            position += len(chunk)
            self.feed(chunk)
            step = min(2 * step, _LONGEST_READ)
            yield

    def finish(self) -> None:
        if not self._awaits_lazy_member():
            super().finish()
            return
        name = printable(decode_name(self.walker.upcoming or b""))
        self.damaged(Damage(self._file.size, f"ends inside member {name} at byte {self._file.size:,}"))

    def _awaits_lazy_member(self) -> bool:
        if self.walker.upcoming is None:
            return False
        [key], [suffix] = split_names(self.walker.upcoming + b"\0")
        return bool(key) and suffix.lower() in self._lazy

    def _add(self, files: Files) -> None:
        keys, suffixes = split_names(files.run.names)
        for place, (key, suffix) in enumerate(zip(keys, suffixes, strict=True)):
            self._add_each(files, keys, suffixes, slice(place, place + 1))
            if key and suffix.lower() in self._lazy:
                start, stop = files.run.starts[place], files.run.stops[place]
                sample: Any = self.parsed.entries[-1]
                sample[self._field(suffix)] = RangedFile(self._store, self._file, files.base + start, stop - start)

    def _last_byte(self, member: Any) -> bytes:
        if not isinstance(member, RangedFile):
            return super()._last_byte(member)
        file = member.copy()
        file.seek(max(0, file.size - 1))
        return file.read()
