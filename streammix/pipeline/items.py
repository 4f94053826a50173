"""What passes from operator to operator. Each item knows its place, so the cursor is that of the last one consumed."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

import msgspec

from streammix.errors import StreamMixError
from streammix.plan.deal import Window
from streammix.plan.order import derive
from streammix.randomness import Snapshot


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
    tokens: int = 0  # of a document that goes on after this row
    draws: int | Snapshot | None = None  # a seed or state of the global generators, unless the batch's apply

    def seed(self, source_seed: int) -> int:
        """By its place in the window, which holds through resumes and new deals."""
        piece = self.window.piece
        return derive(source_seed, "document", piece.pass_number, piece.start, piece.first + self.number * piece.step)


class Operator(Protocol):
    def take(self, most: int) -> list[Item] | None:
        """Up to `most` values, with any gaps between them. None at the end."""


@dataclass
class Context:
    """What the operators of one source in one lane share."""

    seed: int
    skips: bool
    draws: bool  # some stage may use the global generators
    finishes_rows: bool = False  # a last row is filled up where the source ends
    batch: int = 0  # that is being made


OperatorMaker = Callable[[Operator, Any, Context], Operator]  # from what comes before it, and its stage's settings
