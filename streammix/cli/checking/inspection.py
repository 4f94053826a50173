"""Read a source's shards from front to back, and note everything that would trouble training."""

import re
from collections import Counter
from collections.abc import Callable, Collection, Mapping
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import Any

from streammix.catalog.counting import Census, progress_bar
from streammix.cli.checking.findings import Findings
from streammix.cli.common.arguments import access_of, index_location
from streammix.cli.common.fields import extension, is_image, payloads, why_undecodable
from streammix.cli.common.output import Report, size
from streammix.errors import ShardError
from streammix.formats.tar.blocks import can_enter
from streammix.formats.tar.headers import RECORD, decode_name, first_member
from streammix.formats.tar.samples import Sample
from streammix.formats.tar.sequential import TarBytes, read_shard
from streammix.formats.tar.walk import Boundary, Files, Walker
from streammix.pipeline.fields import Fields
from streammix.plan.layout import DEFAULT_BUFFER
from streammix.settings import byte_size
from streammix.storage.faults import MissingError
from streammix.storage.files import File, redact
from streammix.storage.listing import list_files, relative_names
from streammix.storage.store import Store

_CHUNK = 4 << 20
_MOST_FIELDS = 1000  # names with a dot before their number make every field a new one
_LARGE_SAMPLE = byte_size("buffer", DEFAULT_BUFFER) // 2
_PICKLED = {"pkl", "pickle", "pyd", "pth"}
# "take 2.0.mp3" and "v1.2 final.png" have the fields "0.mp3" and "2 final.png", unlike "a.left.png".
_ACCIDENT = re.compile(r"(\d|[^.]*\s).*\.")
_NUMBERED = re.compile(r"(\d{1,9})\.([^.\s]+)")
_IGNORED = re.compile(r"(.*/)?(\.[^/]*|[^./]*)|__[^/]*__/.*", re.DOTALL)


class _Tally:
    """What was seen in one shard, or in all."""

    def __init__(self) -> None:
        self.samples = 0
        self.fields: Counter[str] = Counter()
        self.bytes: Counter[str] = Counter()
        self.findings = Findings()

    def add_field(self, field: str, samples: int, amount: int) -> None:
        if field in self.fields or len(self.fields) < _MOST_FIELDS:
            self.fields[field] += samples
            self.bytes[field] += amount

    def merge(self, other: "_Tally") -> None:
        self.samples += other.samples
        self.findings.merge(other.findings)
        for field, samples in other.fields.items():
            self.add_field(field, samples, other.bytes[field])


class _Watched(TarBytes):
    """Also walks the bytes that it hands on, to see the members that the samples do not show."""

    def __init__(self, store: Store, file: File, name: str, findings: Findings) -> None:
        super().__init__(store, file, _CHUNK)
        self._walker, self._name, self._findings = Walker(file.shown, 0, store.limits), name, findings

    def read(self, size: int) -> bytes:
        data = super().read(size)
        for event in self._walker.feed(data):
            if isinstance(event, Boundary):
                self._findings.add("joined", self._name)
            elif isinstance(event, Files):
                for member in filter(_IGNORED.fullmatch, decode_name(event.run.names).split("\0")[:-1]):
                    self._findings.add("ignored-member", f"{self._name}: {member}")
        return data


def inspect_source(source: Mapping[str, Any], decode: bool, threads: int) -> Report:
    """`source` holds the arguments of Shards."""
    required = Fields.of(source["fields"], "fields") if "fields" in source else None
    total, counts = _Tally(), []
    pool = ThreadPoolExecutor(threads, "streammix")
    with Store(access_of(source)) as store:
        files = list_files(source["urls"], store)
        names, stored = relative_names(files)[1], sum(file.size for file in files)
        with progress_bar("Checking", stored) as advance:
            try:
                for tally in pool.map(partial(_inspect, store, required, decode, advance), files, names):
                    total.merge(tally)
                    counts.append(None if tally.findings.counts["unreadable"] else tally.samples)
            finally:
                pool.shutdown(wait=False, cancel_futures=True)
        _compare_with_index(store, files, index_location(source), counts, total.findings)
    if not total.samples and not total.findings.counts.keys() & {"damage", "unreadable"}:
        total.findings.add("no-samples", relative_names(files)[0])
    # Alternatives that were asked for by name, as in "jpg;png", are uneven on purpose.
    expected = {name.lower() for choice in required.choices for name in choice} if required else set()
    for field, samples in total.fields.most_common():
        if samples < total.samples and field not in expected:
            kind = "numbered-fields" if _NUMBERED.fullmatch(field) else "uneven-fields"
            total.findings.add(kind, f"{field} is in {samples:,} of {total.samples:,} samples")
    if source.get("index"):  # it is counted, as the fix asks
        del total.findings.counts["nested-tar"]
    return {
        "shards": len(files),
        "bytes": stored,
        "samples": total.samples,
        "fields": {field: {"samples": n, "bytes": total.bytes[field]} for field, n in total.fields.most_common()},
        "findings": total.findings.report(),
    }


def _inspect(
    store: Store, required: Fields | None, decode: bool, advance: Callable[[int], None], file: File, name: str
) -> _Tally:
    tally, shown = _Tally(), 0
    findings = tally.findings
    try:
        source = _Watched(store, file, name, findings)
        for found in read_shard(store, file, _CHUNK, source=source):
            for problem in found.problems():
                findings.add("damage", f"{name}{problem.removeprefix(file.shown)}.")
            for sample in found.samples():
                _inspect_sample(sample, name, required, decode, tally)
            advance(min(source.position, file.size) - shown)
            shown = min(source.position, file.size)
        if tally.samples and not can_enter(store, file):
            why = "compressed" if source.compressed else "old v7 format" if file.ranges else "no ranged reads"
            findings.add("sequential", f"{name} ({why})")
    except (ShardError, MissingError) as error:  # an outage ends the check instead: it says nothing of the shard
        findings.add("unreadable", str(error).replace(file.shown, name, 1))
    advance(file.size - shown)
    if not tally.samples and not findings.counts.keys() & {"damage", "unreadable"}:
        findings.add("empty-shard", name)
    if pickled := [field for field in tally.fields if extension(field.removesuffix(".gz")) in _PICKLED]:
        findings.add("pickle", f"{name}: {pickled[0]}")
    return tally


def _inspect_sample(sample: Sample, shard: str, required: Fields | None, decode: bool, tally: _Tally) -> None:
    key, fields, add = sample["__key__"], payloads(sample), tally.findings.add
    tally.samples += 1
    for field in _torn_names(key, fields):
        add("dotted-name", f"{shard}: {key}.{field} is read as field {field!r} of sample {key!r}")
    for field, data in fields.items():
        tally.add_field(field, 1, len(data))
        if len(data) >= RECORD and first_member(data):
            add("nested-tar", f"{shard}: {key}.{field}")
        if decode and (why := why_undecodable(field, data)):
            add("undecodable", f"{shard}: {key}.{field} ({why})")
    if (amount := sum(map(len, fields.values()))) > _LARGE_SAMPLE:
        add("large-sample", f"{shard}: {key} has {size(amount)}")
    if required:
        try:
            required.require(sample)
        except LookupError as error:
            add("missing-field", f"{shard}: {key}: {error}")


def _torn_names(key: str, fields: Collection[str]) -> list[str]:
    """The fields that probably begin with the end of a key. Numbered ones of a sound sample do not."""
    doubtful = [field for field in fields if "." in field and _ACCIDENT.match(field)]
    if doubtful and all(matches := [_NUMBERED.fullmatch(field) for field in doubtful]):
        numbers = sorted({int(match[1]) for match in matches if match})
        series = numbers[0] <= 1 and numbers[-1] - numbers[0] < len(numbers) and all(map(is_image, doubtful))
        if any("." not in field for field in fields) or (series and " " not in key):
            return []
    return doubtful


def _compare_with_index(
    store: Store, files: list[File], location: str | None, counts: list[int | None], findings: Findings
) -> None:
    try:
        census = Census(store, files, location)
    except ShardError as error:
        findings.add("bad-index", str(error))
        return
    listed = (census.published.manifest(store) or {}) if census.is_published else {}
    shown = redact(census.published.url)
    for name, entry, samples in zip(relative_names(files)[1], census.entries, counts, strict=True):
        if name in listed and (entry is None or entry.table != listed[name].table):
            findings.add("stale-index", name)
        elif name in listed and entry and samples not in (None, entry.samples):
            findings.add("bad-index", f"{name} has {samples:,} samples, but {shown} lists {entry.samples:,}")
        elif name in listed and entry and not census.published.holds_table(store, entry):
            findings.add("bad-index", f"the table of {name} in {shown} is missing or damaged")
