"""`streammix shard`: write sound, indexed shards from files, JSON Lines, Parquet or other tars."""

import re
from typing import TYPE_CHECKING, Annotated

import typer

from streammix.cli.arguments import AsJson, StorageOptions, storage_options_of
from streammix.cli.output import Report, finish, first_few, listing, many, say, size
from streammix.cli.shard.imported import Imported
from streammix.cli.shard.kinds import Dots, Input
from streammix.cli.shard.options import ImportOptions
from streammix.errors import ConfigError
from streammix.settings import byte_size

if TYPE_CHECKING:
    from streammix.cli.shard.writing import Destination
    from streammix.storage.store import Store

_CLASSES_SHOWN = 50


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
    from streammix.cli.shard.shrinking import shrunk
    from streammix.cli.shard.writing import Destination
    from streammix.storage.options import check_storage_options
    from streammix.storage.store import Access, Store

    most_bytes = byte_size("--shard-size", shard_size)
    if not re.fullmatch(r"(\w[\w.-]*)?", prefix):
        raise ConfigError(f"--prefix takes letters, digits, '_', '.' and '-', but got {prefix!r}.")
    options = ImportOptions(
        kind=kind, label=label, classes=classes, seed=seed, shuffle=shuffle, fields=field or [], key=key, dots=dots
    )
    access = Access.of(storage_options_of(storage_option))
    check_storage_options([*inputs, out], access.options)
    with Store(access) as store:
        destination = Destination(store, out, prefix, overwrite)
        destination.refuse_as_input(inputs)
        imported = _import(inputs, options, destination, store)
        if max_side:
            imported = shrunk(imported, max_side)
        report = destination.write(imported, most_bytes, shard_samples)
    finish(report, as_json, _show)


def _import(inputs: list[str], options: ImportOptions, destination: "Destination", store: "Store") -> Imported:
    from streammix.cli.shard.files import from_files
    from streammix.cli.shard.inputs import find_inputs, kind_of
    from streammix.cli.shard.rows import from_rows, json_lines, parquet_rows
    from streammix.cli.shard.tars import from_tars

    kind = options.kind or kind_of(inputs, destination.folder, store)
    options.check_they_apply_to(kind)
    if kind is Input.FILES:
        return from_files(inputs, destination.folder, options)
    found = find_inputs(inputs, kind, store)
    if kind is Input.TARS:
        destination.refuse_as_input([tar.url.rpartition("/")[0] for tar in found.files])
        return from_tars(found.files, store, options.key_end(kind))
    reader = json_lines if kind is Input.JSONL else parquet_rows
    return from_rows(found, reader, options.fields, options.key)


def _show(report: Report) -> None:
    say(
        f"Wrote {many(report['samples'], 'sample')} in {many(report['shards'], 'shard')} ({size(report['bytes'])}), "
        f"with an index: {report['urls']}"
    )
    say(f"Fields: {listing(report['fields'])}")
    labels = [f"{name} = {number}" for name, number in report["classes"].items()]
    if labels:
        say(f"Classes: {first_few(labels, _CLASSES_SHOWN, '... (--json lists all)')}")
    skipped = report["skipped"]
    if skipped:
        say(f"Left out {many(len(skipped), 'file')} (hidden, or without an extension), such as {skipped[0]}.")
    for warning in report["warnings"]:
        say(f"warning: {warning}")
