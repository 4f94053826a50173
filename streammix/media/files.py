"""The file in a sample's field, in each form that the decoders take.

It is bytes, or a `RangedFile` that has not been read yet. Either may be bare, as in a tar, or stand in
`{"bytes": ..., "path": ...}`, as `fetch` and the Hugging Face Hub give it.
"""

import io
from typing import Any

from streammix.storage.ranged_file import RangedFile


def file_bytes(value: Any, field: str) -> bytes:
    """All the bytes of one file. `field` is for the error, if `value` is no file."""
    file = _unwrapped(value, field)
    if isinstance(file, RangedFile):
        return file.copy().getvalue()
    return file


def open_file(value: Any, field: str) -> io.BytesIO | RangedFile:
    """One file as a file object of the caller's own, at position 0. A lazy one is not read."""
    file = _unwrapped(value, field)
    if isinstance(file, RangedFile):
        return file.copy()
    return io.BytesIO(file)


def _unwrapped(value: Any, field: str) -> bytes | RangedFile:
    if isinstance(value, dict):
        if value.get("bytes") is None and value.get("path"):
            value = value["path"]
        else:
            value = value.get("bytes", value)
    if type(value) is bytes or isinstance(value, RangedFile):
        return value
    if isinstance(value, bytes | bytearray | memoryview):
        return bytes(value)
    if value is None:
        raise ValueError(f"its field {field!r} is empty")
    if isinstance(value, str):
        raise ValueError(
            f"its field {field!r} holds no bytes, only the path {value!r:.200}; read it with "
            f".fetch({field!r}, root=...)"
        )
    raise TypeError(
        f"its field {field!r} is a {type(value).__name__}, not a file's bytes; if decode made it so, "
        "name the other fields in its only="
    )
