"""Look into a whole video, for the commands."""

import io

import numpy as np

from streammix.media.images.crops import Box, View
from streammix.media.video.frames import frames_at
from streammix.media.video.reading import VideoFile
from streammix.media.video.scaling import Scaler, display_of
from streammix.media.video.track import open_track, time_of


def check_video(data: bytes, most_pixels: int) -> None:
    """Decodes every frame. Raises ValueError if any clip of it would."""
    with open_track(VideoFile(io.BytesIO(data))) as track:
        times = {time_of(packet) for packet in track.packets(track.origin, track.origin)}
        seconds = [(time - track.origin) * track.tick for time in sorted(times) if time >= track.origin]
        for _ in frames_at(track, seconds or [0], most_pixels):
            pass


def describe_video(data: bytes, most_pixels: int) -> str:
    """Its codec, upright size and length."""
    with open_track(VideoFile(io.BytesIO(data))) as track:
        [(frame, _)] = frames_at(track, [0], most_pixels)
        height, width = display_of(track.stream, frame).size
        return f"{track.stream.codec_context.codec.canonical_name} {width} x {height}, {track.seconds:.1f} s"


def thumbnails(data: bytes, count: int, longest_side: int, most_pixels: int) -> np.ndarray:
    """Whole frames that are spread over the video, as [count, RGB, height, width]."""
    scaler = None
    with open_track(VideoFile(io.BytesIO(data))) as track:
        seconds = [track.seconds * number / count for number in range(count)]
        for frame, places in frames_at(track, seconds, most_pixels):
            if scaler is None:
                display = display_of(track.stream, frame)
                height, width = (max(1, round(side * longest_side / max(display.size))) for side in display.size)
                scaler = Scaler(display, View(Box(0, 0, *display.size), False), (height, width))
                frames = np.empty((count, 3, height, width), np.uint8)
            scaler.write(frame, frames[places.start : places.stop])
    return frames
