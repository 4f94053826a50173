"""The handlers behind `decode("audio")` and `decode("pth")`."""

import io
import pickle
import re
import zipfile
from dataclasses import dataclass
from importlib.util import find_spec
from typing import Any

import numpy as np
import torch

from streammix.errors import ConfigError

_UNKNOWN_LENGTH = 0x7FFF0000  # and above: what a WAV's header says if it was written to a pipe
_MP3_FRAME = 1152


def check_expansion(size: int, most: int) -> None:
    if size > most:
        raise ValueError(f"it expands to over {most:,} bytes; the shards' Limits(expanded_bytes=...) allows more")


def _extension(name: str) -> str:
    return name.rpartition(".")[2].lower()


@dataclass(frozen=True)
class Audio:
    expanded_bytes: int

    def __post_init__(self) -> None:
        if not find_spec("soundfile"):
            raise ConfigError("""decode("audio") needs soundfile. Install it: pip install 'streammix[audio]'.""")

    def __call__(self, name: str, data: bytes) -> tuple[torch.Tensor, int] | None:
        if _extension(name) not in ("flac", "wav", "mp3", "ogg", "opus"):
            return None
        import soundfile

        try:
            with soundfile.SoundFile(io.BytesIO(data)) as sound:
                check_expansion(4 * sound.frames * sound.channels, self.expanded_bytes)
                frames = sound.read(dtype="float32", always_2d=True)
                if _is_cut(sound, data, len(frames)):
                    raise ValueError(f"the file is cut off after {len(frames) / sound.samplerate:.2f} s")
        except soundfile.LibsndfileError as error:  # its own words hold the buffer's address
            raise ValueError(f"it is no sound audio file: {error.error_string}") from None
        return torch.from_numpy(np.ascontiguousarray(frames.T)), sound.samplerate


def _is_cut(sound: Any, data: bytes, frames: int) -> bool:
    """libsndfile gives what is left of such a file without a word, and its transcript would no longer fit."""
    if sound.format == "OGG":
        page = data[data.rfind(b"OggS\0") :]
        return len(page) < 27 or len(page) < 27 + page[26] + sum(page[27 : 27 + page[26]])
    if sound.format == "MP3":  # only a Xing header tells the true length; it follows the ID3 tag
        tag = sum(byte << 7 * place for place, byte in enumerate(data[9:5:-1])) if data.startswith(b"ID3") else 0
        return frames + 2 * _MP3_FRAME < sound.frames and bool(re.search(b"Xing|Info", data[tag : tag + 64]))
    promised = re.search(r"^data : (\d+) \(should be (\d+)\)", sound.extra_info, re.MULTILINE)
    return frames < sound.frames or bool(promised and int(promised[2]) + 1 < int(promised[1]) < _UNKNOWN_LENGTH)


@dataclass(frozen=True)
class Tensors:
    expanded_bytes: int

    def __call__(self, name: str, data: bytes) -> Any:
        if _extension(name) not in ("pth", "pt"):
            return None
        if data.startswith(b"PK"):
            with zipfile.ZipFile(io.BytesIO(data)) as archive:
                packed = [one.file_size for one in archive.infolist() if one.compress_type != zipfile.ZIP_STORED]
            check_expansion(sum(packed), self.expanded_bytes)
        try:
            return torch.load(io.BytesIO(data), map_location="cpu", weights_only=True)
        except pickle.UnpicklingError:  # torch's own advice names an argument that users cannot reach
            raise ValueError(
                'it is damaged, or holds more than tensors and plain values; decode(allow_pickle=True) without "pth" '
                "loads any .pth, and runs the code in it"
            ) from None
