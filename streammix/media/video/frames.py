"""Decode the frames that are on screen at given times, and as few others as possible.

Say that a stream is stored as I0 P4 B2 b1 b3, where the numbers are times and no frame refers to a b. For the time 1.5,
I0, P4, B2 and b1 are decoded. For the time 3.5, b1 is left out and b3 is decoded.
"""

from bisect import bisect_left, bisect_right, insort
from collections import deque
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, Any

from streammix.media.video.codec import Codec
from streammix.media.video.counting import counted_frames, must_be_counted
from streammix.media.video.track import Track, time_of

if TYPE_CHECKING:
    from av import Packet, VideoFrame

Shown = tuple["VideoFrame", range]  # a frame, and the indices of the times at which it is on screen

_MOST_WAITING = 4 << 20  # bytes of packets, so that memory does not grow with the distance between keyframes
_MOST_AHEAD = 256  # packets
_INTRA = 1  # FFmpeg's number for a picture that refers to no other


class _PartialKeyframeError(Exception):
    """Under H.264's intra refresh, the picture is built up from one "keyframe" to the next."""


def frames_at(track: Track, seconds: Sequence[float], most_pixels: int) -> Iterator[Shown]:
    """`seconds` rise, and count from the first frame. Raises ValueError if any frame that they need is damaged."""
    times = [min(track.ticks_at(second), track.end - 1) for second in seconds]
    codec = Codec(track, most_pixels)
    if must_be_counted(track, most_pixels):
        yield from counted_frames(track, codec, times)
        return
    decoder = _Decoder(codec, is_h264=track.stream.codec_context.name == "h264")
    done = 0
    for run in track.runs(times):
        indices = range(done, done + len(run))
        done += len(run)
        try:
            yield from _frames_of_run(track, decoder, times, indices, run[0])
        except _PartialKeyframeError:
            decoder.reset(trusts_keyframes=False)
            keyframe = time_of(next(track.packets(run[0], run[0])))
            yield from _frames_of_run(track, decoder, times, indices, max(track.origin, keyframe - 1))
            decoder.reset(trusts_keyframes=True)


def _frames_of_run(track: Track, decoder: "_Decoder", times: Sequence[int], run: range, begin: int) -> Iterator[Shown]:
    """Packets wait undecoded until one is wanted, since a keyframe may yet make them needless."""
    unmatched = list(run)  # the indices of the times whose packet has not come
    waiting: list[Packet[Any]] = []
    waiting_bytes = 0
    for packet, until in _with_ends(track, track.packets(begin, times[run[-1]])):
        time = time_of(packet)
        is_shortcut = packet.is_keyframe and decoder.trusts_keyframes and time <= times[unmatched[0]]
        if not decoder.has_begun or (is_shortcut and waiting):
            waiting, waiting_bytes = [], 0
            yield from decoder.finish()
            decoder.begin_at(time)
        waiting.append(packet)
        waiting_bytes += packet.size

        first = bisect_left(unmatched, time, key=times.__getitem__)
        stop = bisect_left(unmatched, until, key=times.__getitem__)
        if first < stop:
            decoder.want(time, range(unmatched[first], unmatched[stop - 1] + 1))
            del unmatched[first:stop]
        if first < stop or waiting_bytes > _MOST_WAITING:
            for needed in waiting:
                yield from decoder.decode(needed)
            waiting, waiting_bytes = [], 0
        if not unmatched:
            yield from decoder.finish()
            return
    raise ValueError("the file is damaged: frames are missing or out of order")


def _with_ends(track: Track, packets: Iterator["Packet[Any]"]) -> Iterator[tuple["Packet[Any]", int]]:
    """Each packet, with the time at which its frame leaves the screen. That takes a look at the packets after it."""
    is_vp8 = track.stream.codec_context.name == "vp8"
    starts: list[int] = []  # of the frames so far, in order
    ahead: deque[tuple[Packet[Any], bool]] = deque()
    longest = 0

    def next_with_end() -> tuple["Packet[Any]", int]:
        packet, is_shown = ahead.popleft()
        if not is_shown:
            return packet, time_of(packet)
        later = bisect_right(starts, time_of(packet))
        if later < len(starts):
            return packet, starts[later]
        last_step = starts[-1] - starts[-2:][0]
        track.check_ends_at(time_of(packet) + max(longest, last_step))
        return packet, track.end

    for packet in packets:
        is_hidden = packet.is_discard or (is_vp8 and not memoryview(packet)[0] & 0x10)
        ahead.append((packet, not is_hidden))
        if not is_hidden:
            insort(starts, time_of(packet))
            longest = max(longest, packet.duration or 0)
        while ahead and len(starts) - bisect_right(starts, time_of(ahead[0][0])) > track.reordered:
            yield next_with_end()
        if len(ahead) > _MOST_AHEAD:
            raise ValueError("the file is damaged: its frames' times do not rise")
    while ahead:
        yield next_with_end()


class _Decoder:
    """Gives the wanted frames, and looks for damage in all that it decodes, since the wanted ones are built on them."""

    def __init__(self, codec: Codec, is_h264: bool) -> None:
        self._codec = codec
        self._is_h264 = is_h264
        self._wanted: dict[int, range] = {}  # by time
        self._keyframe: int | None = None
        self._latest = 0  # the time of the last frame that came out
        self._awaits_whole_picture = False
        self.trusts_keyframes = True

    def reset(self, trusts_keyframes: bool) -> None:
        self._codec.reset()
        self._wanted = {}
        self._keyframe = None
        self.trusts_keyframes = trusts_keyframes

    @property
    def has_begun(self) -> bool:
        return self._keyframe is not None

    def begin_at(self, keyframe: int) -> None:
        self._keyframe = self._latest = keyframe
        self._awaits_whole_picture = self.trusts_keyframes and self._is_h264

    def want(self, time: int, indices: range) -> None:
        self._wanted[time] = indices

    def decode(self, packet: "Packet[Any]") -> Iterator[Shown]:
        return self._wanted_among(self._codec.decode(packet, packet.pts in self._wanted))

    def finish(self) -> Iterator[Shown]:
        """The frames that it has held back. After this it can begin at another keyframe."""
        if not self.has_begun:
            return
        yield from self._wanted_among(self._codec.drain())
        if self._awaits_whole_picture:
            raise _PartialKeyframeError
        if self._wanted:
            raise self._codec.damage_at(min(self._wanted))
        self.reset(self.trusts_keyframes)

    def _wanted_among(self, frames: Sequence["VideoFrame"]) -> Iterator[Shown]:
        assert self._keyframe is not None
        for frame in frames:
            if frame.pts is None or frame.pts < self._keyframe:  # it refers to frames before that keyframe
                continue
            self._codec.check(frame, frame.pts)
            if self._awaits_whole_picture and (frame.pts, frame.pict_type) != (self._keyframe, _INTRA):
                raise _PartialKeyframeError
            self._awaits_whole_picture = False
            if frame.pts < self._latest:
                raise ValueError("its frames' times are out of order; `ffmpeg -i old new.mp4` encodes it anew")
            self._latest = frame.pts
            if frame.pts in self._wanted:
                yield frame, self._wanted.pop(frame.pts)
