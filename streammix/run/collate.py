"""Turn a batch's samples into what the trainer gets."""

from collections.abc import Callable, Collection, Mapping, Sequence
from contextlib import suppress
from functools import reduce
from typing import Any

import cloudpickle
import numpy as np
import torch
from torch.utils.data import default_collate

from streammix import randomness
from streammix.errors import ConfigError, SampleError

CollateFn = Callable[[list[Any]], Any]


class Collator:
    def __init__(
        self, collate_fn: CollateFn | Mapping[str, CollateFn] | None, by_source: bool, names: Collection[str]
    ) -> None:
        if isinstance(collate_fn, Mapping):
            if not by_source:
                raise ConfigError("A dict of collate functions needs by_source=True.")
            if unknown := [name for name in collate_fn if name not in names]:
                raise ConfigError(f"collate_fn names {unknown[0]!r}, but the sources are {list(names)}.")
        functions = list(collate_fn.values()) if isinstance(collate_fn, Mapping) else [collate_fn or collate]
        if not all(map(callable, functions)):
            raise ConfigError(f"collate_fn must be a function of a list of samples, but is {collate_fn!r}.")
        self._collate_fn = collate_fn or collate
        self._by_source = by_source
        self._custom = any(function not in (collate, list) for function in functions)

    def __getstate__(self) -> bytes:
        return bytes(cloudpickle.dumps(vars(self)))  # so that lambdas reach spawned workers

    def __setstate__(self, pickled: bytes) -> None:
        vars(self).update(cloudpickle.loads(pickled))

    def __call__(self, samples: dict[str, list[Any]], seed: Callable[[], int]) -> Any:
        if not self._custom:
            return self._collate(samples)
        with randomness.borrowed():
            randomness.reseed(seed())
            return self._collate(samples)

    def _collate(self, samples: dict[str, list[Any]]) -> Any:
        if self._by_source:
            return {name: self._function(name)(group) for name, group in samples.items()}
        return self._function("")([sample for group in samples.values() for sample in group])

    def _function(self, name: str) -> CollateFn:
        return self._collate_fn.get(name, collate) if isinstance(self._collate_fn, Mapping) else self._collate_fn


def collate(samples: list[Any]) -> Any:
    """Stack like torch's `default_collate`, but leave as lists what cannot be stacked, and never drop a field."""
    first = samples[0]
    if set(map(type, samples)) == {dict} and set(map(len, samples)) == {len(first)}:
        with suppress(KeyError):
            return {field: _stack([sample[field] for sample in samples]) for field in first}
    shape = _shape(first)
    for sample in samples:
        if _shape(sample) != shape:
            raise SampleError(
                f"A batch's samples must have the same fields, but {_describe(first)} and {_describe(sample)}. Make "
                "them alike with map or to_tuple, or pass by_source=True or a collate_fn."
            )
    if isinstance(first, Mapping):  # only some have `__key__` and the like
        fields = dict.fromkeys(field for sample in samples for field in sample)
        return {field: _stack([sample.get(field) for sample in samples]) for field in fields}
    return _stack(samples)


def _shape(sample: Any) -> set[Any] | int | None:
    if isinstance(sample, Mapping):
        return {field for field in sample if not str(field).startswith("__")}
    return len(sample) if isinstance(sample, tuple) else None


def _describe(sample: Any) -> str:
    shape = _shape(sample)
    if isinstance(shape, set):
        return f"{sample.get('__key__', 'one')!r} of {sample.get('__source__')!r} has {sorted(shape, key=str)}"
    return f"one is a {type(sample).__name__}" + ("" if shape is None else f" of {shape}")


def _stack(values: list[Any]) -> Any:
    first = values[0]
    if isinstance(first, str | bytes):
        return values
    if _all(values, int | float | np.number | np.bool_):
        numbers = np.array(values)
        if numbers.dtype.kind in "biu" or (numbers.dtype.kind == "f" and not _all(values, int)):  # no huge integer
            return torch.from_numpy(numbers)
    elif _all(values, torch.Tensor | np.ndarray) and len({tuple(value.shape) for value in values}) == 1:
        with suppress(TypeError):  # an array of strings or objects
            tensors = [_tensor(value) for value in values]
            dtype = reduce(torch.promote_types, {tensor.dtype for tensor in tensors})
            return default_collate([tensor if tensor.dtype == dtype else tensor.to(dtype) for tensor in tensors])
    elif _all(values, Mapping) and all(value.keys() == first.keys() for value in values):
        return {field: _stack([value[field] for value in values]) for field in first}
    elif _all(values, tuple | list) and first and len(set(map(len, values))) == 1:
        columns = [_stack(list(column)) for column in zip(*values, strict=True)]
        return type(first)(*columns) if hasattr(first, "_fields") else columns
    return values


def _all(values: Sequence[Any], kinds: Any) -> bool:
    return all(issubclass(kind, kinds) for kind in set(map(type, values)))


def _tensor(value: Any) -> torch.Tensor:
    # torch takes neither a read-only array, as a decoded image is, nor a flipped one.
    if isinstance(value, torch.Tensor):
        return value
    return torch.from_numpy(value if value.flags.writeable and min(value.strides, default=0) >= 0 else value.copy())
