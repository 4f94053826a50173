"""Print reports. They go to standard output, progress to standard error, and users' text stays text."""

import json
import sys
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

import typer

from streammix.storage.files import printable

Report = dict[str, Any]


def finish(report: Report, as_json: bool, show: Callable[[Report], None], failed: bool = False) -> None:
    if as_json:
        print(json.dumps({"format": 1} | report, indent=2))
    else:
        show(report)
    if failed:
        raise typer.Exit(1)


def say(text: str = "") -> None:
    print(printable(text))


def table(head: Sequence[str], rows: Iterable[Sequence[object]], left: int = 1) -> None:
    """The first `left` columns are text, the others figures. No cell is cut or wrapped, so keys can be copied."""
    from rich.cells import cell_len

    lines = [[printable(str(cell)) for cell in row] for row in (head, *rows)]
    widths = [max(map(cell_len, column)) for column in zip(*lines, strict=True)]
    for line in lines:
        gaps = [" " * (width - cell_len(cell)) for cell, width in zip(line, widths, strict=True)]
        cells = [cell + gaps[place] if place < left else gaps[place] + cell for place, cell in enumerate(line)]
        print("  " + "  ".join(cells).rstrip())


def size(amount: float) -> str:
    for unit in ("B", "kB", "MB", "GB", "TB", "PB"):
        if amount < 999.5 or unit == "PB":
            break
        amount /= 1000
    return f"{figure(amount)} {unit}"


def figure(amount: float) -> str:
    return f"{amount:,.0f}" if amount >= 100 else f"{amount:.3g}"


def many(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'s' * (count != 1)}"


def listing(counts: Mapping[str, int], most: int = 12) -> str:
    shown = [f"{name} ({count:,})" for name, count in list(counts.items())[:most]]
    return ", ".join(shown) + (f" and {len(counts) - most:,} more" if len(counts) > most else "")


@contextmanager
def status(what: str) -> Iterator[None]:
    """A spinner, for work of unknown length. It must not be open while workers fork."""
    if not sys.stderr.isatty():
        yield
        return
    from rich.console import Console
    from rich.text import Text

    with Console(stderr=True).status(Text(printable(what))):
        yield
