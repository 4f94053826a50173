"""`streammix shard`: write sound, indexed shards from files, JSON Lines, Parquet or other tars."""

import re
from enum import StrEnum
from typing import Annotated

import typer

from streammix.cli.common.arguments import AsJson, StorageOptions, storage_options_of
from streammix.cli.common.output import Report, finish, listing, many, say, size
from streammix.cli.sharding.kinds import Input
from streammix.errors import ConfigError
from streammix.settings import byte_size


class Dots(StrEnum):
    KEY = "key"
    FIELD = "field"


_OPTIONS = {
    Input.FILES: ("--label", "--classes", "--seed", "--shuffle", "--dots"),
    Input.JSONL: ("--field", "--key"),
    Input.PARQUET: ("--field", "--key"),
    Input.TARS: ("--dots",),
}


def shard(
    inputs: Annotated[list[str], typer.Argument(metavar="INPUT", help="A folder of files; JSON Lines; Parquet; tars.")],
    out: Annotated[str, typer.Argument(metavar="OUT", help="A folder, on a disk or in a bucket.")],
    kind: Annotated[Input | None, typer.Option("--from", help="What INPUT is, if its name does not tell.")] = None,
    label: Annotated[bool, typer.Option("--label", help="Files: add a field cls, by sub-folder.")] = False,
    classes: Annotated[str | None, typer.Option(metavar="A,B,...", help="Files: the sub-folders in cls order.")] = None,
    seed: Annotated[int | None, typer.Option(min=0, help="Files: for their random order; 0 if not given.")] = None,
    shuffle: Annotated[bool | None, typer.Option(help="Files: in random order (the default), or by name.")] = None,
    field: Annotated[
        list[str] | None, typer.Option(metavar="FIELD=COLUMN", help="Rows: store a column, such as txt=text.")
    ] = None,
    key: Annotated[str | None, typer.Option(metavar="COLUMN", help="Rows: the column with the key.")] = None,
    dots: Annotated[
        Dots | None,
        typer.Option(help="Whether a.b.png is key a_b (the default for files) or field b.png (for tars)."),
    ] = None,
    max_side: Annotated[
        int | None, typer.Option(min=1, metavar="PIXELS", help="Shrink images whose longer side is over this.")
    ] = None,
    shard_size: Annotated[str, typer.Option(metavar="SIZE", help="The most bytes in a shard.")] = "256MB",
    shard_samples: Annotated[int, typer.Option(min=1, help="The most samples in a shard.")] = 100_000,
    prefix: Annotated[str, typer.Option(help="Put before each shard's number, such as train-.")] = "",
    overwrite: Annotated[bool, typer.Option("--overwrite", help="Replace the shards of an earlier run.")] = False,
    storage_option: StorageOptions = None,
    as_json: AsJson = False,
) -> None:
    """Write indexed shards from files, JSON Lines, Parquet or unsorted tars."""
    from streammix.cli.sharding import importing, rows
    from streammix.cli.sharding.inputs import kind_of, row_files
    from streammix.cli.sharding.shrinking import shrunk
    from streammix.cli.sharding.writing import Destination
    from streammix.storage.listing import warn_of_idle_options
    from streammix.storage.store import Access, Store

    most_bytes = byte_size("--shard-size", shard_size)
    if not re.fullmatch(r"(\w[\w.-]*)?", prefix):
        raise ConfigError(f"--prefix takes letters, digits, '_', '.' and '-', but got {prefix!r}.")
    if seed is not None and shuffle is False:
        raise ConfigError("--seed has no effect under --no-shuffle. Leave one of them out.")
    access = Access.of(storage_options_of(storage_option))
    warn_of_idle_options([*inputs, out], access)
    with Store(access) as store:
        destination = Destination(store, out, prefix, overwrite)
        kind = kind or kind_of(inputs, destination.folder, store)
        # --no-shuffle fits all, since rows and tars keep their order.
        given = {"--label": label or None, "--classes": classes, "--seed": seed, "--shuffle": shuffle or None}
        for option, value in (given | {"--field": field or None, "--key": key, "--dots": dots}).items():
            if value is not None and option not in _OPTIONS[kind]:
                raise ConfigError(f"{option} does not apply to {kind}, which INPUT is. Leave it out.")
        if kind is Input.FILES:
            names = None if classes is None else [name.strip() for name in re.split(r"[,\n]", classes.strip())]
            order = None if shuffle is False else seed or 0
            source = importing.from_files(inputs, destination.folder, dots is Dots.FIELD, label, names, order)
        elif kind is Input.TARS:
            source = importing.from_tars(inputs, store, dots is not Dots.KEY)
        else:
            reader = rows.json_lines if kind is Input.JSONL else rows.parquet_rows
            source = rows.from_rows(row_files(inputs, kind, destination.folder, store), reader, field or [], key)
        report = destination.write(shrunk(source, max_side) if max_side else source, most_bytes, shard_samples)
    finish(report, as_json, _show)


def _show(report: Report) -> None:
    say(
        f"Wrote {many(report['samples'], 'sample')} in {many(report['shards'], 'shard')} ({size(report['bytes'])}), "
        f"with an index: {report['urls']}"
    )
    say(f"Fields: {listing(report['fields'])}")
    if labels := [f"{name} = {number}" for name, number in report["classes"].items()]:
        say(f"Classes: {', '.join(labels[:50])}{', ... (--json lists all)' * (len(labels) > 50)}")
    if skipped := report["skipped"]:
        say(f"Left out {many(len(skipped), 'file')} (hidden, or without an extension), such as {skipped[0]}.")
    for warning in report["warnings"]:
        say(f"warning: {warning}")
