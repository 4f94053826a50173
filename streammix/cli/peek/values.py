"""Look at samples that have been through stages, and so may hold anything."""

import io
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from PIL import Image

from streammix.cli.output import first_few
from streammix.cli.payloads import payloads, preview
from streammix.cli.peek.contact_sheet import CLIP_SUFFIX, MOST_FRAMES, frames_side_by_side
from streammix.media.images.pixels import converted
from streammix.media.kinds import holds_hub_files
from streammix.runtime.stats import Origin

_PARTS_SHOWN = 4
_CHANNELS = (1, 3, 4)


def fields_of(sample: Any) -> dict[str, Any]:
    """A tuple's fields are named by their positions."""
    if isinstance(sample, Mapping):
        return {str(field): value for field, value in sample.items() if not str(field).startswith("__")}
    if type(sample) is tuple:
        return {f"[{position}]": value for position, value in enumerate(sample)}
    return {"itself": sample}


def described(field: str, value: Any, longest: int) -> str:
    if isinstance(value, Image.Image):
        return f"PIL image {value.width} x {value.height} {value.mode}"
    if isinstance(value, np.ndarray | torch.Tensor):
        return f"{value.dtype} {list(value.shape)}"
    if _is_list_of_arrays(value):
        return f"a list of {len(value):,}, the first {described(field, value[0], longest)}"
    if type(value) is tuple:
        parts = [described("", part, longest) for part in value[: _PARTS_SHOWN + 1]]
        return f"({first_few(parts, _PARTS_SHOWN)})"
    data = payloads({field: value}).get(field)
    if data is None:
        return preview("txt", _text(value), longest)
    return preview(field, data, longest)


def size_in_bytes(value: Any) -> int:
    if isinstance(value, Image.Image):
        return value.width * value.height * len(value.getbands())
    if isinstance(value, np.ndarray | torch.Tensor):
        return int(value.nbytes)
    if type(value) is tuple or _is_list_of_arrays(value):
        return sum(map(size_in_bytes, value))
    if isinstance(value, bytes):
        return len(value)
    return len(payloads({"field": value}).get("field") or _text(value))


def as_stored(sample: Any, origin: Origin) -> dict[str, Any]:
    """The sample as shards would hold it, which is what the contact sheet draws."""
    stored: dict[str, Any] = {"__key__": str(origin.key)}
    for field, value in fields_of(sample).items():
        picture = _picture(value)
        frames = _frames(value)
        if picture:
            stored[f"{field}.png"] = _png(picture)
        elif frames:
            stored[field + CLIP_SUFFIX] = _png(frames_side_by_side(frames))
        elif payloads({field: value}) and (_is_stored_form(value) or field in ("cls", "txt")):
            stored[field] = value
        else:
            stored[_name_for_text(field, value, stored)] = _text(described(field, value, 120))
    return stored


def _png(picture: Image.Image) -> bytes:
    file = io.BytesIO()
    picture.save(file, "PNG", compress_level=0)
    return file.getvalue()


def _frames(value: Any) -> list[Image.Image]:
    """Those of a clip, an image's views, or a list of images. Of many, it takes some from the first to the last."""
    is_stack = isinstance(value, np.ndarray | torch.Tensor) and value.ndim == 4
    if not is_stack and not _is_list_of_arrays(value):
        return []
    numbers = np.linspace(0, len(value) - 1, min(len(value), MOST_FRAMES)).round().astype(int)
    pictures = [_picture(value[number]) for number in numbers.tolist()]
    return [picture for picture in pictures if picture]


def _is_list_of_arrays(value: Any) -> bool:
    return type(value) is list and bool(value) and isinstance(value[0], np.ndarray | torch.Tensor)


def _name_for_text(field: str, value: Any, stored: Mapping[str, Any]) -> str:
    """The first whole number is taken for the label, and the first string for the caption."""
    if type(value) is int and "cls" not in stored:
        return "cls"
    if type(value) is str and "txt" not in stored:
        return "txt"
    return f"{field}.txt"


def _is_stored_form(value: Any) -> bool:
    return isinstance(value, bytes | Mapping) or holds_hub_files(value)


def _text(value: Any) -> bytes:
    return str(value).encode(errors="backslashreplace")


def _picture(value: Any) -> Image.Image | None:
    if isinstance(value, Image.Image):
        if value.mode in ("I", "F"):
            return _picture_of_array(np.asarray(value, np.float32))
        return converted(value, "RGB")
    if type(value) is list and value and isinstance(value[0], Image.Image):
        return _picture(value[0])
    if isinstance(value, torch.Tensor) and value.ndim in (2, 3):
        if value.dtype != torch.uint8:
            value = value.float()
        return _picture_of_array(value.detach().cpu().numpy())
    if isinstance(value, np.ndarray):
        return _picture_of_array(value)
    return None


def _picture_of_array(array: NDArray[Any]) -> Image.Image | None:
    """Values other than uint8 are scaled to fill 0 to 255, since they may have been normalised."""
    if array.ndim not in (2, 3) or array.dtype.kind not in "uf" or not array.size:
        return None
    pixels = np.atleast_3d(array)
    if pixels.shape[2] not in _CHANNELS:
        pixels = np.moveaxis(pixels, 0, 2)
    is_sound = min(pixels.shape[:2]) < 3  # which has one or two rows
    if is_sound or pixels.shape[2] not in _CHANNELS:
        return None
    if pixels.dtype != np.uint8:
        pixels = np.nan_to_num(pixels.astype(np.float64), posinf=0, neginf=0)
        pixels = ((pixels - pixels.min()) * (255 / (np.ptp(pixels) or 1))).round().astype(np.uint8)
    if pixels.shape[2] == 1:
        pixels = pixels[..., 0]
    return converted(Image.fromarray(pixels), "RGB")
