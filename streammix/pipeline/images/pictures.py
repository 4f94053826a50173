"""Open an image file of any kind, by what it holds and not by its name."""

import io
import struct
from collections.abc import Callable
from typing import NamedTuple, TypeVar

import numpy as np
from PIL import Image

from streammix.pipeline.images.crops import EXIF_ORIENTATIONS, EXIF_TAG, UPRIGHT, Box, Orientation, Size
from streammix.pipeline.images.jpeg import START, Jpeg
from streammix.pipeline.images.resizing import resizer
from streammix.storage.faults import describe

T = TypeVar("T")

_KINDS = ("JPEG", "PNG", "WEBP", "GIF", "BMP", "TIFF", "AVIF", "JPEG2000", "PPM")  # none of which runs a program


class Picture(NamedTuple):
    size: Size  # upright
    orientation: Orientation
    stored: Jpeg | np.ndarray  # or its RGB pixels, if they could not be left for later

    @property
    def shrinks(self) -> tuple[int, ...]:
        """Those that `decoder` takes."""
        # Only these have SIMD code. A tiny picture has one size at several, so the decoder might take another.
        return (1, 2, 4, 8) if isinstance(self.stored, Jpeg) and self.stored.size[1] >= 16 else (1,)

    def decoder(self, part: Box, shrink: int) -> Callable[[], np.ndarray]:
        """As `Jpeg.decoder`."""
        return self.stored.decoder(part, shrink) if isinstance(self.stored, Jpeg) else self.stored[part.slices].view

    def part(self, box: Box, size: Size, flipped: bool) -> Callable[[], np.ndarray]:
        """What gives the upright `box` at `size`, as [RGB, height, width] with any strides."""
        orientation = self.orientation
        box, size = orientation.stored_box(box, self.size), orientation.turn(size)
        room = max(1, min(box.height // size[0], box.width // size[1]))
        shrink = max(shrink for shrink in self.shrinks if shrink <= room)
        decode, resize = self.decoder(box.covering(shrink), shrink), resizer(box, shrink, size)
        planes = orientation._replace(mirrored=orientation.mirrored != flipped).planes(size)
        if isinstance(self.stored, Jpeg):
            return lambda: planes(resize(decode()))
        return planes(resize(decode())).view


def open_picture(data: bytes, most_pixels: int) -> Picture:
    """Raises ValueError for a file that is damaged, too large or no image. `part` may still find damage."""
    if not data.startswith(START):
        image = loaded(data, most_pixels)
        return _whole(image, orientation_of(image))
    jpeg = Jpeg.of(data)
    _check_size(jpeg.size, most_pixels)
    if not jpeg.is_common:
        return _whole(loaded(jpeg.for_pillow(), most_pixels), jpeg.orientation)
    return Picture(jpeg.orientation.turn(jpeg.size), jpeg.orientation, jpeg)


def loaded(data: bytes, most_pixels: int) -> Image.Image:
    """By Pillow, but under our limit and whatever a program has set in Pillow's globals."""
    Image.init()
    known = (Image.OPEN[kind] for kind in _KINDS if kind in Image.OPEN)
    opener = next((opener for opener, accepts in known if accepts and accepts(data[:16]) is True), None)
    if opener is None:
        raise ValueError(f"it is no image of a known kind ({', '.join(_KINDS)}), but begins with {data[:24]!r}")
    image = _sound(lambda: opener(io.BytesIO(data), ""))
    _check_size((image.height, image.width), most_pixels)
    _sound(image.verify)  # a PNG's checksums, which loading leaves out
    image = opener(file := _File(data), "")
    file.loading = True
    _sound(image.load)
    return image


def orientation_of(image: Image.Image) -> Orientation:
    try:
        return EXIF_ORIENTATIONS.get(image.getexif().get(EXIF_TAG, 1), UPRIGHT)
    except (SyntaxError, ValueError, TypeError, struct.error):  # broken, so shown as it is stored
        return UPRIGHT


class _File(io.BytesIO):
    """Under `ImageFile.LOAD_TRUNCATED_IMAGES`, Pillow would take the end of the file for the end of the picture."""

    loading = False

    def read(self, size: int | None = -1) -> bytes:
        if not (data := super().read(size)) and size and self.loading:
            raise OSError("the file ends inside the picture")
        return data


def _sound(work: Callable[[], T]) -> T:
    try:
        return work()
    except Exception as error:  # each of Pillow's readers has its own
        raise ValueError(f"the image is cut or damaged ({describe(error)})") from error


def _check_size(size: Size, most_pixels: int) -> None:
    if not all(size):
        raise ValueError("the image has no pixels")
    if size[0] * size[1] > most_pixels:
        raise ValueError(
            f"the image has {size[1]:,} x {size[0]:,} pixels, over the limit of {most_pixels:,}; "
            "Limits(image_pixels=...) allows more"
        )


def _whole(image: Image.Image, orientation: Orientation) -> Picture:
    if image.mode.startswith("I;16") or (image.mode == "I" and image.format in ("PNG", "PPM")):
        image = Image.fromarray((np.asarray(image) >> 8).astype(np.uint8))  # converting would clip, not scale
    elif image.mode in ("I", "F"):
        raise ValueError("the image has 32 bits a pixel, and so no known white; decode it in a map")
    image.info.pop("transparency", None)  # or Pillow warns that it is lost
    pixels = np.asarray(image if image.mode == "RGB" else image.convert("RGB"))
    return Picture(orientation.turn((image.height, image.width)), orientation, pixels)
