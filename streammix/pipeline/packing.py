"""Join documents of tokens into rows of one length."""

from dataclasses import dataclass
from time import perf_counter
from typing import Any, NamedTuple

import numpy as np
import torch
from msgspec.structs import replace

from streammix.pipeline.apply import Step
from streammix.pipeline.fields import field_in
from streammix.pipeline.items import Gap, Item, Operator
from streammix.plan.order import Numbers, derive


class Document(NamedTuple):
    tokens: Numbers
    origin: dict[str, Any]  # `__key__` and the like


@dataclass(frozen=True)
class Packing:
    length: int
    field: str
    separator: int | None

    def document(self, sample: dict[str, Any]) -> Document | None:
        value = sample[field_in(sample, self.field)]
        tokens = np.asarray(value)
        if tokens.ndim != 1 or (tokens.size and tokens.dtype.kind not in "iu"):
            raise TypeError(f"{self.field!r} must be a flat sequence of integers, not {value!r:.40}; decode it first")
        if not tokens.size:
            return None
        tokens = (
            tokens.astype(np.int64) if self.separator is None else np.append(tokens.astype(np.int64), self.separator)
        )
        return Document(tokens, {key: sample[key] for key in ("__key__", "__url__", "__source__") if key in sample})


class Pack:
    """A row has the place of its last document, and the name of its first."""

    def __init__(self, upstream: Operator, step: Step) -> None:
        packing: Packing = step.stage.settings
        self._upstream, self._packing, self._step = upstream, packing, step
        self._open: Item | None = None  # the last document; `tokens` tells how much of it is packed
        self._parts: list[tuple[Item, int, Numbers]] = []  # of the row in the making: a document from some token on
        self._room = packing.length
        self._rows = -1, 0  # a batch, and the rows made for it

    def take(self, most: int) -> list[Item] | None:
        """It returns at each gap, so that whoever counts them can give up."""
        gaps: list[Item] = []
        while self._room:
            if not (self._open and self._open.tokens):
                if gaps:
                    return gaps
                if (items := self._upstream.take(1)) is None:
                    return [self._row()] if self._parts and self._step.context.finishes_rows else None
                gaps = [item for item in items if type(item.value) is Gap]
                if len(gaps) == len(items):
                    continue
                self._open, piece = items[-1], items[-1].window.piece
                self._open.tokens = piece.tokens if (self._open.number, self._open.path) == (0, piece.outputs) else 0
            document, first = self._open, self._open.tokens
            self._parts.append((document, first, part := document.value.tokens[first : first + self._room]))
            self._room -= len(part)
            document.tokens = first + len(part) if first + len(part) < len(document.value.tokens) else 0
        return [*gaps, self._row()]

    def _row(self) -> Item:
        (first, offset, _), last, context, began = (
            self._parts[0],
            self._parts[-1][0],
            self._step.context,
            perf_counter(),
        )
        parts, rest = [part for *_, part in self._parts], np.zeros(self._room, np.int64)
        sizes = [len(part) for part in parts]
        self._parts, self._room = [], self._packing.length
        self._rows = context.batch, (self._rows[1] if self._rows[0] == context.batch else 0) + 1
        row = first.value.origin | {
            self._packing.field: torch.from_numpy(np.concatenate([*parts, rest])),
            "document_ids": torch.from_numpy(np.repeat([*range(len(parts)), -1], [*sizes, len(rest)])),
            "position_ids": torch.from_numpy(np.concatenate([*map(np.arange, sizes), rest])),
        }
        draws = derive(context.seed, "row", *self._rows) if context.draws else None
        self._step.spent(began)
        return replace(
            last, value=row, url=first.url, key=first.key, tag=(first.identity(context.folder), offset), draws=draws
        )
