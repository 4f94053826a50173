"""The arguments that choose a crop and its size, which images and videos share."""

import math
from collections.abc import Callable, Sequence
from numbers import Integral, Real
from typing import Any

import numpy as np
import torch

from streammix.errors import ConfigError
from streammix.media.images.crops import Box, Size, View, middle_box, random_box

Sides = int | Sequence[int]
SCALE = (0.08, 1.0)
RATIO = (3 / 4, 4 / 3)


class Framing:
    """Checked arguments of the stage named `stage`. A `size` of None is for a stage that finds the size itself."""

    def __init__(
        self,
        stage: str,
        size: Sides | Callable[[Any], Sides] | None,
        *,
        crop: str,
        scale: Sequence[float],
        ratio: Sequence[float],
        flip: bool,
        most_pixels: int,
    ) -> None:
        if crop not in ("center", "random"):
            raise ConfigError(f'{stage}\'s crop must be "center" or "random", but is {crop!r}.')
        if not isinstance(flip, bool):
            raise ConfigError(f"{stage}'s flip must be True, which mirrors half, or False, but is {flip!r}.")
        self._scale = _bounds(f"{stage}'s scale", scale, 1)
        self._ratio = _bounds(f"{stage}'s ratio", ratio, math.inf)
        if crop == "center" and (self._scale, self._ratio) != (SCALE, RATIO):
            raise ConfigError(f'{stage}\'s scale and ratio shape a random crop. Add crop="random", or drop them.')
        self._stage = stage
        self._most_pixels = most_pixels
        self._size_of = size if callable(size) else None
        self._size = None if size is None or callable(size) else self._checked(size)
        self._crop = crop
        self._flip = flip
        self.is_random = crop == "random" or flip

    def size_for(self, sample: Any) -> Size | None:
        if self._size_of is None:
            return self._size
        return self._checked(self._size_of(sample))

    def view(self, picture: Size, size: Size | None, rng: np.random.Generator | None) -> View:
        """The part of a picture that is wanted at `size`. Without a size, that is all of it."""
        if size is None:
            box = Box(0, 0, *picture)
        elif rng is not None and self._crop == "random":
            box = random_box(picture, self._scale, self._ratio, rng)
        else:
            box = middle_box(picture, size[1] / size[0])
        flipped = self._flip and rng is not None and rng.random() < 0.5
        return View(box, flipped)

    def _checked(self, given: Any) -> Size:
        sides = given
        if isinstance(sides, np.ndarray | torch.Tensor):
            sides = sides.tolist()
        if not isinstance(sides, tuple | list):
            sides = [sides, sides]
        if len(sides) != 2 or not all(map(_is_side, sides)):
            raise ConfigError(
                f"{self._stage}'s size must be a side or (height, width) in pixels, but is {given!r:.80}."
            )
        height, width = map(int, sides)
        if height * width > self._most_pixels:
            raise ConfigError(
                f"{self._stage}'s size {given} is over Limits(image_pixels={self._most_pixels}). Raise that."
            )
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
    raise ConfigError(f"{what} must be (least, most) with {rule}, but is {given!r:.80}.")
