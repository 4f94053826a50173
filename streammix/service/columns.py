"""Many values as one *column*, whose header says what they share, and whose bulk lies in buffers beside it."""

import math
import re
from collections.abc import Sequence
from contextlib import suppress
from itertools import accumulate, chain, islice, pairwise, repeat
from typing import Annotated, Any, Literal, Protocol

import msgspec
import numpy as np
import torch

from streammix.runtime.handover import offer_stacked
from streammix.service.values import CODECS, Pieces, codec_for

_Size = Annotated[int, msgspec.Meta(ge=0, le=2**48)]

_ATOMS = {str, bytes, int, float, bool, type(None)}
_LARGE = 16 << 10  # bytes values of this mean size are read straight into their objects
_DEPTH = 6  # below it there is only JSON data
_NUMBER = re.compile(r"[<>|][biufc][0-9]{1,2}")
_TORCH = {str(dtype): dtype for dtype in vars(torch).values() if isinstance(dtype, torch.dtype)}
_TORCH = {name: dtype for name, dtype in _TORCH.items() if not name.startswith("torch.q")}
_atoms = msgspec.msgpack.Decoder(list[Any])


class Buffers(Protocol):
    """Gives the buffers in the order in which they were packed."""

    def read(self, size: int) -> bytes: ...

    def read_array(self, size: int) -> np.ndarray: ...


class _Column(msgspec.Struct, array_like=True, tag=lambda name: name.strip("_").lower()):
    pass


class _Atoms(_Column):
    values: msgspec.Raw

    def unpack(self, buffers: Buffers) -> list[Any]:
        if not set(map(type, values := _atoms.decode(self.values))) <= _ATOMS:
            raise ValueError("a value is no atom")
        return values


class _Blobs(_Column):
    sizes: list[_Size]

    def unpack(self, buffers: Buffers) -> list[Any]:
        return list(map(buffers.read, self.sizes))


class _Coded(_Column):
    """Each value by itself."""

    codec: str
    values: list[bytes]

    def unpack(self, buffers: Buffers) -> list[Any]:
        return list(map(CODECS[self.codec].unpack, self.values))


class _Arrays(_Column):
    """They lie end to end in one buffer, and come back as views of it."""

    kind: Literal["tensor", "array", "scalar"]
    dtype: str
    stacks: list[tuple[_Size, tuple[_Size, ...]]]  # so many of this shape

    def unpack(self, buffers: Buffers) -> list[Any]:
        if self.kind != "tensor" and not _NUMBER.fullmatch(self.dtype):
            raise ValueError("an array holds no numbers")
        dtype: Any = _TORCH[self.dtype] if self.kind == "tensor" else np.dtype(self.dtype)
        sizes = [count * math.prod(shape) * dtype.itemsize for count, shape in self.stacks]
        if any(count != 1 and not size for (count, _), size in zip(self.stacks, sizes, strict=True)):
            raise ValueError("a stack is empty")
        whole, values = buffers.read_array(sum(sizes)), list[Any]()
        for (count, shape), (start, stop) in zip(self.stacks, pairwise(accumulate(sizes, initial=0)), strict=True):
            if self.kind != "tensor":
                stack = whole[start:stop].view(dtype).reshape(count, *shape)
                values += list(stack) if shape or self.kind == "scalar" else [np.array(one, dtype) for one in stack]
            elif start == stop:
                values.append(torch.empty(shape, dtype=dtype))
            else:
                values += torch.from_numpy(whole[start:stop]).view(dtype).view(count, *shape).unbind()
            if count > 1:
                offer_stacked(whole, start)
        return values


class _Records(_Column):
    """Dicts with the same keys, or without keys tuples of one length."""

    keys: list[bytes] | None
    fields: "list[Column]"

    def unpack(self, buffers: Buffers) -> list[Any]:
        rows = zip(*[field.unpack(buffers) for field in self.fields], strict=True)
        if self.keys is None:
            return list(rows)
        if len(keys := list(map(CODECS["text"].unpack, self.keys))) != len(self.fields):
            raise ValueError("a field has no name")
        return list(map(dict, map(zip, repeat(keys), rows)))


class _Lists(_Column):
    kind: Literal["list", "tuple", "dict"]  # the last two only where they are empty
    lengths: list[_Size]
    items: "Column"

    def unpack(self, buffers: Buffers) -> list[Any]:
        if len(items := self.items.unpack(buffers)) != sum(self.lengths):
            raise ValueError("the lengths are not those of the lists")
        kind, rest = {"list": list, "tuple": tuple, "dict": dict}[self.kind], iter(items)
        return [kind(islice(rest, length)) for length in self.lengths]


class _Mixed(_Column):
    which: list[_Size]  # for each value, the group that holds it
    groups: "list[Column]"

    def unpack(self, buffers: Buffers) -> list[Any]:
        groups = [group.unpack(buffers)[::-1] for group in self.groups]
        values = [groups[number].pop() for number in self.which]
        if any(groups):
            raise ValueError("a value has no place")
        return values


Column = _Atoms | _Blobs | _Coded | _Arrays | _Records | _Lists | _Mixed


def pack(values: Sequence[Any], buffers: Pieces, depth: int = _DEPTH) -> Column:
    """Raises TypeError or ValueError for what would not come back the same."""
    kinds = set(map(type, values))
    if kinds == {bytes} and sum(sizes := list(map(len, values))) >= _LARGE * len(values):
        buffers += values
        return _Blobs(sizes)
    if kinds <= _ATOMS:
        with suppress(OverflowError, UnicodeError):  # integers past 64 bits; a key's undecodable bytes
            return _Atoms(msgspec.Raw(msgspec.msgpack.encode(values)))
    kind = next(iter(kinds))
    forms = list(map(tuple if kinds == {dict} else _form_of, values))
    if forms.count(forms[0]) < len(forms):
        groups: dict[object, tuple[int, list[Any]]] = {}
        for form, value in zip(forms, values, strict=True):
            groups.setdefault(form, (len(groups), []))[1].append(value)
        return _Mixed([groups[form][0] for form in forms], [pack(one, buffers, depth) for _, one in groups.values()])
    if depth and (kind is list or kind is tuple or issubclass(kind, dict)):
        return _nested(values, buffers, depth - 1)
    if kind is torch.Tensor or (codec_for(kind) in ("array", "scalar") and values[0].dtype.kind in "biufc"):
        return _arrays(values, buffers)
    return _Coded(codec := codec_for(kind), list(map(CODECS[codec].pack, values)))


def _form_of(value: Any) -> object:
    kind = type(value)
    if kind is torch.Tensor or kind is np.ndarray:
        return kind, value.dtype
    return kind, tuple(value) if isinstance(value, dict) else len(value) if kind is tuple else None


def _nested(values: Sequence[Any], buffers: Pieces, depth: int) -> Column:
    kind: Any = "dict" if isinstance(first := values[0], dict) else type(first).__name__
    if kind == "list" or not first:
        return _Lists(kind, list(map(len, values)), pack(list(chain.from_iterable(values)), buffers, depth))
    if kind == "tuple":
        return _Records(None, [pack(field, buffers, depth) for field in zip(*values, strict=True)])
    if not all(isinstance(key, str) for key in first):
        raise TypeError("a dict whose keys are not all text")
    fields = [pack([value[key] for value in values], buffers, depth) for key in first]
    return _Records(list(map(CODECS["text"].pack, first)), fields)


def _arrays(values: Sequence[Any], buffers: Pieces) -> Column:
    first, stacks = values[0], list[tuple[int, tuple[int, ...]]]()
    for shape in (value.shape for value in values):
        if stacks and stacks[-1][1] == shape and all(shape):
            stacks[-1] = stacks[-1][0] + 1, stacks[-1][1]
        else:
            stacks.append((1, tuple(shape)))
    if type(first) is torch.Tensor:
        if str(first.dtype) not in _TORCH or any(one.layout != torch.strided or one.is_nested for one in values):
            raise TypeError("a sparse, nested or quantized tensor")
        column = _Arrays("tensor", str(first.dtype), stacks)
        try:
            values = [one.numpy(force=True) for one in values]
        except TypeError:  # a type that NumPy lacks
            values = [one.detach().cpu().contiguous().view(-1).view(torch.uint8).numpy() for one in values]
    else:
        column = _Arrays("array" if type(first) is np.ndarray else "scalar", first.dtype.str, stacks)
    buffers.append(np.concatenate(values, axis=None, dtype=values[0].dtype).view(np.uint8).data)
    return column
