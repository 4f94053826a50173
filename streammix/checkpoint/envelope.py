"""The stored form of every state: `{"format": 3, "step": 40, "state": "<text>"}`.

It has just these keys at every step, because torch.distributed.checkpoint flattens nested dicts and loads only the keys
that a fresh object has. The text is JSON, deflated and in base 64. It holds the step again, and zlib adds a checksum.
Long texts that do not change from step to step are attached to it, each after a full stop.
"""

import base64
import zlib
from collections.abc import Callable, Iterable, Mapping
from typing import Any, TypeVar

import msgspec

from streammix.errors import StateError

T = TypeVar("T")

FORMAT = 3

_LARGEST_EXPANDED = 1 << 30
_FASTEST = 1  # zlib's level


def encode(body: object, step: int, attached: Iterable[str] = ()) -> dict[str, Any]:
    deflated = zlib.compress(msgspec.json.encode((step, body)), _FASTEST)
    return {"format": FORMAT, "step": step, "state": ".".join([base64.b64encode(deflated).decode(), *attached])}


def attachments(stored: Mapping[str, Any]) -> list[str]:
    """Of a state that `decode` has read."""
    if stored["format"] < FORMAT:
        return []
    return list(stored["state"].split(".")[1:])


def decode(stored: object, kind: type[T], migrate: Callable[[Mapping[str, Any]], T]) -> T:
    """`migrate` reads the earlier formats."""
    if not isinstance(stored, Mapping) or not isinstance(stored.get("format"), int):
        raise StateError(f"Expected what state_dict() returned, a dict with a format, but got {stored!r:.80}.")
    version = stored["format"]
    if not 1 <= version <= FORMAT:
        raise StateError(f"The state has format {version}; this release reads up to {FORMAT}. Upgrade streammix.")
    try:
        if version < FORMAT:
            return migrate(stored)
        return _decode(stored, kind)
    except (ValueError, TypeError, zlib.error, msgspec.MsgspecError, RecursionError) as error:
        raise StateError(f"The state is damaged: {error}. Resume from an earlier checkpoint.") from None


def _decode(stored: Mapping[str, Any], kind: type[T]) -> T:
    if not isinstance(stored.get("state"), str):
        raise ValueError('it has no text under "state"')
    inflater = zlib.decompressobj()
    plain = inflater.decompress(base64.b64decode(stored["state"].partition(".")[0], validate=True), _LARGEST_EXPANDED)
    if not inflater.eof:
        raise ValueError("it is cut short")
    step, body = msgspec.json.decode(plain, type=tuple[int, msgspec.Raw])
    if step != stored.get("step"):
        raise ValueError(f"it was saved at step {step}, but says {stored.get('step')!r:.20}")
    return msgspec.json.decode(body, type=kind)
