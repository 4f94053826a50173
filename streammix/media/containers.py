"""Open a sound or video file with FFmpeg, through PyAV, so that it reads that file and nothing else."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from importlib.util import find_spec
from typing import TYPE_CHECKING, Protocol

if TYPE_CHECKING:
    from av.container import InputContainer

# FFmpeg's demuxers that we allow, each with the usual extension of its files. All hold their own data, unlike
# playlists, concat scripts and image sequences.
EXTENSIONS = {
    "aac": "aac",
    "aiff": "aiff",
    "amr": "amr",
    "asf": "wma",
    "au": "au",
    "caf": "caf",
    "flac": "flac",
    "ircam": "ircam",
    "matroska": "webm",
    "mov": "m4a",
    "mp3": "mp3",
    "nistsphere": "sph",
    "ogg": "ogg",
    "voc": "voc",
    "w64": "w64",
    "wav": "wav",
}
VIDEO_EXTENSIONS = ("3gp", "avi", "m4v", "mkv", "mov", "mp4", "webm")
_OPTIONS = {
    "protocol_whitelist": "none",  # there is none of that name, so no file or URL can be opened
    "max_probe_packets": "1",  # or the search for another codec in a WAV's samples takes ten times the decoding
}


class Readable(Protocol):
    def read(self, size: int, /) -> bytes: ...


def has_pyav() -> bool:
    return find_spec("av") is not None


@contextmanager
def open_container(
    file: Readable, demuxers: Mapping[str, str] = EXTENSIONS, options: Mapping[str, str] | None = None
) -> Iterator["InputContainer"]:
    """FFmpeg tells the kind by the content. Its errors, those inside the block too, are raised as ValueError."""
    import av

    all_options = {"format_whitelist": ",".join(demuxers), **_OPTIONS, **(options or {})}
    try:
        container = av.open(file, "r", container_options=all_options, metadata_errors="replace")
    except av.FFmpegError as error:
        kinds = ", ".join(sorted(demuxers.values()))
        raise ValueError(
            f"it is damaged, or of no kind that is read ({kinds}): {error.strerror}; the program ffmpeg converts others"
        ) from None
    with container:
        for stream in container.streams:
            if stream.codec_context is not None:
                # A decoder with threads hangs in a child that inherits it through fork, and they save no CPU time.
                stream.codec_context.thread_count = 1
        try:
            yield container
        except av.FFmpegError as error:
            raise ValueError(f"the file is cut off or damaged ({error.strerror})") from None


def demuxer_of(container: "InputContainer") -> str:
    """A key of `EXTENSIONS`."""
    return container.format.name.partition(",")[0]


def has_video(container: "InputContainer") -> bool:
    """An album's cover does not count."""
    return any(not stream.disposition & stream.disposition.attached_pic for stream in container.streams.video)
