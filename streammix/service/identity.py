"""One digest for all that decides a mix's batches, so that a replica of another mix is noticed."""

import hashlib
import inspect
from collections.abc import Iterator
from functools import partial
from types import CodeType, FunctionType

import msgspec

from streammix.pipeline.decoding import Decode
from streammix.pipeline.fields import Fields, MapFields, Rename
from streammix.pipeline.images.decoder import DecodeImage
from streammix.pipeline.packing import Packing
from streammix.pipeline.stage import Stage
from streammix.run.lane import LocalSupply

_DEPTH = 8
_OUR_STAGES = (Decode, DecodeImage, Fields, MapFields, Packing, Rename)


def identity_of(supply: LocalSupply) -> str:
    """Stored cursors hold it, so it stays the same for every mix that an earlier release could serve."""
    stages = [[_described(stage) for stage in source.pipeline.stages] for source in supply.sources.values()]
    return hashlib.blake2b(msgspec.json.encode(supply.blueprint) + ascii(stages).encode(), digest_size=8).hexdigest()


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
    elif isinstance(value, _OUR_STAGES):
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
