"""The one audio decoder: all of a file's sound as float32 [channels, frames], or an error."""

import io
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from itertools import chain
from typing import TYPE_CHECKING, Any

import numpy as np

from streammix.media import audio_framing
from streammix.media.containers import demuxer_of, open_container
from streammix.media.expansion import check_expansion, expansion_error

if TYPE_CHECKING:
    from av import AudioFrame, AudioStream, Packet
    from av.container import InputContainer

_CHUNK = 1 << 15  # frames that are converted at once, since a call costs more than the frames of one packet
_JOINED_PACKETS = 64  # of plain samples, which need not be decoded one by one
_SAMPLE_TYPES = {"u8": "u1", "s16": "i2", "s32": "i4", "s64": "i8", "flt": "f4", "dbl": "f8"}
_OPUS_RATES = (8000, 12_000, 16_000, 24_000, 48_000)
_CHECKED_CODECS = ("flac",)  # whose checksums FFmpeg verifies on request
_LENGTH_IN_HEADER = ("aiff", "au", "flac", "mov", "nistsphere")  # of others, FFmpeg may have guessed it
_MP3_FRAME_START = 0xFF
_CHANGES_MIDWAY = "its rate or its channels change midway; store its parts as samples of their own"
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
    return recording.samples(), recording.rate


class _Recording:
    """The sound of one file, or of several that were joined end to end."""

    def __init__(self, most_bytes: int) -> None:
        self.rate = 0
        self._channels = 0
        self._chunks: list[AudioFrame] = []
        self._most_bytes = most_bytes
        self._bytes = 0

    def append(self, data: bytes) -> bytes:
        """Decodes the file that `data` begins with, and returns the files that follow it."""
        with open_container(io.BytesIO(data)) as container:
            if not container.streams.audio or container.streams.audio[0].codec_context is None:
                raise ValueError("it holds no sound that FFmpeg can decode")
            if audio_framing.has_second_header(data, demuxer_of(container)):
                raise ValueError("it is several files joined end to end; store them as samples of their own")
            stream = container.streams.audio[0]
            rate = _rate_of(stream)
            self._begin(rate, stream.channels)
            packets, rest = self._demux(data, container, rate)
            frames = _frames_of(stream, packets, demuxer_of(container))
            if rate != stream.sample_rate:
                frames = _resampled(frames, rate)
            length = sum(self._add(frame) for frame in frames)
            if _is_cut(data[: len(data) - len(rest)], container, packets, length / rate):
                raise ValueError(f"the file is cut off or damaged: only {length / rate:.2f} s of it are left")
        return rest

    def samples(self) -> np.ndarray:
        """The samples of all the files, once they have been appended."""
        end = sum(frame.samples for frame in self._chunks)
        samples = np.empty((self._channels, end), np.float32)
        while self._chunks:  # from the end, so that each is freed as soon as it is copied
            frame = self._chunks.pop()
            _copy_as_floats(frame, samples[:, end - frame.samples : end])
            end -= frame.samples
        return samples

    def _begin(self, rate: int, channels: int) -> None:
        if not rate or not channels:
            raise ValueError("the file is cut off or damaged in its header")
        if not self.rate:
            self.rate = rate
            self._channels = channels

    def _demux(self, data: bytes, container: "InputContainer", rate: int) -> tuple[list["Packet[Any]"], bytes]:
        """The first file's packets, and the files after it.

        Packets tell their length, which a header need not. So a recording that is too long is refused undecoded.
        """
        stream = container.streams.audio[0]
        is_mp3 = demuxer_of(container) == "mp3"
        bytes_per_tick = 4 * stream.channels * rate * float(stream.time_base or 1 / rate)
        ticks_left = (self._most_bytes - self._bytes) / bytes_per_tick
        packets: list[Packet[Any]] = []
        for packet in container.demux(stream):
            if not packet.size:
                continue
            # FFmpeg would look for frames in the picture that a joined file's tag holds.
            if is_mp3 and data[packet.pos or 0] != _MP3_FRAME_START and packets and packet.pos:
                end = audio_framing.mp3_after_tags(data, packet.pos)
                if end is not None:
                    return packets, _if_audio(data[end:])
            if ticks_left < 0:  # before this packet counts, since an Ogg's last duration may be nonsense
                raise expansion_error(self._most_bytes)
            ticks_left -= packet.duration or 0
            packets.append(packet)
        return packets, b""

    def _add(self, frame: "AudioFrame") -> int:
        if (frame.sample_rate, frame.layout.nb_channels) != (self.rate, self._channels):
            raise ValueError(_CHANGES_MIDWAY)
        self._bytes += 4 * self._channels * frame.samples
        check_expansion(self._bytes, self._most_bytes)
        self._chunks.append(frame)
        return frame.samples


def _rate_of(stream: "AudioStream") -> int:
    """FFmpeg decodes all Opus at 48 kHz. Like libopus, we give the next of Opus's rates above the recording's own."""
    if stream.codec_context.codec.canonical_name != "opus":
        return stream.sample_rate
    recorded = int.from_bytes((stream.codec_context.extradata or b"")[12:16], "little")
    for rate in _OPUS_RATES:
        if 0 < recorded <= rate:
            return rate
    return _OPUS_RATES[-1]


def _if_audio(rest: bytes) -> bytes:
    """`rest` if it is another file, and else nothing. After the last tag there may be padding, or anything."""
    with suppress(ValueError), open_container(io.BytesIO(rest)):
        return rest
    return b""


def _frames_of(stream: "AudioStream", packets: Sequence["Packet[Any]"], demuxer: str) -> Iterator["AudioFrame"]:
    """The decoded sound, in long frames."""
    codec = stream.codec_context.name
    if codec.startswith("pcm_") and demuxer == "wav":
        return _decoded(stream, _joined(packets), is_mp3=False)
    if codec == "vorbis" and demuxer == "ogg":
        return _in_chunks(_decoded_vorbis(stream, packets))
    return _in_chunks(_decoded(stream, packets, is_mp3=demuxer == "mp3"))


def _joined(packets: Sequence["Packet[Any]"]) -> Iterator["Packet[Any]"]:
    from av import Packet

    for start in range(0, len(packets), _JOINED_PACKETS):
        yield Packet(b"".join(packets[start : start + _JOINED_PACKETS]))


def _decoded(stream: "AudioStream", packets: Iterable["Packet[Any]"], is_mp3: bool) -> Iterator["AudioFrame"]:
    from av import InvalidDataError

    decoder = stream.codec_context
    if decoder.name in _CHECKED_CODECS:
        decoder.options = {"err_detect": "crccheck+explode"}
    has_begun = False
    failure = None
    for packet in chain(packets, [None]):  # None asks for what the decoder has held back
        try:
            frames = decoder.decode(packet)
        except InvalidDataError as error:
            if not is_mp3:
                raise
            # An MP3 is a bare run of frames. It may begin and end with anything, but not have a gap.
            if has_begun:
                failure = error
            continue
        for frame in frames:
            if failure:
                raise failure
            has_begun = True
            yield frame


def _decoded_vorbis(stream: "AudioStream", packets: Sequence["Packet[Any]"]) -> Iterator["AudioFrame"]:
    """FFmpeg drops too much of a short file's end, so we take the padding off ourselves, by the last page's time."""
    from av import AudioFifo, Packet

    length = 0
    for packet in packets[:-1]:
        for frame in stream.codec_context.decode(packet):
            length += frame.samples
            yield frame
    for packet in packets[-1:]:
        copied = Packet(bytes(packet))  # without FFmpeg's note of what to drop
        for frame in stream.codec_context.decode(copied):
            wanted = (stream.duration or 0) - length
            if not 0 < wanted < frame.samples:
                wanted = frame.samples
            frame.pts = None
            queue = AudioFifo()
            queue.write(frame)
            yield from queue.read_many(wanted)[:1]


def _in_chunks(frames: Iterator["AudioFrame"]) -> Iterator["AudioFrame"]:
    from av import AudioFifo

    queue = AudioFifo()
    for frame in frames:
        frame.pts = None  # or the queue insists that they begin at 0
        try:
            queue.write(frame)
        except ValueError:
            raise ValueError(_CHANGES_MIDWAY) from None
        if queue.samples >= _CHUNK:
            yield from queue.read_many(queue.samples)
    yield from queue.read_many(queue.samples)


def _resampled(frames: Iterator["AudioFrame"], rate: int) -> Iterator["AudioFrame"]:
    from av import AudioResampler

    resampler = AudioResampler("flt", rate=rate, threads=1)
    for frame in frames:
        yield from resampler.resample(frame)
    yield from resampler.resample(None)


def _copy_as_floats(frame: "AudioFrame", target: np.ndarray) -> None:
    """`target` is [channels, frames]. Integers are scaled to lie from -1 to 1."""
    format = frame.format
    dtype = np.dtype(_SAMPLE_TYPES[format.name.removesuffix("p")])
    if format.is_planar:
        for channel, plane in zip(target, frame.planes, strict=True):
            channel[:] = np.frombuffer(memoryview(plane), dtype, frame.samples)
    else:
        target[:] = np.frombuffer(memoryview(frame.planes[0]), dtype, target.size).reshape(frame.samples, -1).T
    if dtype.kind == "u":
        target -= 128
    if dtype.kind != "f":
        target *= 2.0 ** (1 - 8 * dtype.itemsize)


def _is_cut(data: bytes, container: "InputContainer", packets: Sequence["Packet[Any]"], seconds: float) -> bool:
    """Whether the file says that it is longer than what was decoded."""
    demuxer = demuxer_of(container)
    stream = container.streams.audio[0]
    if demuxer in audio_framing.CUT_CHECKS:
        return audio_framing.CUT_CHECKS[demuxer](data)
    if demuxer == "mp3":
        return audio_framing.mp3_is_cut(data, len(packets))
    if demuxer == "matroska":
        return _matroska_is_cut(container, seconds)
    if demuxer not in _LENGTH_IN_HEADER:
        return False
    ticks = stream.duration or 0
    if demuxer == "flac" and not ticks and packets:  # its frames are numbered
        ticks = (packets[-1].pts or 0) + (packets[-1].duration or 0) - (packets[0].pts or 0)
    is_exact = stream.codec_context.codec.lossless and demuxer != "mov"
    slack = 0.5 / stream.sample_rate if is_exact else _SLACK
    return seconds + slack < ticks * (stream.time_base or 0)


def _matroska_is_cut(container: "InputContainer", seconds: float) -> bool:
    # Its header has one length for all streams. If the stream has its own, FFmpeg has guessed both.
    is_stated = len(container.streams) == 1 and not container.streams.audio[0].duration
    stated_seconds = ((container.duration or 0) - max(0, container.start_time or 0)) / 1e6
    return is_stated and seconds + _SLACK < stated_seconds
