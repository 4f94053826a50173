"""What every kind of INPUT is turned into before it is written."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field

Advance = Callable[[int], None]  # is told of the input's bytes as they are read
Samples = Iterator[tuple[str, dict[str, bytes]]]  # each key with its fields


@dataclass
class Imported:
    read: Callable[[Advance], Samples]
    size: int  # of the input, which `read` advances through
    classes: dict[str, int] = field(default_factory=dict)
    skipped: list[str] = field(default_factory=list)  # reading may add to these two
    warnings: list[str] = field(default_factory=list)
