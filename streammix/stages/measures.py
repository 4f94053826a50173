"""What a pool arranges its items by: the checked results of users' functions."""

import math
from collections.abc import Hashable
from numbers import Real
from typing import Any, cast

from streammix.stages.after_pool import StagesAfterPool
from streammix.stages.items import SERVED, Item
from streammix.stages.step import Step

_LONGEST_KEY = 1000  # characters, or entries
_DEPTH = 4  # of the tuples in a key


class Measurer:
    """Runs the function of the pool's own step.

    Args:
        longest: no item's length may be over it.
    """

    def __init__(self, step: Step, later_stages: StagesAfterPool, longest: float) -> None:
        self._step = step
        self._rule = step.stage.settings.rule
        self._later_stages = later_stages
        self._longest = longest

    def measure(self, item: Item) -> Any:
        """What the item is arranged by. If that fails and is skipped, the item takes its slot as served."""
        if item.value is SERVED:
            return SERVED
        try:
            measure = self._step.stage.function(item.value)
            self._step.context.stores.shrink_files_of(item.value)
            if self._rule == "sort_by":
                measure = checked_length(measure, self._longest)
                item.length = measure
            elif self._rule == "group_by":
                measure = checked_key(measure)
                if isinstance(item.value, dict):
                    item.value = item.value | {"__group__": measure}
            return measure
        except Exception as error:
            item.value = self._step.failure(item, error)
        self._later_stages.note_gap(item)
        item.value = SERVED
        return SERVED


def checked_length(length: Any, longest: float) -> float:
    if type(length) not in (int, float):
        length = _plain(length)
        if isinstance(length, bool) or not isinstance(length, Real):
            raise TypeError(f"a length must be a number, but is {length!r:.40}")
    if not 0 <= length < math.inf:
        raise ValueError(f"a length must be finite and at least 0, but is {length}")
    if length > longest:
        raise ValueError(f"its length of {length} is over batch_length={longest}; cut it, or raise that")
    if type(length) is int:
        return length
    return float(length)


def checked_key(key: Any, depth: int = _DEPTH) -> Hashable:
    """A key that JSON can hold, so that it reaches a service's client as it is."""
    key = _plain(key)
    if isinstance(key, str | tuple | list) and len(key) > _LONGEST_KEY:
        raise ValueError(f"a key has at most {_LONGEST_KEY:,} characters or entries, but has {len(key):,}")
    is_finite_float = isinstance(key, float) and math.isfinite(key)
    if key is None or isinstance(key, str | int) or is_finite_float:
        return cast(Hashable, key)
    if isinstance(key, tuple | list) and depth:
        return tuple(checked_key(entry, depth - 1) for entry in key)
    raise TypeError(f"a key must be text, a finite number, None or a tuple of them, but is {key!r:.40}")


def _plain(value: Any) -> Any:
    """A scalar of NumPy or torch becomes Python's."""
    if getattr(value, "shape", None) == ():
        return value.item()
    return value
