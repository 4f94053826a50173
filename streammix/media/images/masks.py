"""Label images, which follow their picture's crop and are never blended."""

from typing import Any

import numpy as np
import torch

from streammix.media.files import file_bytes
from streammix.media.images.crops import Size, View
from streammix.media.images.pictures import loaded
from streammix.media.images.pixels import orientation_of, upright

_COLOUR_MODES = ("RGB", "RGBA", "RGBX")
_ALPHA_MODES = ("LA", "PA", "RGBA")


def read_mask(value: Any, field: str, picture: Size, most_pixels: int) -> np.ndarray:
    """The labels [height, width] of a file or an array, for an upright picture of that size.

    A palette's labels are its indices, whatever their colours.
    """
    what = f"its field {field!r}"
    if isinstance(value, np.ndarray | torch.Tensor | list):
        labels = np.asarray(value)
    else:
        labels = _labels_in(file_bytes(value, field), what, most_pixels)
    if labels.ndim != 2 or labels.dtype.kind not in "biu":
        raise ValueError(
            f"{what} must hold integers [height, width], but holds {labels.dtype} {list(labels.shape)}; "
            "make it such an array in a map"
        )
    if labels.shape != picture:
        raise ValueError(_other_size(what, labels.shape, picture))
    return labels


def mask_view(labels: np.ndarray, view: View, size: Size) -> np.ndarray:
    """Each pixel takes the label that lies under its centre."""
    rows = _nearest(view.box.top, view.box.height, size[0])
    columns = _nearest(view.box.left, view.box.width, size[1])
    if view.flipped:
        columns = columns[::-1]
    return labels.take(rows, axis=0).take(columns, axis=1).astype(np.int64)


def _nearest(start: int, length: int, count: int) -> np.ndarray:
    """
    >>> _nearest(10, 9, 3).tolist()
    [11, 14, 17]
    """
    return start + (2 * np.arange(count) + 1) * length // (2 * count)


def _labels_in(data: bytes, what: str, most_pixels: int) -> np.ndarray:
    try:
        image = loaded(data, most_pixels)
    except ValueError as error:
        raise ValueError(f"in {what}, {error}") from error
    labels = np.asarray(upright(image, orientation_of(image)))
    if image.mode in _COLOUR_MODES:
        is_grey = (labels[..., 1:3] == labels[..., :1]).all()
        if not is_grey:
            raise ValueError(f"{what} holds colours, not labels; turn them into an array of labels in a map")
    if image.mode in _ALPHA_MODES and np.ptp(labels[..., -1]) and not np.ptp(labels[..., 0]):
        raise ValueError(f"{what} differs only in its transparency; turn that into an array of labels in a map")
    if image.mode in _COLOUR_MODES + _ALPHA_MODES:
        return labels[..., 0]
    return labels


def _other_size(what: str, mask: tuple[int, ...], picture: Size) -> str:
    message = f"{what} has {mask[1]} x {mask[0]} pixels, but its image has {picture[1]} x {picture[0]}"
    if mask == picture[::-1]:
        message += "; each is set upright by its own EXIF orientation, so give the mask its image's"
    return message
