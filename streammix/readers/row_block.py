"""Rows of tokens that stay one array until somebody wants them one by one, so that a batch is made at once."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Self

import numpy as np
import torch
from numpy.typing import NDArray

from streammix.errors import ConfigError
from streammix.integers import Numbers
from streammix.settings import whole_number
from streammix.token_rows import ID_FIELDS, NO_TARGET, bounds_by_separator, ids_by_bounds


@dataclass(frozen=True)
class RowFields:
    """The arguments of `Tokens` that decide a row's fields."""

    length: int
    field: str
    separator: int | None
    targets: str | None

    @classmethod
    def of(cls, length: Any, field: Any, separator: Any, targets: Any) -> Self:
        if separator is not None:
            separator = whole_number("separator", separator, 0)
        _check_name("field", field, ID_FIELDS)
        if targets is not None:
            _check_name("targets", targets, (field, *ID_FIELDS))
        return cls(whole_number("length", length, 1), field, separator, targets)


def _check_name(argument: str, name: Any, taken: tuple[str, ...]) -> None:
    if not isinstance(name, str) or not name or name.startswith("__"):
        raise ConfigError(f'{argument} must be the name of a field, such as "{argument}", but is {name!r:.80}.')
    if name in taken:
        raise ConfigError(f"{argument} is {name!r}, which names another field of a row. Choose another name.")


class RowBlock(Sequence[dict[str, Any]]):
    """As a sequence it has a dict for each row. Those are made when first asked for, and are then the caller's.

    Args:
        stored: [rows, length + 1] in the files' type. A row's last entry is the token that follows it.
        last_rows: the places of the rows that nothing follows, since they end their file.
        labels: for `__key__` and the like, each row's value.
    """

    def __init__(
        self, fields: RowFields, stored: NDArray[Any], last_rows: list[int], labels: dict[str, list[Any]]
    ) -> None:
        self.fields = fields
        self.stored = stored
        self.last_rows = last_rows
        self.labels = labels

    @staticmethod
    def joined(parts: Sequence[Any]) -> "RowBlock | None":
        """All the parts' rows, in their order. None unless all are rows with the same fields."""
        first = parts[0] if parts else None
        if type(first) is not RowBlock:
            return None
        if len(parts) == 1:
            return first
        labels: dict[str, list[Any]] = {name: [] for name in first.labels}
        last_rows: list[int] = []
        arrays = []
        for part in parts:
            if type(part) is not RowBlock or part.fields != first.fields:
                return None
            if part.last_rows:
                last_rows += [len(labels["__key__"]) + place for place in part.last_rows]
            for name, values in labels.items():
                values += part.labels[name]
            arrays.append(part.stored)
        stored = np.concatenate(arrays, dtype=_common_type(arrays), casting="unsafe")
        return RowBlock(first.fields, stored, last_rows, labels)

    def __len__(self) -> int:
        return len(self.stored)

    def __getitem__(self, index: Any) -> Any:
        return self._dicts[index]

    def __iter__(self) -> Iterator[dict[str, Any]]:
        return iter(self._dicts)

    def label_all(self, name: str, value: Any) -> None:
        """Give every row this field. Call it before the dicts are made."""
        self.labels[name] = [value] * len(self.stored)

    def documents(self) -> Sequence[Any]:
        """For each row, the urls and the keys of its documents. Empty if no separator tells them apart."""
        if self.fields.separator is None:
            return ()
        return _DocumentNames(self.labels["__url__"], self.labels["__key__"], self._bounds, self.fields.length)

    def stacked(self) -> dict[str, Any]:
        """What collating the dicts would give."""
        batch: dict[str, Any] = {name: list(values) for name, values in self.labels.items()}
        for name, array in self._arrays().items():
            batch[name] = torch.from_numpy(array)
        return batch

    @cached_property
    def _dicts(self) -> list[dict[str, Any]]:
        columns: dict[str, list[Any]] = dict(self.labels)
        for name, array in self._arrays().items():
            # Copies, so that a row that waits in a pool keeps no others alive.
            columns[name] = [torch.from_numpy(row.copy()) for row in array]
        return [dict(zip(columns, values, strict=True)) for values in zip(*columns.values(), strict=True)]

    @cached_property
    def _bounds(self) -> Numbers:
        assert self.fields.separator is not None
        return bounds_by_separator(self.stored[:, :-1], self.fields.separator)

    def _arrays(self) -> dict[str, NDArray[Any]]:
        fields = self.fields
        tokens = self.stored[:, :-1].astype(np.int64)
        arrays = {fields.field: tokens}
        if fields.separator is not None:
            arrays.update(zip(ID_FIELDS, ids_by_bounds(self._bounds, fields.length), strict=True))
        if fields.targets is not None:
            arrays[fields.targets] = self._targets(tokens)
        return arrays

    def _targets(self, tokens: Numbers) -> Numbers:
        targets = self.stored[:, 1:].astype(np.int64)
        if self.fields.separator is not None:
            ends = self._bounds[1:] - 1  # of segments, some of which only end their row
            targets.put(ends[tokens.take(ends) == self.fields.separator], NO_TARGET)
        if self.last_rows:
            targets[self.last_rows, -1] = NO_TARGET
        return targets


@dataclass(frozen=True)
class _DocumentNames(Sequence[Any]):
    """For each row, its documents' urls and keys, spelled out only when asked for. `a.bin:7+20` is at place 20."""

    urls: list[str]
    keys: list[str]
    bounds: Numbers
    length: int

    def __len__(self) -> int:
        return len(self.keys)

    def __getitem__(self, index: Any) -> Any:
        row = range(len(self))[index]
        if isinstance(row, range):
            return [self[one] for one in row]
        row_start = row * self.length
        first, stop = self.bounds.searchsorted([row_start, row_start + self.length])
        keys = [f"{self.keys[row]}+{start - row_start}" for start in self.bounds[first:stop].tolist()]
        return [self.urls[row]] * len(keys), keys


def _common_type(arrays: Sequence[NDArray[Any]]) -> np.dtype[Any]:
    """NumPy's own choice would be float64 for uint64 beside int32."""
    dtypes = {array.dtype for array in arrays}
    if len(dtypes) == 1:
        return dtypes.pop()
    return np.dtype(np.int64)
