"""Long lists in few bytes, for states."""

import zlib
from typing import Any, TypeVar

import msgspec
import numpy as np
from numpy.typing import NDArray

from streammix.errors import StateError

T = TypeVar("T")

Bits = NDArray[np.bool_]

_LARGEST = 1 << 28


def pack(values: list[Any]) -> bytes:
    return zlib.compress(msgspec.json.encode(values))


def unpack(packed: bytes, kind: type[list[T]], size: int, most_bytes: int = _LARGEST) -> list[T]:
    try:
        values = msgspec.json.decode(expanded(packed, most_bytes), type=kind)
    except (msgspec.DecodeError, RecursionError, UnicodeError):
        raise damaged() from None
    if len(values) != size:
        raise damaged()
    return values


def pack_bits(bits: Bits) -> bytes:
    return zlib.compress(np.packbits(bits).tobytes(), 1) if bits.any() else b""


def unpack_bits(packed: bytes, size: int) -> Bits:
    if not packed:
        return np.zeros(size, bool)
    plain = expanded(packed, size // 8 + 2)
    if len(plain) != -(-size // 8):
        raise damaged()
    return np.unpackbits(np.frombuffer(plain, np.uint8), count=size).view(bool)


def expanded(packed: bytes, most: int) -> bytes:
    try:
        return zlib.decompressobj().decompress(packed, most)
    except zlib.error:
        raise damaged() from None


def damaged() -> StateError:
    return StateError("The state contradicts itself. Resume from an earlier checkpoint.")
