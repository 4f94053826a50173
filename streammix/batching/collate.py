"""Turn a list of samples into a batch: by `Collate`, or by default as torch does."""

from collections.abc import Iterable, Mapping
from contextlib import suppress
from numbers import Real
from typing import Any

import torch

from streammix.batching.layouts import FieldLayout, Layouts
from streammix.batching.stacking import all_are, padded, stacked, unstacked
from streammix.errors import ConfigError, SampleError
from streammix.fields import field_in
from streammix.storage.files import printable
from streammix.token_rows import cu_seqlens_of

_NESTED = (Mapping, tuple, list)
_MOST_DEPTH = 200


class Collate:
    """A `collate_fn` under which `batch[field][i]` is always sample `i`, whatever the data.

    Numbers and equal-shaped arrays are stacked. Anything else stays a list with an entry for each sample.

    >>> batch = Collate(pad={"ids": 0})([{"ids": [7, 8], "tags": ["a", "b"]}, {"ids": [9], "tags": ["c", "d"]}])
    >>> batch["ids"].tolist(), batch["ids_length"].tolist(), batch["tags"]
    ([[7, 8], [9, 0]], [2, 1], [['a', 'b'], ['c', 'd']])

    Args:
        pad: for each field that is to be padded along its last axis, the filler. The batch gains `FIELD_length`.
        cu_seqlens: for attention kernels of variable length, add `cu_seqlens`, the int32 bounds of the documents in
            the flattened batch, and the int `max_seqlen`. They follow from `document_ids`.
        lists: fields that are never stacked. A sample that lacks one, or has None there, gets an empty list.
    """

    def __init__(
        self, pad: Mapping[str, float] | None = None, *, cu_seqlens: bool = False, lists: str | Iterable[str] = ()
    ) -> None:
        fillers = {} if pad is None else pad
        if not _are_fillers(fillers):
            raise ConfigError(f'pad must be a dict of field name to number, such as {{"ids": 0}}, but is {pad!r:.80}.')
        if not isinstance(cu_seqlens, bool):
            raise ConfigError(f"cu_seqlens must be True or False, but is {cu_seqlens!r:.80}.")
        self._pad = dict(fillers)
        self._cu_seqlens = cu_seqlens
        self._lists = _checked_names(lists)
        for field in self._lists:
            if field in self._pad:
                raise ConfigError(f"{field!r} is in pad, which stacks it, and in lists. Leave it out of one.")

    def __repr__(self) -> str:
        options = {"pad": self._pad, "cu_seqlens": self._cu_seqlens, "lists": list(self._lists)}
        given = ", ".join(f"{name}={value}" for name, value in options.items() if value)
        return f"Collate({given})"

    def __call__(self, samples: list[Any]) -> Any:
        if self._lists:
            samples = [self._with_lists(sample) for sample in samples]
        columns = _columns(samples)
        if columns is None and not self._pad:
            return finished(self, _collate_without_names(samples))
        padded_fields = self._padded_fields(samples[0], columns)
        batch = {}
        for field, values in (columns or {}).items():
            if field in padded_fields:
                batch[field] = padded_fields[field]
            elif field in self._lists:
                batch[field] = unstacked(values)
            else:
                batch[field] = stacked(values, exact=True)
        return finished(self, batch | padded_fields)  # the lengths come last

    def _with_lists(self, sample: Any) -> Mapping[Any, Any]:
        if not isinstance(sample, Mapping):
            raise SampleError(
                f"Collate has lists={list(self._lists)}, but a sample is a {type(sample).__name__}, which has no field "
                "names. Serve dicts, or leave lists out."
            )
        lacking = [field for field in self._lists if sample.get(field) is None]
        if not lacking:
            return sample
        return {**sample, **{field: [] for field in lacking}}

    def _padded_fields(self, first: Any, columns: dict[Any, list[Any]] | None) -> dict[str, Any]:
        """Each field of `pad`, and its `FIELD_length`."""
        fields: dict[str, Any] = {}
        for spelled, filler in self._pad.items():
            try:
                if columns is None:
                    raise TypeError(f"the samples are of type {type(first).__name__}, and have no field names")
                field = field_in(columns, spelled)
                if f"{field}_length" in columns:
                    raise LookupError(f"the samples have a field '{field}_length' of their own")
                fields[field], fields[f"{field}_length"] = padded(columns[field], filler)
            except (LookupError, TypeError, ValueError, RuntimeError) as error:
                raise SampleError(
                    printable(f"Collate cannot pad {spelled!r} in the batch of {_name(first)}: {error}.")
                    + " Every sample must be a dict with a list or array of numbers there."
                ) from error
        return fields


def only_stacks(collate_fn: Collate) -> bool:
    """Whether arrays that are stacked already need nothing but `finished`. A method would be public."""
    return not collate_fn._pad and not collate_fn._lists  # noqa: SLF001


def finished(collate_fn: Collate, batch: Any) -> Any:
    """With the fields that follow from a whole collated batch."""
    if not collate_fn._cu_seqlens:  # noqa: SLF001
        return batch
    bounds = cu_seqlens_of(_document_ids_in(batch).numpy())
    longest = int((bounds[1:] - bounds[:-1]).max())
    return batch | {"cu_seqlens": torch.from_numpy(bounds), "max_seqlen": longest}


def _document_ids_in(batch: Any) -> torch.Tensor:
    if not isinstance(batch, dict) or "document_ids" not in batch:
        raise SampleError(
            "Collate(cu_seqlens=True) needs dicts with document_ids, and these samples have none. Make rows with "
            "pack_tokens, or give Tokens a separator, and keep that field in later stages."
        )
    for field in ("cu_seqlens", "max_seqlen"):
        if field in batch:
            raise SampleError(f"The samples have a field {field!r} of their own. Rename it, or leave cu_seqlens out.")
    document_ids = batch["document_ids"]
    if not isinstance(document_ids, torch.Tensor) or document_ids.ndim != 2 or not document_ids.numel():
        raise SampleError(
            "Collate(cu_seqlens=True) needs document_ids that stack to [rows, length], and these do not. Give all "
            'sources rows of one length, or pad them: pad={"document_ids": -1, ...}.'
        )
    return document_ids


def _checked_names(lists: object) -> tuple[str, ...]:
    names = tuple(lists) if isinstance(lists, Iterable) and not isinstance(lists, str) else (lists,)
    if not all(isinstance(name, str) for name in names):
        raise ConfigError(f'lists takes field names, such as ["images"], but is {lists!r:.80}.')
    return names


def _are_fillers(given: object) -> bool:
    if not isinstance(given, Mapping):
        return False
    return all(isinstance(field, str) and isinstance(filler, Real) for field, filler in given.items())


def _collate_without_names(samples: list[Any]) -> Any:
    if not isinstance(samples[0], tuple):
        return stacked(list(samples), exact=True)
    columns = [stacked(list(column), exact=True) for column in zip(*samples, strict=True)]
    return _like_tuple(samples[0], columns)


def collate(samples: list[Any], layouts: Layouts | None = None, path: str = "") -> Any:
    """Stack like torch's `default_collate`, but leave as lists what cannot be stacked, and never drop a field.

    Unlike torch, it does not transpose lists of one length: `batch[field][i]` is sample `i`'s list.

    Args:
        layouts: gets the layout of each nested field, by its path.
    """
    if layouts is None:
        layouts = {}
    columns = _columns(samples)
    if columns is None:
        return _collate_field(samples, layouts, path)
    batch = {}
    for field, values in columns.items():
        if field == "__group__":  # a tuple that is a key of `group_by` stays whole
            batch[field] = stacked(values, exact=True)
        else:
            batch[field] = _collate_field(values, layouts, f"{path}[{field!r}]")
    return batch


def _columns(samples: list[Any]) -> dict[Any, list[Any]] | None:
    """Each field's values, or None if the samples are not dicts. Refuses samples that are not alike."""
    first = samples[0]
    are_dicts_of_one_length = set(map(type, samples)) == {dict} and set(map(len, samples)) == {len(first)}
    if are_dicts_of_one_length:  # the usual case, which needs no comparison of keys
        with suppress(KeyError):
            return {field: [sample[field] for sample in samples] for field in first}
    shape = _fields_or_length(first)
    for sample in samples:
        if _fields_or_length(sample) != shape:
            raise SampleError(
                f"A batch's samples must have the same fields, but {_describe(first)} and {_describe(sample)}. Make "
                "them alike with rename, map or to_tuple, or pass a collate_fn, or by_source=True for unlike sources. "
                "Collate(lists=[...]) gives an empty list for a field that only some have."
            )
    if not isinstance(first, Mapping):
        return None
    fields = dict.fromkeys(field for sample in samples for field in sample)  # only some have `__key__` and the like
    return {field: [sample.get(field) for sample in samples] for field in fields}


def _fields_or_length(sample: Any) -> set[Any] | int | None:
    if isinstance(sample, Mapping):
        return {field for field in sample if not str(field).startswith("__")}
    if isinstance(sample, tuple):
        return len(sample)
    return None


def _name(sample: Any) -> str:
    """Its key and source, as far as it holds them. A `map` may have left both out."""
    if not isinstance(sample, Mapping):
        return "a sample"
    name = repr(sample["__key__"]) if "__key__" in sample else "a sample"
    if "__source__" in sample:
        name += f" of {sample['__source__']!r}"
    return name


def _describe(sample: Any) -> str:
    shape = _fields_or_length(sample)
    if isinstance(shape, set):
        return f"{_name(sample)} has {sorted(shape, key=str)}"
    if shape is None:
        return f"one is a {type(sample).__name__}"
    return f"one is a {type(sample).__name__} of {shape}"


def _collate_field(values: list[Any], layouts: Layouts, path: str) -> Any:
    if path.count("][") > _MOST_DEPTH:
        raise SampleError(
            printable(f"A field is nested more than {_MOST_DEPTH} deep: {path:.60}... Flatten it with map.")
        )
    first = values[0]
    if not any(issubclass(kind, _NESTED) for kind in set(map(type, values))):
        return stacked(values, exact=False)
    if all_are(values, Mapping) and all(value.keys() == first.keys() for value in values):
        layouts[path] = FieldLayout.BY_ENTRY
        return {key: _collate_field([value[key] for value in values], layouts, f"{path}[{key!r}]") for key in first}
    if all_are(values, tuple) and first and len(set(map(len, values))) == 1:
        layouts[path] = FieldLayout.BY_ENTRY
        columns = enumerate(zip(*values, strict=True))
        return _like_tuple(
            first, [_collate_field(list(column), layouts, f"{path}[{place}]") for place, column in columns]
        )
    layouts[path] = FieldLayout.BY_SAMPLE
    return values


def _like_tuple(first: Any, columns: list[Any]) -> Any:
    """A named tuple of `first`'s type, or a list for a plain tuple, as torch gives."""
    if hasattr(first, "_fields"):
        return type(first)(*columns)
    return columns
