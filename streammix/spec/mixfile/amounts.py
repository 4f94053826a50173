"""A mix file's counts and weights: in its sources, from `balance`, and in its schedule."""

from typing import Any

from streammix.errors import ConfigError, placed
from streammix.mixing.balancing import balance
from streammix.mixing.weights import Schedule
from streammix.spec.mixfile.keys import BALANCE, CHANGE, SOURCE, arguments_in, check, checked, nearest
from streammix.storage.files import printable


def take_amounts(sources: dict[str, dict[str, Any]], options: dict[str, Any]) -> dict[str, Any]:
    """Take all that tells them out of `sources` and `options`, and return them as arguments of Mix."""
    schedule, ramp, result = options.pop("schedule", []), options.pop("ramp", False), {}
    if options.get("one_source") and any("count" in source for source in sources.values()):
        result["counts"] = {name: source.pop("count") for name, source in sources.items() if "count" in source}
    entries: dict[int, dict[str, float]] = {}
    used: dict[str, str] = {}  # "counts" or "weights": where they first stood
    for name, source in sources.items():
        for what in [what for what in ("count", "weight") if what in source]:
            used.setdefault(f"{what}s", f"sources.{name}.{what}")
            entries.setdefault(0, {})[name] = source.pop(what)
    balanced: dict[str, Any] = {}  # the arguments of the latest balance
    if "balance" in options:
        if entries:
            raise ConfigError(f"balance gives the weights, but here is {next(iter(used.values()))}. Leave one out.")
        used["weights"], entries[0] = "balance", _weights(balanced := options.pop("balance"), sources, "balance")
    for number, table in enumerate(schedule, 1):
        place = f"schedule[{number}]"
        change = checked(table, CHANGE, f"{place}.")
        if "step" not in change or len(change) != 2:
            raise ConfigError(f"{place} needs a step, and one of counts, weights and balance.")
        if (step := change.pop("step")) in entries:
            also = "Give step 0 either there or above." if not step else "Give each step once."
            raise ConfigError(f"{place} is a second entry for step {step}. {also}")
        [(key, amounts)] = change.items()
        place = f"{place}.{key}"
        if key == "balance":
            key, amounts = "weights", _weights(balanced := balanced | amounts, sources, place)
        used.setdefault(key, place)
        entries[step] = _of_sources(amounts, sources, key[:-1], place)
    if options.get("one_source") and "counts" in used:
        raise ConfigError(f"With one_source, counts are batch sizes, which stay. Make {used['counts']} weights.")
    if len(used) > 1:
        raise ConfigError(f"A mix has counts or weights, but here are {' and '.join(used.values())}. Use one kind.")
    if ramp and len(entries) < 2:
        raise ConfigError("ramp = true moves weights from one step's to the next. Add a [[schedule]], or leave it out.")
    if ramp and "counts" in used:
        raise ConfigError("ramp = true makes shares that are not whole. Give weights and batch_size, not counts.")
    by_weight = options.get("one_source") or "batch_length" in options
    unused = [name for name in sources if not any(name in amounts for amounts in entries.values())]
    if unused and not (by_weight and len(sources) == 1):
        lacked = "size in balance" if balanced else "weight" if by_weight else "count or weight"
        raise ConfigError(f"sources.{unused[0]} has no {lacked}. Give it one; 0 is allowed.")
    return result | {what: Schedule(entries, ramp) if schedule else entries[0] for what in used}


def _weights(given: dict[str, Any], sources: dict[str, Any], place: str) -> dict[str, float]:
    arguments = arguments_in(given, BALANCE, place)
    sizes = _of_sources(arguments.pop("sizes"), sources, "weight", f"{place}.sizes")
    with placed(place):
        return balance(sizes, **arguments)


def _of_sources(amounts: dict[str, Any], sources: dict[str, Any], what: str, place: str) -> dict[str, float]:
    for name, amount in amounts.items():
        if name not in sources:
            raise ConfigError(f"{place}.{printable(name)} is not a source. {nearest(name, sources)}")
        check(amount, SOURCE[what], f"{place}.{name}")
    return amounts
