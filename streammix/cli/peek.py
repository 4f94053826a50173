"""`streammix peek`: look at the first batches."""

from collections import Counter
from contextlib import closing
from itertools import islice
from pathlib import Path
from typing import Annotated, Any

import typer

from streammix.cli.common.arguments import ALONE, AsJson, MixWords, StorageOptions, open_mix, storage_options_of
from streammix.cli.common.output import Report, finish, listing, many, say, size, status, table

_KEYS_SHOWN = 3
_LONGEST_PREVIEW = 60


def peek(
    words: MixWords,
    batches: Annotated[int, typer.Option(min=1, max=10_000, help="How many batches to show.")] = 3,
    step: Annotated[int, typer.Option(min=0, max=10**9, help="The step to begin at, to see a schedule.")] = 0,
    image: Annotated[Path | None, typer.Option(metavar="OUT.png", help="Draw the first batch there.")] = None,
    storage_option: StorageOptions = None,
    as_json: AsJson = False,
) -> None:
    """Show the first batches' composition, keys and fields."""
    from streammix.cli.peeking import contact_sheet
    from streammix.mix import supply_of
    from streammix.plan.blueprint import Topology
    from streammix.run.run import Run

    if image:
        contact_sheet.check_path(image)
    # Epochs of one step need no count of a large source, and let the stream begin at any step.
    options = storage_options_of(storage_option)
    mix = open_mix(words, storage_options=options, steps_per_epoch=1, by_source=True, collate_fn=list, **ALONE)
    report: Report = {"batches": [], "fields": {}, "image": image and str(image)}
    parcels = Run(supply_of(mix), supply_of(mix).blueprint.start(Topology(), step), Topology()).batches()
    with closing(parcels), status("Reading"):
        for number, parcel in enumerate(islice(parcels, batches), step):
            batch: dict[str, list[dict[str, Any]]] = parcel.batch
            if image and number == step:
                contact_sheet.draw(batch).save(image)
            report["batches"].append(_describe(number, batch))
            for name, samples in batch.items():
                _count_fields(report["fields"].setdefault(name, {}), samples)
    finish(report, as_json, _show)


def _describe(step: int, batch: dict[str, list[dict[str, Any]]]) -> Report:
    sources = {
        name: {
            "count": len(samples),
            "shards": len({sample["__url__"] for sample in samples}),
            "keys": [sample["__key__"] for sample in samples],
        }
        for name, samples in batch.items()
    }
    return {"step": step, "sources": sources}


def _count_fields(fields: dict[str, Report], samples: list[dict[str, Any]]) -> None:
    from streammix.cli.common.fields import payloads, preview

    for sample in samples:
        for field, data in payloads(sample).items():
            if field not in fields:
                fields[field] = {"samples": 0, "bytes": 0, "example": preview(field, data, _LONGEST_PREVIEW)}
            fields[field]["samples"] += 1
            fields[field]["bytes"] += len(data)


def _show(report: Report) -> None:
    served: Counter[str] = Counter()
    for batch in report["batches"]:
        counts = {name: source["count"] for name, source in batch["sources"].items()}
        served.update(counts)
        say(f"Step {batch['step']:,}: {sum(counts.values()):,} samples")
        rows = [
            (name, f"{source['count']:,} from {many(source['shards'], 'shard')}", _first(source["keys"]))
            for name, source in batch["sources"].items()
        ]
        table(("source", "samples", "keys"), rows, left=3)
        say()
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


def _first(keys: list[str]) -> str:
    return ", ".join(keys[:_KEYS_SHOWN]) + ", ..." * (len(keys) > _KEYS_SHOWN)
