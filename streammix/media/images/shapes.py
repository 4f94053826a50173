"""The shape of an image that keeps its own, within `max_pixels` and `multiple`."""

import math
from dataclasses import dataclass
from typing import Any, Self

from streammix.errors import ConfigError
from streammix.media.files import file_bytes
from streammix.media.images.crops import Size
from streammix.media.images.pictures import upright_size
from streammix.settings import Limits, whole_number


def image_shape(image: Any, *, max_pixels: int | None = None, multiple: int = 1) -> tuple[int, int]:
    """The (height, width) that `decode_image` gives this file with these arguments and no `size`.

    It reads the file's header, so that a `map` can count an image's tokens before it is packed and decoded.

    >>> from streammix import IndexedShards
    >>> image_shape(IndexedShards("shards/printed")[0]["png"], max_pixels=50, multiple=2)
    (6, 6)

    Args:
        image: one file, as a sample holds it: bytes, or the dict that `fetch` or a Hub column gives.
    """
    if isinstance(image, list):
        raise TypeError(f"image_shape takes one file, but got a list of {len(image)}; call it for each")
    rule = OwnShape.of(max_pixels, multiple)
    return rule.fit(upright_size(file_bytes(image, "image"), Limits().image_pixels))


@dataclass(frozen=True)
class OwnShape:
    max_pixels: int | None
    multiple: int

    @classmethod
    def of(cls, max_pixels: object, multiple: object) -> Self:
        multiple = whole_number("multiple", multiple, 1)
        if max_pixels is None:
            return cls(None, multiple)
        max_pixels = whole_number("max_pixels", max_pixels, 1)
        if max_pixels < multiple**2:
            raise ConfigError(
                f"With multiple={multiple} an image has at least {multiple**2:,} pixels, but max_pixels is "
                f"{max_pixels:,}. It counts pixels, and is not a side."
            )
        return cls(max_pixels, multiple)

    def fit(self, size: Size) -> Size:
        """Shrink first, and then round down.

        >>> OwnShape(10**6, 28).fit((3000, 4000))  # 866 x 1154 before rounding
        (840, 1148)
        >>> OwnShape(7840, 28).fit((5, 5000))  # a side that grows takes its pixels from the other
        (28, 280)
        """
        height, width = size
        most = self.max_pixels
        if most is None:
            return self._rounded(height), self._rounded(width)
        if height * width > most:
            height, width = math.isqrt(most * height // width), math.isqrt(most * width // height)
        longest = most // self.multiple
        return self._rounded(min(height, longest)), self._rounded(min(width, longest))

    def _rounded(self, side: int) -> int:
        return max(1, side // self.multiple) * self.multiple
