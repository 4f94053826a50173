"""Which fields hold images or sound: a tar's member says so by its extension, a Hub column by its content."""

import re
from contextlib import suppress
from os.path import splitext
from typing import Any

from streammix.media import containers
from streammix.media.files import open_file
from streammix.media.images.pictures import image_extension_of
from streammix.storage.ranged_file import RangedFile

_OTHER_SPELLINGS = ("aif", "aifc", "m4b", "mka", "nist", "oga", "opus", "rf64", "wave", "weba")

_SOUND_EXTENSIONS = {*containers.EXTENSIONS.values(), *_OTHER_SPELLINGS}
_ALSO_ANNOTATIONS = ("amr", "au", "voc")  # of a sentence's meaning, a face's action units and an image's objects

_HEAD = 128  # bytes that tell an image, or a failed download
_IMAGE_COLUMN = re.compile(r"(image|img|photo|picture|jpe?g|png|webp)s?[_\d]*$", re.IGNORECASE)
_SOUND_COLUMN = re.compile(r"(audio|sound|speech|wav|flac|mp3)s?[_\d]*$", re.IGNORECASE)
_FAILED_DOWNLOAD = re.compile(rb"\Z|\s{0,99}<(!doctype html|html)", re.IGNORECASE)  # nothing, or an error page


def is_hub_reference(value: Any) -> bool:
    """Whether this has the form of a Hub file, though it may hold only a path."""
    return type(value) is dict and value.keys() == {"bytes", "path"}


def is_hub_file(value: Any) -> bool:
    """Whether this is a file as the Hugging Face Hub stores images and audio, and as `fetch` gives it."""
    return is_hub_reference(value) and type(value["bytes"]) in (bytes, RangedFile)


def holds_hub_files(value: Any) -> bool:
    """Whether this is a Hub file, or a list of them, in which some may be missing."""
    if type(value) is not list:
        return is_hub_file(value)
    for one in value:
        if one is not None and type(one) not in (dict, list):
            return False  # so that a long list of words costs nothing
        if holds_hub_files(one):
            return True
    return False


def hub_extension(file: dict[str, Any], column: str, *, may_be_sound: bool = True) -> str:
    """A Hub file's extension by its content, since its path is often missing or wrong.

    Failing that, the path or the column's name tells what it should have been, so that its decoder refuses it.
    """
    head = open_file(file, column).read(_HEAD)
    extension = image_extension_of(head)
    if extension is None and may_be_sound:
        extension = _sound_extension_of(file["bytes"])
    if extension is not None:
        return extension
    by_path = splitext(str(file["path"]))[1].removeprefix(".").lower()
    is_failed_download = _FAILED_DOWNLOAD.match(head) is not None
    if by_path and not is_failed_download:
        return by_path
    if _IMAGE_COLUMN.search(column):
        return "jpg"
    if _SOUND_COLUMN.search(column):
        return "wav"
    if is_failed_download:
        return by_path or "jpg"
    return ""


def is_sound(extension: str, data: bytes | RangedFile) -> bool:
    """Whether a file holds audio. Its extension tells, unless that is used for other things too, as webm is."""
    if extension in _ALSO_ANNOTATIONS:
        return _sound_extension_of(data) is not None
    if extension == "webm" and containers.has_pyav():
        with suppress(ValueError), containers.open_container(open_file(data, extension)) as container:
            return not containers.has_video(container)
    return extension in _SOUND_EXTENSIONS


def _sound_extension_of(data: bytes | RangedFile) -> str | None:
    if containers.has_pyav():
        with suppress(ValueError), containers.open_container(open_file(data, "")) as container:
            if not containers.has_video(container):
                return containers.EXTENSIONS[containers.demuxer_of(container)]
    return None
