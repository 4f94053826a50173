"""The one conversion from an image's stored pixels to those that a viewer shows: 8 bits, opaque and upright."""

import struct
from contextlib import suppress

import numpy as np
from PIL import Image

from streammix.media.images.crops import EXIF_ORIENTATIONS, EXIF_TAG, UPRIGHT, Orientation

# TIFF's tags, and two of their values
_BITS_TAG = 258
_PHOTOMETRIC_TAG = 262
_SAMPLE_FORMAT_TAG = 339
_WHITE_IS_ZERO = 0
_SIGNED = 2

_BROKEN_EXIF = (SyntaxError, ValueError, TypeError, struct.error)
_ORIENTATION_HOLDERS = ("exif", "Raw profile type exif", "xmp", "XML:com.adobe.xmp")  # where Pillow looks for one


def converted(image: Image.Image, mode: str) -> Image.Image:
    """The image in mode "L", "RGB" or "RGBA". The first two show what is transparent on white."""
    image = in_eight_bits(image)
    if mode != "RGBA" and image.has_transparency_data:
        layer = image.convert("RGBA")
        image = Image.new("RGB", layer.size, "white")
        image.paste(layer, mask=layer)
        image.info = {name: value for name, value in layer.info.items() if name != "transparency"}
    if image.mode != mode:
        image = image.convert(mode)
    return image


def in_eight_bits(image: Image.Image) -> Image.Image:
    """Deep or signed grey, scaled so that 0 is black and 255 white. Pillow would clip it. Others stay as they are."""
    levels = in_sixteen_bits(image)
    if levels is None:
        return image
    grey = Image.fromarray((levels >> 8).astype(np.uint8))
    grey.info = dict(image.info)
    transparent = grey.info.pop("transparency", None)
    if transparent is not None:
        grey.putalpha(Image.fromarray(levels != transparent))
    return grey


def in_sixteen_bits(image: Image.Image) -> np.ndarray | None:
    """The levels of deep or signed grey, from 0 for black to 65,535 for white. None for any other image."""
    tags = getattr(image, "tag_v2", {})
    is_signed = tags.get(_SAMPLE_FORMAT_TAG, ())[:1] == (_SIGNED,)
    if not (image.mode.startswith(("I", "F")) or is_signed):
        return None
    is_sixteen = image.mode.startswith("I;16") or (image.mode == "I" and image.format in ("PNG", "PPM"))
    usual_bits = 16 if is_sixteen else 32
    bits = tags.get(_BITS_TAG, (usual_bits,))[0]
    if bits > 16 or image.mode == "F":
        raise ValueError(
            "the image has 32 bits a pixel, and so no known white; read it in a map, and name the other fields in "
            "decode's only="
        )
    levels: np.ndarray = np.asarray(image).astype(np.uint16) << (16 - bits)
    if is_signed:
        levels ^= 0x8000  # the lowest value becomes 0
    if tags.get(_PHOTOMETRIC_TAG) == _WHITE_IS_ZERO:
        levels = ~levels
    return levels


def orientation_of(image: Image.Image) -> Orientation:
    try:
        return EXIF_ORIENTATIONS.get(image.getexif().get(EXIF_TAG, 1), UPRIGHT)
    except _BROKEN_EXIF:  # so it is shown as it is stored
        return UPRIGHT


def upright(image: Image.Image, orientation: Orientation) -> Image.Image:
    """The image set upright, with no orientation in its metadata for `ImageOps.exif_transpose` to apply again."""
    if orientation == UPRIGHT:
        return image
    if orientation.transposed:
        image = image.transpose(Image.Transpose.TRANSPOSE)
    if orientation.upside_down:
        image = image.transpose(Image.Transpose.FLIP_TOP_BOTTOM)
    if orientation.mirrored:
        image = image.transpose(Image.Transpose.FLIP_LEFT_RIGHT)
    info = {name: value for name, value in image.info.items() if name not in _ORIENTATION_HOLDERS}
    with suppress(Exception):  # Pillow reads EXIF that it cannot write, and has many errors for that
        exif = image.getexif()
        exif.pop(EXIF_TAG, None)
        info["exif"] = exif.tobytes()
    image.info = info
    return image
