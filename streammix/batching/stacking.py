"""One field's values as one tensor, where they allow it."""

from collections.abc import Sequence
from contextlib import suppress
from functools import reduce
from typing import Any

import numpy as np
import torch
from torch.utils.data import get_worker_info

from streammix.shared_memory.tensors import stack

_NUMBERS = int | float | np.number | np.bool_
_ARRAYS = torch.Tensor | np.ndarray


def all_are(values: Sequence[Any], kinds: Any) -> bool:
    return all(issubclass(kind, kinds) for kind in set(map(type, values)))


def stacked(values: list[Any], exact: bool) -> Any:
    """A tensor of numbers or of equal-shaped arrays, and otherwise a list.

    With `exact`, values of several types stay a list if their common type would round one of them.
    """
    if isinstance(values[0], str | bytes):
        return values
    # These are raised for what torch cannot hold or promote: strings, objects, long doubles, sparse tensors.
    with suppress(TypeError, _Unstackable):
        if all_are(values, _NUMBERS):
            return _stack_numbers(values, exact)
        if all_are(values, _ARRAYS) and len({tuple(value.shape) for value in values}) == 1:
            return _stack_arrays([as_tensor(value) for value in values], exact)
    return unstacked(values)


def unstacked(values: list[Any]) -> list[Any]:
    return [_sendable(value) if isinstance(value, torch.Tensor) else value for value in values]


def padded(values: list[Any], filler: float) -> tuple[torch.Tensor, torch.Tensor]:
    """The values filled up along their last axis, and their lengths."""
    tensors = [as_tensor(value if isinstance(value, _ARRAYS) else np.asarray(value)) for value in values]
    leading_shapes = {tuple(one.shape[:-1]) for one in tensors}
    if len(leading_shapes) > 1 or not all(one.ndim for one in tensors):
        raise ValueError(f"only the last axis may differ, but the shapes are {sorted({t.shape for t in tensors})[:4]}")
    lengths = [one.shape[-1] for one in tensors]
    shape = len(tensors), *leading_shapes.pop(), max(lengths)
    batch = torch.full(shape, filler, dtype=_padded_dtype(tensors, filler))
    for row, one in enumerate(tensors):
        batch[row, ..., : lengths[row]] = one
    return batch, torch.tensor(lengths)


def _padded_dtype(tensors: list[torch.Tensor], filler: float) -> torch.dtype:
    """The values' common type, widened if it cannot hold the filler. The type of an empty value does not count."""
    filler_tensor = torch.tensor(filler)
    dtypes = {one.dtype for one in tensors if one.numel()} or {filler_tensor.dtype}
    dtype = reduce(torch.promote_types, dtypes)
    is_integral = not (dtype.is_floating_point or dtype.is_complex)
    if is_integral and filler_tensor.to(dtype).item() != filler:
        return torch.promote_types(dtype, filler_tensor.dtype)
    return dtype


def as_tensor(value: Any) -> torch.Tensor:
    if isinstance(value, torch.Tensor):
        return _sendable(value)
    # torch takes no array that is read-only, as a decoded image is, or flipped, or of another byte order.
    strides_fit = all(stride >= 0 and not stride % (value.itemsize or 1) for stride in value.strides)
    if not (value.flags.writeable and value.dtype.isnative and strides_fit):
        value = value.astype(value.dtype.newbyteorder("="), order="C")
    if value.dtype.char == "Q":  # unsigned long long, which torch knows only under its other name
        value = value.view(np.uint64)
    return torch.from_numpy(value)


class _Unstackable(Exception):
    pass


def _sendable(tensor: torch.Tensor) -> torch.Tensor:
    """Detached in a worker, since an autograd graph cannot be sent to another process."""
    if tensor.requires_grad and get_worker_info():
        return tensor.detach()
    return tensor


def _stack_numbers(values: list[Any], exact: bool) -> torch.Tensor:
    numbers = np.array(values)
    integers_became_floats = numbers.dtype.kind == "f" and not all_are(values, float | np.floating)
    if integers_became_floats:
        if all_are(values, int):  # no one integer type holds them all
            raise _Unstackable
        if exact and _rounds_an_integer(values, numbers):
            raise _Unstackable
    if numbers.dtype.kind not in "biuf":
        raise _Unstackable
    return as_tensor(numbers)


def _rounds_an_integer(values: list[Any], floats: np.ndarray) -> bool:
    pairs = zip(values, floats.tolist(), strict=True)
    return any(isinstance(value, int | np.integer) and int(value) != as_float for value, as_float in pairs)


def _stack_arrays(tensors: list[torch.Tensor], exact: bool) -> torch.Tensor:
    if any(one.layout != torch.strided for one in tensors):
        raise _Unstackable
    dtypes = {one.dtype for one in tensors}
    if len(dtypes) > 1:
        try:
            dtype = reduce(torch.promote_types, dtypes)
        except RuntimeError:
            raise _Unstackable from None
        integral = [one for one in tensors if not (one.is_floating_point() or one.is_complex())]
        if exact and not all(one.to(dtype).real.to(one.dtype).equal(one) for one in integral):
            raise _Unstackable
        tensors = [one.to(dtype) for one in tensors]
    return stack(tensors)
