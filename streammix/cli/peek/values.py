"""Look at samples that have been through stages, and so may hold anything."""

import io
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from PIL import Image

from streammix.cli.payloads import payloads, preview
from streammix.media.images.pixels import converted
from streammix.media.kinds import holds_hub_files
from streammix.runtime.stats import Origin


def fields_of(sample: Any) -> dict[str, Any]:
    """A tuple's fields are named by their places."""
    if isinstance(sample, Mapping):
        return {str(field): value for field, value in sample.items() if not str(field).startswith("__")}
    return {f"[{place}]": value for place, value in enumerate(sample)} if type(sample) is tuple else {"itself": sample}


def described(field: str, value: Any, longest: int) -> str:
    if isinstance(value, Image.Image):
        return f"PIL image {value.width} x {value.height} {value.mode}"
    if isinstance(value, np.ndarray | torch.Tensor):
        return f"{value.dtype} {list(value.shape)}"
    if type(value) is tuple:
        return f"({', '.join(described('', part, longest) for part in value[:4])}{', ...' * (len(value) > 4)})"
    data = payloads({field: value}).get(field)
    return preview("txt", _text(value), longest) if data is None else preview(field, data, longest)


def weight(value: Any) -> int:
    if isinstance(value, Image.Image):
        return value.width * value.height * len(value.getbands())
    if isinstance(value, np.ndarray | torch.Tensor):
        return int(value.nbytes)
    if type(value) is tuple:
        return sum(map(weight, value))
    return len(payloads({"field": value}).get("field", b"") or (b"" if isinstance(value, bytes) else _text(value)))


def as_stored(sample: Any, origin: Origin) -> dict[str, Any]:
    """The sample as shards would hold it, which is what the contact sheet draws."""
    stored: dict[str, Any] = {"__key__": str(origin.key)}
    for field, value in fields_of(sample).items():
        if picture := _picture(value):
            picture.save(file := io.BytesIO(), "PNG", compress_level=0)
            stored[f"{field}.png"] = file.getvalue()
        elif payloads({field: value}) and (_is_stored_form(value) or field in ("cls", "txt")):
            stored[field] = value
        else:
            plain = "cls" if type(value) is int else "txt" if type(value) is str else None
            stored[plain if plain and plain not in stored else f"{field}.txt"] = _text(described(field, value, 120))
    return stored


def _is_stored_form(value: Any) -> bool:
    return isinstance(value, bytes | Mapping) or holds_hub_files(value)


def _text(value: Any) -> bytes:
    return str(value).encode(errors="backslashreplace")


def _picture(value: Any) -> Image.Image | None:
    """Arrays other than uint8 are stretched, since they may have been normalised."""
    if isinstance(value, Image.Image):
        if value.mode not in ("I", "F"):
            return converted(value, "RGB")
        value = np.asarray(value, np.float32)
    if type(value) is list and value and isinstance(value[0], Image.Image):
        return _picture(value[0])
    if isinstance(value, torch.Tensor) and value.ndim in (2, 3):
        value = (value if value.dtype == torch.uint8 else value.float()).detach().cpu().numpy()
    if not isinstance(value, np.ndarray) or value.ndim not in (2, 3) or value.dtype.kind not in "uf" or not value.size:
        return None
    pixels = np.atleast_3d(value)
    pixels = pixels if pixels.shape[2] in (1, 3, 4) else np.moveaxis(pixels, 0, 2)
    if pixels.shape[2] not in (1, 3, 4) or min(pixels.shape[:2]) < 3:  # a sound has one or two rows
        return None
    if pixels.dtype != np.uint8:
        pixels = np.nan_to_num(pixels.astype(np.float64), posinf=0, neginf=0)
        pixels = ((pixels - pixels.min()) * (255 / (np.ptp(pixels) or 1))).round().astype(np.uint8)
    return converted(Image.fromarray(pixels[..., 0] if pixels.shape[2] == 1 else pixels), "RGB")
