"""Small encoded images for tests."""

import io

from PIL import Image

IMAGE_KINDS = ("JPEG", "PNG", "WEBP", "GIF", "BMP", "TIFF", "AVIF", "JPEG2000", "PPM")


def picture(colour="red", size=(20, 12), format="PNG", mode="RGB"):
    encoded = io.BytesIO()
    Image.new(mode, size, colour).save(encoded, format)
    return encoded.getvalue()
