"""`streammix peek`: look at the first batches."""

from collections import Counter
from contextlib import closing
from itertools import islice
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from streammix.cli.arguments import AsJson, MixWords, StorageOptions, storage_options_of
from streammix.cli.output import Report, figure, finish, first_few, listing, many, say, size, table

if TYPE_CHECKING:
    from streammix.runtime.stats import Origin

_KEYS_SHOWN = 3
_LONGEST_PREVIEW = 60


def peek(
    words: MixWords,
    batches: Annotated[int, typer.Option(min=1, max=10_000, help="How many batches to show.")] = 3,
    step: Annotated[int | None, typer.Option(min=0, max=10**9, help="The step to begin at. [default: 0]")] = None,
    ranks: Annotated[int | None, typer.Option(min=1, help="The run's world size. [default: 1]")] = None,
    rank: Annotated[int, typer.Option(min=0, help="Whose batches to show.")] = 0,
    workers: Annotated[int | None, typer.Option(min=0, max=1024, help="The run's num_workers. [default: 0]")] = None,
    state: Annotated[
        list[Path] | None,
        typer.Option(metavar="STATE.json", help="Go on from it, with its step, ranks and workers. Repeatable."),
    ] = None,
    image: Annotated[Path | None, typer.Option(metavar="OUT.png", help="Draw the first batch there.")] = None,
    documents: Annotated[bool, typer.Option("--documents", help="Name every document of every sample.")] = False,
    storage_option: StorageOptions = None,
    as_json: AsJson = False,
) -> None:
    """Show a run's batches: their composition, keys and fields."""
    from streammix.cli.peek import contact_sheet
    from streammix.cli.peek.replay import RunOptions, batches_from, mix_to_replay, read_states
    from streammix.cli.peek.values import as_stored

    if image:
        contact_sheet.check_path(image)
    run = RunOptions(step, ranks, rank, workers, read_states(state or []))
    mix = mix_to_replay(words, storage_options_of(storage_option))
    report: Report = {"batches": [], "fields": {}, "image": image and str(image)}
    with closing(batches_from(mix, run)) as served:
        for number, batch, origins, in_samples, lengths in islice(served, batches):
            by_source = {name: [origin for origin in origins if origin.source == name] for name in batch}
            if image and not report["batches"]:
                drawn = {name: list(map(as_stored, batch[name], by_source[name])) for name in batch}
                contact_sheet.draw(drawn).save(image)
            parts = {name: _describe(batch[name], by_source[name], lengths[name]) for name in batch}
            report["batches"].append({"step": number, "sources": parts})
            if documents:
                report["batches"][-1]["documents"] = [list(map(_named, in_sample)) for in_sample in in_samples]
            for name, samples in batch.items():
                _count_fields(report["fields"].setdefault(name, {}), samples)
    finish(report, as_json, _show)


def _describe(samples: list[Any], origins: "list[Origin]", length: float) -> Report:
    shards = {origin.url for origin in origins} - {None}
    part: Report = {"count": len(origins), "shards": len(shards), "keys": [str(origin.key) for origin in origins]}
    if samples and isinstance(samples[0], dict) and "__group__" in samples[0]:
        part["group"] = repr(samples[0]["__group__"])
    if length:
        part["length"] = length
    return part


def _named(origin: "Origin") -> Report:
    return {"source": origin.source, "url": origin.url, "key": str(origin.key)}


def _count_fields(fields: dict[str, Report], samples: list[Any]) -> None:
    from streammix.cli.peek.values import described, fields_of, size_in_bytes

    for sample in samples:
        for field, value in fields_of(sample).items():
            if field not in fields:
                fields[field] = {"samples": 0, "bytes": 0, "example": described(field, value, _LONGEST_PREVIEW)}
            fields[field]["samples"] += 1
            fields[field]["bytes"] += size_in_bytes(value)


def _show(report: Report) -> None:
    served: Counter[str] = Counter()
    for batch in report["batches"]:
        counts = {name: source["count"] for name, source in batch["sources"].items()}
        served.update(counts)
        say(f"Step {batch['step']:,}: {sum(counts.values()):,} samples")
        rows = [(name, _summary(part), first_few(part["keys"], _KEYS_SHOWN)) for name, part in batch["sources"].items()]
        table(("source", "samples", "keys"), rows, left=3)
        say()
        if "documents" in batch:
            _show_documents(batch["documents"])
    say(f"Fields, over {listing(served)}")
    fields = [
        (name, field, seen["example"], f"{seen['samples'] / served[name]:.0%}", size(seen["bytes"] / seen["samples"]))
        for name, fields in report["fields"].items()
        for field, seen in fields.items()
    ]
    table(("source", "field", "example", "present", "mean size"), fields, left=3)
    if report["image"]:
        say()
        say(f"Drew step {report['batches'][0]['step']:,} in {report['image']}.")


def _show_documents(samples: list[list[Report]]) -> None:
    rows = [
        (str(place), document["source"], document["key"], document["url"] or "")
        for place, documents in enumerate(samples)
        for document in documents
    ]
    table(("sample", "source", "document", "shard"), rows, left=4)
    say()


def _summary(part: Report) -> str:
    text = f"{part['count']:,}"
    if part["shards"]:
        text += f" from {many(part['shards'], 'shard')}"
    if "length" in part:
        text += f", length {figure(part['length'])}"
    if "group" in part:
        text += f", group {part['group']}"
    return text
