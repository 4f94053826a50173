"""What the formats share whose samples are rows of named columns."""

from collections.abc import Iterable, Sequence
from copy import deepcopy
from typing import Any

import numpy as np

from streammix.formats.protocol import Sample

ROW_BYTES = 400  # of memory for a row's dict and key
FLAW = "__flaw__"  # why a sample cannot be served, after "it". It keeps its place, since the index has counted it
_CHANGEABLE = frozenset((dict, list, np.ndarray))


def sound(sample: Sample) -> Sample:
    """The first stage of a source whose samples may have a flaw."""
    if FLAW in sample:
        raise ValueError(f"it {sample[FLAW]}")
    return sample


def own_copy(row: Sample) -> Sample:
    """Of a row that is kept for later passes, since a stage may change its lists and arrays in place."""
    return {name: deepcopy(value) if type(value) in _CHANGEABLE else value for name, value in row.items()}


def lacking(columns: Sequence[str], present: Iterable[str]) -> str | None:
    present = [name for name in present if name not in ("__key__", "__url__") or name in columns]
    missing = [name for name in columns if name not in present]
    return f"has no column {missing[0]!r}, only {present[:50]}" if missing else None


def weight_of(value: Any) -> int:
    """About its bytes in memory. Orders rest on it, so it does not ask the interpreter."""
    weight, unseen = 0, [value]
    for one in unseen:
        if isinstance(one, dict | list | tuple):
            unseen += one.values() if isinstance(one, dict) else one
        weight += 64 + (one.nbytes if isinstance(one, np.ndarray) else len(one) if isinstance(one, str | bytes) else 0)
    return weight
