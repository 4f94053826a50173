"""For a video whose packets do not tell when their frames are shown: decode it from the start, and count.

An AVI only numbers its packets, and so does an mp4 or mkv that was copied from one, or from a bare stream. With
B-frames, the packets I P b b then have the times 0 1 2 3, which belong to the frames I b b P as they are decoded.
"""

from bisect import bisect_left
from collections.abc import Iterator, Sequence
from heapq import heappop, heappush
from itertools import islice
from typing import TYPE_CHECKING

from streammix.media.video.codec import Codec, pixel_limit
from streammix.media.video.track import Track, time_of

if TYPE_CHECKING:
    from av import VideoFrame

_TRIED = 16  # packets


def must_be_counted(track: Track, most_pixels: int) -> bool:
    """Unless the container tells, the first packets are tried in a decoder of their own. Mostly one is enough."""
    from av import CodecContext

    context = track.stream.codec_context
    if track.is_avi:
        return True
    if context.name == "mpeg4" and context.has_b_frames:  # Xvid and DivX put two frames in one packet
        return True
    if context.name not in ("h264", "hevc", "mpeg4") or context.has_b_frames:  # the container lists their order
        return False

    trial = CodecContext.create(context.name, "r")
    assert isinstance(trial, type(context))
    trial.extradata, trial.thread_count, trial.options = context.extradata, 1, pixel_limit(most_pixels)
    stored: list[int] = []
    decoded: list[VideoFrame] = []
    for packet in islice(track.first_packets(), _TRIED):
        stored.append(time_of(packet))
        if stored != sorted(stored):
            return False
        decoded += trial.decode(packet)
        if not trial.has_b_frames:
            return False
    shown = [frame.pts or 0 for frame in decoded + trial.decode(None)]
    return shown != sorted(shown)


def counted_frames(track: Track, codec: Codec, times: Sequence[int]) -> Iterator[tuple["VideoFrame", range]]:
    """Each frame that is on screen at some of the rising `times`, with their indices."""
    done = 0
    on_screen = None
    for frame, time in _timed_frames(track, codec, times[-1]):
        due = bisect_left(times, time)
        if on_screen is not None and due > done:
            yield on_screen, range(done, due)
            done = due
        if done == len(times):
            return
        codec.check(frame, time)
        on_screen = frame
    if on_screen is None:
        raise codec.damage_at(track.origin)
    yield on_screen, range(done, len(times))


def _timed_frames(track: Track, codec: Codec, last: int) -> Iterator[tuple["VideoFrame", int]]:
    """Each frame that comes out takes the earliest time that is left."""
    left: list[int] = []
    has_begun = False
    is_steady = track.stream.codec_context.name != "hevc"  # whose frames come out in bursts
    end = track.origin
    for packet in track.packets(track.origin, last):
        heappush(left, time_of(packet))
        end = max(end, time_of(packet) + (packet.duration or 0))
        frames = codec.decode(packet)
        if has_begun and is_steady and not frames:  # the packet says that nothing has changed, or is half a frame
            heappop(left)
        for frame in frames:
            has_begun = True
            yield frame, heappop(left) if left else end
    track.check_ends_at(end)
    for frame in codec.drain():
        yield frame, heappop(left) if left else end
