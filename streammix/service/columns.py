"""Many values as one *column*, whose header says what they share, and whose bulk lies in buffers beside it.

Three samples `{"cls": 7, "image": <tensor of 3 x 8 x 8 bytes>}` become this header, and one buffer of 576 bytes:

    _Records(keys=["cls", "image"], fields=[_Atoms([7, 7, 7]), _Arrays("tensor", "torch.uint8", [(3, (3, 8, 8))])])

The names of these classes are their tags on the wire.
"""

import math
import re
from collections.abc import Sequence
from contextlib import suppress
from itertools import chain, islice, repeat
from typing import Annotated, Any, Literal, Protocol

import msgspec
import numpy as np
import torch

from streammix.service.values import CODECS, Segments, codec_for
from streammix.shared_memory.tensors import offer_stacked

_Size = Annotated[int, msgspec.Meta(ge=0, le=2**48)]

_ATOMS = {str, bytes, int, float, bool, type(None)}
_LARGE_BYTES = 16 << 10  # bytes values of this mean size are read straight into their objects
_DEPTH = 6  # below it there is only JSON data
_NUMERIC_DTYPE = re.compile(r"[<>|][biufc][0-9]{1,2}")
_TORCH_DTYPES = {
    str(dtype): dtype
    for dtype in vars(torch).values()
    if isinstance(dtype, torch.dtype) and not str(dtype).startswith("torch.q")  # not the quantized ones
}
_CONTAINERS = {"list": list, "tuple": tuple, "dict": dict}
_atom_decoder = msgspec.msgpack.Decoder(list[Any])


class Buffers(Protocol):
    """Gives the buffers in the order in which they were packed."""

    def read(self, size: int) -> bytes: ...

    def read_array(self, size: int) -> np.ndarray: ...


class _Column(msgspec.Struct, array_like=True, tag=lambda name: name.strip("_").lower()):
    pass


class _Atoms(_Column):
    """Small plain values, which lie in the header itself."""

    values: msgspec.Raw

    def unpack(self, buffers: Buffers) -> list[Any]:
        values = _atom_decoder.decode(self.values)
        if not set(map(type, values)) <= _ATOMS:
            raise ValueError("a value is no atom")
        return values


class _Blobs(_Column):
    """Large `bytes` values, each in a buffer of its own."""

    sizes: list[_Size]

    def unpack(self, buffers: Buffers) -> list[Any]:
        return list(map(buffers.read, self.sizes))


class _Coded(_Column):
    """Values that a codec packs one by one."""

    codec: str
    values: list[bytes]

    def unpack(self, buffers: Buffers) -> list[Any]:
        return list(map(CODECS[self.codec].unpack, self.values))


class _Arrays(_Column):
    """Arrays that lie end to end in one buffer, and come back as views of it."""

    kind: Literal["tensor", "array", "scalar"]
    dtype: str
    stacks: list[tuple[_Size, tuple[_Size, ...]]]  # so many of this shape

    def unpack(self, buffers: Buffers) -> list[Any]:
        dtype = self._checked_dtype()
        sizes = [count * math.prod(shape) * dtype.itemsize for count, shape in self.stacks]
        for (count, _), size in zip(self.stacks, sizes, strict=True):
            if not size and count != 1:  # or a few bytes of header could ask for any number of values
                raise ValueError("a stack is empty")

        buffer = buffers.read_array(sum(sizes))
        values: list[Any] = []
        start = 0
        for (count, shape), size in zip(self.stacks, sizes, strict=True):
            values += self._unstack(buffer[start : start + size], dtype, count, shape)
            if count > 1:
                offer_stacked(buffer, start)
            start += size
        return values

    def _checked_dtype(self) -> Any:
        if self.kind == "tensor":
            return _TORCH_DTYPES[self.dtype]
        if not _NUMERIC_DTYPE.fullmatch(self.dtype):
            raise ValueError("an array holds no numbers")
        return np.dtype(self.dtype)

    def _unstack(self, data: np.ndarray, dtype: Any, count: int, shape: tuple[int, ...]) -> Sequence[Any]:
        if self.kind == "tensor":
            if not data.size:
                return [torch.empty(shape, dtype=dtype)]
            return torch.from_numpy(data).view(dtype).view(count, *shape).unbind()
        stack = data.view(dtype).reshape(count, *shape)
        if self.kind == "array" and not shape:  # iterating gives scalars, not arrays of no dimension
            return [np.array(scalar, dtype) for scalar in stack]
        return list(stack)


class _Records(_Column):
    """Dicts with the same keys, or without keys tuples of one length."""

    keys: list[bytes] | None
    fields: "list[Column]"

    def unpack(self, buffers: Buffers) -> list[Any]:
        rows = zip(*[field.unpack(buffers) for field in self.fields], strict=True)
        if self.keys is None:
            return list(rows)
        keys = list(map(CODECS["text"].unpack, self.keys))
        if len(keys) != len(self.fields):
            raise ValueError("a field has no name")
        return list(map(dict, map(zip, repeat(keys), rows)))  # dict(zip(keys, row)), with no loop in Python


class _Lists(_Column):
    """Lists of any lengths, whose items lie end to end in one column."""

    kind: Literal["list", "tuple", "dict"]  # the last two only where they are empty
    lengths: list[_Size]
    items: "Column"

    def unpack(self, buffers: Buffers) -> list[Any]:
        items = self.items.unpack(buffers)
        if len(items) != sum(self.lengths):
            raise ValueError("the lengths are not those of the lists")
        container = _CONTAINERS[self.kind]
        rest = iter(items)
        return [container(islice(rest, length)) for length in self.lengths]


class _Mixed(_Column):
    """Values of several forms, with one column for each form."""

    which: list[_Size]  # for each value, the group that holds it
    groups: "list[Column]"

    def unpack(self, buffers: Buffers) -> list[Any]:
        groups = [group.unpack(buffers)[::-1] for group in self.groups]
        values = [groups[number].pop() for number in self.which]
        if any(groups):
            raise ValueError("a value has no place")
        return values


Column = _Atoms | _Blobs | _Coded | _Arrays | _Records | _Lists | _Mixed


def pack(values: Sequence[Any], buffers: Segments, depth: int = _DEPTH) -> Column:
    """Raises TypeError or ValueError for what would not come back the same."""
    kinds = set(map(type, values))
    if kinds == {bytes}:
        sizes = list(map(len, values))
        if sum(sizes) >= _LARGE_BYTES * len(values):
            buffers += values
            return _Blobs(sizes)
    if kinds <= _ATOMS:
        with suppress(OverflowError, UnicodeError):  # integers past 64 bits; a key's undecodable bytes
            return _Atoms(msgspec.Raw(msgspec.msgpack.encode(values)))

    forms = _forms_of(values, kinds)
    if forms.count(forms[0]) < len(forms):
        return _pack_mixed(values, forms, buffers, depth)

    kind = type(values[0])
    is_container = kind is list or kind is tuple or issubclass(kind, dict)
    if is_container and depth:
        return _pack_containers(values, buffers, depth - 1)
    codec = codec_for(kind)
    if kind is torch.Tensor:
        return _pack_tensors(values, buffers)
    if codec in ("array", "scalar") and values[0].dtype.kind in "biufc":
        return _pack_arrays(values, buffers)
    return _Coded(codec, list(map(CODECS[codec].pack, values)))


def _forms_of(values: Sequence[Any], kinds: set[type]) -> list[object]:
    if kinds == {dict}:
        return list(map(tuple, values))  # the usual case, in which the keys alone tell
    return list(map(_form_of, values))


def _form_of(value: Any) -> object:
    """What values must share to lie in one column."""
    kind = type(value)
    if kind is torch.Tensor or kind is np.ndarray:
        return kind, value.dtype
    if isinstance(value, dict):
        return kind, tuple(value)
    if kind is tuple:
        return kind, len(value)
    return kind, None


def _pack_mixed(values: Sequence[Any], forms: list[object], buffers: Segments, depth: int) -> Column:
    groups: dict[object, list[Any]] = {}
    for form, value in zip(forms, values, strict=True):
        groups.setdefault(form, []).append(value)
    numbers = {form: number for number, form in enumerate(groups)}
    return _Mixed([numbers[form] for form in forms], [pack(group, buffers, depth) for group in groups.values()])


def _pack_containers(values: Sequence[Any], buffers: Segments, depth: int) -> Column:
    first = values[0]
    kind: Any = type(first).__name__
    if isinstance(first, dict):
        kind = "dict"

    if kind == "list" or not first:
        items = list(chain.from_iterable(values))
        return _Lists(kind, list(map(len, values)), pack(items, buffers, depth))
    if kind == "tuple":
        return _Records(None, [pack(field, buffers, depth) for field in zip(*values, strict=True)])
    if not all(isinstance(key, str) for key in first):
        raise TypeError("a dict whose keys are not all text")
    fields = [pack([value[key] for value in values], buffers, depth) for key in first]
    return _Records(list(map(CODECS["text"].pack, first)), fields)


def _pack_tensors(tensors: Sequence[torch.Tensor], buffers: Segments) -> Column:
    dtype = str(tensors[0].dtype)
    if dtype not in _TORCH_DTYPES or any(tensor.layout != torch.strided or tensor.is_nested for tensor in tensors):
        raise TypeError("a sparse, nested or quantized tensor")
    try:
        arrays = [tensor.numpy(force=True) for tensor in tensors]
    except TypeError:  # a type that NumPy lacks
        arrays = [tensor.detach().cpu().contiguous().view(-1).view(torch.uint8).numpy() for tensor in tensors]
    buffers.append(_end_to_end(arrays))
    return _Arrays("tensor", dtype, _stacks_of(tensors))


def _pack_arrays(values: Sequence[Any], buffers: Segments) -> Column:
    """NumPy's arrays or scalars."""
    first = values[0]
    buffers.append(_end_to_end(values))
    if type(first) is np.ndarray:
        return _Arrays("array", first.dtype.str, _stacks_of(values))
    return _Arrays("scalar", first.dtype.str, _stacks_of(values))


def _stacks_of(values: Sequence[Any]) -> list[tuple[int, tuple[int, ...]]]:
    """Each run of equal shapes, with its length. An empty array is a run by itself."""
    stacks: list[tuple[int, tuple[int, ...]]] = []
    for value in values:
        shape = value.shape
        if stacks and stacks[-1][1] == shape and all(shape):
            count, stacked_shape = stacks[-1]
            stacks[-1] = count + 1, stacked_shape
        else:
            stacks.append((1, tuple(shape)))
    return stacks


def _end_to_end(arrays: Sequence[Any]) -> memoryview:
    joined: np.ndarray = np.concatenate(arrays, axis=None, dtype=arrays[0].dtype)
    return joined.view(np.uint8).data
