"""What the formats share whose samples are rows of named columns."""

from collections.abc import Iterable, Sequence
from copy import deepcopy
from typing import Any

import numpy as np

from streammix.formats.protocol import Sample

ROW_BYTES = 400  # of memory for a row's dict and key
FLAW = "__flaw__"  # the field that says why a row cannot be served. The row keeps its place: the index counted it
_CHANGEABLE = frozenset((dict, list, np.ndarray))


def sound(sample: Sample) -> Sample:
    """The first stage of a source whose samples may have a flaw."""
    if FLAW in sample:
        raise ValueError(f"it {sample[FLAW]}")
    return sample


def own_copy(row: Sample) -> Sample:
    """A copy of a row that is kept for later passes, since a stage may change its lists and arrays in place."""
    return {name: deepcopy(value) if type(value) in _CHANGEABLE else value for name, value in row.items()}


def lacking(columns: Sequence[str], present: Iterable[str]) -> str | None:
    """The words for the first of `columns` that is not present, if any."""
    present = [name for name in present if name not in ("__key__", "__url__") or name in columns]
    missing = [name for name in columns if name not in present]
    if not missing:
        return None
    return f"has no column {missing[0]!r}, only {present[:50]}"


def weight_of(value: Any) -> int:
    """About its bytes in memory. Orders rest on it, so it does not ask the interpreter."""
    weight = 0
    values = [value]
    for one in values:  # the list grows by what is nested
        weight += 64
        if isinstance(one, str | bytes):
            weight += len(one)
        elif isinstance(one, dict):
            values += one.values()
        elif isinstance(one, list | tuple):
            values += one
        elif isinstance(one, np.ndarray):
            weight += one.nbytes
    return weight
