"""The `streammix` command. Each command imports what it needs when it runs, so that `--help` is quick."""

import io
import sys
from collections.abc import Sequence

import typer

from streammix.cli import index, serve
from streammix.cli.bench import command as bench
from streammix.cli.check import command as check
from streammix.cli.peek import command as peek
from streammix.cli.plan import command as plan
from streammix.cli.shard import command as shard
from streammix.errors import StreamMixError
from streammix.storage.files import printable, redact

app = typer.Typer(
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
    context_settings={"help_option_names": ["-h", "--help"]},
)


@app.callback()
def _about() -> None:
    """Write, check and index shards; inspect, measure and serve their mixes."""


for _command in (shard.shard, check.check, index.index, plan.plan, peek.peek, bench.bench, serve.serve):
    app.command()(_command)


def main(arguments: Sequence[str] | None = None) -> None:
    """Exits with 0 if all is well, 1 on trouble, 2 on wrong usage and 130 when interrupted."""
    if isinstance(sys.stdout, io.TextIOWrapper):  # keys and captions may hold what its encoding lacks
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        app(arguments, prog_name="streammix")
    except (StreamMixError, OSError) as error:
        print(f"streammix: {printable(redact(str(error)))}", file=sys.stderr)
        sys.exit(1)
