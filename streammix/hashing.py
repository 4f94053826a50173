"""Seeds and digests. Stored states rest on both, so neither may ever change."""

import hashlib
from typing import Any

import msgspec


def derive(*parts: int | str) -> int:
    """A 64-bit seed that depends on every part."""
    text = ascii(tuple(map(str, parts)))
    return int.from_bytes(hashlib.blake2b(text.encode(), digest_size=8).digest(), "little")


def digest(*values: Any) -> str:
    """Of the values as JSON. That holds the field names of structs, so pass plain data where the digest is stored."""
    return hashlib.blake2b(msgspec.json.encode(values), digest_size=6).hexdigest()
