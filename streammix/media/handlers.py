"""The handlers behind the specs of `decode`: images, "audio" and "pth"."""

import io
import pickle
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from streammix.errors import ConfigError
from streammix.media.audio import read_audio
from streammix.media.containers import has_pyav
from streammix.media.expansion import check_zip
from streammix.media.images.pictures import image_extensions, read_image
from streammix.media.kinds import is_sound
from streammix.storage.ranged_file import RangedFile


def _extension(name: str) -> str:
    return name.rpartition(".")[2].lower()


@dataclass(frozen=True)
class Images:
    """Decodes images. `library`, `numbers` and `mode` are the parts of one of webdataset's image specs."""

    library: str  # "pil", "numpy" or "torch"
    numbers: str | None  # "uint8", or "float" from 0 to 1
    mode: str  # "l", "rgb" or "rgba"
    most_pixels: int

    def takes(self, name: str, data: bytes | RangedFile) -> bool:
        return _extension(name) in image_extensions()

    def __call__(self, name: str, data: bytes) -> Any:
        if not self.takes(name, data):
            return None
        image = read_image(data, self.mode.upper(), self.most_pixels, _extension(name))
        if self.library == "pil":
            if image.format:
                return image.copy()  # a plain image, which does not hold on to its file
            return image
        pixels = np.asarray(image)
        if self.numbers == "float":
            pixels = pixels.astype(np.float32) / 255
        if self.library == "numpy":
            return pixels
        if pixels.ndim == 3:
            pixels = pixels.transpose(2, 0, 1)  # channels first
        return torch.from_numpy(pixels.copy())


@dataclass(frozen=True)
class Audio:
    expanded_bytes: int

    def __post_init__(self) -> None:
        if not has_pyav():
            raise ConfigError("""decode("audio") needs PyAV. Install it: pip install 'streammix[audio]'.""")

    def takes(self, name: str, data: bytes | RangedFile) -> bool:
        return is_sound(_extension(name), data)

    def __call__(self, name: str, data: bytes) -> tuple[torch.Tensor, int] | None:
        if not self.takes(name, data):
            return None
        samples, rate = read_audio(data, self.expanded_bytes)
        return torch.from_numpy(samples), rate


@dataclass(frozen=True)
class Tensors:
    expanded_bytes: int

    def takes(self, name: str, data: bytes | RangedFile) -> bool:
        return _extension(name) in ("pth", "pt")

    def __call__(self, name: str, data: bytes) -> Any:
        if not self.takes(name, data):
            return None
        if data.startswith(b"PK"):
            check_zip(data, self.expanded_bytes)
        try:
            return torch.load(io.BytesIO(data), map_location="cpu", weights_only=True)
        except pickle.UnpicklingError:  # torch's own advice names an argument that users cannot reach
            raise ValueError(
                'it is damaged, or holds more than tensors and plain values; decode(allow_pickle=True) without "pth" '
                "loads any .pth, and runs the code in it"
            ) from None
