"""`streammix check`: read everything, and report each problem with its fix."""

from dataclasses import replace
from typing import Annotated

import typer

from streammix.cli.arguments import AsJson, StorageOptions, UrlWords, storage_options_of
from streammix.cli.output import Report, finish, many, say, size, table
from streammix.errors import ConfigError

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
    from streammix.cli.check.tokens import inspect_tokens
    from streammix.cli.shard_sources import TokenSource, read_stored_sources
    from streammix.fields import Fields

    required = None if fields is None else Fields.of(fields, "fields")
    sources = read_stored_sources(words, storage_options_of(storage_option))
    if required and all(isinstance(source, TokenSource) for source in sources.values()):
        raise ConfigError("--fields is for shards, but these are token files. Leave it out.")
    checked = {}
    for name, source in sources.items():
        if isinstance(source, TokenSource):
            checked[name] = inspect_tokens(source, threads)
        else:
            checked[name] = inspect_source(replace(source, required=required or source.required), decode, threads)
    findings = [finding for source in checked.values() for finding in source["findings"]]
    errors = sum(finding["count"] for finding in findings if finding["level"] == "error")
    warnings = sum(finding["count"] for finding in findings if finding["level"] == "warning")
    report = {"errors": errors, "warnings": warnings, "sources": checked}
    finish(report, as_json, _show, failed=bool(errors or (strict and warnings)))


def _show(report: Report) -> None:
    for name, source in report["sources"].items():
        say(
            f"{name}: {many(source['samples'], 'sample')} in {many(source['shards'], 'shard')}, {size(source['bytes'])}"
        )
        _show_fields(source)
        if "tokens" in source:
            _show_tokens(source["tokens"])
        for finding in source["findings"]:
            _show_finding(finding)
        say()
    if report["errors"] or report["warnings"]:
        say(f"{many(report['errors'], 'error')}, {many(report['warnings'], 'warning')}.")
    else:
        say("No problems.")


def _show_fields(source: Report) -> None:
    rows = [
        (field, f"{seen['samples']:,}", _share(seen["samples"], source), size(seen["bytes"] / seen["samples"]))
        for field, seen in source["fields"].items()
    ]
    if rows:
        table(("field", "samples", "share", "mean size"), rows[:_FIELDS_SHOWN])
    if len(rows) > _FIELDS_SHOWN:
        say("  ... and rarer fields, which --json lists")


def _show_tokens(tokens: Report) -> None:
    text = f"  {many(tokens['count'], 'token')} as {tokens['layout']}; the largest is {tokens['largest']:,}"
    if tokens["separators"] is not None:
        text += f"; {many(tokens['separators'], 'separator')}"
    say(text)


def _show_finding(finding: Report) -> None:
    say(f"  {finding['level']}: {finding['title']} ({finding['count']:,})")
    examples = finding["examples"][:_EXAMPLES_SHOWN]
    for example in examples:
        say(f"    {example}")
    if finding["count"] > len(examples):
        say("    ... and more")
    say(f"    fix: {finding['fix']}")


def _share(samples: int, source: Report) -> str:
    """Rounded down, so that only a field that is never missing shows 100%."""
    return f"{samples * 1000 // source['samples'] / 10:g}%"
