"""Open an image file of any kind, by what it holds and not by its name."""

import io
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import cache
from typing import NamedTuple, TypeVar

import numpy as np
from PIL import Image
from PIL.JpegImagePlugin import JpegImageFile

from streammix.media.images.crops import UPRIGHT, Box, Orientation, Size, View, around
from streammix.media.images.jpeg import START, Jpeg
from streammix.media.images.pixels import converted, orientation_of, upright
from streammix.media.images.png import with_closing_chunk
from streammix.media.images.resizing import resizer
from streammix.storage.faults import describe

T = TypeVar("T")

# Pillow's formats that are told by their content, each with the usual extension of its files. None runs a program.
_KINDS = {
    "JPEG": "jpg",
    "PNG": "png",
    "WEBP": "webp",
    "GIF": "gif",
    "BMP": "bmp",
    "TIFF": "tiff",
    "AVIF": "avif",
    "JPEG2000": "jp2",
    "PPM": "ppm",
}
# Pillow knows these too. The first two can start Ghostscript, and it cannot decode the others.
_NEVER_OPENED = ("EPS", "IPTC", "BUFR", "GRIB", "HDF5", "MPEG", "WMF")
_PNG_ORIENTATION_HOLDERS = (b"eXIf", b"exif\0", b"XML:com.adobe.xmp")
_SCANS_AT_THE_LIMIT = 32  # of a JPEG of the most pixels. Encoders write about 10, and a smaller picture may have more


class Picture(NamedTuple):
    """An opened image. A common JPEG is decoded only when a part of it is asked for."""

    size: Size  # upright
    orientation: Orientation
    stored: Jpeg | np.ndarray  # or its RGB pixels, if they could not be left for later

    @property
    def shrinks(self) -> tuple[int, ...]:
        """The factors by which `decoder` can shrink it."""
        # Only these have SIMD code. A tiny picture has one size at several, so the decoder might take another.
        if isinstance(self.stored, Jpeg) and self.stored.size[1] >= 16:
            return 1, 2, 4, 8
        return (1,)

    def decoder(self, part: Box, shrink: int) -> Callable[[], np.ndarray]:
        """As `Jpeg.decoder`."""
        if isinstance(self.stored, Jpeg):
            return self.stored.decoder(part, shrink)
        return self.stored[part.slices].view

    def whole(self, shrink: int = 1) -> np.ndarray:
        """All pixels as they are stored, at 1 / `shrink`."""
        return self.decoder(Box(0, 0, *self.orientation.turn(self.size)).covering(shrink), shrink)()

    def parts(self, views: Sequence[View], size: Size) -> Callable[[], list[np.ndarray]]:
        """A function that decodes once, and gives each view at `size`, as [RGB, height, width] with any strides."""
        orientation = self.orientation
        stored_size = orientation.turn(size)
        boxes = [orientation.stored_box(view.box, self.size) for view in views]
        most_shrink = min(min(box.height // stored_size[0], box.width // stored_size[1]) for box in boxes)
        shrink = max(shrink for shrink in self.shrinks if shrink <= max(1, most_shrink))
        decoded_box = around([box.covering(shrink) for box in boxes])
        decode = self.decoder(decoded_box, shrink)

        cuts = []
        for view, box in zip(views, boxes, strict=True):
            shown = orientation._replace(mirrored=orientation.mirrored != view.flipped)
            where = box.covering(shrink).within(decoded_box).slices
            cuts.append((where, resizer(box, shrink, stored_size), shown.planes(stored_size)))

        def decode_views() -> list[np.ndarray]:
            pixels = decode()
            return [as_planes(resize(pixels[where])) for where, resize, as_planes in cuts]

        if isinstance(self.stored, Jpeg):
            return decode_views
        return decode_views().copy  # resized now, so that the function holds no whole picture


@cache
def image_extensions() -> dict[str, str]:
    """Pillow's format for each extension that `decode` takes for an image's."""
    registered = {suffix[1:]: kind for suffix, kind in Image.registered_extensions().items()}
    registered.pop("pfm", None)  # floats, such as depths
    readable = {suffix: kind for suffix, kind in registered.items() if kind in Image.OPEN and kind not in _NEVER_OPENED}
    return readable | {extension: kind for kind, extension in _KINDS.items()}


def image_extension_of(data: bytes) -> str | None:
    """The usual extension, if Pillow takes these bytes for an image."""
    kind = _kind_of(data)
    if kind is None:
        return None
    return _KINDS[kind]


def open_picture(data: bytes, most_pixels: int, extension: str = "") -> Picture:
    """Raises ValueError for a file that is damaged, too large or no image. `parts` may still find damage."""
    if not data.startswith(START):
        image = loaded(data, most_pixels, extension)
        return _decoded_picture(image, orientation_of(image))
    jpeg = Jpeg.of(data)
    _check_size(jpeg.size, most_pixels)
    if not jpeg.is_one_scan:
        _check_scans(jpeg, most_pixels)
    if not jpeg.is_common:
        return _decoded_picture(loaded(jpeg.for_pillow(), most_pixels), jpeg.orientation)
    return Picture(jpeg.orientation.turn(jpeg.size), jpeg.orientation, jpeg)


def upright_size(data: bytes, most_pixels: int) -> Size:
    """The size that `open_picture` finds, from the header where that tells it."""
    if data.startswith(START):
        jpeg = Jpeg.of(data)
        return jpeg.orientation.turn(jpeg.size)
    kind = _known_kind_of(data, "")
    image = _reporting_damage(lambda: Image.OPEN[kind][0](io.BytesIO(data), ""))
    if kind == "PNG":  # its orientation may follow the pixels, so Pillow would load them to look for one
        may_be_turned = any(holder in data for holder in _PNG_ORIENTATION_HOLDERS)
    else:
        may_be_turned = orientation_of(image) != UPRIGHT
    if may_be_turned:  # Pillow turns some kinds itself, while it loads them
        return open_picture(data, most_pixels).size
    return image.height, image.width


def read_image(data: bytes, mode: str, most_pixels: int, extension: str = "") -> Image.Image:
    """The whole image, upright, in Pillow's mode "L", "RGB" or "RGBA". Its pixels are those that crops are cut from."""
    if data.startswith(START):
        picture = open_picture(data, most_pixels)
        image = Image.fromarray(picture.whole())
        orientation = picture.orientation
        with suppress(Exception):  # Pillow gives up on some headers that the decoder has passed over
            image.info = JpegImageFile(io.BytesIO(data)).info
    else:
        image = loaded(data, most_pixels, extension)
        orientation = orientation_of(image)
    return upright(converted(image, mode), orientation)


def loaded(data: bytes, most_pixels: int, extension: str = "") -> Image.Image:
    """The image as Pillow loads it, but under our limit and whatever a program has set in Pillow's globals.

    A rarer kind, such as TGA, is opened only if `extension` names it, since many have no signature.
    """
    kind = _known_kind_of(data, extension)
    data = with_closing_chunk(data, most_pixels)
    opener = Image.OPEN[kind][0]
    image = _reporting_damage(lambda: opener(io.BytesIO(data), ""))
    _check_size((image.height, image.width), most_pixels)
    _reporting_damage(image.verify)  # a PNG's checksums, which loading leaves out
    file = _File(data)
    image = opener(file, "")
    # OpenJPEG reads on until the file ends, so there a cut shows only in that no end marker follows the last tile.
    file.loading = kind != "JPEG2000"
    if kind == "JPEG2000" and data.rfind(b"\xff\xd9") < data.rfind(b"\xff\x90\0\x0a"):
        raise ValueError("the image is cut or damaged (the file ends inside the picture)")
    _reporting_damage(image.load)
    return image


def describe_image(data: bytes, extension: str = "") -> str:
    """An undamaged image's kind, and its size and mode as they are stored."""
    if data.startswith(START):
        data = Jpeg.of(data).for_pillow()
    image = Image.OPEN[_known_kind_of(data, extension)][0](io.BytesIO(data), "")
    return f"{image.format} {image.width} x {image.height} {image.mode}"


def _known_kind_of(data: bytes, extension: str) -> str:
    named = image_extensions().get(extension)
    kind = _kind_of(data)
    if kind is None and named not in _KINDS:  # a rarer kind, which only its extension tells
        kind = named
    if kind is None:
        raise ValueError(f"it is no image of a known kind ({', '.join(_KINDS)}), but begins with {data[:24]!r}")
    return kind


def _kind_of(data: bytes) -> str | None:
    Image.init()
    for kind in _KINDS:
        _, accepts = Image.OPEN.get(kind, (None, None))
        if accepts and accepts(data[:16]) is True:
            return kind
    return None


class _File(io.BytesIO):
    """Under `ImageFile.LOAD_TRUNCATED_IMAGES`, Pillow would take the end of the file for the end of the picture."""

    loading = False

    def read(self, size: int | None = -1) -> bytes:
        data = super().read(size)
        if not data and size and self.loading:
            raise OSError("the file ends inside the picture")
        return data


def _reporting_damage(work: Callable[[], T]) -> T:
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


def _check_scans(jpeg: Jpeg, most_pixels: int) -> None:
    height, width = jpeg.size
    most = _SCANS_AT_THE_LIMIT * most_pixels // (height * width)
    if jpeg.count_scans(most) > most:
        raise ValueError(
            f"the JPEG has more scans than the limit of {most:,} for its {width:,} x {height:,} pixels; "
            "Limits(image_pixels=...) allows more"
        )


def _decoded_picture(image: Image.Image, orientation: Orientation) -> Picture:
    size = orientation.turn((image.height, image.width))
    return Picture(size, orientation, np.asarray(converted(image, "RGB")))
