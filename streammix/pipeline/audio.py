"""The one audio decoder: all of a file's sound as float32 [channels, frames], or an error."""

import io
from collections.abc import Iterator, Sequence
from contextlib import suppress
from typing import TYPE_CHECKING, Any

import numpy as np

from streammix.pipeline import audio_framing
from streammix.pipeline.containers import demuxer_of, open_container
from streammix.pipeline.expansion import check_expansion

if TYPE_CHECKING:
    from av import AudioFrame, AudioStream, Packet
    from av.container import InputContainer

_CHUNK = 1 << 15  # frames that are converted at once, since a call costs more than the frames of one packet
_OPUS_RATES = (8000, 12_000, 16_000, 24_000, 48_000)
_CHECKED_CODECS = ("flac",)  # whose checksums FFmpeg verifies on request
_LENGTH_IN_HEADER = ("aiff", "au", "flac", "mov", "nistsphere")  # of others, FFmpeg may have guessed it
_MP3_FRAME_START = 0xFF
_CHANGES = "its rate or its channels change midway; store its parts as samples of their own"
_SLACK = 0.25  # seconds by which an encoder's delay and padding may change the stated length


def read_audio(data: bytes, most_bytes: int) -> tuple[np.ndarray, int]:
    """The samples and their rate. Raises ValueError for a file that is cut, damaged, too long or of another kind."""
    recording = _Recording(most_bytes)
    if audio_framing.is_ogg(data):
        for link in audio_framing.ogg_links(data):
            recording.append(link)
    else:
        rest = recording.append(data)
        while rest:
            rest = recording.append(rest)
    return np.concatenate(recording.chunks, axis=1), recording.rate


class _Recording:
    """The sound of one file, or of several that were joined end to end."""

    def __init__(self, most_bytes: int) -> None:
        self.chunks: list[np.ndarray] = []
        self.rate = 0
        self._most_bytes = most_bytes
        self._bytes = 0

    def append(self, data: bytes) -> bytes:
        """Decodes the file that `data` begins with, and returns the files that follow it."""
        with open_container(io.BytesIO(data)) as container:
            if not container.streams.audio or container.streams.audio[0].codec_context is None:
                raise ValueError("it holds no sound that FFmpeg can decode")
            stream = container.streams.audio[0]
            rate = _rate_of(stream)
            self._begin(rate, stream.channels)
            packets, rest = self._demux(data, container, rate)
            if stream.codec_context.name == "vorbis" and demuxer_of(container) == "ogg":
                frames = _in_chunks(_decoded_vorbis(stream, packets))
            else:
                frames = _in_chunks(_decoded(stream, packets, demuxer_of(container) == "mp3"))
            if rate != stream.sample_rate:
                frames = _resampled(frames, rate)
            length = sum(self._add(frame) for frame in frames)
            if _is_cut(data, container, packets, length / rate):
                raise ValueError(f"the file is cut off or damaged: only {length / rate:.2f} s of it are left")
        return rest

    def _begin(self, rate: int, channels: int) -> None:
        if not rate or not channels:
            raise ValueError("the file is cut off or damaged in its header")
        if not self.chunks:
            self.rate = rate
            self.chunks.append(np.empty((channels, 0), np.float32))

    def _demux(self, data: bytes, container: "InputContainer", rate: int) -> tuple[list["Packet[Any]"], bytes]:
        """The first file's packets, and the files after it.

        Packets tell their length, which a header need not, so too long a sound is refused before any is decoded.
        """
        stream, is_mp3 = container.streams.audio[0], demuxer_of(container) == "mp3"
        bytes_per_tick = 4 * stream.channels * rate * float(stream.time_base or 0)
        expected_bytes = float(self._bytes)
        packets: list[Packet[Any]] = []
        for packet in container.demux(stream):
            if not packet.size:
                continue
            # FFmpeg would look for frames in the picture that a joined file's tag holds.
            if is_mp3 and packets and packet.pos is not None and data[packet.pos] != _MP3_FRAME_START:
                end = audio_framing.mp3_after_tags(data, packet.pos)
                if end is not None:
                    return packets, _if_sound(data[end:])
            check_expansion(expected_bytes, self._most_bytes)  # first, since an Ogg's last duration may be nonsense
            expected_bytes += (packet.duration or 0) * bytes_per_tick
            packets.append(packet)
        return packets, b""

    def _add(self, frame: "AudioFrame") -> int:
        samples = _as_floats(frame)
        if (frame.sample_rate, len(samples)) != (self.rate, len(self.chunks[0])):
            raise ValueError(_CHANGES)
        self._bytes += samples.nbytes
        check_expansion(self._bytes, self._most_bytes)
        self.chunks.append(samples)
        return frame.samples


def _rate_of(stream: "AudioStream") -> int:
    """FFmpeg decodes all Opus at 48 kHz. Like libopus, we give the next of Opus's rates above the recording's own."""
    if stream.codec_context.codec.canonical_name != "opus":
        return stream.sample_rate
    recorded = int.from_bytes((stream.codec_context.extradata or b"")[12:16], "little")
    return next((rate for rate in _OPUS_RATES if 0 < recorded <= rate), _OPUS_RATES[-1])


def _if_sound(rest: bytes) -> bytes:
    """After the last tag there may be padding, or anything else."""
    with suppress(ValueError), open_container(io.BytesIO(rest)):
        return rest
    return b""


def _decoded(stream: "AudioStream", packets: Sequence["Packet[Any]"], is_mp3: bool) -> Iterator["AudioFrame"]:
    from av import InvalidDataError

    decoder = stream.codec_context
    if decoder.name in _CHECKED_CODECS:
        decoder.options = {"err_detect": "crccheck+explode"}
    has_begun, failure = False, None
    for packet in [*packets, None]:  # None asks for what the decoder has held back
        try:
            frames = decoder.decode(packet)
        except InvalidDataError as error:
            if not is_mp3:
                raise
            # An MP3 is a bare run of frames. It may begin and end with anything, but not have a gap.
            if has_begun:
                failure = error
            continue
        if frames and failure:
            raise failure
        has_begun = has_begun or bool(frames)
        yield from frames


def _decoded_vorbis(stream: "AudioStream", packets: Sequence["Packet[Any]"]) -> Iterator["AudioFrame"]:
    """FFmpeg drops too much of a short file's end, so we take the padding off ourselves, by the last page's time."""
    from av import AudioFifo, Packet

    length = 0
    for packet in packets[:-1]:
        for frame in stream.codec_context.decode(packet):
            length += frame.samples
            yield frame
    for packet in packets[-1:]:
        for frame in stream.codec_context.decode(
            Packet(bytes(packet))
        ):  # a copy, without FFmpeg's note of what to drop
            queue, frame.pts = AudioFifo(), None
            queue.write(frame)
            wanted = (stream.duration or 0) - length
            yield from queue.read_many(wanted if 0 < wanted < frame.samples else frame.samples)[:1]


def _in_chunks(frames: Iterator["AudioFrame"]) -> Iterator["AudioFrame"]:
    from av import AudioFifo

    queue = AudioFifo()
    for frame in frames:
        frame.pts = None  # or the queue insists that they begin at 0
        try:
            queue.write(frame)
        except ValueError:
            raise ValueError(_CHANGES) from None
        if queue.samples >= _CHUNK:
            yield from queue.read_many(queue.samples)
    yield from queue.read_many(queue.samples)


def _resampled(frames: Iterator["AudioFrame"], rate: int) -> Iterator["AudioFrame"]:
    from av import AudioResampler

    resampler = AudioResampler("flt", rate=rate, threads=1)
    for frame in frames:
        yield from resampler.resample(frame)
    yield from resampler.resample(None)


def _as_floats(frame: "AudioFrame") -> np.ndarray:
    """[channels, frames] from -1 to 1, with any strides."""
    samples: np.ndarray = frame.to_ndarray()
    if not frame.format.is_planar:
        samples = samples.reshape(frame.samples, -1).T
    if samples.dtype.kind == "f":
        return samples.astype(np.float32, "C", copy=False)
    floats = samples.astype(np.float32, "C")
    if samples.dtype.kind == "u":
        floats -= 128
    floats *= 2.0 ** (1 - 8 * samples.itemsize)
    return floats


def _is_cut(data: bytes, container: "InputContainer", packets: Sequence["Packet[Any]"], seconds: float) -> bool:
    """Whether the file says that it is longer than what was decoded."""
    demuxer, stream = demuxer_of(container), container.streams.audio[0]
    if demuxer in audio_framing.CUT_CHECKS:
        return audio_framing.CUT_CHECKS[demuxer](data)
    if demuxer == "mp3":
        return len(packets) + 2 < (audio_framing.mp3_stated_frames(data) or 0)  # encoders differ in what they count
    if demuxer == "matroska":
        # Its header has one length for all streams. If the stream has its own, FFmpeg has guessed both.
        is_stated = len(container.streams) == 1 and not stream.duration
        stated = ((container.duration or 0) - max(0, container.start_time or 0)) / 1e6
        return is_stated and seconds + _SLACK < stated
    if demuxer not in _LENGTH_IN_HEADER:
        return False
    ticks = stream.duration or 0
    if demuxer == "flac" and not ticks and packets:  # its frames are numbered
        ticks = (packets[-1].pts or 0) + (packets[-1].duration or 0) - (packets[0].pts or 0)
    is_exact = stream.codec_context.codec.lossless and demuxer != "mov"
    slack = 0.5 / stream.sample_rate if is_exact else _SLACK
    return seconds + slack < ticks * (stream.time_base or 0)
