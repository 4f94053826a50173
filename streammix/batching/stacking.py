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
            return _numbers(values, exact)
        if all_are(values, _ARRAYS) and len({tuple(value.shape) for value in values}) == 1:
            return _arrays([as_tensor(value) for value in values], exact)
    return [_sendable(value) if isinstance(value, torch.Tensor) else value for value in values]


def padded(values: list[Any], filler: float) -> tuple[torch.Tensor, torch.Tensor]:
    """The values filled up along their last axis, and their lengths."""
    tensors = [as_tensor(value if isinstance(value, _ARRAYS) else np.asarray(value)) for value in values]
    if len(shapes := {tuple(one.shape[:-1]) for one in tensors}) > 1 or not all(one.ndim for one in tensors):
        raise ValueError(f"only the last axis may differ, but the shapes are {sorted({t.shape for t in tensors})[:4]}")
    dtype = reduce(torch.promote_types, {one.dtype for one in tensors if one.numel()} or {torch.tensor(filler).dtype})
    if not (dtype.is_floating_point or dtype.is_complex) and torch.tensor(filler).to(dtype).item() != filler:
        dtype = torch.promote_types(dtype, torch.tensor(filler).dtype)
    lengths = [one.shape[-1] for one in tensors]
    batch = torch.full((len(tensors), *shapes.pop(), max(lengths)), filler, dtype=dtype)
    for place, one in enumerate(tensors):
        batch[place, ..., : lengths[place]] = one
    return batch, torch.tensor(lengths)


def as_tensor(value: Any) -> torch.Tensor:
    if isinstance(value, torch.Tensor):
        return _sendable(value)
    # torch takes no array that is read-only, as a decoded image is, or flipped, or of another byte order.
    strides_fit = all(stride >= 0 and not stride % (value.itemsize or 1) for stride in value.strides)
    if not (value.flags.writeable and value.dtype.isnative and strides_fit):
        value = value.astype(value.dtype.newbyteorder("="), order="C")
    return torch.from_numpy(value.view(np.uint64) if value.dtype.char == "Q" else value)


class _Unstackable(Exception):
    pass


def _sendable(tensor: torch.Tensor) -> torch.Tensor:
    """A graph cannot leave its worker."""
    return tensor.detach() if tensor.requires_grad and get_worker_info() else tensor


def _numbers(values: list[Any], exact: bool) -> torch.Tensor:
    numbers = np.array(values)
    if numbers.dtype.kind == "f" and not all_are(values, float | np.floating):
        whole = (pair for pair in zip(values, numbers.tolist(), strict=True) if isinstance(pair[0], int | np.integer))
        if all_are(values, int) or (exact and any(int(value) != number for value, number in whole)):
            raise _Unstackable
    if numbers.dtype.kind not in "biuf":
        raise _Unstackable
    return as_tensor(numbers)


def _arrays(tensors: list[torch.Tensor], exact: bool) -> torch.Tensor:
    if any(one.layout != torch.strided for one in tensors):
        raise _Unstackable
    if len(dtypes := {one.dtype for one in tensors}) > 1:
        try:
            dtype = reduce(torch.promote_types, dtypes)
        except RuntimeError:
            raise _Unstackable from None
        whole = [one for one in tensors if not (one.is_floating_point() or one.is_complex())]
        if exact and not all(one.to(dtype).real.to(one.dtype).equal(one) for one in whole):
            raise _Unstackable
        tensors = [one.to(dtype) for one in tensors]
    return stack(tensors)
