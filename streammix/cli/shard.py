"""`streammix shard`: write sound, indexed shards from files, JSON Lines or other tars."""

import re
from enum import StrEnum
from typing import Annotated

import typer

from streammix.cli.common.arguments import AsJson, StorageOptions, storage_options_of
from streammix.cli.common.output import Report, finish, listing, many, say, size
from streammix.errors import ConfigError
from streammix.settings import byte_size


class Input(StrEnum):
    FILES = "files"
    JSONL = "jsonl"
    TARS = "tars"


class Dots(StrEnum):
    KEY = "key"
    FIELD = "field"


def shard(
    inputs: Annotated[list[str], typer.Argument(metavar="INPUT", help="A folder of files, JSON Lines files, or tars.")],
    out: Annotated[str, typer.Argument(metavar="OUT", help="A folder, on a disk or in a bucket.")],
    kind: Annotated[Input | None, typer.Option("--from", help="What INPUT is, if its name does not tell.")] = None,
    label: Annotated[bool, typer.Option("--label", help="Files: add a field cls, by sub-folder.")] = False,
    classes: Annotated[str | None, typer.Option(metavar="A,B,...", help="Files: the sub-folders in cls order.")] = None,
    seed: Annotated[int, typer.Option(min=0, help="Files: for the order in which they are written.")] = 0,
    shuffle: Annotated[bool, typer.Option(help="Files: write them in random order, not by name.")] = True,
    field: Annotated[
        list[str] | None, typer.Option(metavar="FIELD=COLUMN", help="JSON Lines: store a column, such as txt=text.")
    ] = None,
    key: Annotated[str | None, typer.Option(metavar="COLUMN", help="JSON Lines: the column with the key.")] = None,
    dots: Annotated[
        Dots | None,
        typer.Option(help="Whether a.b.png is key a_b (the default for files) or field b.png (for tars)."),
    ] = None,
    shard_size: Annotated[str, typer.Option(metavar="SIZE", help="The most bytes in a shard.")] = "256MB",
    shard_samples: Annotated[int, typer.Option(min=1, help="The most samples in a shard.")] = 100_000,
    prefix: Annotated[str, typer.Option(help="Put before each shard's number, such as train-.")] = "",
    overwrite: Annotated[bool, typer.Option("--overwrite", help="Replace the shards of an earlier run.")] = False,
    storage_option: StorageOptions = None,
    as_json: AsJson = False,
) -> None:
    """Write indexed shards from files, JSON Lines or unsorted tars."""
    from streammix.cli.sharding import importing
    from streammix.cli.sharding.writing import Destination
    from streammix.storage.store import Access, Store

    most_bytes = byte_size("--shard-size", shard_size)
    if not re.fullmatch(r"(\w[\w.-]*)?", prefix):
        raise ConfigError(f"--prefix takes letters, digits, '_', '.' and '-', but got {prefix!r}.")
    with Store(Access.of(storage_options_of(storage_option))) as store:
        destination = Destination(store, out, prefix, overwrite)
        kind = kind or Input(importing.kind_of(inputs))
        given = {"--label": label, "--classes": classes, "--field": field, "--key": key, "--dots": dots}
        fitting = {"files": ("--label", "--classes", "--dots"), "jsonl": ("--field", "--key"), "tars": ("--dots",)}
        if misplaced := [option for option, value in given.items() if value and option not in fitting[kind]]:
            raise ConfigError(f"{misplaced[0]} does not apply to {kind}, which INPUT is. Leave it out, or set --from.")
        if kind is Input.FILES:
            names = None if classes is None else [name.strip() for name in re.split(r"[,\n]", classes.strip())]
            order = seed if shuffle else None
            source = importing.from_files(inputs, destination.folder, dots is Dots.FIELD, label, names, order)
        elif kind is Input.JSONL:
            source = importing.from_json_lines(inputs, store, field or [], key)
        else:
            source = importing.from_tars(inputs, store, dots is not Dots.KEY)
        report = destination.write(source, most_bytes, shard_samples)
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
