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
    """None where batches are already."""
    try:
        device = torch.device("cpu" if given is None else given)
    except (RuntimeError, TypeError) as error:
        raise ConfigError(f'device must be one such as "cuda" or "cuda:1", but is {given!r:.80} ({error}).') from None
    module = getattr(torch, device.type, None)
    if hasattr(module, "device_count") and (device.index or 0) >= (count := module.device_count()):  # type: ignore[union-attr]
        raise ConfigError(f"device is {device}, but torch finds {count} of that kind. Name another, or leave it out.")
    return None if device.type == "cpu" else device


def has_streams(device: torch.device | None) -> bool:
    """Such a device copies from pinned memory while it computes."""
    return device is not None and device.type in _WITH_STREAMS


def as_current(device: torch.device | None) -> AbstractContextManager[Any]:
    """Or pinning would set up the first GPU in every rank's process."""
    return torch.get_device_module(device).device(device) if has_streams(device) else nullcontext()


class _Underway(NamedTuple):
    message: BatchMessage
    copied: Any  # the side stream's event


class Ahead:
    """What `receive` gives, on the device. An error waits until its batch is asked for."""

    def __init__(self, receive: Callable[[], BatchMessage | None], device: torch.device) -> None:
        self._receive, self._device = receive, device
        self._module = torch.get_device_module(device) if has_streams(device) else None
        self._side = self._module.Stream(device) if self._module else None
        self._warned = False
        self._next = self._begin()

    def receive(self) -> BatchMessage | None:
        if isinstance(this := self._next, Exception):
            raise this
        if this is None:
            return None
        self._next = self._begin()
        main, moved = self._module.current_stream(self._side.device) if self._module and self._side else None, []
        if main:
            main.wait_event(this.copied)

        def arrive(value: Any) -> Any:
            moved.append(value)
            if not isinstance(value, torch.Tensor):
                return value.to(self._device)
            if main:
                value.record_stream(main)  # or the side stream could reuse its memory during the step
            return value

        batch = _mapped(this.message.batch, arrive)
        if not (moved or this.message.is_empty or self._warned):
            self._warned = True
            warnings.warn(
                f"device={self._device} had no effect: a batch holds no tensor in its dicts, lists, tuples and "
                "dataclasses, and no object with a method `to`. Have a stage or collate_fn make tensors.",
                stacklevel=2,
            )
        return this.message._replace(batch=batch)

    def _begin(self) -> _Underway | Exception | None:
        def send(value: Any) -> Any:
            return value.to(self._device, non_blocking=bool(self._side)) if isinstance(value, torch.Tensor) else value

        try:
            with as_current(self._device):
                if (message := self._receive()) is None:
                    return None
            with self._module.stream(self._side) if self._module else nullcontext():
                batch = _mapped(message.batch, send)
            return _Underway(message._replace(batch=batch), self._side.record_event() if self._side else None)
        except Exception as error:
            return error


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
        (changed := copy.copy(value)).update(entries)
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
