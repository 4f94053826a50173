"""Join documents of tokens into rows of one length."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from numbers import Integral, Real
from time import perf_counter
from typing import Any, NamedTuple, Self

import numpy as np
import torch
from msgspec.structs import replace
from numpy.typing import NDArray

from streammix.errors import ConfigError
from streammix.hashing import derive
from streammix.settings import whole_number
from streammix.stages.apply import Step
from streammix.stages.fields import field_in
from streammix.stages.items import Context, Gap, Item, Operator

_OURS = ("document_ids", "position_ids")


class Document(NamedTuple):
    fields: list[NDArray[Any]]  # the tokens, then those that are aligned with them
    origin: dict[str, Any]  # `__key__` and the like
    offset: int = 0  # of its first token, in the document that it was cut from

    @property
    def size(self) -> int:
        return len(self.fields[0])

    def cut(self, start: int, stop: int) -> "Document":
        return Document([field[start:stop] for field in self.fields], self.origin, self.offset + start)


@dataclass(frozen=True)
class Packing:
    length: int
    field: str
    separator: int | None
    also: tuple[tuple[str, float], ...] = ()  # each aligned field with its filler
    whole: bool = False
    pad_token: int = 0

    @classmethod
    def of(cls, length: Any, field: Any, separator: Any, also: Any, whole: Any, pad_token: Any) -> Self:
        """From the public arguments."""
        if not isinstance(field, str):
            raise ConfigError(f"field must be the name of the tokens' field, but is {field!r}.")
        also = {} if also is None else also
        if not isinstance(also, Mapping) or not all(
            isinstance(k, str) and isinstance(v, Real) for k, v in also.items()
        ):
            raise ConfigError(f'also takes a filler for each field, as in {{"labels": -100}}, but is {also!r:.80}.')
        if twice := [name for name in also if name in (field, *_OURS)]:
            raise ConfigError(f"A row has {twice[0]!r} already. Leave it out of also=, or rename it first.")
        if not isinstance(whole, bool):
            raise ConfigError(f"whole must be True or False, but is {whole!r}.")
        separator = None if separator is None else whole_number("separator", separator, 0)
        pad_token = whole_number("pad_token", pad_token, -(2**63))
        return cls(whole_number("length", length, 1), field, separator, tuple(also.items()), whole, pad_token)

    def document(self, sample: dict[str, Any]) -> Document | None:
        fields = [_flat(sample, name, filler) for name, filler in ((self.field, 0), *self.also)]
        for (name, _), values in zip(self.also, fields[1:], strict=True):
            if len(values) != len(fields[0]):
                raise ValueError(f"{name!r} has {len(values):,} entries, but {self.field!r} has {len(fields[0]):,}")
        if not len(fields[0]):
            return None
        if self.separator is not None:
            endings = (self.separator, *(filler for _, filler in self.also))
            fields = [np.append(one, one.dtype.type(end)) for one, end in zip(fields, endings, strict=True)]
        return Document(fields, {key: sample[key] for key in ("__key__", "__url__", "__source__") if key in sample})

    def row(self, parts: Sequence[Item], context: Context) -> Item:
        """It has the place of its last document, and the name of its first."""
        first, documents = parts[0], [part.value for part in parts]
        sizes = [document.size for document in documents]
        row, rest = dict(first.value.origin), self.length - sum(sizes)
        for place, (name, filler) in enumerate(((self.field, self.pad_token), *self.also)):
            columns = [document.fields[place] for document in documents]
            row[name] = torch.from_numpy(np.concatenate([*columns, np.full(rest, filler, columns[0].dtype)]))
        row["document_ids"] = torch.from_numpy(np.repeat([*range(len(parts)), -1], [*sizes, rest]))
        row["position_ids"] = torch.from_numpy(np.concatenate([*map(np.arange, sizes), np.zeros(rest, np.int64)]))
        tag = first.identity(context.folder), first.value.offset
        return replace(parts[-1], value=row, url=first.url, key=first.key, tag=tag, length=sum(sizes))


def _flat(sample: dict[str, Any], name: str, filler: float) -> NDArray[Any]:
    """The filler's type is the field's, so that all rows agree."""
    value = sample[field_in(sample, name)]
    values, integral = np.asarray(value), isinstance(filler, Integral)
    if values.ndim != 1 or (values.size and values.dtype.kind not in ("biu" if integral else "biuf")):
        if values.ndim == 1 and values.dtype.kind == "f":
            raise TypeError(f"{name!r} must be a flat sequence of integers; only a filler such as 0.0 allows floats")
        raise TypeError(f"{name!r} must be a flat sequence of integers, not {value!r:.40}; decode it first")
    return values.astype(bool if isinstance(filler, bool) else np.int64 if integral else np.float32)


def packer(upstream: Operator, step: Step) -> Operator:
    documents = _Documents(upstream, step.stage.settings)
    return documents if step.stage.settings.whole else _Rows(documents, step)


class _Documents:
    """Cuts documents into parts of at most `room` tokens. A part's `tokens` tell where its document goes on."""

    def __init__(self, upstream: Operator, packing: Packing) -> None:
        self._upstream, self._packing = upstream, packing
        self._open: Item | None = None
        self.room = packing.length

    def take(self, most: int) -> list[Item] | None:
        """One part at most, after the gaps before it."""
        gaps: list[Item] = []
        if self._open is None:
            if (items := self._upstream.take(1)) is None:
                return None
            if not items or type(items[-1].value) is Gap:
                return items
            *gaps, item = items
            if item.part:
                step = self._packing.length if self._packing.whole else 1
                item.value = item.value.cut(*(math.ceil(edge * item.value.size / step) * step for edge in item.part))
            work = item.window.work
            item.tokens = work.tokens if (item.number, item.path) == (0, work.outputs) else 0
            if item.tokens >= item.value.size:
                return gaps
            self._open = item
        item, start = self._open, self._open.tokens
        item.tokens = start + self.room if start + self.room < item.value.size else 0
        self._open = item if item.tokens else None
        return [*gaps, replace(item, value=item.value.cut(start, start + self.room)) if start or item.tokens else item]


class _Rows:
    """A document that does not fit goes on in the next row."""

    def __init__(self, documents: _Documents, step: Step) -> None:
        self._documents, self._step = documents, step
        self._parts: list[Item] = []
        self._rows = -1, 0  # a batch, and the rows made for it

    def take(self, most: int) -> list[Item] | None:
        """It returns at each gap, so that whoever counts them can give up."""
        while (items := self._documents.take(1)) is not None:
            if items and type(items[-1].value) is not Gap:
                self._parts.append(part := items.pop())
                self._documents.room -= part.value.size
            if not self._documents.room:
                return [*items, self._row()]
            if items:
                return items
        return [self._row()] if self._parts and self._step.context.finishes_rows else None

    def _row(self) -> Item:
        packing, context, began = self._step.stage.settings, self._step.context, perf_counter()
        row: Item = packing.row(self._parts, context)
        self._parts, self._documents.room = [], packing.length
        self._rows = context.batch, (self._rows[1] if self._rows[0] == context.batch else 0) + 1
        if context.draws:
            row.draws = derive(context.seed, "row", *((row.seed(0), row.tokens) if context.pooled else self._rows))
        self._step.spent(began)
        return row
