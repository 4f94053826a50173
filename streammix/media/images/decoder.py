"""The function behind the `decode_image` stage."""

import math
from collections.abc import Callable, Generator, Mapping, Sequence
from numbers import Integral, Real
from typing import Any

import numpy as np
import torch

from streammix.errors import ConfigError
from streammix.fields import Fields, field_in
from streammix.media.batch_allocator import empty_image
from streammix.media.images.crops import Size, middle_box, random_box
from streammix.media.images.pictures import open_picture

Sides = int | Sequence[int]
SCALE = (0.08, 1.0)
RATIO = (3 / 4, 4 / 3)


class DecodeImage:
    """Replaces a sample's image file with a uint8 tensor [3, height, width]. Threads may share it."""

    def __init__(
        self,
        field: str,
        size: Sides | Callable[[Any], Sides],
        *,
        to: str = "image",
        box: str | None = None,
        crop: str = "center",
        scale: Sequence[float] = SCALE,
        ratio: Sequence[float] = RATIO,
        flip: bool = False,
        most_pixels: int,
    ) -> None:
        if not isinstance(field, str) or len(Fields.of(field, "decode_image").choices) > 1:
            raise ConfigError(f'decode_image takes one field, such as "jpg;png", but got {field!r}. Call it for each.')
        box_is_valid = box is None or _is_name(box)
        if not _is_name(to) or not box_is_valid or box == to:
            raise ConfigError(f"decode_image's to and box must be two field names, but are {to!r} and {box!r}.")
        if crop not in ("center", "random"):
            raise ConfigError(f'decode_image\'s crop must be "center" or "random", but is {crop!r}.')
        if not isinstance(flip, bool):
            raise ConfigError(f"decode_image's flip must be True, which mirrors half, or False, but is {flip!r}.")
        self._scale = _bounds("scale", scale, 1)
        self._ratio = _bounds("ratio", ratio, math.inf)
        if crop == "center" and (self._scale, self._ratio) != (SCALE, RATIO):
            raise ConfigError('decode_image\'s scale and ratio shape a random crop. Add crop="random", or drop them.')
        self._size = size if callable(size) else _size(size, most_pixels)
        self._field = field
        self._to = to
        self._box = box
        self._crop = crop
        self._flip = flip
        self._most_pixels = most_pixels
        self.is_random = crop == "random" or flip

    def __call__(self, sample: Mapping[str, Any], rng: np.random.Generator | None = None) -> dict[str, Any]:
        phases = self.phases(sample, rng)
        while True:
            try:
                next(phases)
            except StopIteration as end:
                return dict(end.value)

    def phases(
        self, sample: Mapping[str, Any], rng: np.random.Generator | None = None
    ) -> Generator[None, None, dict[str, Any]]:
        """Decode in three phases: choose the crop, do the work on pixels, and build the sample.

        It pauses between them, and holds no whole picture meanwhile.
        """
        field = field_in(sample, self._field)
        taken = [name for name in (self._to, self._box) if name in sample and name != field]
        if taken:
            raise ValueError(f"it has a field {taken[0]!r} already; name another in decode_image's to= or box=")
        size = _size(self._size(sample), self._most_pixels) if callable(self._size) else self._size
        picture = open_picture(_file_in(sample, field), self._most_pixels, field.rpartition(".")[2])
        if rng is not None and self._crop == "random":
            box = random_box(picture.size, self._scale, self._ratio, rng)
        else:
            box = middle_box(picture.size, size[1] / size[0])
        flipped = self._flip and rng is not None and rng.random() < 0.5
        box_numbers = [*picture.size, *box, flipped]
        decode_crop = picture.part(box, size, flipped)
        del picture
        yield
        pixels = decode_crop()
        image = empty_image(self._to, pixels.shape)
        image[...] = pixels
        del pixels, decode_crop
        yield
        decoded = dict(sample)
        del decoded[field]
        decoded[self._to] = torch.from_numpy(image)
        if self._box:
            decoded[self._box] = torch.from_numpy(np.array(box_numbers, np.int64))
        return decoded


def _is_name(value: object) -> bool:
    return isinstance(value, str) and value != ""


def _file_in(sample: Mapping[str, Any], field: str) -> bytes:
    value = sample[field]
    if isinstance(value, dict):  # how Hugging Face's datasets keep an image in Parquet
        if value.get("bytes") is None and value.get("path"):
            raise ValueError(
                f"its field {field!r} holds no bytes, only the path {value['path']!r:.200}; read it in a map"
            )
        value = value.get("bytes", value)
    if value is None:
        raise ValueError(f"its field {field!r} is empty")
    if isinstance(value, list):
        raise TypeError(f'its field {field!r} is a list, not one file; decode("pil") takes a Hub column of lists')
    if not isinstance(value, bytes | bytearray | memoryview):
        raise TypeError(
            f"its field {field!r} is a {type(value).__name__}, not a file's bytes; if decode made it so, "
            "name the other fields in its only="
        )
    return bytes(value)


def _size(given: Any, most_pixels: int) -> Size:
    sides = given
    if isinstance(sides, np.ndarray | torch.Tensor):
        sides = sides.tolist()
    if not isinstance(sides, tuple | list):
        sides = [sides, sides]
    if len(sides) != 2 or not all(map(_is_side, sides)):
        raise ConfigError(f"decode_image's size must be a side or (height, width) in pixels, but is {given!r:.80}.")
    height, width = map(int, sides)
    if height * width > most_pixels:
        raise ConfigError(f"decode_image's size {given} is over Limits(image_pixels={most_pixels}). Raise that.")
    return height, width


def _is_side(value: object) -> bool:
    return type(value) is not bool and isinstance(value, Integral) and int(value) > 0


def _bounds(what: str, given: Any, most: float) -> tuple[float, float]:
    if isinstance(given, tuple | list) and len(given) == 2 and all(isinstance(bound, Real) for bound in given):
        low, high = map(float, given)
        if 0 < low <= high <= most and math.isfinite(high):
            return low, high
    rule = "0 < least <= most"
    if most == 1:
        rule += " <= 1"
    raise ConfigError(f"decode_image's {what} must be (least, most) with {rule}, but is {given!r:.80}.")
