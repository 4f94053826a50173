"""Which part of a picture is taken, and how that part lies in a file that is stored turned or mirrored."""

import math
from collections.abc import Callable, Sequence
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
        bottom = math.ceil((self.top + self.height) / shrink)
        right = math.ceil((self.left + self.width) / shrink)
        return Box(top, left, bottom - top, right - left)

    def within(self, outer: "Box") -> "Box":
        """Its place in a copy of `outer`."""
        return Box(self.top - outer.top, self.left - outer.left, self.height, self.width)


class View(NamedTuple):
    """What is shown of an upright picture."""

    box: Box
    flipped: bool


class Orientation(NamedTuple):
    """The steps that set stored pixels upright, in their order."""

    transposed: bool = False
    upside_down: bool = False
    mirrored: bool = False

    def turn(self, size: Size) -> Size:
        """The upright size of a stored one, and the reverse."""
        if self.transposed:
            return size[1], size[0]
        return size

    def stored_box(self, box: Box, upright: Size) -> Box:
        """Where a box of the upright picture, which has the size `upright`, lies in the stored one."""
        top, left, height, width = box
        if self.upside_down:
            top = upright[0] - top - height
        if self.mirrored:
            left = upright[1] - left - width
        if self.transposed:
            return Box(left, top, width, height)
        return Box(top, left, height, width)

    def planes(self, stored: Size) -> Callable[[bytes], np.ndarray]:
        """A function that views stored RGB pixels of that size as upright [RGB, height, width], with no copy."""
        height, width = self.turn(stored)
        row_stride, column_stride = self.turn((3 * stored[1], 3))
        offset = 0  # of the upright picture's first pixel
        if self.upside_down:
            offset += (height - 1) * row_stride
            row_stride = -row_stride
        if self.mirrored:
            offset += (width - 1) * column_stride
            column_stride = -column_stride
        strides = 1, row_stride, column_stride
        return lambda pixels: np.ndarray((3, height, width), np.uint8, pixels, offset, strides)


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


def around(boxes: Sequence[Box]) -> Box:
    """The smallest box that holds them all."""
    top = min(box.top for box in boxes)
    left = min(box.left for box in boxes)
    bottom = max(box.top + box.height for box in boxes)
    right = max(box.left + box.width for box in boxes)
    return Box(top, left, bottom - top, right - left)


def middle_box(size: Size, ratio: float) -> Box:
    """The largest box whose width over its height is `ratio`.

    >>> middle_box((300, 500), 1)
    Box(top=0, left=100, height=300, width=300)
    """
    height = max(1, min(size[0], round(size[1] / ratio)))
    width = max(1, min(size[1], round(size[0] * ratio)))
    return Box((size[0] - height) // 2, (size[1] - width) // 2, height, width)


def random_box(size: Size, scale: tuple[float, float], ratio: tuple[float, float], rng: np.random.Generator) -> Box:
    """Inception's crop: a uniform share of the area and a log-uniform ratio, or the middle if ten tries do not fit."""
    for _ in range(10):
        for_area, for_aspect, for_top, for_left = rng.random(4).tolist()
        area = size[0] * size[1] * (scale[0] + for_area * (scale[1] - scale[0]))
        aspect = ratio[0] * (ratio[1] / ratio[0]) ** for_aspect
        height = round(math.sqrt(area / aspect))
        width = round(math.sqrt(area * aspect))
        if 0 < height <= size[0] and 0 < width <= size[1]:
            top = int(for_top * (size[0] - height + 1))
            left = int(for_left * (size[1] - width + 1))
            return Box(top, left, height, width)
    nearest_ratio = min(max(size[1] / size[0], ratio[0]), ratio[1])
    return middle_box(size, nearest_ratio)
