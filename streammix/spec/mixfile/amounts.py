"""Gather a mix file's counts and weights: from its sources, from `balance`, and from its schedule.

`count = 84` under [sources.web], and a [[schedule]] with `step = 1000` and `counts = { web = 42 }`, become
`counts=Schedule({0: {"web": 84}, 1000: {"web": 42}})`.
"""

from typing import Any

from streammix.errors import ConfigError, placed
from streammix.mixing.balancing import balance
from streammix.mixing.weights import Schedule
from streammix.spec.mixfile.checking import check_value, checked_arguments, checked_table, nearest
from streammix.spec.mixfile.keys import BALANCE, CHANGE, SOURCE
from streammix.storage.files import printable


def take_amounts(sources: dict[str, dict[str, Any]], options: dict[str, Any]) -> dict[str, Any]:
    """Remove all that gives counts or weights from `sources` and `options`, and return them as arguments of Mix."""
    schedule = options.pop("schedule", [])
    ramp = options.pop("ramp", False)
    one_source = options.get("one_source", False)
    arguments: dict[str, Any] = {}
    if one_source:  # the counts are then batch sizes, beside the weights
        batch_sizes = {name: source.pop("count") for name, source in sources.items() if "count" in source}
        if batch_sizes:
            arguments["counts"] = batch_sizes

    amounts = _Amounts(sources)
    amounts.take_from_sources()
    if "balance" in options:
        amounts.add_first_balance(options.pop("balance"))
    for number, table in enumerate(schedule, 1):
        amounts.add_change(table, f"schedule[{number}]")
    amounts.check_kinds(one_source, ramp)
    amounts.check_every_source_has_one(needs_weights=one_source or "batch_length" in options)

    for kind in amounts.first_places:
        arguments[kind] = Schedule(amounts.by_step, ramp) if schedule else amounts.by_step[0]
    return arguments


class _Amounts:
    """The counts and weights that have been read so far."""

    def __init__(self, sources: dict[str, dict[str, Any]]) -> None:
        self.by_step: dict[int, dict[str, float]] = {}
        self.first_places: dict[str, str] = {}  # for "counts" and "weights", where the file first has them
        self._sources = sources
        self._balance: dict[str, Any] = {}  # the arguments of the latest balance, which the next one inherits

    def take_from_sources(self) -> None:
        for name, source in self._sources.items():
            for key in ("count", "weight"):
                if key in source:
                    self.first_places.setdefault(f"{key}s", f"sources.{name}.{key}")
                    self.by_step.setdefault(0, {})[name] = source.pop(key)

    def add_first_balance(self, table: dict[str, Any]) -> None:
        if self.by_step:
            other_place = next(iter(self.first_places.values()))
            raise ConfigError(f"balance gives the weights, but here is {other_place}. Leave one out.")
        self.first_places["weights"] = "balance"
        self.by_step[0] = self._balanced_weights(table, "balance")

    def add_change(self, table: dict[str, Any], place: str) -> None:
        change = checked_table(table, CHANGE, f"{place}.")
        if "step" not in change or len(change) != 2:
            raise ConfigError(f"{place} needs a step, and one of counts, weights and balance.")
        step = change.pop("step")
        if step in self.by_step:
            remedy = "Give step 0 either there or above." if step == 0 else "Give each step once."
            raise ConfigError(f"{place} is a second entry for step {step}. {remedy}")

        [(kind, amounts)] = change.items()
        place = f"{place}.{kind}"
        if kind == "balance":
            kind = "weights"
            amounts = self._balanced_weights(amounts, place)
        self._check_entry(amounts, kind.removesuffix("s"), place)
        self.first_places.setdefault(kind, place)
        self.by_step[step] = amounts

    def check_kinds(self, one_source: bool, ramp: bool) -> None:
        places = self.first_places
        if one_source and "counts" in places:
            raise ConfigError(f"With one_source, counts are batch sizes, which stay. Make {places['counts']} weights.")
        if len(places) > 1:
            both = " and ".join(places.values())
            raise ConfigError(f"A mix has counts or weights, but here are {both}. Use one kind.")
        if ramp and len(self.by_step) < 2:
            raise ConfigError(
                "ramp = true moves weights from one step's to the next. Add a [[schedule]], or leave it out."
            )
        if ramp and "counts" in places:
            raise ConfigError("ramp = true makes shares that are not whole. Give weights and batch_size, not counts.")

    def check_every_source_has_one(self, needs_weights: bool) -> None:
        if needs_weights and len(self._sources) == 1:  # a lone source has all the weight
            return
        if self._balance:
            missing = "size in balance"
        elif needs_weights:
            missing = "weight"
        else:
            missing = "count or weight"
        for name in self._sources:
            if not any(name in amounts for amounts in self.by_step.values()):
                raise ConfigError(f"sources.{name} has no {missing}. Give it one; 0 is allowed.")

    def _balanced_weights(self, table: dict[str, Any], place: str) -> dict[str, float]:
        self._balance = self._balance | table
        arguments = checked_arguments(self._balance, BALANCE, place)
        sizes: dict[str, float] = arguments.pop("sizes")
        self._check_entry(sizes, "weight", f"{place}.sizes")
        with placed(place):
            return balance(sizes, **arguments)

    def _check_entry(self, amounts: dict[str, Any], key: str, place: str) -> None:
        for name, amount in amounts.items():
            if name not in self._sources:
                raise ConfigError(f"{place}.{printable(name)} is not a source. {nearest(name, self._sources)}")
            check_value(amount, SOURCE[key], f"{place}.{name}")
