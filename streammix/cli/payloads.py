"""Look into a sample's fields by their extensions, without torch and without unpickling.

A field's payload is its bytes. A row's values get payloads too, so that the commands can treat rows as they treat tars.
"""

from collections.abc import Callable, Mapping
from datetime import date
from functools import cached_property
from numbers import Number
from typing import Any

import numpy as np

from streammix.formats.json_limits import read_json
from streammix.media.audio import read_audio
from streammix.media.containers import VIDEO_EXTENSIONS, has_pyav
from streammix.media.expansion import gunzip, read_npy, read_npz
from streammix.media.images.pictures import describe_image, image_extensions, open_picture
from streammix.media.kinds import holds_hub_files, hub_extension, is_hub_file, is_sound
from streammix.media.video.inspection import check_video, describe_video
from streammix.settings import Limits

DEFAULT_LIMITS = Limits()
_TEXT_DECODERS: dict[str, Callable[[bytes], object]] = {
    **dict.fromkeys(("txt", "text", "transcript"), bytes.decode),
    **dict.fromkeys(("cls", "cls2", "index", "inx", "id"), int),
    **dict.fromkeys(("json", "jsn"), read_json),
}


class _RowValue(bytes):
    """A row's value as bytes, which knows the extension that a tar's member would have."""

    @cached_property
    def extension(self) -> str:
        return "txt"


class _HubFile(_RowValue):
    """A file as Hugging Face's datasets keep it in a column."""

    file: dict[str, Any]
    column: str

    @cached_property
    def extension(self) -> str:
        return hub_extension(self.file, self.column)


class _HubFiles(_RowValue):
    """A list of files, end to end."""

    files: list[bytes]

    @cached_property
    def extension(self) -> str:
        return ""


def payloads(sample: Mapping[str, Any]) -> dict[str, bytes]:
    found = {field: _payload(str(field), value) for field, value in sample.items() if not str(field).startswith("__")}
    return {field: data for field, data in found.items() if data is not None}


def _payload(field: str, value: Any) -> bytes | None:
    if type(value) is bytes:
        return value
    if is_hub_file(value):
        data = _HubFile(value["bytes"])
        data.file = value
        data.column = field
        return data
    if holds_hub_files(value):
        files = [file for one in value if holds_hub_files(one) for file in files_in(_payload(field, one) or b"")]
        joined = _HubFiles(b"".join(files))
        joined.files = files
        return joined
    if isinstance(value, np.ndarray):
        if value.ndim != 1:
            return None
        value = value.tolist()
    if isinstance(value, str | Number | list | dict | date | None):
        return _RowValue(str(value).encode(errors="backslashreplace"))
    return None


def files_in(data: bytes) -> list[bytes]:
    """Of a payload, which is one file unless it is a Hub column that lists several."""
    if isinstance(data, _HubFiles):
        return data.files
    return [data]


def extension(field: str, data: object = None) -> str:
    if isinstance(data, _RowValue):
        return data.extension
    return field.rpartition(".")[2]


def is_image(field: str, data: object = None) -> bool:
    return extension(field, data) in image_extensions()


def is_video(field: str, data: bytes) -> bool:
    """Whether it is named as one, and PyAV is there to read it."""
    kind = extension(field, data)
    return kind in VIDEO_EXTENSIONS and has_pyav() and not is_sound(kind, data)


def why_undecodable(field: str, data: bytes, limits: Limits = DEFAULT_LIMITS) -> str | None:
    """Judges images, videos, sound, arrays, text, labels and JSON by the code that the stages run. Others pass."""
    try:
        for file in files_in(data):
            _decode(field, file, limits)
    except MemoryError:
        raise
    except Exception as error:  # each decoder has its own classes
        return f"{type(error).__name__}: {error!s:.300}"
    return None


def _decode(field: str, data: bytes, limits: Limits) -> None:
    if extension(field, data) == "gz" and data.startswith(b"\x1f\x8b"):
        field = field.removesuffix(".gz")
        data = gunzip(data, limits.expanded_bytes)
    kind = extension(field, data)
    if kind in image_extensions():
        open_picture(data, limits.image_pixels, kind).whole()
    elif kind in _TEXT_DECODERS:
        _TEXT_DECODERS[kind](data)
    elif kind == "npy":
        read_npy(data)
    elif kind == "npz":
        read_npz(data, limits.expanded_bytes)
    elif is_video(field, data):
        check_video(data, limits.image_pixels)
    elif is_sound(kind, data) and has_pyav():
        read_audio(data, limits.expanded_bytes)


def preview(field: str, data: bytes, longest: int) -> str:
    """One line on what the payload holds. A text is cut to `longest` characters."""
    if is_video(field, data):  # all of its frames would take too long
        try:
            return describe_video(data, DEFAULT_LIMITS.image_pixels)
        except ValueError as error:
            return f"undecodable: {error!s:.300}"
    why = why_undecodable(field, data)
    if why:
        return f"undecodable: {why}"
    if isinstance(data, _HubFiles):
        return f"{len(data.files):,} file(s), first {preview(field, data.files[0], longest)}"
    if is_image(field, data):
        return describe_image(data, extension(field, data))
    if extension(field, data) not in _TEXT_DECODERS:
        return f"{len(data):,} bytes"
    text = " ".join(data[: 8 * longest].decode(errors="ignore").split())
    if len(text) > longest:
        return text[: longest - 3] + "..."
    return text
