"""A digest of what a function does: its code, and the values that it holds or names.

It is the same in any process, and holds no internal name of streammix's, so that stored cursors outlive a release.

Each value is broken into parts, and its digest is the hash of their digests. `lambda x: x * SCALE` has as parts its
bytecode, its constants and defaults, and the value of the global `SCALE`. So with `SCALE = 2` it has another digest
than with `SCALE = 3`. Any change to which parts a value has, or to their order, makes stored cursors unusable.
"""

import argparse
import dataclasses
import hashlib
import inspect
import math
import operator
import re
import secrets
import sys
from collections import OrderedDict, deque
from collections.abc import Iterator
from contextlib import suppress
from datetime import date, timedelta
from enum import Enum
from functools import partial
from numbers import Number
from pathlib import PurePath
from types import CodeType, FunctionType, ModuleType, SimpleNamespace
from typing import Any

import msgspec
import numpy as np
import torch

from streammix.readers.dataset import DatasetData
from streammix.readers.shards import ShardData
from streammix.readers.stream import StreamData
from streammix.settings import Limits
from streammix.stages.source import Source

_DEPTH = 40
_MOST_VALUES_IN_THIS_PROCESS = 20_000  # that are looked into; a blocklist may have millions
# Their code counts by its name alone, so that stored cursors outlive an upgrade.
_LIBRARIES = sys.stdlib_module_names | {"streammix", "webdataset", "numpy", "torch", "PIL"}
_ATOMS = (type(None), str, bytes, bytearray, Number, range, slice, date, timedelta, np.dtype, np.generic, torch.dtype)
_GETTERS = (operator.itemgetter, operator.attrgetter, operator.methodcaller)
# Their compiled tokenizers have no attributes, and give their vocabulary only as the state for pickling.
_TOKENIZERS = ("tokenizers", "sentencepiece", "tiktoken")
_LIMITS_ON_SAMPLES = ("member_bytes", "header_bytes", "expanded_bytes", "image_pixels")


def digest_of(value: object) -> str:
    return _Digester().digest(value, "", _DEPTH)


def digest_in_this_process(value: object) -> str:
    """It tells by their identity the objects that cannot be looked into, or are large. So it is not for storing."""
    try:
        return _Digester(by_identity=True).digest(value, "", _DEPTH)
    except Exception:  # looking at a user's objects runs their code, and that must not fail a batch
        return secrets.token_hex(16)


def _module_of(value: object) -> str:
    return str(getattr(value, "__module__", None) or "")


def _is_ours(value: object) -> bool:
    return _module_of(value).partition(".")[0] == "streammix"


def _name_of(code: type | FunctionType) -> str:
    """Empty for what is internal to streammix."""
    is_public = code.__qualname__.partition(".")[0] in sys.modules["streammix"].__all__
    if _is_ours(code) and not is_public:
        return ""
    return code.__qualname__


def _is_library(module: str) -> bool:
    return module.partition(".")[0] in _LIBRARIES


def _is_installed(module: str) -> bool:
    return _is_library(module) or "-packages" in str(getattr(sys.modules.get(module), "__file__", ""))


def _names_in(code: CodeType) -> set[str]:
    return set(code.co_names).union(*(_names_in(one) for one in code.co_consts if isinstance(one, CodeType)))


@dataclasses.dataclass
class _Referenced:
    """A value that code names, and was not handed. Another module's globals may differ between processes."""

    value: object


class _Digester:
    def __init__(self, by_identity: bool = False) -> None:
        self._by_identity = by_identity
        self._values_left = _MOST_VALUES_IN_THIS_PROCESS
        self._known: dict[tuple[int, bool], tuple[object, str]] = {}  # it holds the value, so that its id stays its own

    def digest(self, value: Any, home: str, depth: int) -> str:
        """`home` is the module of the nearest function that was handed over."""
        is_referenced = type(value) is _Referenced
        if is_referenced:
            value = value.value
        if isinstance(value, _ATOMS) and not isinstance(value, Enum):
            return ascii(value)
        key = id(value), is_referenced
        if key in self._known:
            return self._known[key][1]
        if not depth:
            return "deep"
        if self._by_identity and self._is_too_large(value):
            return f"at {id(value)}"

        self._known[key] = value, "itself"  # for a value that holds itself
        if isinstance(value, FunctionType) and not is_referenced:
            home = _module_of(value)
        elif not home and not _is_library(_module_of(type(value))):
            home = _module_of(type(value))
        parts = [self.digest(part, home, depth - 1) for part in self._parts(value, home, depth - 1)]
        digest = hashlib.blake2b(ascii(parts).encode(), digest_size=16).hexdigest()
        self._known[key] = value, digest
        return digest

    def _is_too_large(self, value: object) -> bool:
        size = 1
        if isinstance(value, set | frozenset | tuple | list | deque | dict):
            size = len(value)
        elif isinstance(value, np.ndarray | torch.Tensor):
            size = math.prod(value.shape)
        if size > self._values_left:
            return True
        self._values_left -= size
        return False

    def _parts(self, value: Any, home: str, depth: int) -> Iterator[object]:
        kind = type(value)
        yield _name_of(kind)
        if isinstance(value, Source):
            yield from _source_parts(value)
            if self._by_identity and isinstance(value.data, StreamData):  # it has no fingerprint to tell its data
                yield value.data.origin
        elif _is_ours(kind) and isinstance(getattr(value, "_source", None), Source):  # such as a joined Shards
            yield vars(value)["_source"]
        elif isinstance(value, set | frozenset):
            yield from sorted(self.digest(item, home, depth) for item in value)
        elif isinstance(value, tuple | list | deque):
            yield from value
        elif isinstance(value, dict):
            pairs = [(self.digest(key, home, depth), item) for key, item in value.items()]
            if kind is not OrderedDict:  # one that was filled from a set has another order in each process
                pairs.sort(key=operator.itemgetter(0))
            for pair in pairs:
                yield from pair
        elif isinstance(value, np.ndarray | torch.Tensor):
            yield from (value.dtype, tuple(value.shape), _contents(value))
        elif isinstance(value, Enum):
            yield from (value.name, value.value)
        elif isinstance(value, re.Pattern):
            yield from (value.pattern, value.flags)
        elif isinstance(value, PurePath):
            yield str(value) if self._by_identity else value.name
        elif isinstance(value, _GETTERS):
            yield value.__reduce__()
        elif isinstance(value, CodeType):
            yield from (value.co_code, value.co_names, *value.co_consts)
        elif isinstance(value, partial):
            yield from (value.func, value.args, value.keywords)
        elif isinstance(value, ModuleType):
            yield value.__name__
        elif isinstance(value, FunctionType):
            yield from _function_parts(value, home)
        elif isinstance(value, type):
            yield from _class_parts(value)
        elif isinstance(value, property):
            yield _Referenced(value.fget)
        elif inspect.isroutine(value) or isinstance(value, np.ufunc):  # a method, a built-in or a wrapper
            yield from (getattr(value, name, None) for name in ("__name__", "__self__"))
            yield from (_Referenced(getattr(value, name, None)) for name in ("__func__", "__wrapped__"))
        elif self._by_identity:
            yield from list(_object_parts(value)) or [id(value)]
        else:
            yield from _object_parts(value)


def _source_parts(source: Source) -> Iterator[object]:
    """Its stages and options. Its data is told by the fingerprint."""
    data = source.data
    pipeline = source.pipeline
    # Replicas may have other numbers of threads. That changes a batch only through which draws a sample gets.
    for call in pipeline.calls:
        yield call.method, {name: value for name, value in call.arguments.items() if name != "threads"}
    yield pipeline.draws and pipeline.draws_by_item
    yield pipeline.skips
    for name in _LIMITS_ON_SAMPLES:
        if getattr(pipeline.limits, name) != getattr(Limits(), name):
            yield name, getattr(pipeline.limits, name)
    if isinstance(data, ShardData):
        yield data.shuffle
    if isinstance(data, DatasetData):
        yield type(data.dataset)  # its attributes tell where its files lie, which may differ


def _contents(array: np.ndarray | torch.Tensor) -> object:
    with suppress(TypeError, RuntimeError):  # a sparse tensor, or one without data
        if isinstance(array, torch.Tensor):
            array = array.detach().contiguous().reshape(-1).view(torch.uint8).numpy(force=True)
        if array.dtype.hasobject:
            return array.tolist()
        if isinstance(array, np.memmap):  # a table that is mapped from a file may be larger than memory
            return None
        return hashlib.blake2b(array.tobytes()).digest()
    return None


def _function_parts(function: FunctionType, home: str) -> Iterator[object]:
    module = _module_of(function)
    for cell in function.__closure__ or ():
        with suppress(ValueError):  # it is empty
            yield cell.cell_contents
    if _is_library(module):
        yield _name_of(function)
        return
    yield from (function.__code__, function.__defaults__, function.__kwdefaults__)
    if module == home:
        yield from _referenced_globals(function)


def _referenced_globals(function: FunctionType) -> Iterator[_Referenced]:
    """The globals that its code names, and what it names of those that are the user's own modules."""
    names = sorted(_names_in(function.__code__))
    for value in _values_named(names, function.__globals__):
        yield _Referenced(value)
        if isinstance(value, ModuleType) and not _is_installed(value.__name__):
            yield from map(_Referenced, _values_named(names, vars(value)))


def _values_named(names: list[str], namespace: dict[str, Any]) -> list[Any]:
    return [namespace[name] for name in names if name in namespace]


def _class_parts(kind: type) -> Iterator[object]:
    yield _name_of(kind)
    for base in kind.__mro__:
        if _is_library(_module_of(base)):
            continue
        for name, member in sorted(vars(base).items()):
            is_code = inspect.isroutine(member) or isinstance(member, property)
            is_users_setting = not name.startswith("__") and not _is_installed(_module_of(base))
            if is_code or is_users_setting:
                yield from (name, _Referenced(member))


def _object_parts(value: Any) -> Iterator[object]:
    kind = type(value)
    if _is_ours(kind):  # such as the field by which a mix file sorts
        yield from getattr(value, "__dict__", {}).values()
    elif _module_of(kind).partition(".")[0] in _TOKENIZERS:
        yield value.__getstate__()
    elif _attributes_count(value):
        slots = [name for base in kind.__mro__ for name, one in vars(base).items() if inspect.ismemberdescriptor(one)]
        yield from (kind, getattr(value, "__dict__", None), [getattr(value, name, None) for name in slots])


def _attributes_count(value: Any) -> bool:
    """A library's objects that cannot be called are clients, logs and locks, which differ between processes."""
    module = _module_of(type(value))
    if dataclasses.is_dataclass(value) or isinstance(value, msgspec.Struct | SimpleNamespace | argparse.Namespace):
        return True
    if callable(value) and module.partition(".")[0] not in sys.stdlib_module_names:
        return True
    return not _is_installed(module)
