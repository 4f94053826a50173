"""Read a source's shards from front to back, and note everything that would trouble training."""

import re
from collections import Counter
from collections.abc import Collection, Iterator, Sequence
from typing import Any

from streammix.catalog.index_builder import progress_bar
from streammix.catalog.shardset import ShardSet
from streammix.cli.check.columns import ColumnCheck
from streammix.cli.check.findings import Findings
from streammix.cli.check.joins import JoinCheck
from streammix.cli.output import Report, size
from streammix.cli.payloads import extension, is_image, payloads, why_undecodable
from streammix.cli.shard_sources import ShardSource
from streammix.errors import ShardError
from streammix.fields import Fields
from streammix.formats.protocol import Advance, Sample
from streammix.formats.rows import FLAW
from streammix.order.sizing import DEFAULT_BUFFER
from streammix.settings import Limits, byte_size
from streammix.storage.faults import MissingError
from streammix.storage.files import File, redact
from streammix.storage.listing import relative_names
from streammix.storage.store import Store, concurrently

_MOST_FIELDS = 1000  # names with a dot before their number make every field a new one
_LARGE_SAMPLE = byte_size("buffer", DEFAULT_BUFFER) // 2
_PICKLED = {"pkl", "pickle", "pyd", "pth"}
# "take 2.0.mp3" and "v1.2 final.png" have the fields "0.mp3" and "2 final.png", unlike "a.left.png".
_END_OF_A_KEY = re.compile(r"(\d|[^.]*\s).*\.")
_NUMBERED = re.compile(r"(\d{1,9})\.([^.\s]+)")


class _Tally:
    """What was seen in one shard, or in all."""

    def __init__(self, decoding: Limits | None = None) -> None:
        self.samples = 0
        self.fields: Counter[str] = Counter()
        self.bytes: Counter[str] = Counter()
        self.columns = ColumnCheck(decoding)
        self.findings = Findings()

    @property
    def is_empty_without_cause(self) -> bool:
        counts = self.findings.counts
        return not (self.samples or counts["damage"] or counts["unreadable"])

    def add_field(self, field: str, samples: int, nbytes: int) -> None:
        if field in self.fields or len(self.fields) < _MOST_FIELDS:
            self.fields[field] += samples
            self.bytes[field] += nbytes

    def merge(self, other: "_Tally") -> None:
        self.samples += other.samples
        self.columns.merge(other.columns)
        self.findings.merge(other.findings)
        for field, samples in other.fields.items():
            self.add_field(field, samples, other.bytes[field])


def inspect_source(source: ShardSource, decode: bool, threads: int) -> Report:
    shards = source.shards
    folder, names = relative_names(shards.files)
    stored_bytes = sum(file.size for file in shards.files)
    total = _Tally()
    with Store(shards.access) as store, progress_bar("Checking", stored_bytes) as advance:
        inspector = _Inspector(source, names, decode, store, advance)
        tallies = concurrently(inspector.inspect_shard, range(len(names)), threads)
        for tally in tallies:
            total.merge(tally)
        _compare_with_index(store, shards, tallies, total.findings)

    if total.is_empty_without_cause:
        total.findings.add("no-samples", folder)
    _report_uneven_fields(total, source.required)
    total.columns.report(total.findings)
    for join in inspector.joins:
        join.report_uneven_fields(total.findings)
    if shards.index_option:  # it is counted, as the fix asks
        del total.findings.counts["nested-tar"]
    return {
        "shards": len(names),
        "bytes": stored_bytes,
        "samples": total.samples,
        "fields": {field: {"samples": n, "bytes": total.bytes[field]} for field, n in total.fields.most_common()},
        "findings": total.findings.report(),
    }


class _Inspector:
    """Inspects the shards of one source, several at once on threads."""

    def __init__(self, source: ShardSource, names: Sequence[str], decode: bool, store: Store, advance: Advance) -> None:
        self.joins = [JoinCheck(join) for join in source.joins]
        self._shards = source.shards
        self._required = source.required
        self._names = names
        self._decoding = source.shards.access.limits if decode else None
        self._store = store
        self._advance = advance

    def inspect_shard(self, shard: int) -> _Tally:
        name = self._names[shard]
        tally = _Tally(self._decoding)
        join_keys: dict[JoinCheck, list[Any]] = {join: [] for join in self.joins}
        for sample in self._read(self._shards.files[shard], name, tally.findings):
            tally.samples += 1
            if FLAW in sample:
                tally.findings.add("missing-field", f"{sample['__key__']} {sample[FLAW]}.")
                continue
            self._inspect_sample(sample, name, tally)
            for join, keys in join_keys.items():
                keys.append(sample.get(join.sidecars.own_key))

        if tally.is_empty_without_cause:
            tally.findings.add("empty-shard", name)
        pickled = [field for field in tally.fields if extension(field.removesuffix(".gz")) in _PICKLED]
        if pickled:
            tally.findings.add("pickle", f"{name}: {pickled[0]}")
        for join, keys in join_keys.items():
            join.inspect(shard, name, keys, self._decoding, tally.findings, tally.columns)
        return tally

    def _read(self, file: File, name: str, findings: Findings) -> Iterator[Sample]:
        """The samples that can be read. What is wrong with the file itself goes into `findings`."""

        def note(kind: str, text: str) -> None:
            findings.add(kind, name + text)

        try:
            for found in self._shards.format.inspect(self._store, file, self._advance, note):
                for problem in found.problems():
                    findings.add("damage", f"{name}{problem.removeprefix(file.shown)}.")
                yield from found.samples()
        except (ShardError, MissingError) as error:  # an outage ends the check instead: it says nothing of the shard
            findings.add("unreadable", str(error).replace(file.shown, name, 1))

    def _inspect_sample(self, sample: Sample, shard: str, tally: _Tally) -> None:
        key = sample["__key__"]
        fields = payloads(sample)
        findings = tally.findings
        if not self._shards.format.has_rows:
            for field in _fields_that_hold_part_of_the_key(key, fields):
                findings.add("dotted-name", f"{shard}: {key}.{field} is read as field {field!r} of sample {key!r}")
        for field, data in fields.items():
            tally.add_field(field, 1, len(data))
            why = self._decoding and why_undecodable(field, data, self._decoding)
            if why:
                findings.add("undecodable", f"{shard}: {key}.{field} ({why})")
        tally.columns.inspect(sample, fields, f"{shard}: {key}", is_row=self._shards.format.has_rows)
        nbytes = sum(map(len, fields.values()))
        if nbytes > _LARGE_SAMPLE:
            findings.add("large-sample", f"{shard}: {key} has {size(nbytes)}")
        if self._required:
            try:
                self._required.require(sample)
            except LookupError as error:
                findings.add("missing-field", f"{shard}: {key}: {error}")


def _fields_that_hold_part_of_the_key(key: str, fields: Collection[str]) -> list[str]:
    """A guess. Numbered fields, such as "0.jpg" and "1.jpg", are meant if the sample looks sound otherwise."""
    doubtful = [field for field in fields if "." in field and _END_OF_A_KEY.match(field)]
    if not doubtful or not all(map(_NUMBERED.fullmatch, doubtful)):
        return doubtful
    has_a_plain_field = any("." not in field for field in fields)
    numbers = sorted({int(field.partition(".")[0]) for field in doubtful})
    counts_up = numbers[0] <= 1 and numbers[-1] - numbers[0] < len(numbers)
    is_series_of_images = counts_up and all(map(is_image, doubtful)) and " " not in key
    if has_a_plain_field or is_series_of_images:
        return []
    return doubtful


def _report_uneven_fields(total: _Tally, required: Fields | None) -> None:
    # Alternatives that were asked for by name, as in "jpg;png", are uneven on purpose.
    asked_for: set[str] = set()
    if required:
        asked_for = {name.lower() for choice in required.choices for name in choice}
    for field, samples in total.fields.most_common():
        if samples < total.samples and field not in asked_for:
            kind = "numbered-fields" if _NUMBERED.fullmatch(field) else "uneven-fields"
            total.findings.add(kind, f"{field} is in {samples:,} of {total.samples:,} samples")


def _compare_with_index(store: Store, shards: ShardSet, tallies: list[_Tally], findings: Findings) -> None:
    try:
        index_builder = shards.index_builder(store)
    except ShardError as error:
        findings.add("bad-index", str(error))
        return
    listed = index_builder.manifest or {}
    shown = redact(index_builder.published.url)
    for name, entry, tally in zip(relative_names(shards.files)[1], index_builder.entries, tallies, strict=True):
        if name not in listed:
            continue
        if entry is None or entry.table != listed[name].table:
            findings.add("stale-index", name)
        elif tally.samples != entry.samples and not tally.findings.counts["unreadable"]:
            findings.add("bad-index", f"{name} has {tally.samples:,} samples, but {shown} lists {entry.samples:,}")
        elif not index_builder.published.holds_table(store, entry):
            findings.add("bad-index", f"the table of {name} in {shown} is missing or damaged")
