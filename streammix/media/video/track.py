"""A video's track in its container: how long it is, and which packets are needed for a stretch of time."""

import math
import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import cached_property
from itertools import chain, dropwhile
from typing import TYPE_CHECKING, Any

import numpy as np

from streammix.media.containers import open_container
from streammix.media.video import structure
from streammix.media.video.reading import VideoFile

if TYPE_CHECKING:
    from av import Packet, VideoStream
    from av.container import InputContainer
    from av.packet import PacketSideData

DEMUXERS = {"mov": "mp4, mov", "matroska": "webm, mkv", "avi": "avi"}  # each with the kinds of file that it reads

# FFmpeg would decode the first frames to learn what the decoder tells anyway, and before any limit is checked.
_NO_PROBING = {"probesize": "32", "codec_whitelist": "none"}
_MOST_REORDERED = 16  # frames that H.264 and HEVC allow to be stored before a frame, and shown after it
_WORTH_A_SEEK = 1.0  # seconds of video that are passed over
_SLACK = 0.25  # seconds by which a stated length may exceed the frames'
_USUAL_RATE = 30  # frames a second, where the file does not tell
_FAR_AHEAD = 1 << 50  # ticks
_AVI_CHUNK_HEAD = 8  # bytes


@contextmanager
def open_track(file: VideoFile) -> Iterator["Track"]:
    """A file that is damaged or no video raises ValueError, inside the block too. A failed read raises as it is."""
    with file.raising_faults(), open_container(file, DEMUXERS, _NO_PROBING) as container:
        yield Track(file, container)


class Track:
    """Times are in ticks of the container's clock. The first frame is shown at `origin`, which may be above 0."""

    def __init__(self, file: VideoFile, container: "InputContainer") -> None:
        self.stream = _picture_stream(container)
        self.tick = float(self.stream.time_base or 1)  # in seconds
        self.reordered = _MOST_REORDERED if self.stream.codec_context.codec.reorder else 0
        self._file = file
        self._container = container
        self._is_matroska = container.format.name.startswith("matroska")
        self.is_avi = container.format.name == "avi"
        self._settings: PacketSideData | None = None
        self._check_whole()

        first = self._next_keyframe(self._demux())
        if first is None:
            raise ValueError("it holds no picture, or is damaged at its start")
        self.origin = time_of(first)
        if first.is_discard:  # an edit list begins the video after this keyframe
            self.origin = self.stream.start_time or 0
        self._first_keyframe = time_of(first)
        self._index_lag = 0  # an mp4's index has the times of decoding, which are earlier than those of showing
        if self._is_matroska:
            container.seek(self._first_keyframe, stream=self.stream)  # which loads the index
        elif first.dts is not None:
            self._index_lag = time_of(first) - first.dts

    @property
    def seconds(self) -> float:
        return (self.end - self.origin) * self.tick

    @cached_property
    def end(self) -> int:
        """When the last frame leaves the screen. Unless the container states that, the last packets tell."""
        stated = None
        if self._is_matroska:
            stated = self._end_in_matroska()
        elif not self.is_avi:
            stated = self._end_in_mp4()
        if stated is not None and stated > self.origin:
            return stated
        last = self.origin
        duration = math.ceil(1 / (_USUAL_RATE * self.tick))
        for packet in self.packets(_FAR_AHEAD, _FAR_AHEAD):
            if packet.is_discard:
                continue
            last = max(last, time_of(packet))
            # An mp4's durations are in the order of storage, so the last one stored is that of the last frame.
            is_of_last_frame = time_of(packet) == last or not self._is_matroska
            if is_of_last_frame and packet.duration and packet.duration * self.tick > 0.001:  # else FFmpeg made it up
                duration = packet.duration
        return last + duration

    def check_ends_at(self, last: int) -> None:
        """For when the packets have run out. `last` is when the last of their frames ends."""
        if (self.end - last) * self.tick > _SLACK:
            left = (last - self.origin) * self.tick
            raise ValueError(f"the file is cut off or damaged: only {left:.2f} s of {self.seconds:.2f} s are left")

    def ticks_at(self, seconds: float) -> int:
        """Containers round their times, Matroska to milliseconds, so a frame that is about to come counts as shown."""
        rounding = 0.99 * min(self.tick, 0.001)
        return self.origin + math.floor((seconds + rounding) / self.tick)

    def runs(self, times: Sequence[int]) -> list[list[int]]:
        """Rising times, in groups between which it pays to seek."""
        runs = [[times[0]]]
        entries = self.stream.index_entries
        for time in times[1:]:
            keyframe = entries.search_timestamp(time - self._index_lag)
            # Where the index is not all read yet, a seek reads the rest.
            is_beyond_index = entries.search_timestamp(time - self._index_lag, backward=False, any_frame=True) < 0
            resumes_at = time if is_beyond_index and not self._is_matroska else entries[keyframe].timestamp
            if keyframe >= 0 and (resumes_at - runs[-1][-1]) * self.tick > _WORTH_A_SEEK:
                runs.append([])
            runs[-1].append(time)
        return runs

    def packets(self, first: int, last: int) -> Iterator["Packet[Any]"]:
        """From a keyframe that is shown at or before `first`. Those that are needed up to `last` are one range."""
        target = first
        step = 1
        while True:
            self._plan(target, last)
            self._container.seek(target, stream=self.stream)
            self._plan(target, last)  # the seek may have read more of the index
            packets = self._demux()
            keyframe = self._next_keyframe(packets)
            if keyframe is not None and time_of(keyframe) <= first:
                return self._checked(keyframe, packets)
            if target <= self._first_keyframe:
                raise ValueError("the file is damaged: a keyframe is missing")
            # In an open GOP, frames that are shown before a keyframe are stored after it, and need the one before.
            target = max(self._first_keyframe, min(target, self._last_indexed()) - step)
            step = max(2 * step, round(0.25 / self.tick))

    def first_packets(self) -> Iterator["Packet[Any]"]:
        """From the first keyframe, unchecked. Only what is read is fetched."""
        self._file.plan(0, 0)
        self._container.seek(self._first_keyframe, stream=self.stream)
        return dropwhile(lambda packet: not packet.is_keyframe, self._demux())

    def _last_indexed(self) -> int:
        return self.stream.index_entries[-1].timestamp + self._index_lag

    def _demux(self) -> Iterator["Packet[Any]"]:
        for packet in self._container.demux(self.stream):
            if self.is_avi:  # it has no other times, and FFmpeg's guesses are often wrong
                packet.pts = packet.dts
            # Where joined videos meet, one packet has the codec's new settings, but decoding may begin at a later one.
            if packet.has_sidedata("new_extradata"):
                self._settings = packet.get_sidedata("new_extradata")
            elif packet.is_keyframe and self._settings is not None:
                packet.set_sidedata(self._settings)
            if packet.size:
                yield packet

    def _next_keyframe(self, packets: Iterator["Packet[Any]"]) -> "Packet[Any] | None":
        return next((packet for packet in packets if packet.is_keyframe), None)

    def _checked(self, keyframe: "Packet[Any]", rest: Iterator["Packet[Any]"]) -> Iterator["Packet[Any]"]:
        entries = self.stream.index_entries
        first = entries.search_timestamp(time_of(keyframe))
        trail = structure.MatroskaTrail(self._file, entries[first].pos) if self._is_matroska else None
        for number, packet in enumerate(chain([keyframe], rest), first):
            if packet.is_corrupt:
                raise ValueError("the file is cut off inside a frame")
            if self.is_avi and number < len(entries) and packet.pos != entries[number].pos + _AVI_CHUNK_HEAD:
                raise ValueError(f"the file is damaged near byte {entries[number].pos:,}")  # FFmpeg passed over it
            if trail:
                trail.advance_to(packet.pos or 0)
            yield packet
        if trail:
            trail.advance_to(self._file.size)

    def _plan(self, first: int, last: int) -> None:
        """The index of an mp4 or AVI lists each packet. Matroska's lists the clusters that have a keyframe."""
        entries = self.stream.index_entries
        if not len(entries):
            return
        start = entries[max(0, entries.search_timestamp(first - self._index_lag))].pos
        if self._is_matroska:
            frame_ticks = 1 / (self.tick * float(self.stream.average_rate or _USUAL_RATE))
            after = entries.search_timestamp(last + math.ceil((self._looked_ahead + 1) * frame_ticks), backward=False)
            end = self._file.size if after < 0 else entries[after].pos
        else:
            final = entries.search_timestamp(last, any_frame=True) + self._looked_ahead
            entry = entries[min(final, len(entries) - 1)]
            end = entry.pos + entry.size
        self._file.plan(start, end)

    @property
    def _looked_ahead(self) -> int:
        """How many packets are read beyond a clip's last, to be sure that none of them is shown earlier."""
        return self.reordered + self.reordered // 2 + 1

    @property
    def _is_fragmented(self) -> bool:
        return not self.stream.frames or self.stream.frames < len(self.stream.index_entries)

    def _check_whole(self) -> None:
        if self._is_matroska:
            structure.check_matroska_is_whole(self._file)
            return
        if not self.is_avi:
            structure.check_mp4_is_whole(self._file, self._is_fragmented)
        elif len(self.stream.index_entries) < 2 and self.stream.frames != 1:  # only the index shows a lost frame
            raise ValueError("the file is cut off, or has no index; `ffmpeg -i old.avi -c copy new.avi` writes one")
        for entry in self.stream.index_entries[-1:]:
            if entry.pos + entry.size > self._file.size:
                raise structure.cut_error(self._file, entry.pos + entry.size)

    def _end_in_mp4(self) -> int | None:
        stream = self.stream
        entries = stream.index_entries
        if self._is_fragmented or not stream.duration:
            return None
        # Its length is that of the times of decoding. With B-frames, that is right only at a steady rate.
        first_steps = np.diff([entry.timestamp for entry in entries[:_MOST_REORDERED]])
        last_steps = np.diff([entry.timestamp for entry in entries[-_MOST_REORDERED:]])
        steps = [*first_steps, *last_steps]
        if self._index_lag and steps and max(steps) > 1.25 * min(steps):
            return None
        return (stream.start_time or 0) + stream.duration

    def _end_in_matroska(self) -> int | None:
        """The header has only the longest stream's length. FFmpeg and mkvmerge add a tag for each."""
        if len(self._container.streams) > 1:
            tag = re.fullmatch(r"(\d+):(\d+):(\d+\.?\d*)", self.stream.metadata.get("DURATION", ""))
            if tag is None:
                return None
            return round((3600 * int(tag[1]) + 60 * int(tag[2]) + float(tag[3])) / self.tick)
        if self.stream.duration or not self._container.duration:  # if the stream has a length, FFmpeg has guessed it
            return None
        return round(self._container.duration / 1e6 / self.tick)


def time_of(packet: "Packet[Any]") -> int:
    """When its frame is shown."""
    if packet.pts is None:
        raise ValueError("a frame has no time")
    return packet.pts


def _picture_stream(container: "InputContainer") -> "VideoStream":
    """The first, other than a cover. FFmpeg is told to pass over the rest."""
    from av.stream import Discard, Disposition

    no_film = Disposition.attached_pic | Disposition.timed_thumbnails
    films = [stream for stream in container.streams.video if stream.codec_context and not stream.disposition & no_film]
    if not films:
        raise ValueError("it holds no picture that FFmpeg can decode")
    chosen = min(films, key=lambda stream: stream.codec_context.name in ("mjpeg", "png"))  # a copy unmarks a cover
    for stream in container.streams:
        if stream is not chosen:
            stream.discard = Discard.all
    return chosen
