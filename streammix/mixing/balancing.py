"""Weights from the sources' sizes."""

import math
from collections.abc import Mapping, Sequence
from numbers import Real
from typing import Any, overload

from streammix.errors import ConfigError

_Caps = float | Mapping[str, float] | None


@overload
def balance(
    sizes: Mapping[str, float], *, total: float, temperature: float = 1, max_passes: _Caps = None
) -> dict[str, float]: ...
@overload
def balance(
    sizes: Sequence[float], *, total: float, temperature: float = 1, max_passes: _Caps = None
) -> list[float]: ...
def balance(sizes: Any, *, total: float, temperature: float = 1, max_passes: _Caps = None) -> Any:
    """Weights that add up to 1, in proportion to `size ** (1 / temperature)` as far as `max_passes` allows.

    >>> balance({"en": 900, "sw": 100}, total=1000, temperature=2)
    {'en': 0.75, 'sw': 0.25}
    >>> balance({"en": 900, "sw": 100}, total=1000, temperature=2, max_passes=2)
    {'en': 0.8, 'sw': 0.2}

    Args:
        sizes: a dict by source name, or a list, in samples, tokens or any other one unit.
        total: what the whole run draws, in that unit.
        temperature: 1 follows the sizes, and higher ones even them out; `math.inf` makes them equal.
        max_passes: the most passes that the run may make over any source, or a dict of them for some sources.
    """
    if not isinstance(sizes, Mapping | Sequence) or isinstance(sizes, str) or not sizes:
        raise ConfigError(f"sizes must be a dict or list with a number for each source, but is {sizes!r:.80}.")
    named = dict(sizes) if isinstance(sizes, Mapping) else {str(place): size for place, size in enumerate(sizes)}
    named = {name: _number(f"The size of {name!r}", size, zero=True) for name, size in named.items()}
    total, power = _number("total", total), 1 / _number("temperature", temperature, endless=True)
    given = max_passes if isinstance(max_passes, Mapping) else dict.fromkeys(named, max_passes)
    if unknown := [name for name in given if name not in named]:
        raise ConfigError(f"max_passes names {unknown[0]!r}, but the sources are {list(named)}.")
    passes = {name: _number("max_passes", cap, endless=True) for name, cap in given.items() if cap is not None}
    free = {name: size * passes.get(name, math.inf) / total for name, size in named.items() if size}  # with their caps
    if (reach := sum(free.values())) < 1 - 1e-12:
        raise ConfigError(
            f"The sources give {reach * total:,.0f} at most, so total={total:,.0f} cannot be reached. Lower it, or "
            "raise max_passes or the sizes."
        )
    weights, left = dict.fromkeys(named, 0.0), 1.0
    while free:
        largest = max(named[name] for name in free)
        wishes = {name: (named[name] / largest) ** power for name in free}
        scale = left / sum(wishes.values())
        weights |= {name: round(min(free[name], wish * scale), 15) or wish * scale for name, wish in wishes.items()}
        if not (capped := [name for name, wish in wishes.items() if wish * scale > free[name]]):
            break
        left -= sum(free.pop(name) for name in capped)
    return weights if isinstance(sizes, Mapping) else list(weights.values())


def _number(what: str, value: Any, zero: bool = False, endless: bool = False) -> float:
    is_number = isinstance(value, Real) and not isinstance(value, bool)
    if not (is_number and (value > 0 or (zero and value == 0)) and (endless or value < math.inf)):
        raise ConfigError(f"{what} must be a number {'of 0 or more' if zero else 'above 0'}, but is {value!r:.80}.")
    return float(value)
