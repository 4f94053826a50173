"""What it takes to work with the clients, servers and cursors of format 1. Their `id` must never change."""

import hashlib
import inspect
from collections.abc import Iterator
from functools import partial
from types import CodeType, FunctionType

import msgspec
from msgspec.structs import replace

from streammix.pipeline.decoding import Decode
from streammix.pipeline.fields import Fields
from streammix.pipeline.packing import Packing
from streammix.pipeline.stage import Stage
from streammix.plan.blueprint import Blueprint
from streammix.plan.layout import Facts
from streammix.plan.leftovers import listed
from streammix.plan.recipe import Recipe
from streammix.plan.state import State
from streammix.run.lane import LocalSupply
from streammix.service.traits import settings_of

_DEPTH = 8
_KNOWN: dict[type, list[str]] = {
    Blueprint: ["sources", "recipe", "seed", "buffer", "lanes", "steps_per_epoch", "until"],
    Facts: ["kind", "fingerprint", "computable", "samples", "shards", "size", "typical", "whole", "bare"],
    Recipe: ["names", "steps", "shares"],
    Packing: ["length", "field", "separator"],
}


def fits(supply: LocalSupply) -> bool:
    """Whether a client of format 1 can plan this mix. It would drop what it does not know from its states."""
    blueprint = replace(supply.blueprint, recut=())  # it plans packed sources by samples, which any server follows
    stages = [one for source in supply.sources.values() for one in source.pipeline.stages]
    parts = [
        blueprint,
        blueprint.recipe,
        *blueprint.sources.values(),
        *(one.settings for one in stages if one.settings),
    ]
    return all(stage.kind in ("one", "filter", "packed") for stage in stages) and all(
        type(part) in _KNOWN and settings_of(part).keys() <= set(_KNOWN[type(part)]) for part in parts
    )


def state_for(state: State) -> State:
    """As such a server takes it. It pads an until="once" pass with further samples, and not with one."""
    sources = {name: listed(replace(one, deal=replace(one.deal, repeats=False))) for name, one in state.sources.items()}
    return replace(state, sources=sources)


def id_of(supply: LocalSupply) -> str:
    stages = [[_described(stage) for stage in source.pipeline.stages] for source in supply.sources.values()]
    known = {name: getattr(supply.blueprint, name) for name in _KNOWN[Blueprint]}
    return hashlib.blake2b(msgspec.json.encode(known) + ascii(stages).encode(), digest_size=8).hexdigest()


def _described(stage: Stage) -> tuple[object, ...]:
    keep = stage.function
    function = (lambda sample: sample if keep(sample) else None) if stage.kind == "filter" else keep
    options = ["rng"] * (stage.randomness == "rng") + [stage.on_error] * bool(stage.on_error)
    return stage.name, *_traits(function, _DEPTH), *options


def _traits(value: object, depth: int) -> Iterator[object]:
    """A function's code and the constants that it uses, but not its file or lines. Other objects give their class."""
    parts: list[object] = []
    if value is None or isinstance(value, str | bytes | int | float):
        yield value
    elif isinstance(value, set | frozenset):
        yield sorted(ascii(list(_traits(item, depth - 1))) for item in value)
    elif isinstance(value, tuple | list):
        parts = list(value)
    elif isinstance(value, dict):
        parts = list(value.items())
    elif isinstance(value, CodeType):
        parts = [value.co_code, value.co_names, *value.co_consts]
    elif isinstance(value, partial):
        parts = [value.func, value.args, value.keywords]
    elif inspect.ismethod(value):
        parts = [value.__self__, value.__name__]
    elif isinstance(value, Packing):
        parts = [getattr(value, name) for name in _KNOWN[Packing]]
    elif isinstance(value, Decode | Fields):
        parts = [setting for name, setting in vars(value).items() if name != "_basic"]
    elif isinstance(value, FunctionType):
        used = inspect.getclosurevars(value)
        # Other modules' functions are not followed: their globals may hold what differs between processes.
        near = [
            found
            for _, found in sorted(used.globals.items())
            if not isinstance(found, FunctionType) or found.__module__ == value.__module__
        ]
        parts = [value.__code__, value.__defaults__, *used.nonlocals.values(), *near]
    else:
        yield type(value).__qualname__
    for part in parts if depth else ():
        yield from _traits(part, depth - 1)
