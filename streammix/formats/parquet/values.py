"""Turn pyarrow's columns into the values of rows."""

from itertools import pairwise
from typing import Any

import numpy as np

_WORTH_SHARING = 128  # characters or bytes
_MOST_REMEMBERED = 16 << 20


def values_of(column: Any) -> list[Any]:
    """As pyarrow gives them, but a list of numbers as an array."""
    from pyarrow import types

    kind = column.type
    if types.is_dictionary(kind):
        places = column.indices.to_pylist()
        used = list(set(places) - {None})
        entries = dict(zip(used, column.dictionary.take(np.array(used, np.int64)).to_pylist(), strict=True))
        return [entries.get(place) for place in places]
    is_list = hasattr(kind, "value_field")
    if not is_list or not (types.is_integer(kind.value_type) or types.is_floating(kind.value_type)):
        return list(column.to_pylist())
    flat = column.flatten()
    if column.null_count or flat.null_count:
        return [_list_value(one) for one in column]
    numbers = np.array(flat.to_numpy())
    if types.is_fixed_size_list(kind):
        return [row.copy() for row in numbers.reshape(len(column), kind.list_size)]
    edges = np.append(0, np.cumsum(column.value_lengths().to_numpy()))
    return [numbers[start:stop].copy() for start, stop in pairwise(edges.tolist())]


def _list_value(scalar: Any) -> Any:
    if not scalar.is_valid or scalar.values.null_count:
        return scalar.as_py()
    return np.array(scalar.values.to_numpy())


class SharedTexts:
    """Lets rows share one object for equal long texts or bytes, so that they take memory once, as in the file."""

    def __init__(self) -> None:
        self._seen: dict[str | bytes, str | bytes] = {}
        self._size = 0

    def share_all(self, values: list[Any]) -> list[Any]:
        """An object that comes again is looked up once, since that compares the whole text."""
        objects = {id(value): value for value in values}
        shared = {identity: self._share(value) for identity, value in objects.items()}
        return [shared[id(value)] for value in values]

    def _share(self, value: Any) -> Any:
        kind = type(value)
        if kind is str or kind is bytes:
            if len(value) < _WORTH_SHARING:
                return value
            return self._seen.get(value) or self._remember(value)
        if kind is dict:
            return {name: self._share(inner) for name, inner in value.items()}
        if kind is list or kind is tuple:
            return kind([self._share(inner) for inner in value])
        return value

    def _remember(self, text: str | bytes) -> str | bytes:
        if self._size > _MOST_REMEMBERED and len(self._seen) > 1:
            self._seen.clear()
            self._size = 0
        self._seen[text] = text
        self._size += len(text)
        return text
