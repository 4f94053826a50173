"""The `streammix` command. Each command imports what it needs when it runs, so that `--help` is quick."""

import io
import sys
from collections.abc import Sequence

import typer

from streammix.cli.bench.command import bench as _bench
from streammix.cli.check.command import check as _check
from streammix.cli.index import index as _index
from streammix.cli.peek.command import peek as _peek
from streammix.cli.plan.command import plan as _plan
from streammix.cli.serve import serve as _serve
from streammix.cli.shard.command import shard as _shard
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


# Under their own names they would hide the modules that they come from.
for _command in (_shard, _check, _index, _plan, _peek, _bench, _serve):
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
