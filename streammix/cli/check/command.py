"""`streammix check`: read everything, and report each problem with its fix."""

from typing import Annotated

import typer

from streammix.cli.arguments import AsJson, StorageOptions, UrlWords, read_sources, storage_options_of
from streammix.cli.output import Report, finish, many, say, size, table

_FIELDS_SHOWN = 20
_EXAMPLES_SHOWN = 5


def check(
    words: UrlWords,
    fields: Annotated[str | None, typer.Option(help="The fields that every sample needs: 'jpg;png cls'.")] = None,
    decode: Annotated[bool, typer.Option(help="Try to decode images, text, labels and JSON.")] = True,
    strict: Annotated[bool, typer.Option("--strict", help="Fail on warnings too.")] = False,
    threads: Annotated[int, typer.Option(min=1, max=256, help="How many shards to read at once.")] = 8,
    storage_option: StorageOptions = None,
    as_json: AsJson = False,
) -> None:
    """Read every shard, and report each problem with its fix."""
    from streammix.cli.check.inspection import inspect_source

    sources = read_sources(words, storage_options_of(storage_option))
    wanted = {} if fields is None else {"fields": fields}
    checked = {name: inspect_source(source | wanted, decode, threads) for name, source in sources.items()}
    found = [finding for source in checked.values() for finding in source["findings"]]
    errors, warnings = (sum(one["count"] for one in found if one["level"] == level) for level in ("error", "warning"))
    report = {"errors": errors, "warnings": warnings, "sources": checked}
    finish(report, as_json, _show, failed=bool(errors or (strict and warnings)))


def _show(report: Report) -> None:
    for name, source in report["sources"].items():
        say(
            f"{name}: {many(source['samples'], 'sample')} in {many(source['shards'], 'shard')}, {size(source['bytes'])}"
        )
        rows = [
            (field, f"{seen['samples']:,}", _share(seen["samples"], source), size(seen["bytes"] / seen["samples"]))
            for field, seen in list(source["fields"].items())[:_FIELDS_SHOWN]
        ]
        if rows:
            table(("field", "samples", "share", "mean size"), rows)
        if len(source["fields"]) > _FIELDS_SHOWN:
            say("  ... and rarer fields, which --json lists")
        for finding in source["findings"]:
            say(f"  {finding['level']}: {finding['title']} ({finding['count']:,})")
            for example in finding["examples"][:_EXAMPLES_SHOWN]:
                say(f"    {example}")
            if finding["count"] > min(_EXAMPLES_SHOWN, len(finding["examples"])):
                say("    ... and more")
            say(f"    fix: {finding['fix']}")
        say()
    clean = not report["errors"] and not report["warnings"]
    say("No problems." if clean else f"{many(report['errors'], 'error')}, {many(report['warnings'], 'warning')}.")


def _share(samples: int, source: Report) -> str:
    """Rounded down, so that only a field that is never missing shows 100%."""
    return f"{samples * 1000 // source['samples'] / 10:g}%"
