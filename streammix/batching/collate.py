"""Turn a list of samples into a batch: by `Collate`, or by default as torch does."""

from collections.abc import Mapping
from contextlib import suppress
from numbers import Real
from typing import Any

from streammix.batching.layouts import Layout, Layouts
from streammix.batching.stacking import all_are, padded, stacked
from streammix.errors import ConfigError, SampleError
from streammix.fields import field_in
from streammix.storage.files import printable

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
    """

    def __init__(self, pad: Mapping[str, float] | None = None) -> None:
        fillers = {} if pad is None else pad
        if not isinstance(fillers, Mapping) or not all(
            isinstance(field, str) and isinstance(filler, Real) for field, filler in fillers.items()
        ):
            raise ConfigError(f'pad must be a dict of field name to number, such as {{"ids": 0}}, but is {pad!r:.80}.')
        self._pad = dict(fillers)

    def __repr__(self) -> str:
        return f"Collate(pad={self._pad})" if self._pad else "Collate()"

    def __call__(self, samples: list[Any]) -> Any:
        columns = _columns(samples)
        if columns is None and not self._pad:
            if isinstance(samples[0], tuple):
                return _like(samples[0], [stacked(list(column), True) for column in zip(*samples, strict=True)])
            return stacked(list(samples), True)
        done: dict[str, Any] = {}
        for spelled, filler in self._pad.items():
            try:
                if columns is None:
                    raise TypeError(f"the samples are of type {type(samples[0]).__name__}, and have no field names")
                field = field_in(columns, spelled)
                if f"{field}_length" in columns:
                    raise LookupError(f"the samples have a field '{field}_length' of their own")
                done[field], done[f"{field}_length"] = padded(columns[field], filler)
            except (LookupError, TypeError, ValueError, RuntimeError) as error:
                raise SampleError(
                    printable(f"Collate cannot pad {spelled!r} in the batch of {_name(samples[0])}: {error}.")
                    + " Every sample must be a dict with a list or array of numbers there."
                ) from error
        return {
            field: done[field] if field in done else stacked(values, True) for field, values in (columns or {}).items()
        } | done


def collate(samples: list[Any], layouts: Layouts | None = None, path: str = "") -> Any:
    """Stack like torch's `default_collate`, but leave as lists what cannot be stacked, and never drop a field.

    Unlike torch, it does not transpose lists of one length: `batch[field][i]` is sample `i`'s list.

    Args:
        layouts: gets the layout of each nested field, by its path.
    """
    layouts = {} if layouts is None else layouts
    if (columns := _columns(samples)) is None:
        return _nested(samples, layouts, path)
    return {  # a tuple that is a key of `group_by` stays whole
        field: stacked(values, True) if field == "__group__" else _nested(values, layouts, f"{path}[{field!r}]")
        for field, values in columns.items()
    }


def _columns(samples: list[Any]) -> dict[Any, list[Any]] | None:
    """Each field's values, or None if the samples are not dicts. Refuses samples that are not alike."""
    first = samples[0]
    if set(map(type, samples)) == {dict} and set(map(len, samples)) == {len(first)}:
        with suppress(KeyError):
            return {field: [sample[field] for sample in samples] for field in first}
    shape = _shape(first)
    for sample in samples:
        if _shape(sample) != shape:
            raise SampleError(
                f"A batch's samples must have the same fields, but {_describe(first)} and {_describe(sample)}. Make "
                "them alike with rename, map or to_tuple, or pass a collate_fn, or by_source=True for unlike sources."
            )
    if not isinstance(first, Mapping):
        return None
    fields = dict.fromkeys(field for sample in samples for field in sample)  # only some have `__key__` and the like
    return {field: [sample.get(field) for sample in samples] for field in fields}


def _shape(sample: Any) -> set[Any] | int | None:
    if isinstance(sample, Mapping):
        return {field for field in sample if not str(field).startswith("__")}
    return len(sample) if isinstance(sample, tuple) else None


def _name(sample: Any) -> str:
    """Its key and source, as far as it holds them. A `map` may have left both out."""
    if not isinstance(sample, Mapping):
        return "a sample"
    name = repr(sample["__key__"]) if "__key__" in sample else "a sample"
    if "__source__" in sample:
        name += f" of {sample['__source__']!r}"
    return name


def _describe(sample: Any) -> str:
    shape = _shape(sample)
    if isinstance(shape, set):
        return f"{_name(sample)} has {sorted(shape, key=str)}"
    return f"one is a {type(sample).__name__}" + ("" if shape is None else f" of {shape}")


def _nested(values: list[Any], layouts: Layouts, path: str) -> Any:
    if path.count("][") > _MOST_DEPTH:
        raise SampleError(
            printable(f"A field is nested more than {_MOST_DEPTH} deep: {path:.60}... Flatten it with map.")
        )
    first = values[0]
    if not any(issubclass(kind, _NESTED) for kind in set(map(type, values))):
        return stacked(values, False)
    if all_are(values, Mapping) and all(value.keys() == first.keys() for value in values):
        layouts[path] = Layout.BY_ENTRY
        return {key: _nested([value[key] for value in values], layouts, f"{path}[{key!r}]") for key in first}
    if all_are(values, tuple) and first and len(set(map(len, values))) == 1:
        layouts[path] = Layout.BY_ENTRY
        columns = enumerate(zip(*values, strict=True))
        return _like(first, [_nested(list(column), layouts, f"{path}[{place}]") for place, column in columns])
    layouts[path] = Layout.BY_SAMPLE
    return values


def _like(first: Any, columns: list[Any]) -> Any:
    return type(first)(*columns) if hasattr(first, "_fields") else columns
