"""`streammix index`: count the samples once, and publish where they lie."""

import sys
from typing import TYPE_CHECKING, Annotated

import typer

from streammix.cli.arguments import AsJson, StorageOptions, UrlWords, storage_options_of
from streammix.cli.output import Report, finish, many, say
from streammix.errors import ConfigError
from streammix.storage.files import is_http, redact

if TYPE_CHECKING:
    from streammix.catalog.shardset import ShardSet

_PROBLEMS_SHOWN = 10


def index(
    words: UrlWords,
    to: Annotated[str | None, typer.Option(help="The index's folder. By default it lies beside the shards.")] = None,
    rank: Annotated[int, typer.Option(envvar="RANK", min=0, help="Set by torchrun.")] = 0,
    world_size: Annotated[int, typer.Option(envvar="WORLD_SIZE", min=1, help="Set by torchrun.")] = 1,
    storage_option: StorageOptions = None,
    as_json: AsJson = False,
) -> None:
    """Build and publish the index of some shards.

    Run again, it goes on where it stopped and scans only new or changed shards. Under torchrun, the ranks share the
    work.
    """
    from streammix.cli.shard_sources import ShardSource, read_stored_sources

    if rank >= world_size:
        raise ConfigError(f"The rank must be below the world size, but they are {rank} and {world_size}.")
    if to == "":
        raise ConfigError("--to is empty. Name the index's folder, or leave --to out.")
    stored = read_stored_sources(words, storage_options_of(storage_option), index=to, with_joins=False)
    sources = {name: source for name, source in stored.items() if isinstance(source, ShardSource)}
    for name in stored:
        if name not in sources:
            print(f"{name} needs no index: token files are counted from their sizes.", file=sys.stderr)
    if to and len(sources) > 1:
        raise ConfigError(f"--to names one index, but there are {len(sources)} sources. Index them one at a time.")
    done = {name: _publish(source.shards, rank, world_size) for name, source in sources.items()}
    report = {"rank": rank, "world_size": world_size, "sources": done}
    finish(report, as_json, _show, failed=any(source["problems"] for source in done.values()))


def _publish(shards: "ShardSet", rank: int, world_size: int) -> Report:
    from streammix.storage.listing import relative_names
    from streammix.storage.store import Store

    with Store(shards.access) as store:
        folder = str(shards.location or relative_names(shards.files)[0])
        if is_http(folder) or folder.endswith(":/"):
            raise ConfigError(
                f"An index cannot be written to {redact(folder)}. Name a folder on a disk or in a bucket with --to, "
                "and give the same to Shards as index=."
            )
        index_builder = shards.index_builder(store)
        scanned, complete = index_builder.publish(rank, world_size)
    entries = []
    samples = None
    if complete:
        entries = [entry for entry in index_builder.entries if entry]
        samples = sum(entry.samples for entry in entries)
    return {
        "index": redact(index_builder.published.url),
        "shards": len(shards.files),
        "scanned": scanned,
        "complete": complete,
        "samples": samples,
        "problems": [f"{entry.name}{entry.problem}." for entry in entries if entry.damaged],
    }


def _show(report: Report) -> None:
    from streammix.catalog.index_builder import BESIDE_SHARDS

    who = f"Rank {report['rank']} scanned" if report["world_size"] > 1 else "Scanned"
    for name, source in report["sources"].items():
        work = f"{name}: {who} {source['scanned']:,} of {many(source['shards'], 'shard')}."
        if not source["complete"]:
            say(f"{work} The last rank to finish completes the index.")
            continue
        say(f"{work} The index of {many(source['samples'], 'sample')} is in {source['index']}.")
        if not source["index"].endswith(BESIDE_SHARDS):
            say("  Shards finds it there if it is given that place as index=.")
        for problem in source["problems"][:_PROBLEMS_SHOWN]:
            say(f"  error: {problem}")
        if source["problems"]:
            damaged = many(len(source["problems"]), "shard")
            say(f"  The index leaves out what is damaged in {damaged}. `streammix check` lists all of it.")
