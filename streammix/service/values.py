"""The values that a sample's field can carry over the wire. None of them needs pickle."""

import io
import json
from collections.abc import Callable
from datetime import date, datetime, time, timedelta
from decimal import Decimal
from importlib import import_module
from tokenize import TokenError
from typing import Any, NamedTuple
from uuid import UUID

import numpy as np
import torch

from streammix.errors import SampleError, about
from streammix.storage.files import printable

Segments = list[bytes | memoryview]  # of an answer. They are sent from where they lie, and never joined
# What unpacking raises for bytes that no packing made. NumPy reads an array's header as Python's source.
MALFORMED = (ValueError, TypeError, LookupError, ArithmeticError, RuntimeError, EOFError, SyntaxError, TokenError)

_JSON_ATOMS = (str, int, float, bool, type(None))
_CODEC_BY_TYPE = {bytes: "bytes", str: "text", np.ndarray: "array", torch.Tensor: "tensor"}


class Codec(NamedTuple):
    pack: Callable[[Any], bytes]  # raises TypeError or ValueError for what would not come back the same
    unpack: Callable[[bytes], Any]


def _check_json(value: Any) -> None:
    kind = type(value)
    if kind is dict:
        if not all(type(key) is str for key in value):
            raise TypeError("a dict whose keys are not all text")
        for item in value.values():
            _check_json(item)
    elif kind is list:
        for item in value:
            _check_json(item)
    elif kind not in _JSON_ATOMS:
        raise TypeError(f"a value of type {kind.__name__}")


def _pack_json(value: Any) -> bytes:
    _check_json(value)
    return json.dumps(value).encode()


def _pack_array(value: Any) -> bytes:
    packed = io.BytesIO()
    np.save(packed, value, allow_pickle=False)
    return packed.getvalue()


def _unpack_array(data: bytes) -> Any:
    try:
        return np.lib.format.read_array(io.BytesIO(data), allow_pickle=False)
    except MemoryError:
        raise ValueError("the array's header asks for more than there is") from None


def _as_text(write: Callable[[Any], str], read: Callable[[str], Any]) -> Codec:
    return Codec(lambda value: write(value).encode(), lambda data: read(data.decode()))


def _iso(value: Any) -> str:
    return str(value.isoformat())


CODECS = {
    "bytes": Codec(bytes, bytes),
    "text": Codec(
        lambda text: text.encode("utf-8", "surrogatepass"), lambda data: data.decode("utf-8", "surrogatepass")
    ),
    "json": Codec(_pack_json, json.loads),
    "array": Codec(_pack_array, _unpack_array),
    "scalar": Codec(_pack_array, lambda data: _unpack_array(data)[()]),
    "tensor": Codec(
        lambda tensor: _pack_array(tensor.numpy(force=True)), lambda data: torch.from_numpy(_unpack_array(data))
    ),
    # What else a Parquet file's columns hold. A time's zone comes back as its offset.
    "datetime.datetime": _as_text(_iso, datetime.fromisoformat),
    "datetime.date": _as_text(_iso, date.fromisoformat),
    "datetime.time": _as_text(_iso, time.fromisoformat),
    "datetime.timedelta": _as_text(
        lambda span: str(span // timedelta.resolution), lambda text: int(text) * timedelta.resolution
    ),
    "decimal.Decimal": _as_text(str, Decimal),
    "uuid.UUID": _as_text(str, UUID),
    "pandas.Timestamp": _as_text(_iso, lambda text: import_module("pandas").Timestamp(text)),
}


def codec_for(kind: type) -> str:
    """The key in `CODECS` for values of this type."""
    if issubclass(kind, np.generic):
        return "scalar"
    package = kind.__module__.partition(".")[0]
    name = f"{package}.{kind.__name__}"
    if name in CODECS:
        return name
    return _CODEC_BY_TYPE.get(kind, "json")


def unsendable(source: str, key: Any, cause: Exception, carried: str) -> SampleError:
    """The error for a sample that cannot be packed. `carried` is a sentence that says what can."""
    shown_key = "(no key)" if key is None else key
    text = (
        f"{source}: sample {shown_key} cannot be sent ({cause}). {carried}, and nothing is "
        'pickled. Make images arrays, with decode_image or decode("rgb8"), or decode them in RemoteMix(transform=...).'
    )
    return about(SampleError(printable(text)), None, key, source)
