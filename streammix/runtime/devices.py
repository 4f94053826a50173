"""Move batches to the trainer's device, one batch ahead, so that the copy overlaps the step before it."""

import copy
import dataclasses
import warnings
from collections.abc import Callable, Mapping, MutableMapping
from contextlib import AbstractContextManager, nullcontext
from typing import Any, NamedTuple

import torch

from streammix.errors import ConfigError
from streammix.runtime.run import BatchMessage

_WITH_STREAMS = ("cuda", "xpu")


def checked_device(given: Any) -> torch.device | None:
    """The device that a user has named. None for the CPU, where batches are already."""
    try:
        device = torch.device("cpu" if given is None else given)
    except (RuntimeError, TypeError) as error:
        raise ConfigError(f'device must be one such as "cuda" or "cuda:1", but is {given!r:.80} ({error}).') from None
    module: Any = getattr(torch, device.type, None)
    if hasattr(module, "device_count"):
        count = module.device_count()
        if (device.index or 0) >= count:
            raise ConfigError(
                f"device is {device}, but torch finds {count} of that kind. Name another, or leave it out."
            )
    if device.type == "cpu":
        return None
    return device


def has_streams(device: torch.device | None) -> bool:
    """Whether the device can copy from pinned memory while it computes."""
    return device is not None and device.type in _WITH_STREAMS


def as_current(device: torch.device | None) -> AbstractContextManager[Any]:
    """Make it the current device. Otherwise pinning would set up the first GPU in every rank's process."""
    context: AbstractContextManager[Any] = nullcontext()
    if has_streams(device):
        context = torch.get_device_module(device).device(device)
    return context


class _Copying(NamedTuple):
    """A batch whose copy to the device has begun."""

    message: BatchMessage
    done: Any  # the event on the copying stream, or None on a device without streams


class DevicePrefetcher:
    """Gives the batches of `receive` on the device. An error waits until its batch is asked for."""

    def __init__(self, receive: Callable[[], BatchMessage | None], device: torch.device) -> None:
        self._receive = receive
        self._device = device
        self._module: Any = None  # such as torch.cuda
        self._copy_stream: Any = None
        if has_streams(device):
            self._module = torch.get_device_module(device)
            self._copy_stream = self._module.Stream(device)
        self._has_warned = False
        self._next = self._prefetch()

    def receive(self) -> BatchMessage | None:
        current = self._next
        if isinstance(current, Exception):
            raise current
        if current is None:
            return None
        self._next = self._prefetch()
        return self._finish_copy(current)

    def _prefetch(self) -> _Copying | Exception | None:
        try:
            with as_current(self._device):
                message = self._receive()
            if message is None:
                return None
            return self._begin_copy(message)
        except Exception as error:
            return error

    def _begin_copy(self, message: BatchMessage) -> _Copying:
        has_stream = self._copy_stream is not None

        def copy_tensor(value: Any) -> Any:
            if isinstance(value, torch.Tensor):
                return value.to(self._device, non_blocking=has_stream)
            return value

        if not has_stream:
            return _Copying(message._replace(batch=_mapped(message.batch, copy_tensor)), None)
        with self._module.stream(self._copy_stream):
            batch = _mapped(message.batch, copy_tensor)
        return _Copying(message._replace(batch=batch), self._copy_stream.record_event())

    def _finish_copy(self, copying: _Copying) -> BatchMessage:
        """Make the trainer's stream wait for the tensors, and move the other objects that have a method `to`."""
        trainers_stream = None
        if self._copy_stream is not None:
            trainers_stream = self._module.current_stream(self._copy_stream.device)
            trainers_stream.wait_event(copying.done)
        moved_any = False

        def hand_over(value: Any) -> Any:
            nonlocal moved_any
            moved_any = True
            if not isinstance(value, torch.Tensor):
                return value.to(self._device)
            if trainers_stream is not None:
                value.record_stream(trainers_stream)  # or the copying stream could reuse its memory during the step
            return value

        batch = _mapped(copying.message.batch, hand_over)
        if not (moved_any or batch is None or copying.message.is_empty or self._has_warned):
            self._has_warned = True
            warnings.warn(
                f"device={self._device} had no effect: a batch holds no tensor in its dicts, lists, tuples and "
                "dataclasses, and no object with a method `to`. Have a stage or collate_fn make tensors.",
                stacklevel=3,
            )
        return copying.message._replace(batch=batch)


def _mapped(value: Any, move: Callable[[Any], Any]) -> Any:
    """A copy of the containers, with `move` applied to tensors and to other objects that can move themselves."""
    if isinstance(value, str | bytes | type):
        return value
    if callable(getattr(type(value), "to", None)):
        return move(value)
    if isinstance(value, Mapping):
        entries = {key: _mapped(entry, move) for key, entry in value.items()}
        if not isinstance(value, MutableMapping):
            return entries
        changed = copy.copy(value)
        changed.update(entries)
        return changed
    if isinstance(value, tuple) and hasattr(value, "_fields"):
        return type(value)(*(_mapped(entry, move) for entry in value))
    if isinstance(value, list | tuple):
        return type(value)([_mapped(entry, move) for entry in value])
    if dataclasses.is_dataclass(value):
        value = copy.copy(value)
        for field in dataclasses.fields(value):
            object.__setattr__(value, field.name, _mapped(getattr(value, field.name), move))
    return value
