"""The settings of `pack_tokens`: how a sample becomes a document of tokens, and documents become a row.

`packer.py` and `batching/whole_rows.py` choose which documents share a row.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from difflib import get_close_matches
from functools import cached_property, lru_cache
from numbers import Integral, Real
from typing import Any, NamedTuple, Self

import numpy as np
import torch
from msgspec.structs import replace
from numpy.typing import NDArray

from streammix.errors import ConfigError, SampleError, about
from streammix.fields import Fields, field_in
from streammix.integers import Numbers
from streammix.settings import whole_number
from streammix.stages.item_memory import memory_of
from streammix.stages.items import Context, Item
from streammix.storage.files import printable
from streammix.token_rows import ID_FIELDS, NO_TARGET, PADDING, targets_of_document

_ORIGIN_FIELDS = ("__key__", "__url__", "__source__")
_NEARLY_THE_SAME = 0.9  # as "image" and "images" are, by difflib's ratio


class Document(NamedTuple):
    size: int  # in tokens
    fields: list[NDArray[Any]]  # the tokens, then those whose last axis is aligned with them
    origin: dict[str, Any]  # `__key__` and the like
    kept: Sequence[list[Any]] = ()  # the values of each field of `keep`
    offset: int = 0  # of its first token, in the document that it was cut from

    def cut(self, start: int, stop: int) -> "Document":
        fields = [field[..., start:stop] for field in self.fields]
        return Document(len(fields[0]), fields, self.origin, self.kept, self.offset + start)


class DocumentSize(NamedTuple):
    """What a pool of whole documents goes by."""

    tokens: int
    kept_bytes: int

    @classmethod
    def of(cls, document: Document) -> "DocumentSize":
        return cls(document.size, sum(map(memory_of, document.kept)))


class _Aligned(NamedTuple):
    """A field with a value for each token."""

    name: str
    dtype: type  # of its filler, so that all rows agree
    end: float | None  # its value at the separator, if there is one
    padding: float


@dataclass(frozen=True)
class Packing:
    length: int
    field: str
    separator: int | None
    also: tuple[tuple[str, float], ...] = ()  # each aligned field with its filler
    whole: bool = False
    pad_token: int = 0
    targets: str | None = None
    keep: tuple[tuple[str, ...], ...] = ()  # each field's choice of names; a row has the first

    @classmethod
    def of(
        cls, length: Any, field: Any, separator: Any, also: Any, whole: Any, pad_token: Any, targets: Any, keep: Any
    ) -> Self:
        """From the public arguments."""
        if not isinstance(field, str):
            raise ConfigError(f"field must be the name of the tokens' field, but is {field!r}.")
        if also is None:
            also = {}
        if not _has_a_filler_for_each_field(also):
            raise ConfigError(f'also takes a filler for each field, as in {{"labels": -100}}, but is {also!r:.80}.')
        if not isinstance(targets, str | None):
            raise ConfigError(f'targets must be the name of a field, such as "targets", but is {targets!r:.80}.')
        if not isinstance(whole, bool):
            raise ConfigError(f"whole must be True or False, but is {whole!r}.")
        if separator is not None:
            separator = whole_number("separator", separator, 0)
        pad_token = whole_number("pad_token", pad_token, -(2**63))
        length = whole_number("length", length, 1)
        kept = () if keep in ((), [], None) else Fields.of(keep, "keep").choices
        packing = cls(length, field, separator, tuple(also.items()), whole, pad_token, targets, kept)
        packing.check()
        return packing

    def check(self) -> None:
        also = dict(self.also)
        if self.keep and not self.whole:
            raise ConfigError(
                "keep needs whole=True, or a document could be split from the fields that it keeps. Pass whole=True."
            )
        if self.targets in also and _dtype_of(also[self.targets]) is not np.int64:
            raise ConfigError(
                f"targets names {self.targets!r}, whose filler in also is {also[self.targets]!r}. Targets are "
                "integers, so give it a filler such as -100."
            )
        added = [("also", name) for name in also] + [("keep", choice[0]) for choice in self.keep]
        if self.targets is not None and self.targets not in also:
            added.append(("targets", self.targets))
        names = {self.field, *ID_FIELDS, *_ORIGIN_FIELDS}
        for option, name in added:
            if name in names:
                raise ConfigError(f"A row has {name!r} already. Leave it out of {option}=, or use another name.")
            names.add(name)

    @cached_property
    def _tokens(self) -> _Aligned:
        return _Aligned(self.field, np.int64, self.separator, self.pad_token)

    @cached_property
    def _aligned(self) -> list[_Aligned]:
        """The fields of `also`."""
        fields = []
        for name, filler in self.also:
            end = None if self.separator is None else filler
            padding = NO_TARGET if name == self.targets else filler
            fields.append(_Aligned(name, _dtype_of(filler), end, padding))
        return fields

    @cached_property
    def _row_fields(self) -> list[_Aligned]:
        """In the order of a document's `fields`."""
        fields = [self._tokens, *self._aligned]
        if self.targets is not None and not self._shifted_place:
            fields.append(_Aligned(self.targets, np.int64, None, NO_TARGET))
        return fields

    @cached_property
    def _positions(self) -> Numbers:
        return np.arange(self.length)

    @cached_property
    def _shifted_place(self) -> int:
        """Of the field that the targets are made from. It is 0 for the tokens."""
        for place, (name, _) in enumerate(self.also, start=1):
            if name == self.targets:
                return place
        return 0

    def document(self, sample: dict[str, Any]) -> Document | None:
        """The stage's function. A sample without tokens is rejected."""
        tokens = _numbers_in(sample, self._tokens)
        if tokens.ndim != 1:
            raise TypeError(f"{self.field!r} must be a flat sequence of integers, but has the shape {tokens.shape}")
        fields = [_copy_with_end(tokens, self._tokens)]
        for field in self._aligned:
            fields.append(self._aligned_values(sample, field, len(tokens)))
        if not len(tokens):
            return None

        size = len(fields[0])
        if self.targets is not None:
            self._add_targets(fields, sample)
        origin = {name: sample[name] for name in _ORIGIN_FIELDS if name in sample}
        if not self.keep:
            return Document(size, fields, origin)
        if size > self.length:
            raise ValueError(
                f"it has {size:,} tokens for a row of {self.length:,}, and keep= lets no document be split; shorten "
                "it, or raise the length"
            )
        return Document(size, fields, origin, [self._kept_values(sample, choice) for choice in self.keep])

    def _aligned_values(self, sample: dict[str, Any], field: _Aligned, tokens: int) -> NDArray[Any]:
        values = _numbers_in(sample, field)
        entries = values.shape[-1]
        if entries != tokens:
            axis = " on its last axis" if values.ndim > 1 else ""
            raise ValueError(f"{field.name!r} has {entries:,} entries{axis}, but {self.field!r} has {tokens:,}")
        return _copy_with_end(values, field)

    def _add_targets(self, fields: list[NDArray[Any]], sample: dict[str, Any]) -> None:
        """They are made before the document is cut, so a row's last target is the next row's first token."""
        place = self._shifted_place
        if place:
            fields[place] = targets_of_document(fields[place])
            return
        if self.targets in sample:
            raise ValueError(
                f"it has a field {self.targets!r} of its own, which targets= would replace; to have that shifted, "
                f"pass also={{{self.targets!r}: -100}}, or else give targets another name"
            )
        fields.append(targets_of_document(fields[0]))

    def _kept_values(self, sample: dict[str, Any], choice: tuple[str, ...]) -> list[Any]:
        present = [name for given in choice for name in (given, given.lower()) if name in sample]
        if not present:
            _refuse_misspelling(choice[0], tuple(sample), self.keep)
            return []
        value = sample[present[0]]
        is_empty_array = isinstance(value, np.ndarray) and value.shape == (0,)  # as Parquet gives an empty list
        if value is None or is_empty_array:
            return []
        if isinstance(value, list):
            return list(value)
        return [value]

    def row(self, segments: Sequence[Item], context: Context) -> Item:
        """It has the place of its last segment, for the cursor, and the name of its first."""
        first = segments[0]
        documents: list[Document] = [segment.value for segment in segments]
        sizes = [document.size for document in documents]
        tokens = sum(sizes)
        padding = self.length - tokens

        row = dict(first.value.origin)
        for place, field in enumerate(self._row_fields):
            arrays = [document.fields[place] for document in documents]
            try:
                row[field.name] = _joined(arrays, padding, field.padding)
            except ValueError:
                raise _unlike_shapes(field.name, segments, arrays) from None
        row["document_ids"] = torch.from_numpy(np.array([*range(len(sizes)), PADDING]).repeat([*sizes, padding]))
        row["position_ids"] = _joined([self._positions[:size] for size in sizes], padding, 0)
        for place, choice in enumerate(self.keep):
            row[choice[0]] = [value for document in documents for value in document.kept[place]]

        tag = first.identity(context.folder), first.value.offset
        names = [segment.url for segment in segments], [segment.key for segment in segments]
        return replace(segments[-1], value=row, url=first.url, key=first.key, tag=tag, length=tokens, documents=names)


def _joined(arrays: list[NDArray[Any]], padding: int, filler: float) -> torch.Tensor:
    """The arrays end to end along their last axis, and then `padding` fillers."""
    if padding:
        first = arrays[0]
        arrays = [*arrays, np.full((*first.shape[:-1], padding), filler, first.dtype)]
    return torch.from_numpy(np.concatenate(arrays, axis=-1))


def _has_a_filler_for_each_field(also: Any) -> bool:
    if not isinstance(also, Mapping):
        return False
    return all(isinstance(name, str) and isinstance(filler, Real) for name, filler in also.items())


def _dtype_of(filler: float) -> type:
    if isinstance(filler, bool):
        return bool
    if isinstance(filler, Integral):
        return np.int64
    return np.float32


def _numbers_in(sample: dict[str, Any], field: _Aligned) -> NDArray[Any]:
    name = field.name
    value = sample[field_in(sample, name)]
    values = np.asarray(value)
    kind = values.dtype.kind if values.size else "i"
    if not values.ndim or kind not in "biuf":
        raise TypeError(f"{name!r} must be a flat sequence of integers, not {value!r:.40}; decode it first")
    if kind == "f" and field.dtype is not np.float32:
        raise TypeError(f"{name!r} must be a flat sequence of integers; only a filler such as 0.0 allows floats")
    return values


def _copy_with_end(values: NDArray[Any], field: _Aligned) -> NDArray[Any]:
    """A copy, since the values may be a view of a whole block, or of an array that a stage fills again."""
    if field.end is None:
        return values.astype(field.dtype)
    copy: NDArray[Any] = np.empty((*values.shape[:-1], values.shape[-1] + 1), field.dtype)
    copy[..., :-1] = values
    copy[..., -1] = field.end
    return copy


@lru_cache(64)
def _refuse_misspelling(name: str, fields: tuple[Any, ...], keep: tuple[tuple[str, ...], ...]) -> None:
    """A kept field may be absent, so a misspelled one would otherwise leave every row without its values."""
    others = {str(field) for field in fields} - {kept for choice in keep for kept in choice}
    for near in get_close_matches(name, others, 1, _NEARLY_THE_SAME):
        raise LookupError(f"it has no field {name!r} to keep, but has {near!r}; keep that, or give it {name}=None")


def _unlike_shapes(name: str, segments: Sequence[Item], arrays: list[NDArray[Any]]) -> SampleError:
    place = next(place for place, array in enumerate(arrays) if array.shape[:-1] != arrays[0].shape[:-1])
    odd = segments[place]
    text = (
        f"pack_tokens cannot join {name!r}: only its last axis may differ, but it has the shape {arrays[0].shape} in "
        f"sample {segments[0].key} and {arrays[place].shape} in sample {odd.key}. Make them alike with map."
    )
    return about(SampleError(printable(text)), odd.url, odd.key)
