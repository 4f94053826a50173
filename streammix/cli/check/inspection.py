"""Read a source's shards from front to back, and note everything that would trouble training."""

import re
from collections import Counter
from collections.abc import Callable, Collection, Mapping
from typing import Any

from streammix.catalog.index_builder import progress_bar
from streammix.catalog.shardset import ShardSet
from streammix.cli.check.findings import Findings
from streammix.cli.check.joins import Pairing
from streammix.cli.output import Report, size
from streammix.cli.payloads import extension, is_image, payloads, why_undecodable
from streammix.errors import ShardError
from streammix.formats.protocol import Advance, Sample, ShardFormat
from streammix.formats.rows import FLAW
from streammix.media.kinds import is_hub_file
from streammix.order.sizing import DEFAULT_BUFFER
from streammix.settings import Limits, byte_size
from streammix.stages.fields import Fields
from streammix.storage.faults import MissingError
from streammix.storage.files import File, redact
from streammix.storage.listing import relative_names
from streammix.storage.store import Store, concurrently

_MOST_FIELDS = 1000  # names with a dot before their number make every field a new one
_LARGE_SAMPLE = byte_size("buffer", DEFAULT_BUFFER) // 2
_PICKLED = {"pkl", "pickle", "pyd", "pth"}
# "take 2.0.mp3" and "v1.2 final.png" have the fields "0.mp3" and "2 final.png", unlike "a.left.png".
_ACCIDENT = re.compile(r"(\d|[^.]*\s).*\.")
_NUMBERED = re.compile(r"(\d{1,9})\.([^.\s]+)")


class _Tally:
    """What was seen in one shard, or in all."""

    def __init__(self) -> None:
        self.samples = 0
        self.fields: Counter[str] = Counter()
        self.bytes: Counter[str] = Counter()
        self.hub_files: Counter[str] = Counter()  # by column, the rows that hold one
        self.findings = Findings()

    def add_field(self, field: str, samples: int, amount: int) -> None:
        if field in self.fields or len(self.fields) < _MOST_FIELDS:
            self.fields[field] += samples
            self.bytes[field] += amount

    def merge(self, other: "_Tally") -> None:
        self.samples += other.samples
        self.hub_files += other.hub_files
        self.findings.merge(other.findings)
        for field, samples in other.fields.items():
            self.add_field(field, samples, other.bytes[field])


def inspect_source(source: Mapping[str, Any], decode: bool, threads: int) -> Report:
    """`source` holds the arguments of Shards, and its `joins`."""
    required = Fields.of(source["fields"], "fields") if "fields" in source else None
    shards, total = ShardSet.of(source), _Tally()
    (folder, names), stored = relative_names(shards.files), sum(file.size for file in shards.files)
    decoding = shards.access.limits if decode else None
    with Store(shards.access) as store, progress_bar("Checking", stored) as advance:
        joins = [Pairing.of(shards, join) for join in source.get("joins", ())]

        def inspect(shard: int) -> _Tally:
            tally, keys = _Tally(), [list[Any]() for _ in joins]

            def look_at(sample: Sample) -> None:
                _inspect_sample(sample, names[shard], required, decoding, tally, shards.format.has_rows)
                for join, found in zip(joins, keys, strict=True) if FLAW not in sample else ():
                    found.append(sample.get(join.sidecars.own_key))

            _inspect(store, shards.format, advance, shards.files[shard], names[shard], tally, look_at)
            for join, found in zip(joins, keys, strict=True):
                join.inspect(shard, names[shard], found, decoding, tally.findings)
            return tally

        tallies = concurrently(inspect, range(len(names)), threads)
        for tally in tallies:
            total.merge(tally)
        _compare_with_index(store, shards, tallies, total.findings)
    if not total.samples and not total.findings.counts.keys() & {"damage", "unreadable"}:
        total.findings.add("no-samples", folder)
    # Alternatives that were asked for by name, as in "jpg;png", are uneven on purpose.
    expected = {name.lower() for choice in required.choices for name in choice} if required else set()
    for field, samples in total.fields.most_common():
        if samples < total.samples and field not in expected:
            kind = "numbered-fields" if _NUMBERED.fullmatch(field) else "uneven-fields"
            total.findings.add(kind, f"{field} is in {samples:,} of {total.samples:,} samples")
        elif 0 < total.hub_files[field] < samples:
            total.findings.add("absent-files", f"{field} has a file in {total.hub_files[field]:,} of {samples:,} rows")
    for join in joins:
        join.report_uneven_fields(total.findings)
    if source.get("index"):  # it is counted, as the fix asks
        del total.findings.counts["nested-tar"]
    return {
        "shards": len(names),
        "bytes": stored,
        "samples": total.samples,
        "fields": {field: {"samples": n, "bytes": total.bytes[field]} for field, n in total.fields.most_common()},
        "findings": total.findings.report(),
    }


def _inspect(
    store: Store,
    format: ShardFormat,
    advance: Advance,
    file: File,
    name: str,
    tally: _Tally,
    look_at: Callable[[Sample], None],
) -> None:
    findings = tally.findings
    try:
        for found in format.inspect(store, file, advance, lambda kind, text: findings.add(kind, name + text)):
            for problem in found.problems():
                findings.add("damage", f"{name}{problem.removeprefix(file.shown)}.")
            for sample in found.samples():
                look_at(sample)
    except (ShardError, MissingError) as error:  # an outage ends the check instead: it says nothing of the shard
        findings.add("unreadable", str(error).replace(file.shown, name, 1))
    if not tally.samples and not findings.counts.keys() & {"damage", "unreadable"}:
        findings.add("empty-shard", name)
    if pickled := [field for field in tally.fields if extension(field.removesuffix(".gz")) in _PICKLED]:
        findings.add("pickle", f"{name}: {pickled[0]}")


def _inspect_sample(
    sample: Sample, shard: str, required: Fields | None, decoding: Limits | None, tally: _Tally, is_row: bool
) -> None:
    """`decoding` holds the limits under which the fields are decoded, if they are."""
    key, fields, add = sample["__key__"], payloads(sample), tally.findings.add
    tally.samples += 1
    if FLAW in sample:
        return add("missing-field", f"{key} {sample[FLAW]}.")
    for field in () if is_row else _torn_names(key, fields):
        add("dotted-name", f"{shard}: {key}.{field} is read as field {field!r} of sample {key!r}")
    for field, data in fields.items():
        tally.add_field(field, 1, len(data))
        if is_hub_file(sample[field]):
            tally.hub_files[field] += 1
        if decoding and (why := why_undecodable(field, data, decoding)):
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


def _compare_with_index(store: Store, shards: ShardSet, tallies: list[_Tally], findings: Findings) -> None:
    try:
        index_builder = shards.index_builder(store)
    except ShardError as error:
        findings.add("bad-index", str(error))
        return
    listed, shown = index_builder.manifest or {}, redact(index_builder.published.url)
    for name, entry, tally in zip(relative_names(shards.files)[1], index_builder.entries, tallies, strict=True):
        if name not in listed:
            continue
        if entry is None or entry.table != listed[name].table:
            findings.add("stale-index", name)
        elif tally.samples != entry.samples and not tally.findings.counts["unreadable"]:
            findings.add("bad-index", f"{name} has {tally.samples:,} samples, but {shown} lists {entry.samples:,}")
        elif not index_builder.published.holds_table(store, entry):
            findings.add("bad-index", f"the table of {name} in {shown} is missing or damaged")
