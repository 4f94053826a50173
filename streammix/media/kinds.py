"""Which fields hold images or sound: a tar's member says so by its extension, a Hub column by its content."""

import io
from contextlib import suppress
from typing import Any

from streammix.media import containers
from streammix.media.images.pictures import image_extension_of

_OTHER_SPELLINGS = ("aif", "aifc", "m4b", "mka", "nist", "oga", "opus", "rf64", "wave", "weba")

_SOUND_EXTENSIONS = {*containers.EXTENSIONS.values(), *_OTHER_SPELLINGS}
_ALSO_ANNOTATIONS = ("amr", "au", "voc")  # of a sentence's meaning, a face's action units and an image's objects


def is_hub_file(value: Any) -> bool:
    """Whether this is a file as the Hugging Face Hub stores images and audio."""
    return type(value) is dict and value.keys() == {"bytes", "path"} and type(value["bytes"]) is bytes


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


def hub_extension(file: dict[str, Any], *, may_be_sound: bool = True) -> str:
    """A Hub file's extension by its content, since its path is often missing or wrong. Failing that, the path's."""
    extension = image_extension_of(file["bytes"])
    if extension is None and may_be_sound:
        extension = _sound_extension_of(file["bytes"])
    return extension or str(file["path"]).rpartition(".")[2].lower()


def is_sound(extension: str, data: bytes) -> bool:
    """Whether a file holds audio. Its extension tells, unless that is used for other things too, as webm is."""
    if extension in _ALSO_ANNOTATIONS:
        return _sound_extension_of(data) is not None
    if extension == "webm" and containers.has_pyav():
        with suppress(ValueError), containers.open_container(io.BytesIO(data)) as container:
            return not containers.has_video(container)
    return extension in _SOUND_EXTENSIONS


def _sound_extension_of(data: bytes) -> str | None:
    if containers.has_pyav():
        with suppress(ValueError), containers.open_container(io.BytesIO(data)) as container:
            if not containers.has_video(container):
                return containers.EXTENSIONS[containers.demuxer_of(container)]
    return None
