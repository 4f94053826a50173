"""Join documents of tokens into rows of one length.

With rows of 8, documents of 5, 7 and 4 tokens give the rows [5 + 3] and [4 + 4]. The second document is cut into two
*segments*. It owns the cursor's `tokens`: after the first row the cursor stays on that document and has `tokens=3`.

With whole=True, only documents longer than a row are cut. They go into a pool, and `batching/whole_rows.py` makes rows.
"""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from fractions import Fraction
from numbers import Integral, Real
from time import perf_counter
from typing import Any, NamedTuple, Self

import numpy as np
import torch
from msgspec.structs import replace
from numpy.typing import NDArray

from streammix.errors import ConfigError
from streammix.fields import field_in
from streammix.hashing import derive
from streammix.settings import whole_number
from streammix.stages.items import Context, Gap, Item, Operator
from streammix.stages.step import Step

_ADDED_FIELDS = ("document_ids", "position_ids")
_ORIGIN_FIELDS = ("__key__", "__url__", "__source__")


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
    """The settings of `pack_tokens`."""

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
        if also is None:
            also = {}
        if not _has_a_filler_for_each_field(also):
            raise ConfigError(f'also takes a filler for each field, as in {{"labels": -100}}, but is {also!r:.80}.')
        for name in also:
            if name == field or name in _ADDED_FIELDS:
                raise ConfigError(f"A row has {name!r} already. Leave it out of also=, or rename it first.")
        if not isinstance(whole, bool):
            raise ConfigError(f"whole must be True or False, but is {whole!r}.")
        if separator is not None:
            separator = whole_number("separator", separator, 0)
        pad_token = whole_number("pad_token", pad_token, -(2**63))
        length = whole_number("length", length, 1)
        return cls(length, field, separator, tuple(also.items()), whole, pad_token)

    def document(self, sample: dict[str, Any]) -> Document | None:
        """The stage's function. A sample without tokens is rejected."""
        tokens = _flat_array(sample, self.field, filler=0)
        aligned = [_flat_array(sample, name, filler) for name, filler in self.also]
        for (name, _), values in zip(self.also, aligned, strict=True):
            if len(values) != len(tokens):
                raise ValueError(f"{name!r} has {len(values):,} entries, but {self.field!r} has {len(tokens):,}")
        if not len(tokens):
            return None
        fields = [tokens, *aligned]
        if self.separator is not None:
            ends = [self.separator, *(filler for _, filler in self.also)]
            fields = [np.append(values, values.dtype.type(end)) for values, end in zip(fields, ends, strict=True)]
        origin = {name: sample[name] for name in _ORIGIN_FIELDS if name in sample}
        return Document(fields, origin)

    def row(self, segments: Sequence[Item], context: Context) -> Item:
        """It has the place of its last segment, for the cursor, and the name of its first."""
        first = segments[0]
        documents = [segment.value for segment in segments]
        sizes = [document.size for document in documents]
        padding = self.length - sum(sizes)

        row = dict(first.value.origin)
        for place, (name, filler) in enumerate([(self.field, self.pad_token), *self.also]):
            arrays = [document.fields[place] for document in documents]
            arrays.append(np.full(padding, filler, arrays[0].dtype))
            row[name] = torch.from_numpy(np.concatenate(arrays))
        document_ids = np.repeat([*range(len(segments)), -1], [*sizes, padding])
        position_ids = np.concatenate([*map(np.arange, sizes), np.zeros(padding, np.int64)])
        row["document_ids"] = torch.from_numpy(document_ids)
        row["position_ids"] = torch.from_numpy(position_ids)

        tag = first.identity(context.folder), first.value.offset
        return replace(segments[-1], value=row, url=first.url, key=first.key, tag=tag, length=sum(sizes))


def _has_a_filler_for_each_field(also: Any) -> bool:
    if not isinstance(also, Mapping):
        return False
    return all(isinstance(name, str) and isinstance(filler, Real) for name, filler in also.items())


def _flat_array(sample: dict[str, Any], name: str, filler: float) -> NDArray[Any]:
    """A field in the type of its filler, so that all rows agree."""
    value = sample[field_in(sample, name)]
    values = np.asarray(value)
    dtype: type
    if isinstance(filler, bool):
        dtype = bool
    elif isinstance(filler, Integral):
        dtype = np.int64
    else:
        dtype = np.float32

    has_numbers = not values.size or values.dtype.kind in "biuf"
    if values.ndim != 1 or not has_numbers:
        raise TypeError(f"{name!r} must be a flat sequence of integers, not {value!r:.40}; decode it first")
    has_floats = values.size and values.dtype.kind == "f"
    if has_floats and dtype is not np.float32:
        raise TypeError(f"{name!r} must be a flat sequence of integers; only a filler such as 0.0 allows floats")
    return values.astype(dtype)


def packer(upstream: Operator, step: Step) -> Operator:
    """The operator of `pack_tokens`. Upstream, each item's value has become a `Document`."""
    packing: Packing = step.stage.settings
    segments = _Segments(upstream, packing)
    if packing.whole:
        return segments
    return _Rows(segments, step)


def _tokens_packed(item: Item) -> int:
    """How many of this document's tokens were served before a resume. Only a window's first one can have any."""
    work = item.window.work
    if item.number == 0 and item.path == work.outputs:
        return work.tokens
    return 0


class _Segments:
    """Cuts documents into segments of at most `free_tokens`. A segment's `tokens` tell where its document goes on."""

    def __init__(self, upstream: Operator, packing: Packing) -> None:
        self._upstream = upstream
        self._packing = packing
        self._document: Item | None = None  # that is being cut; its `tokens` are where the next segment begins
        self.free_tokens = packing.length  # in the row that is being made

    def take(self, most: int) -> list[Item] | None:
        """One segment at most, after the gaps before it."""
        if self._document is not None:
            return [self._next_segment(self._document)]
        items = self._upstream.take(1)
        if not items or type(items[-1].value) is Gap:
            return items
        *gaps, item = items
        if item.part:
            item.value = self._own_part(item.value, *item.part)
        item.tokens = _tokens_packed(item)
        if item.tokens >= item.value.size:
            return gaps
        return [*gaps, self._next_segment(item)]

    def _own_part(self, document: Document, start: Fraction, stop: Fraction) -> Document:
        """This lane's fraction of a document that lanes share. With whole=True, it is cut only where a row ends."""
        unit = self._packing.length if self._packing.whole else 1
        first_token = math.ceil(start * document.size / unit) * unit
        end_token = math.ceil(stop * document.size / unit) * unit
        return document.cut(first_token, end_token)

    def _next_segment(self, item: Item) -> Item:
        start = item.tokens
        stop = start + self.free_tokens
        if stop < item.value.size:
            item.tokens = stop
            self._document = item
        else:
            item.tokens = 0
            self._document = None
            if start == 0:  # it fits uncut
                return item
        return replace(item, value=item.value.cut(start, stop))


class _Rows:
    """Fills each row with segments in their order."""

    def __init__(self, upstream: _Segments, step: Step) -> None:
        self._upstream = upstream
        self._step = step
        self._segments: list[Item] = []  # of the row that is being made
        self._batch = -1  # for which the last row was made
        self._rows_in_batch = 0

    def take(self, most: int) -> list[Item] | None:
        """One row at most. It returns at each gap, so that whoever counts them can give up."""
        upstream = self._upstream
        while True:
            items = upstream.take(1)
            if items is None:
                return self._last_row()
            if items and type(items[-1].value) is not Gap:
                segment = items.pop()  # only gaps are left
                self._segments.append(segment)
                upstream.free_tokens -= segment.value.size
            if not upstream.free_tokens:
                return [*items, self._row()]
            if items:
                return items

    def _last_row(self) -> list[Item] | None:
        if self._segments and self._step.context.finishes_rows:
            return [self._row()]
        return None

    def _row(self) -> Item:
        packing: Packing = self._step.stage.settings
        context = self._step.context
        began = perf_counter()
        row = packing.row(self._segments, context)
        self._segments = []
        self._upstream.free_tokens = packing.length
        if context.draws:
            row.random_state = self._next_seed(row, context)
        self._step.add_time_since(began)
        return row

    def _next_seed(self, row: Item, context: Context) -> int:
        """For the stages after this one: by the row's number in its batch or, if a pool comes first, by its place."""
        if context.pooled:
            return derive(context.seed, "row", row.seed(0), row.tokens)
        if context.batch != self._batch:
            self._batch = context.batch
            self._rows_in_batch = 0
        self._rows_in_batch += 1
        return derive(context.seed, "row", self._batch, self._rows_in_batch)
