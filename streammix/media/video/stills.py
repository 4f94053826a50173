"""A still image among videos, which becomes a clip whose frames all show it."""

import io

from PIL import Image

from streammix.media.containers import VIDEO_EXTENSIONS
from streammix.media.images.pictures import Picture, image_extension_of, image_extensions, open_picture
from streammix.media.video.reading import VideoFile

_MAY_MOVE = ("avif", "gif", "png", "webp")


def open_still(file: VideoFile, extension: str, most_pixels: int) -> Picture | None:
    """None unless the file is an image. An image under a video's name is a failed download, and so no still."""
    if extension in VIDEO_EXTENSIONS:
        return None
    head = file.read_at(0, 16)
    kind = image_extension_of(head)
    is_mp4 = head[4:8] == b"ftyp" and head[8:11] != b"avi"  # Pillow takes some of these for AVIF
    if is_mp4 or (kind is None and extension not in image_extensions()):
        return None
    data = file.read_at(0, file.size)
    picture = open_picture(data, most_pixels, extension)
    if kind in _MAY_MOVE:
        opener = Image.OPEN[image_extensions()[kind]][0]
        if getattr(opener(io.BytesIO(data), ""), "is_animated", False):
            raise ValueError(f"it is an animated {kind}, which is neither a still nor a video; convert it to mp4")
    return picture
