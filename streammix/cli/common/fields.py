"""Look into a field's bytes by its extension, without torch and without unpickling."""

import io
import json
from collections.abc import Callable, Mapping
from typing import Any

from PIL import Image, UnidentifiedImageError

_IMAGES = {"jpg", "jpeg", "png", "webp", "gif", "bmp", "tif", "tiff", "ppm", "pgm", "pbm", "avif", "jp2"}
# By content, since a PNG is often named .jpg; but not every format, since Pillow hands EPS to another program.
_FORMATS = {format for suffix, format in Image.registered_extensions().items() if suffix[1:] in _IMAGES}
_TEXTS: dict[str, Callable[[str], object]] = {
    **dict.fromkeys(("txt", "text", "transcript"), str),
    **dict.fromkeys(("cls", "cls2", "index", "inx", "id"), int),
    **dict.fromkeys(("json", "jsn"), json.loads),
}


def payloads(sample: Mapping[str, Any]) -> dict[str, bytes]:
    return {field: data for field, data in sample.items() if type(data) is bytes}


def extension(field: str) -> str:
    return field.rpartition(".")[2]


def is_image(field: str) -> bool:
    return extension(field) in _IMAGES


def is_text(field: str) -> bool:
    return extension(field) in _TEXTS


def open_image(data: bytes) -> Image.Image:
    return Image.open(io.BytesIO(data), formats=sorted(_FORMATS))


def why_undecodable(field: str, data: bytes) -> str | None:
    """Judges images, text, labels and JSON as `decode` would. Other fields pass."""
    try:
        if is_image(field):
            open_image(data).load()
        elif is_text(field):
            _TEXTS[extension(field)](data.decode())
    except UnidentifiedImageError:
        return "it is not an image"
    except Exception as error:  # each of Pillow's decoders has its own classes
        return f"{type(error).__name__}: {error!s:.200}"
    return None


def preview(field: str, data: bytes, longest: int) -> str:
    if why := why_undecodable(field, data):
        return f"undecodable: {why}"
    if is_image(field):
        image = open_image(data)
        return f"{image.format} {image.width} x {image.height} {image.mode}"
    if not is_text(field):
        return f"{len(data):,} bytes"
    text = " ".join(data[: 8 * longest].decode(errors="ignore").split())
    return text if len(text) <= longest else text[: longest - 3] + "..."
