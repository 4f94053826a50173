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
    if not isinstance(sizes, Mapping):
        named = {str(place): size for place, size in enumerate(sizes)}
        return list(balance(named, total=total, temperature=temperature, max_passes=max_passes).values())

    checked = {name: _number(f"The size of {name!r}", size, zero=True) for name, size in sizes.items()}
    total = _number("total", total)
    power = 1 / _number("temperature", temperature, endless=True)
    return _weights(checked, _largest_weights(checked, total, max_passes), power)


def _largest_weights(sizes: dict[str, float], total: float, max_passes: _Caps) -> dict[str, float]:
    """What `max_passes` allows each source that is not empty."""
    given = max_passes if isinstance(max_passes, Mapping) else dict.fromkeys(sizes, max_passes)
    for name in given:
        if name not in sizes:
            raise ConfigError(f"max_passes names {name!r}, but the sources are {list(sizes)}.")
    passes = {name: _number("max_passes", cap, endless=True) for name, cap in given.items() if cap is not None}
    caps = {name: size * passes.get(name, math.inf) / total for name, size in sizes.items() if size}
    reach = sum(caps.values())
    if reach < 1 - 1e-12:
        raise ConfigError(
            f"The sources give {reach * total:,.0f} at most, so total={total:,.0f} cannot be reached. Lower it, or "
            "raise max_passes or the sizes."
        )
    return caps


def _weights(sizes: dict[str, float], caps: dict[str, float], power: float) -> dict[str, float]:
    """Sources that would exceed their cap get just that, and the others share the rest anew."""
    weights = dict.fromkeys(sizes, 0.0)
    uncapped = dict(caps)
    left = 1.0
    while uncapped:
        largest = max(sizes[name] for name in uncapped)
        wishes = {name: (sizes[name] / largest) ** power for name in uncapped}
        scale = left / sum(wishes.values())
        for name, wish in wishes.items():
            rounded = round(min(caps[name], wish * scale), 15)
            weights[name] = rounded or wish * scale  # a tiny weight must not become 0
        capped = [name for name, wish in wishes.items() if wish * scale > caps[name]]
        if not capped:
            break
        left -= sum(uncapped.pop(name) for name in capped)
    return weights


def _number(what: str, value: Any, zero: bool = False, endless: bool = False) -> float:
    if isinstance(value, Real) and not isinstance(value, bool):
        number = float(value)
        is_large_enough = number > 0 or (zero and number == 0)
        if is_large_enough and (endless or number < math.inf):
            return number
    least = "of 0 or more" if zero else "above 0"
    raise ConfigError(f"{what} must be a number {least}, but is {value!r:.80}.")
