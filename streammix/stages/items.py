"""What passes from operator to operator. Each item knows its place, so the cursor is that of the last one consumed."""

from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Protocol

import msgspec

from streammix.errors import StreamMixError
from streammix.hashing import derive
from streammix.order.work import Window
from streammix.randomness import Snapshot
from streammix.readers.reader import Part


class Gap(NamedTuple):
    """Takes a value's place and passes all operators untouched, so that it counts only once it is consumed."""

    error: StreamMixError | None = None  # without one, a stage rejected the sample
    skip: str = ""  # what to log instead of raising the error


REJECTED = Gap()
ENTERED = Gap()  # the start of a window


class Item(msgspec.Struct, gc=False):
    value: Any
    window: Window
    number: int  # of its raw sample, among those that are left of the window
    url: str | None = None
    key: Any = None
    tag: Any = None  # tells the sample from all others of its source, where its url and key do not
    path: tuple[int, ...] = ()  # which output of the sample it is, for each flat_map
    tokens: int = 0  # of a document that goes on after this row
    draws: int | Snapshot | None = None  # a seed or state of the global generators, unless the batch's apply
    length: float = 0  # its tokens, or what sort_by measured
    part: Part | None = None  # of a long sample that several lanes share

    def seed(self, source_seed: int) -> int:
        """By its place in the window, which holds through resumes and new deals."""
        work = self.window.work
        if self.part:  # each lane that shares it must make the same outputs
            return derive(source_seed, "part", work.pass_number, ascii(self.key), *self.path)
        return derive(
            source_seed, "document", work.pass_number, work.start, work.first + self.number * work.step, *self.path
        )

    def identity(self, folder: str) -> str:
        """The same however the source is dealt, and wherever its `folder` lies."""
        return ascii((((self.url or "").removeprefix(folder), self.key) if self.tag is None else self.tag, self.path))


class Picked(NamedTuple):
    """One source's part of a batch."""

    samples: list[Any]
    urls: list[str | None]
    keys: list[Any]
    repeats: int = 0  # under until="once", how many of the last ones are of a later pass

    @classmethod
    def of(cls, items: list[Item]) -> "Picked":
        return cls([item.value for item in items], [item.url for item in items], [item.key for item in items])


class Operator(Protocol):
    def take(self, most: int) -> list[Item] | None:
        """Up to `most` values, with any gaps among them; none follows the last that was asked for. None at the end."""


@dataclass
class Context:
    """What the operators of one source in one lane share."""

    seed: int = 0
    rng_seed: int = 0
    folder: str = ""
    skips: bool = False
    draws: bool = False  # some stage may use the global generators
    pooled: bool = False  # items are made before it is known for which batch
    finishes_rows: bool = False  # a last row is filled up where the source ends
    remedy: str = ""  # where a stage's own would not work
    batch: int = 0  # that is being made
    seconds: dict[str, float] = field(default_factory=lambda: defaultdict(float))  # by stage
    on_close: list[Callable[[], None]] = field(default_factory=list)

    def close(self) -> None:
        for release in self.on_close:
            release()
