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
        cells = []
        for column, cell in enumerate(line):
            gap = " " * (widths[column] - cell_len(cell))
            cells.append(cell + gap if column < left else gap + cell)
        print("  " + "  ".join(cells).rstrip())


def size(amount: float) -> str:
    for unit in ("B", "kB", "MB", "GB", "TB", "PB"):
        if amount < 999.5 or unit == "PB":
            break
        amount /= 1000
    return f"{figure(amount)} {unit}"


def figure(amount: float) -> str:
    """A whole number from 100 up, and three significant digits below."""
    if amount >= 100:
        return f"{amount:,.0f}"
    return f"{amount:.3g}"


def many(count: int, noun: str) -> str:
    if count == 1:
        return f"1 {noun}"
    return f"{count:,} {noun}s"


def listing(counts: Mapping[str, int], most: int = 12) -> str:
    text = ", ".join(f"{name} ({count:,})" for name, count in list(counts.items())[:most])
    if len(counts) > most:
        text += f" and {len(counts) - most:,} more"
    return text


def first_few(items: Sequence[str], most: int, rest: str = "...") -> str:
    if len(items) > most:
        items = [*items[:most], rest]
    return ", ".join(items)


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
