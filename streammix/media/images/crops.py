"""Which part of a picture is taken, and how that part lies in a file that is stored turned or mirrored."""

import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

Size = tuple[int, int]  # height and width


class Box(NamedTuple):
    top: int
    left: int
    height: int
    width: int

    @property
    def slices(self) -> tuple[slice, slice]:
        return slice(self.top, self.top + self.height), slice(self.left, self.left + self.width)

    def covering(self, shrink: int) -> "Box":
        """The whole pixels that it touches in a copy of the picture at 1 / `shrink`."""
        top, left = self.top // shrink, self.left // shrink
        return Box(
            top, left, -(-(self.top + self.height) // shrink) - top, -(-(self.left + self.width) // shrink) - left
        )


class Orientation(NamedTuple):
    """What sets stored pixels upright, in this order."""

    transposed: bool = False
    upside_down: bool = False
    mirrored: bool = False

    def turn(self, size: Size) -> Size:
        """The upright size of a stored one, and the reverse."""
        return (size[1], size[0]) if self.transposed else size

    def stored_box(self, box: Box, upright: Size) -> Box:
        top = upright[0] - box.top - box.height if self.upside_down else box.top
        left = upright[1] - box.left - box.width if self.mirrored else box.left
        return Box(left, top, box.width, box.height) if self.transposed else Box(top, left, box.height, box.width)

    def planes(self, stored: Size) -> Callable[[bytes], np.ndarray]:
        """What shows RGB pixels of that size upright, as [RGB, height, width]."""
        (height, width), (down, across) = self.turn(stored), self.turn((3 * stored[1], 3))
        first = (height - 1) * down * self.upside_down + (width - 1) * across * self.mirrored
        strides = 1, -down if self.upside_down else down, -across if self.mirrored else across
        return lambda pixels: np.ndarray((3, height, width), np.uint8, pixels, first, strides)


UPRIGHT = Orientation()
EXIF_TAG = 0x0112
EXIF_ORIENTATIONS = {
    2: Orientation(mirrored=True),
    3: Orientation(upside_down=True, mirrored=True),
    4: Orientation(upside_down=True),
    5: Orientation(transposed=True),
    6: Orientation(transposed=True, mirrored=True),
    7: Orientation(transposed=True, upside_down=True, mirrored=True),
    8: Orientation(transposed=True, upside_down=True),
}


def middle_box(size: Size, ratio: float) -> Box:
    """The largest box whose width over its height is `ratio`.

    >>> middle_box((300, 500), 1)
    Box(top=0, left=100, height=300, width=300)
    """
    height, width = max(1, min(size[0], round(size[1] / ratio))), max(1, min(size[1], round(size[0] * ratio)))
    return Box((size[0] - height) // 2, (size[1] - width) // 2, height, width)


def random_box(size: Size, scale: tuple[float, float], ratio: tuple[float, float], rng: np.random.Generator) -> Box:
    """Inception's crop: a uniform share of the area and a log-uniform ratio, or the middle if ten draws do not fit."""
    for _ in range(10):
        share, slant, down, across = rng.random(4).tolist()
        area = size[0] * size[1] * (scale[0] + share * (scale[1] - scale[0]))
        aspect = ratio[0] * (ratio[1] / ratio[0]) ** slant
        height, width = round(math.sqrt(area / aspect)), round(math.sqrt(area * aspect))
        if 0 < height <= size[0] and 0 < width <= size[1]:
            return Box(int(down * (size[0] - height + 1)), int(across * (size[1] - width + 1)), height, width)
    return middle_box(size, min(max(size[1] / size[0], ratio[0]), ratio[1]))
