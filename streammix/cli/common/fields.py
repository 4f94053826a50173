"""Look into a field's bytes by its extension, without torch and without unpickling."""

import io
import json
from collections.abc import Callable, Mapping
from datetime import date
from numbers import Number
from typing import Any

import numpy as np
from PIL import Image, UnidentifiedImageError

from streammix.formats.rows import embedded_file

_IMAGES = {"jpg", "jpeg", "png", "webp", "gif", "bmp", "tif", "tiff", "ppm", "pgm", "pbm", "avif", "jp2"}
# By content, since a PNG is often named .jpg; but not every format, since Pillow hands EPS to another program.
_FORMATS = {format for suffix, format in Image.registered_extensions().items() if suffix[1:] in _IMAGES}
_TEXTS: dict[str, Callable[[str], object]] = {
    **dict.fromkeys(("txt", "text", "transcript"), str),
    **dict.fromkeys(("cls", "cls2", "index", "inx", "id"), int),
    **dict.fromkeys(("json", "jsn"), json.loads),
}


class Value(bytes):
    """A row's value as bytes, which knows the extension that a tar's member would have."""

    extension = "txt"


def payloads(sample: Mapping[str, Any]) -> dict[str, bytes]:
    found = {field: _payload(value) for field, value in sample.items() if not str(field).startswith("__")}
    return {field: data for field, data in found.items() if data is not None}


def _payload(value: Any) -> bytes | None:
    if type(value) is bytes:
        return value
    if embedded := embedded_file(value):
        data = Value(embedded[1])
        data.extension = embedded[0]
        return data
    if isinstance(value, np.ndarray) and value.ndim != 1:
        return None
    plain = value.tolist() if isinstance(value, np.ndarray) else value
    shown = isinstance(plain, str | Number | list | dict | date | None)
    return Value(str(plain).encode(errors="backslashreplace")) if shown else None


def extension(field: str, data: object = None) -> str:
    return data.extension if isinstance(data, Value) else field.rpartition(".")[2]


def is_image(field: str, data: object = None) -> bool:
    return extension(field, data) in _IMAGES


def open_image(data: bytes) -> Image.Image:
    return Image.open(io.BytesIO(data), formats=sorted(_FORMATS))


def why_undecodable(field: str, data: bytes) -> str | None:
    """Judges images, text, labels and JSON as `decode` would. Other fields pass."""
    try:
        if is_image(field, data):
            open_image(data).load()
        elif parse := _TEXTS.get(extension(field, data)):
            parse(data.decode())
    except UnidentifiedImageError:
        return "it is not an image"
    except Exception as error:  # each of Pillow's decoders has its own classes
        return f"{type(error).__name__}: {error!s:.200}"
    return None


def preview(field: str, value: Any, longest: int) -> str:
    data = value if isinstance(value, bytes) else _payload(value) or b""
    if why := why_undecodable(field, data):
        return f"undecodable: {why}"
    if is_image(field, data):
        image = open_image(data)
        return f"{image.format} {image.width} x {image.height} {image.mode}"
    if extension(field, data) not in _TEXTS:
        return f"{len(data):,} bytes"
    text = " ".join(data[: 8 * longest].decode(errors="ignore").split())
    return text if len(text) <= longest else text[: longest - 3] + "..."
