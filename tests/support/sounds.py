"""Small sound files for tests, by two writers."""

import io
from functools import cache

import av
import numpy as np
import soundfile

RATE = 16_000
TONES = (0.4 * np.sin(np.arange(2 * RATE)[:, None] * [0.05, 0.2])).astype("f")  # [frames, channels]
NOISE = np.random.default_rng(0).uniform(-0.5, 0.5, (6 * RATE, 1)).astype("f")


def by_libsndfile(format, frames=TONES, subtype=None, rate=RATE):
    soundfile.write(file := io.BytesIO(), frames, rate, subtype, format=format)
    return file.getvalue()


class _Pipe:
    def __init__(self, file):
        self.write = file.write


def by_ffmpeg(format, codec, frames=TONES, *, video=False, piped=False, options=None, rate=RATE):
    file, layout = io.BytesIO(), {1: "mono", 2: "stereo", 8: "7.1"}[frames.shape[1]]
    with av.open(_Pipe(file) if piped else file, "w", format, container_options=options) as container:
        stream = container.add_stream(codec, rate, layout=layout)
        if video:
            pictures = container.add_stream("libvpx" if format == "webm" else "mpeg4", 1, width=16, height=16)
            container.mux(pictures.encode(av.VideoFrame.from_ndarray(np.zeros((16, 16, 3), np.uint8))))
            container.mux(pictures.encode(None))
        frame = av.AudioFrame.from_ndarray(np.ascontiguousarray(frames).reshape(1, -1), "flt", layout)
        frame.sample_rate, frame.pts = rate, 0
        container.mux(stream.encode(frame))
        container.mux(stream.encode(None))
    return file.getvalue()


# The kinds that the docs list, by their extension.
KINDS = {
    "wav": lambda frames: by_libsndfile("WAV", frames),
    "rf64": lambda frames: by_libsndfile("RF64", frames),
    "w64": lambda frames: by_libsndfile("W64", frames),
    "flac": lambda frames: by_libsndfile("FLAC", frames),
    "aiff": lambda frames: by_libsndfile("AIFF", frames),
    "au": lambda frames: by_libsndfile("AU", frames),
    "caf": lambda frames: by_libsndfile("CAF", frames),
    "sph": lambda frames: by_libsndfile("NIST", frames),
    "mp3": lambda frames: by_libsndfile("MP3", frames),
    "ogg": lambda frames: by_libsndfile("OGG", frames, "VORBIS"),
    "opus": lambda frames: by_libsndfile("OGG", frames, "OPUS"),
    "m4a": lambda frames: by_ffmpeg("ipod", "aac", frames),
    "aac": lambda frames: by_ffmpeg("adts", "aac", frames),
    "webm": lambda frames: by_ffmpeg("webm", "libopus", frames),
}


@cache
def recording(extension, channels=1):
    return KINDS[extension](TONES[:, :channels])


def without_length(flac):
    """As an encoder writes it to a pipe: the count of samples and their checksum are 0."""
    return flac[:21] + bytes([flac[21] & 0xF0]) + bytes(20) + flac[42:]
