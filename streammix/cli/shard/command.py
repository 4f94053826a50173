"""`streammix shard`: write sound, indexed shards from files, JSON Lines, Parquet or other tars."""

import re
from enum import StrEnum
from typing import Annotated

import typer

from streammix.cli.arguments import AsJson, StorageOptions, storage_options_of
from streammix.cli.output import Report, finish, listing, many, say, size
from streammix.cli.shard.kinds import Input, KeyEnd
from streammix.errors import ConfigError
from streammix.settings import byte_size


class Dots(StrEnum):
    KEY = "key"
    FIELD = "field"


_OPTIONS = {
    Input.FILES: ("--label", "--classes", "--seed", "--shuffle", "--dots", "--key folder"),
    Input.JSONL: ("--field", "--key", "--key folder"),
    Input.PARQUET: ("--field", "--key", "--key folder"),
    Input.TARS: ("--dots", "--key folder"),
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
    key: Annotated[
        str | None,
        typer.Option(
            metavar="COLUMN",
            help="Rows: the column with the key. Files and tars: 'folder' makes each folder one sample.",
        ),
    ] = None,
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
    from streammix.cli.shard import importing, rows
    from streammix.cli.shard.inputs import find_inputs, kind_of
    from streammix.cli.shard.shrinking import shrunk
    from streammix.cli.shard.writing import Destination
    from streammix.storage.options import check_storage_options
    from streammix.storage.store import Access, Store

    most_bytes = byte_size("--shard-size", shard_size)
    if not re.fullmatch(r"(\w[\w.-]*)?", prefix):
        raise ConfigError(f"--prefix takes letters, digits, '_', '.' and '-', but got {prefix!r}.")
    if seed is not None and shuffle is False:
        raise ConfigError("--seed has no effect under --no-shuffle. Leave one of them out.")
    if key == "folder" and dots:
        raise ConfigError("--dots has no effect under --key folder. Leave one of them out.")
    access = Access.of(storage_options_of(storage_option))
    check_storage_options([*inputs, out], access.options)
    with Store(access) as store:
        destination = Destination(store, out, prefix, overwrite)
        destination.refuse_as_input(inputs)
        is_kind_given = kind is not None
        kind = kind or kind_of(inputs, destination.folder, store)
        # --no-shuffle fits all, since rows and tars keep their order.
        given: dict[str, object] = {
            "--label": label or None,
            "--classes": classes,
            "--seed": seed,
            "--shuffle": shuffle or None,
            "--field": field or None,
            "--key folder" if key == "folder" else "--key": key,
            "--dots": dots,
        }
        for option, value in given.items():
            if value is not None and option not in _OPTIONS[kind]:
                raise ConfigError(f"{option} does not apply to {kind}, which INPUT is. Leave it out.")
        if key == "folder":
            key_end = KeyEnd.FOLDER
        elif dots is Dots.FIELD or (dots is None and kind is Input.TARS):
            key_end = KeyEnd.FIRST_DOT
        else:
            key_end = KeyEnd.EXTENSION
        if kind is Input.FILES:
            names = None if classes is None else [name.strip() for name in re.split(r"[,\n]", classes.strip())]
            order = None if shuffle is False else seed or 0
            source = importing.from_files(inputs, destination.folder, key_end, label, names, order, is_kind_given)
        elif kind is Input.TARS:
            tars = find_inputs(inputs, kind, store).files
            destination.refuse_as_input([tar.url.rpartition("/")[0] for tar in tars])
            source = importing.from_tars(tars, store, key_end)
        else:
            reader = rows.json_lines if kind is Input.JSONL else rows.parquet_rows
            source = rows.from_rows(find_inputs(inputs, kind, store), reader, field or [], key)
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
